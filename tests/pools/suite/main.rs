//! The pools from outside. Each case runs against every source that it suits, in a process of its own: once on the
//! simulated driver, and once on a GPU, which shows as ignored where there is none.

mod allocator;
mod budget;
mod buffers;
mod footprint;
mod gpu;
mod growth;
mod processes;
mod refusals;
mod streams;
mod support;
mod watched;
mod zeros;

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use std::process::{Command, Stdio};
use support::{Case, SKIPPED, Source};

const CASE_VARIABLE: &str = "POOL_TEST_CASE";
/// A case that hangs is ended by `SIGALRM`.
const TIME_LIMIT_SECONDS: u32 = 120;

struct Run {
    name: String,
    case: &'static Case,
    source: Source,
    is_simulated: bool,
}

fn runs() -> impl Iterator<Item = Run> {
    let topics = [
        allocator::CASES,
        budget::CASES,
        buffers::CASES,
        footprint::CASES,
        growth::CASES,
        processes::CASES,
        refusals::CASES,
        streams::CASES,
        watched::CASES,
        zeros::CASES,
    ];
    topics.into_iter().flatten().flat_map(|case| {
        case.sources.iter().flat_map(move |&source| {
            let drivers: &[_] = if source.needs_driver() { &["simulated::", "gpu::"] } else { &[""] };
            drivers.iter().map(move |&driver| {
                let name = format!("{driver}{source:?}::{}", case.name);
                Run { name, case, source, is_simulated: driver == "simulated::" }
            })
        })
    })
}

fn run_apart(run: &Run) -> Result<Completion, Failed> {
    let output = Command::new(std::env::current_exe()?).env(CASE_VARIABLE, &run.name).stdin(Stdio::null()).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    match output.status.code() {
        Some(0) => Ok(Completion::Completed),
        Some(SKIPPED) => Ok(Completion::ignored_with(errors.trim())),
        _ => Err(format!("{}\n{errors}", output.status).into()),
    }
}

fn run_here(Run { case, source, is_simulated, .. }: Run) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::alarm(TIME_LIMIT_SECONDS) };
    if is_simulated {
        gpu::simulate();
    } else if source.needs_driver() {
        gpu::require_devices(1);
    }
    (case.body)(source);
    if is_simulated {
        support::eventually("the driver's objects are gone", || {
            // A pinned pool that ended on its own thread has left its unpinning to the next one.
            drop(millpond::Pool::builder().pinned(0));
            gpu::simulated_objects() == 0
        });
    }
}

fn main() {
    if let Ok(address) = std::env::var(processes::ADDRESS_VARIABLE) {
        return processes::spawned_worker(&address);
    }
    if let Ok(name) = std::env::var(CASE_VARIABLE) {
        return run_here(runs().find(|run| run.name == name).unwrap());
    }
    let trials = runs().map(|run| Trial::ignorable_test(run.name.clone(), move || run_apart(&run)));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
