//! Standing in for a program while it runs: passing signals on, and stopping and ending as it does.

use crate::recording::Exit;
use crate::signals::{self, Set};
use crate::terminal;
use crate::witness::Witness;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

/// The signals that ask a program to end.
const ENDINGS: [c_int; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];
/// One of those is meant for this command too if the program ends within this time.
const ENDING_TIME: Duration = Duration::from_secs(60);
/// An output is blocked if one write lasts from one look to the next.
const BLOCKED_TIME: Duration = Duration::from_secs(1);

pub struct Running {
    pub id: i32,
    pub started: Instant,
    witness: Option<Witness>,
}

pub struct Outcome {
    pub status: ExitStatus,
    pub exit: Exit,
    /// The kernel's peak of one process, in bytes.
    pub high_water: u64,
    /// The signal that has just asked the program to end, if one has.
    pub ending: Option<c_int>,
}

impl Running {
    /// Blocks all signals, for this thread and those that it starts later.
    pub fn start(mut command: Command) -> io::Result<Self> {
        Set::all().mask(libc::SIG_BLOCK);
        end_with_this_process(&mut command);
        let started = Instant::now();
        let id = command.spawn()?.id() as i32;
        // After the program, so that no signal can have reached the witness and missed the program.
        Ok(Self { id, started, witness: Witness::start().ok() })
    }

    pub fn wait(mut self) -> Outcome {
        let program = self.id as u32;
        let (mut is_stopped, mut stop_request, mut ending) = (false, None, None);
        loop {
            if let Some(signal) = Set::all().take(Duration::from_secs(3600)).filter(|&signal| signal != libc::SIGCHLD) {
                pass_on(signal, program, &mut self.witness);
                match signal {
                    libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => stop_request = Some(signal),
                    libc::SIGCONT => stop_request = None,
                    _ if ENDINGS.contains(&signal) => ending = Some((signal, Instant::now())),
                    _ => {}
                }
            }
            while let Some((status, usage)) = next_change(program) {
                if status.code().is_some() || status.signal().is_some() {
                    let [user_seconds, system_seconds] = [usage.ru_utime, usage.ru_stime].map(seconds);
                    let exit = Exit { code: status.code(), signal: status.signal(), user_seconds, system_seconds };
                    let ending = ending.filter(|(_, time)| time.elapsed() < ENDING_TIME).map(|(signal, _)| signal);
                    return Outcome { status, exit, high_water: usage.ru_maxrss as u64 * 1024, ending };
                }
                is_stopped = !status.continued();
            }
            // Only when asked: whoever stopped the program alone would continue it alone, and leave this one stopped.
            if let Some(signal) = stop_request.take_if(|_| is_stopped) {
                signals::suffer(signal);
            }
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

fn seconds(time: libc::timeval) -> f64 {
    time.tv_sec as f64 + time.tv_usec as f64 / 1e6
}

/// From now on, a signal that asks this command to end does end it if an output is blocked. Otherwise the report,
/// which takes moments, is finished first. `ending` is such a signal that has come already.
pub fn end_if_blocked(mut ending: Option<c_int>) {
    let watch = move || {
        let mut last = None;
        loop {
            let signal = Set::of(&ENDINGS).take(BLOCKED_TIME);
            ending = signal.or(ending);
            let write = terminal::pending_write();
            if let Some(ending) = ending.filter(|_| signal.is_none() && write.is_some() && write == last) {
                std::process::exit(end_like(ExitStatus::from_raw(ending)));
            }
            last = write;
        }
    };
    if std::thread::Builder::new().spawn(watch).is_err() {
        Set::of(&ENDINGS).mask(libc::SIG_UNBLOCK);
    }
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
