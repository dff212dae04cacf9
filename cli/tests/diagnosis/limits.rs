//! `--memory-limit` and `--spill`.

use crate::support::{Background, Bench, Said, eventually};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

const MIB: u64 = 1 << 20;
const SPILLING: &str = "spilling to unnamed files in";

/// Runs a job that has to succeed, and to leave nothing in its spill folder.
fn spill(bench: &Bench, words: &str) -> Said {
    fs::create_dir(bench.path("scratch")).unwrap();
    let said = bench.run(&format!("--spill scratch {words}"));
    assert!(said.output.status.success(), "{}", said.text);
    fs::remove_dir(bench.path("scratch")).unwrap();
    said
}

fn mib(said: &Said, field: &str) -> u64 {
    said.json[field].as_u64().unwrap() / MIB
}

pub fn a_job_that_passes_its_stated_limit_is_killed_with_a_verdict() {
    let said = Bench::new().run("--memory-limit 150MiB ./causes 30 in_worker flood");
    said.is("leak").has("killed  ").has("150.0 MiB").leads_with("causes.c", "the flood");
    assert_eq!(said.output.status.signal(), Some(libc::SIGKILL));
    let worker = said.json["verdict"]["process"]["pid"].as_i64().unwrap() as i32;
    let state = || procfs::process::Process::new(worker).and_then(|process| process.stat()).map(|stat| stat.state);
    eventually(|| matches!(state(), Err(_) | Ok('Z')).then_some(()));
}

pub fn shared_pages_count_once_against_the_limit() {
    let said = Bench::new().run("--memory-limit 260MiB ./causes 2 share");
    assert!(said.output.status.success(), "{}", said.text);
}

fn with_segments() -> Bench {
    let bench = Bench::new();
    bench.build("cc", "segments.c", "-o segments -O1 -fno-builtin");
    bench
}

fn shared_file() -> tempfile::TempPath {
    let path = tempfile::Builder::new().prefix("millpond-test-").tempfile_in("/dev/shm").unwrap().into_temp_path();
    fs::remove_file(&path).unwrap();
    path
}

