//! `libmillpond.so` from outside. Each case runs in a process of its own, on its main thread, with the library
//! preloaded. The cases' own collections allocate through it too.

mod faults;
mod footprint;
mod fork;
mod helper;
mod interface;
mod kernel;
mod misuse;
mod programs;
mod soak;
mod sparse;
mod spill;
mod spill_calls;
mod spill_disk;
mod support;
mod threads;

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use support::{CASE_VARIABLE, Case, LIBRARY, SCRATCH, SKIPPED};

/// A case that hangs is ended by `SIGALRM`.
const TIME_LIMIT_SECONDS: u32 = 120;

fn cases() -> impl Iterator<Item = &'static Case> {
    let topics = [
        faults::CASES,
        footprint::CASES,
        fork::CASES,
        helper::CASES,
        interface::CASES,
        kernel::CASES,
        misuse::CASES,
        programs::CASES,
        soak::CASES,
        sparse::CASES,
        spill::CASES,
        spill_calls::CASES,
        spill_disk::CASES,
        threads::CASES,
    ];
    topics.into_iter().flatten()
}

/// Sampled blocks get pages of their own, at random, so the cases about where blocks lie are left out.
fn sampled_cases() -> impl Iterator<Item = &'static Case> {
    let topics = [
        "faults::",
        "interface::",
        "no_child_deadlocks",
        "programs::fork_",
        "blocks_change_threads",
        "kernel::out_of",
        "little_stack",
    ];
    cases().filter(move |case| topics.iter().any(|topic| case.name.contains(topic)))
}

/// These run again with every block on a file. The others are about resident sizes, or about where blocks lie.
fn spilled_cases() -> impl Iterator<Item = &'static Case> {
    let topics = [
        "interface::",
        "misuse::",
        "no_child_deadlocks",
        "programs::fork_",
        "soak::",
        "blocks_change_threads",
        "little_stack",
    ];
    cases().filter(move |case| topics.iter().any(|topic| case.name.contains(topic)))
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Plain,
    Sampled,
    Spilled,
}

fn run_apart(case: &Case, mode: Mode) -> Result<Completion, Failed> {
    let mut command = Command::new(std::env::current_exe()?);
    if mode == Mode::Sampled {
        command = Command::new(env!("CARGO_BIN_EXE_millpond"));
        command.args(["run"]).arg(std::env::current_exe()?).env("XDG_CACHE_HOME", SCRATCH);
    }
    if mode == Mode::Spilled || case.name.contains("::spill") {
        command.env("MILLPOND_MEMORY_LIMIT", "1").env("MILLPOND_SPILL", SCRATCH).env("MILLPOND_SPILL_LIMIT", "1TiB");
    }
    command.env(CASE_VARIABLE, case.name).env("LD_PRELOAD", LIBRARY).envs(case.settings.iter().copied());
    let output = command.stdin(Stdio::null()).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    match case.aborts_with {
        _ if output.status.code() == Some(SKIPPED) => Ok(Completion::ignored_with(errors.trim())),
        None if output.status.success() => Ok(Completion::Completed),
        Some(line) if output.status.signal() == Some(libc::SIGABRT) && errors.contains(line) => {
            Ok(Completion::Completed)
        }
        _ => Err(format!("{}\n{errors}", output.status).into()),
    }
}

fn main() {
    if let Ok(name) = std::env::var(CASE_VARIABLE) {
        assert!(support::is_ours(c"malloc"), "the library is not preloaded");
        support::limit(rustix::process::Resource::Core, Some(0));
        // SAFETY: the call takes no pointers.
        unsafe { libc::alarm(TIME_LIMIT_SECONDS) };
        fastrand::seed(1);
        return (cases().find(|case| case.name == name).unwrap().body)();
    }
    let trial = |prefix: &'static str, mode| {
        move |case: &'static Case| {
            Trial::ignorable_test(format!("{prefix}{}", case.name), move || run_apart(case, mode))
        }
    };
    let trials = (cases().map(trial("", Mode::Plain)))
        .chain(sampled_cases().map(trial("stacks::", Mode::Sampled)))
        .chain(spilled_cases().map(trial("spilled::", Mode::Spilled)));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
