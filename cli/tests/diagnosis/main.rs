//! The diagnosis, on real programs. A test that lacks Python, a browser or root shows as ignored.

mod causes;
mod commands;
mod exposure;
mod holders;
mod limits;
mod python;
mod stacks;
mod support;

use libtest_mimic::{Arguments, Trial};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

#[global_allocator]
static ALLOCATOR: millpond::Millpond = millpond::Millpond;

#[inline(never)]
fn keep_vector(kept: &mut Vec<Vec<u8>>) {
    kept.extend(std::iter::repeat_n(vec![1; 1024], 256));
}

#[inline(never)]
fn keep_buffer(pool: &millpond::Pool, kept: &mut Vec<millpond::Buffer>) {
    kept.push(pool.take(256 << 10).unwrap());
    kept.last_mut().unwrap().fill(1);
}

/// Leaks 12.5 MiB a second from its own heap, and as much from a pool.
fn be_the_job() {
    let (pool, mut vectors, mut buffers) = (millpond::Pool::builder().host().unwrap(), Vec::new(), Vec::new());
    millpond::mark("start");
    let start = Instant::now();
    for step in 1..=250 {
        keep_vector(std::hint::black_box(&mut vectors));
        keep_buffer(&pool, std::hint::black_box(&mut buffers));
        std::thread::sleep((step * Duration::from_millis(20)).saturating_sub(start.elapsed()));
    }
}

static BATCHES: std::sync::Mutex<Vec<millpond::Buffer>> = std::sync::Mutex::new(Vec::new());

fn wait_for_a_pool() -> ! {
    let (pool, _on_the_heap) =
        (millpond::Pool::builder().budget(32 << 20).host().unwrap(), std::hint::black_box(vec![1u8; 4 << 20]));
    loop {
        keep_buffer(&pool, &mut BATCHES.lock().unwrap());
    }
}

fn trial(name: impl Into<String>, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        test();
        Ok(())
    })
}

fn with_program(name: &str, program: Option<PathBuf>, test: fn(&Path)) -> Trial {
    let is_missing = program.is_none();
    trial(name, move || test(&program.unwrap())).with_ignored_flag(is_missing)
}

/// The interpreter itself, if `name` leads to one that works. A version manager's stand-in may not.
fn python(name: &str) -> Option<PathBuf> {
    let script = "import sys; print(sys.executable if sys.version_info >= (3, 10) else '', end='')";
    let path = String::from_utf8(std::process::Command::new(name).args(["-c", script]).output().ok()?.stdout).ok()?;
    (!path.is_empty()).then(|| path.into())
}

macro_rules! trials {
    ($($module:ident: [$($test:ident),* $(,)?]),* $(,)?) => {
        vec![$($(trial(concat!(stringify!($module), "::", stringify!($test)), $module::$test)),*),*]
    };
}