pub fn shared_memory_that_another_process_has_filled_is_not_the_jobs() {
    let bench = with_segments();
    for case in ["open", "read", "read_unlinked"] {
        let file = shared_file();
        fs::write(&file, vec![1; 96 << 20]).unwrap();
        let said = bench.run(&format!("--memory-limit 48MiB ./segments {case} {}", file.display()));
        assert!(said.has("finished").output.status.success(), "{case}: {}", said.text);
        assert!(case != "open" || mib(&said, "peak_bytes") < 16, "{}", said.text);
    }

    let file = shared_file();
    let mut command = bench.millpond(&format!("run --memory-limit 48MiB ./segments read_later {}", file.display()));
    let mut job = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    BufReader::new(job.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    fs::write(&file, vec![1; 96 << 20]).unwrap();
    writeln!(job.stdin.as_ref().unwrap()).unwrap();
    assert!(job.wait().unwrap().success());
}

pub fn all_that_a_job_fills_counts_against_its_limit() {
    let bench = with_segments();
    for case in ["anonymous", "system_v", "memfd", "mapped_file", "written_file", "copies", "orphans"] {
        let file = shared_file();
        let said = bench.run(&format!("--memory-limit 60MiB ./segments {case} {}", file.display()));
        assert_eq!(said.output.status.signal(), Some(libc::SIGKILL), "{case}: {}", said.text);
        said.has("millpond killed the job for memory");
    }
}

/// The warning that comes before the kill finds no room in stderr.
pub fn a_blocked_output_does_not_hold_up_the_kill() {
    let bench = Bench::new();
    fs::write(bench.path("job"), "yes >&2 & echo $$; exec ./causes 30 flood").unwrap();
    let mut command = bench.millpond("run --memory-limit 60MiB sh job");
    let mut job = Background(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let lines: Vec<_> = BufReader::new(job.0.stdout.take().unwrap()).lines().take(1).collect();
    let id = lines[0].as_ref().unwrap().parse().unwrap();
    let mut peak_kib = 0;
    eventually(|| {
        let resident =
            procfs::process::Process::new(id).and_then(|job| job.status()).ok().and_then(|status| status.vmrss);
        peak_kib = peak_kib.max(resident.unwrap_or(0));
        resident.is_none().then_some(())
    });
    assert!((40..100).contains(&(peak_kib >> 10)), "{peak_kib} KiB");
}

pub fn a_leak_that_spills_finishes_and_is_still_named() {
    let bench = Bench::new();
    let said = spill(&bench, "--memory-limit 100MiB --html page.html ./causes 6 flood");
    said.is("leak").leads_with("causes.c", "the flood").has("spilled       ").has("disk");
    assert_eq!(said.text.matches(SPILLING).count(), 1, "{}", said.text);
    assert!(mib(&said, "peak_bytes") <= 110 && mib(&said, "peak_spilled_bytes") >= 200, "{}", said.text);
    assert!(said.json["verdict"]["out_of_memory"].is_null(), "{}", said.text);
    assert!(fs::read_to_string(bench.path("page.html")).unwrap().contains("Spilled to disk"));
}

pub fn a_spike_that_spills_finishes_and_is_still_named() {
    let said = spill(&Bench::new(), "--memory-limit 100MiB ./causes 4 flat spike");
    said.is("spike").has(SPILLING).leads_with("causes.c", "the spike");
}

pub fn workers_share_one_limit() {
    let bench = Bench::new();
    fs::write(bench.path("ranks"), "./causes 4 flat & ./causes 4 flood & ./causes 4 flood & wait").unwrap();
    let said = spill(&bench, "--memory-limit 200MiB sh ranks");
    assert_eq!(said.text.matches(SPILLING).count(), 1, "{}", said.text);
    assert!(mib(&said, "peak_bytes") <= 220 && mib(&said, "peak_spilled_bytes") >= 240, "{}", said.text);
}

pub fn far_from_the_limit_nothing_spills() {
    let said = spill(&Bench::new(), "--memory-limit 1GiB ./causes 2 swing");
    assert!(said.json["peak_spilled_bytes"] == 0 && !said.text.contains("spill"), "{}", said.text);
}

pub fn memory_that_cannot_spill_is_named_and_ends_the_job() {
    let bench = Bench::new();
    fs::copy(bench.path("causes"), bench.path("duckdb")).unwrap();
    let said = bench.run("--spill . --memory-limit 40MiB ./duckdb 20 map_anonymous");
    said.is("outside_heap").has("millpond killed the job").has("(DuckDB), which cannot spill").has("SET memory_limit");
    assert!(!said.output.status.success() && !said.text.contains("With --spill"), "{}", said.text);
}

pub fn a_job_that_could_have_spilled_is_told() {
    Bench::new().run("--memory-limit 60MiB ./causes 20 flood").has("millpond killed the job").has("With --spill DIR");
}

pub fn a_limit_on_spilling_is_the_whole_jobs() {
    let bench = Bench::new();
    fs::write(bench.path("ranks"), "./causes 20 flood & ./causes 20 flood & wait").unwrap();
    let said = bench.run("--spill . --spill-limit 100MiB --memory-limit 100MiB sh ranks");
    said.has("(--spill-limit) is reached").has("millpond killed the job");
    assert!((60..=104).contains(&mib(&said, "peak_spilled_bytes")), "{}", said.text);
    bench.say("run --spill-limit 1GiB true").fails("needs --spill");
}

pub fn a_wrong_folder_or_size_is_refused_before_the_job_starts() {
    let bench = Bench::new();
    for (folder, cause) in [("none", "does not exist"), ("causes", "not a folder"), ("/dev/shm", "tmpfs")] {
        bench.say(&format!("run --spill {folder} touch ran")).fails(cause);
    }
    for size in ["8 gigs", "0", "1e99", "8"] {
        let said = bench.finish(bench.millpond("run --memory-limit").args([size, "touch", "ran"]));
        assert!(!said.has("GiB").output.status.success());
    }
    assert!(!bench.path("ran").exists());
}

pub fn a_variable_steers_the_heap_and_kills_nothing() {
    let bench = Bench::new();
    let most_idle = |limit: &str| {
        let said =
            bench.finish(bench.millpond("run --json out.json ./causes 2 swing").env("MILLPOND_MEMORY_LIMIT", limit));
        assert!(said.output.status.success(), "{}", said.text);
        said.json["timeline"]
            .as_array()
            .unwrap()
            .iter()
            .map(|frame| frame["idle_bytes"].as_u64().unwrap() / MIB)
            .max()
            .unwrap()
    };
    let [free, steered] = ["", "10MiB"].map(most_idle);
    assert!(free > 100 && steered < 16, "{free} and {steered} MiB idle");
}

/// The job of the next test.
pub fn spill_from_code() {
    assert_eq!(millpond::spill_to("/no/such/folder").unwrap_err().kind(), std::io::ErrorKind::NotFound);
    millpond::spill_to(".").unwrap();
    millpond::set_memory_limit(64 << 20);
    let blocks: Vec<_> = (0..200u8).map(|number| vec![number; MIB as usize]).collect();
    assert!((0..200).zip(&blocks).all(|(number, block)| block.iter().all(|&byte| byte == number)));
    let (stats, anonymous) = (millpond::stats(), procfs::process::Process::myself().unwrap().status().unwrap().rssanon);
    assert!(stats.current.spilled >= 140 << 20 && anonymous.unwrap() < 64 << 10, "{stats}");
    assert!(millpond::Prometheus::new().heap(&stats).to_string().contains("spilled"));

    let (last, page) = (blocks.into_iter().next_back().unwrap().leak(), 64 << 10);
    let start = last.as_ptr().align_offset(page);
    // SAFETY: the pages lie in the block, and nothing else uses them meanwhile.
    assert_eq!(unsafe { libc::madvise(last[start..].as_mut_ptr().cast(), page, libc::MADV_DONTNEED) }, 0);
    assert!(
        std::hint::black_box(&last[start..][..page]).iter().all(|&byte| byte == 0),
        "dropped pages kept their bytes"
    );
}

pub fn a_rust_program_sets_both_from_code() {
    let bench = Bench::new();
    let mut job = Command::new(std::env::current_exe().unwrap());
    let said = bench.finish(job.arg("--spill").env("MILLPOND_SPILL_LIMIT", "1TiB").current_dir(bench.path(".")));
    assert!(said.has(SPILLING).output.status.success(), "{}", said.text);
}
