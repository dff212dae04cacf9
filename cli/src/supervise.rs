//! Standing in for a program while it runs: passing signals on, and stopping and ending as it does.

use crate::kernel::listing;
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
/// The signals by which a terminal, or a program that handles Ctrl-Z itself, stops a job.
const TERMINAL_STOPS: [c_int; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];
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
    /// Blocks all signals, for this thread and those that it starts later. `once_started` runs before another process can
    /// inherit anything.
    pub fn start(mut command: Command, once_started: impl FnOnce()) -> io::Result<Self> {
        Set::all().mask(libc::SIG_BLOCK);
        end_with_this_process(&mut command);
        let started = Instant::now();
        let id = command.spawn()?.id() as i32;
        once_started();
        // After the program, so that no signal can have reached the witness and missed the program.
        Ok(Self { id, started, witness: Witness::start(id).ok() })
    }

    /// `is_being_killed` tells a stop that this command has caused.
    pub fn wait(mut self, is_being_killed: impl Fn() -> bool) -> Outcome {
        let (program, witness_id) = (self.id as u32, self.witness.as_ref().map(Witness::id));
        let (mut stopped_by, mut is_asked_to_stop, mut ending) = (None, false, None);
        loop {
            let is_for_program =
                |&(signal, sender): &(c_int, u32)| signal != libc::SIGCHLD && Some(sender) != witness_id;
            if let Some((signal, _)) = Set::all().take_with_sender(Duration::from_secs(3600)).filter(is_for_program) {
                pass_on(signal, program, &mut self.witness);
                match signal {
                    _ if TERMINAL_STOPS.contains(&signal) => is_asked_to_stop = true,
                    libc::SIGCONT => is_asked_to_stop = false,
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
                stopped_by = status.stopped_signal();
            }
            // A shell takes its terminal back only when this process stops. Without one, a `SIGSTOP` is more likely a
            // scheduler's or a debugger's, and the job's other processes still need their limit watched.
            let is_for_shell = |signal: &c_int| is_asked_to_stop || TERMINAL_STOPS.contains(signal) || has_terminal();
            if let Some(signal) = stopped_by.filter(|signal| is_for_shell(signal) && !is_being_killed()) {
                self.stop_with_program(signal, is_asked_to_stop);
                (stopped_by, is_asked_to_stop) = (None, false);
            }
        }
    }

    /// Whoever has stopped the program alone will continue it alone, and then only the witness can continue this process.
    fn stop_with_program(&mut self, signal: c_int, is_asked: bool) {
        self.witness.take_if(|witness| witness.continue_us_with_program(true).is_err());
        if self.witness.is_some() || is_asked {
            signals::suffer(signal);
        }
        self.witness.take_if(|witness| witness.continue_us_with_program(false).is_err());
    }
}

fn has_terminal() -> bool {
    procfs::process::Process::myself().and_then(|process| process.stat()).is_ok_and(|stat| stat.tty_nr != 0)
}

/// Leaves the program every descriptor but stderr. The other end of a pipe has to notice when the program closes it, and a lock on a file has to go.
pub fn let_go_of_descriptors() {
    if let Ok(null) = std::fs::File::open("/dev/null") {
        let _ = (rustix::stdio::dup2_stdin(&null), rustix::stdio::dup2_stdout(&null));
    }
    for number in listing::numbers("/proc/self/fd").filter(|&number| number > libc::STDERR_FILENO).collect::<Vec<_>>() {
        // SAFETY: the call takes no pointers. It fails for a number that is not open.
        if unsafe { libc::fcntl(number, libc::F_GETFD) } == 0 {
            // SAFETY: all that this process opens is closed at `exec`, so this one was inherited, and nothing here owns it.
            unsafe { libc::close(number) };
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
