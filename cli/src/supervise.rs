//! Standing in for a program while it runs: passing signals on, stopping and ending as it does, and measuring it.

use crate::memory;
use crate::signals::{self, Set};
use crate::witness::Witness;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

const FIRST_SAMPLE: Duration = Duration::from_millis(2);
const SAMPLE_PERIOD: Duration = Duration::from_millis(50);
/// The pause after a sample is at least this many times what the sample took.
const SAMPLE_COST_RATIO: u32 = 100;

pub struct Outcome {
    pub status: ExitStatus,
    pub elapsed: Duration,
    pub user: Duration,
    pub system: Duration,
    /// Bytes: the highest sample of the tree, or the kernel's high-water mark of one process if that is more.
    pub peak: u64,
    pub last: Option<u64>,
}

/// An error means that the program did not start.
pub fn run(mut command: Command) -> io::Result<Outcome> {
    Set::all().mask(libc::SIG_BLOCK);
    end_with_this_process(&mut command);
    let started = Instant::now();
    let program = command.spawn()?.id();
    // The other end of a pipe has to notice when the program closes it.
    let null = File::open("/dev/null");
    if let Ok(null) = &null {
        let _ = (rustix::stdio::dup2_stdin(null), rustix::stdio::dup2_stdout(null));
    }
    // After the program, so that no signal can have reached the witness and missed the program.
    let mut witness = Witness::start().ok();

    let (mut peak, mut last, mut next_sample) = (0, None, started + FIRST_SAMPLE);
    let (mut is_stopped, mut stop_request) = (false, None);
    loop {
        match Set::all().take(next_sample.saturating_duration_since(Instant::now())) {
            Some(libc::SIGCHLD) => {}
            Some(signal) => {
                pass_on(signal, program, &mut witness);
                match signal {
                    libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => stop_request = Some(signal),
                    libc::SIGCONT => stop_request = None,
                    _ => {}
                }
            }
            None => {
                let began = Instant::now();
                last = memory::sample(program).or(last);
                peak = peak.max(last.unwrap_or(0));
                let pause = started.elapsed().min(SAMPLE_PERIOD).max(began.elapsed() * SAMPLE_COST_RATIO);
                next_sample = Instant::now() + pause;
            }
        }
        while let Some((status, usage)) = next_change(program) {
            if status.code().is_some() || status.signal().is_some() {
                let [user, system] = [usage.ru_utime, usage.ru_stime].map(duration);
                let peak = peak.max(usage.ru_maxrss as u64 * 1024);
                return Ok(Outcome { status, elapsed: started.elapsed(), user, system, peak, last });
            }
            is_stopped = !status.continued();
        }
        // Only when asked: whoever stopped the program alone would continue it alone, and leave this process stopped.
        if let Some(signal) = stop_request.take_if(|_| is_stopped) {
            signals::suffer(signal);
        }
    }
}

/// `SIGKILL` cannot be passed on, so the kernel is asked to.
fn end_with_this_process(command: &mut Command) {
    let parent = process::getpid();
    let bind = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: it makes two plain system calls, and does not allocate.
    unsafe { command.pre_exec(bind) };
}

fn pass_on(signal: c_int, program: u32, witness: &mut Option<Witness>) {
    let answer = witness.as_mut().and_then(|witness| witness.saw(signal).ok());
    if answer.is_none() {
        *witness = None;
    }
    let is_in_our_group = process::getpgid(Pid::from_raw(program as i32)) == Ok(process::getpgrp());
    if !(answer == Some(true) && is_in_our_group) {
        signals::send(program, signal);
    }
}

/// An exit, stop or continuation of the program, if one has happened.
fn next_change(program: u32) -> Option<(ExitStatus, libc::rusage)> {
    let (mut status, mut usage) = (0, MaybeUninit::zeroed());
    let options = libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED;
    // SAFETY: both results are valid for writing.
    let changed = unsafe { libc::wait4(program as libc::pid_t, &mut status, options, usage.as_mut_ptr()) };
    // SAFETY: it is all integers, and was zeroed.
    (changed > 0).then(|| (ExitStatus::from_raw(status), unsafe { usage.assume_init() }))
}

fn duration(time: libc::timeval) -> Duration {
    Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64)
}

/// Dies of the program's signal, or returns the status to exit with.
pub fn end_like(status: ExitStatus) -> c_int {
    let Some(signal) = status.signal() else { return status.code().unwrap_or_default() };
    // A core file of this command would replace the program's.
    let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    let _ = process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable);
    signals::suffer(signal);
    // A container's first process cannot be signalled from inside.
    128 + signal
}
