//! Times one piece of work in a process of its own, and reads that process's memory.

use crate::switch::VARIABLE;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const PAUSE: Duration = Duration::from_secs(2);

/// Memory is in MiB above the process's size at the start.
pub struct Figures {
    pub seconds: f64,
    pub peak: f64,
    /// Two seconds after the work has dropped its data.
    pub idle: f64,
    pub checksum: u64,
}

fn variable() -> &'static str {
    VARIABLE.to_str().expect("the name is ASCII")
}

/// Whether this process was started by [`in_child`].
pub fn is_child() -> bool {
    std::env::var_os(variable()).is_some()
}

/// Runs this program again on `allocator`, and reads what [`report`] prints there. `preload` is a library that replaces the
/// system's allocator, or empty.
pub fn in_child(allocator: &str, preload: &str, arguments: &[&str]) -> Figures {
    let mut command = Command::new(std::env::current_exe().expect("the program's path"));
    command.env("LD_PRELOAD", preload);
    let output = command.args(arguments).env(variable(), allocator).stderr(Stdio::inherit()).output().expect("a child");
    assert!(output.status.success(), "the run on {allocator} failed: {}", output.status);
    let text = String::from_utf8_lossy(&output.stdout);
    let fields: Vec<u64> = text.split_whitespace().map(|field| field.parse().expect("a number")).collect();
    let mib = |kib: u64| kib as f64 / 1024.0;
    Figures { seconds: fields[0] as f64 / 1e6, peak: mib(fields[1]), idle: mib(fields[2]), checksum: fields[3] }
}

/// Runs `work`, which returns a checksum of its results, and prints its figures.
pub fn report(work: impl FnOnce() -> u64) {
    let kib = || {
        let status = procfs::process::Process::myself().and_then(|own| own.status()).expect("/proc is mounted");
        (status.vmrss.unwrap_or(0), status.vmhwm.unwrap_or(0))
    };
    let (base, _) = kib();
    let started = Instant::now();
    let checksum = work();
    let micros = started.elapsed().as_micros();
    std::thread::sleep(PAUSE);
    let (resident, peak) = kib();
    println!("{micros} {} {} {checksum}", peak.saturating_sub(base), resident.saturating_sub(base));
}