fn main() {
    if std::env::args_os().nth(1).is_some_and(|word| word == "--be-the-job") {
        return be_the_job();
    }
    if std::env::args_os().nth(1).is_some_and(|word| word == "--wait-for-a-pool") {
        wait_for_a_pool();
    }
    if std::env::args_os().nth(1).is_some_and(|word| word == "--spill") {
        return limits::spill_from_code();
    }
    let mut trials = trials! {
        causes: [
            shared_pages_count_once,
            a_leak_has_a_rate_a_process_and_a_deadline,
            a_spike_is_named_whether_or_not_the_job_survives,
            threads_are_named_by_the_line_that_starts_them,
            filling_an_old_block_is_neither_a_leak_nor_outside_the_heap,
            survivors_fragment_their_class,
            writing_workers_copy_their_parent,
            segments_pile_up_in_every_form,
            mapped_files_are_no_leak,
            gpu_memory_comes_from_nvml,
            a_library_loaded_later_is_named_and_demangled,
            rust_names_are_demangled,
            a_rust_program_shows_its_own_heap_and_pools,
        ],
        commands: [
            a_killed_program_has_a_verdict_that_its_recording_repeats,
            a_recording_survives_the_command,
            the_first_format_still_opens,
            the_second_format_still_opens,
            the_third_format_still_opens,
            the_fourth_format_still_opens,
            the_fifth_format_still_opens,
            the_latest_run_is_kept_in_a_bounded_private_store,
            a_running_job_gives_its_verdict_so_far,
            the_gate_turns_a_verdict_into_a_status,
            a_blocked_output_does_not_outlast_a_signal,
            pprof_gets_the_peak_and_the_growth,
            other_files_get_an_error_that_says_why,
            a_mistake_loses_no_file_and_no_run,
            watch_judges_a_job_on_another_allocator_and_leaves_it_running,
            compare_takes_turns,
            two_runs_are_compared_and_one_can_be_a_baseline,
        ],
        limits: [
            a_job_that_passes_its_stated_limit_is_killed_with_a_verdict,
            shared_pages_count_once_against_the_limit,
            shared_memory_that_another_process_has_filled_is_not_the_jobs,
            all_that_a_job_fills_counts_against_its_limit,
            a_blocked_output_does_not_hold_up_the_kill,
            a_leak_that_spills_finishes_and_is_still_named,
            a_spike_that_spills_finishes_and_is_still_named,
            workers_share_one_limit,
            far_from_the_limit_nothing_spills,
            memory_that_cannot_spill_is_named_and_ends_the_job,
            a_job_that_could_have_spilled_is_told,
            a_limit_on_spilling_is_the_whole_jobs,
            a_wrong_folder_or_size_is_refused_before_the_job_starts,
            a_variable_steers_the_heap_and_kills_nothing,
            a_rust_program_sets_both_from_code,
        ],
        holders: [native_holders_have_their_symbol_or_their_thread, a_pool_that_stays_full_is_the_verdict],
        stacks: [awkward_stacks_do_no_harm_and_still_have_their_lines],
        exposure: [
            hostile_text_stays_text_in_json_and_on_the_terminal,
            no_secret_leaves_the_job,
            a_file_that_is_no_report_is_not_overwritten,
            metrics_cover_the_tree_on_loopback,
            stats_serialise_and_export,
            a_program_that_scribbles_cannot_crash_the_command,
        ],
    };
    for name in (10..=15).map(|minor| format!("python3.{minor}")) {
        let title = format!("python::a_line_is_found_above_a_deep_library::{name}");
        trials.push(with_program(&title, python(&name), python::a_line_is_found_above_a_deep_library));
        let title = format!("holders::each_way_of_keeping_an_object_is_named::{name}");
        trials.push(with_program(&title, python(&name), holders::each_way_of_keeping_an_object_is_named));
        let title = format!("python::allocated_blocks_are_counted::{name}");
        trials.push(with_program(&title, python(&name), python::allocated_blocks_are_counted));
    }
    // Distributions link theirs statically and without PIE.
    let title = "python::small_objects_are_on_the_heap::system";
    trials.push(with_program(title, python("/usr/bin/python3"), python::small_objects_are_on_the_heap));
    let any_python = python("python3");
    macro_rules! on_python {
        ($module:ident: $($test:ident),* $(,)?) => {
            [$(with_program(concat!(stringify!($module), "::", stringify!($test)), any_python.clone(), $module::$test)),*]
        };
    }
    trials.extend(on_python![holders:
        a_plain_run_searches_a_job_that_grows_and_no_other,
        copied_pages_and_segments_have_holders,
        an_installed_package_can_be_claimed_after_the_run,
        watch_names_the_python_line_that_ran,
    ]);
    trials.extend(on_python![python:
        small_objects_are_on_the_heap,
        the_users_choice_of_allocator_stands,
        a_librarys_thread_is_charged_to_the_line_that_waits,
        memory_outside_the_heap_gets_the_line_that_ran,
        a_worker_that_is_replaced_still_leaks,
    ]);
    let browser =
        ["chromium", "chromium-browser", "google-chrome"].into_iter().find_map(|name| which::which(name).ok());
    trials.extend([
        with_program("exposure::the_page_works_in_a_browser", browser, exposure::the_page_works_in_a_browser),
        trial("exposure::other_users_are_kept_out", exposure::other_users_are_kept_out)
            .with_ignored_flag(!rustix::process::geteuid().is_root()),
    ]);
    // The programs mostly sleep.
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(5);
    libtest_mimic::run(&arguments, trials).exit();
}
