//! Signal masks and actions, which the standard library does not offer.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::{null, null_mut};
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Set(libc::sigset_t);

impl Set {
    fn filled_by(fill: impl FnOnce(*mut libc::sigset_t) -> c_int) -> Self {
        let mut set = MaybeUninit::zeroed();
        fill(set.as_mut_ptr());
        // SAFETY: a zeroed set is an empty one.
        Self(unsafe { set.assume_init() })
    }

    pub fn all() -> Self {
        // SAFETY: `set` is valid for writing.
        Self::filled_by(|set| unsafe { libc::sigfillset(set) })
    }

    pub fn of(signals: &[c_int]) -> Self {
        // SAFETY: `set` is valid, and starts empty.
        Self::filled_by(|set| signals.iter().map(|&signal| unsafe { libc::sigaddset(set, signal) }).sum())
    }

    fn blocked() -> Self {
        // SAFETY: `set` is valid for writing.
        Self::filled_by(|set| unsafe { libc::sigprocmask(libc::SIG_BLOCK, null(), set) })
    }

    /// `how` is `SIG_BLOCK`, `SIG_UNBLOCK` or `SIG_SETMASK`.
    pub fn mask(&self, how: c_int) {
        // SAFETY: the set is valid.
        unsafe { libc::sigprocmask(how, &self.0, null_mut()) };
    }

    /// Takes one of these signals, which are blocked, if it comes in time.
    pub fn take(&self, timeout: Duration) -> Option<c_int> {
        self.take_with_sender(timeout).map(|(signal, _)| signal)
    }

    /// The same, with the id of the process that sent it, or 0.
    pub fn take_with_sender(&self, timeout: Duration) -> Option<(c_int, u32)> {
        let timeout = libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
        let mut details = MaybeUninit::<libc::siginfo_t>::zeroed();
        // SAFETY: the set and the timeout are valid, and `details` is valid for writing.
        let signal = unsafe { libc::sigtimedwait(&self.0, details.as_mut_ptr(), &timeout) };
        // SAFETY: it is all integers, and was zeroed.
        (signal > 0).then(|| (signal, unsafe { details.assume_init().si_pid() } as u32))
    }
}

/// Returns whether it was ignored before.
pub fn set_ignored(signal: c_int, is_ignored: bool) -> bool {
    // SAFETY: neither action runs any code.
    unsafe { libc::signal(signal, if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }) == libc::SIG_IGN }
}

pub fn send(process: u32, signal: c_int) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::kill(process as libc::pid_t, signal) };
}

/// Lets a signal's default action happen to this process. Returns if that was a stop, once it is continued.
pub fn suffer(signal: c_int) {
    set_ignored(signal, false);
    // SAFETY: the call takes no pointers. It is aimed at this thread, since another may be waiting to take such a signal.
    unsafe { libc::raise(signal) };
    Set::of(&[signal]).mask(libc::SIG_UNBLOCK);
    Set::of(&[signal]).mask(libc::SIG_BLOCK);
}

/// What this command was started with, and has to hand on although it or the standard library changes it.
#[derive(Clone, Copy)]
pub struct Inherited {
    mask: Set,
    ignored: [(c_int, bool); 2],
}

impl Inherited {
    /// Leaves `SIGCHLD` at its default, without which a child cannot be waited for.
    pub fn capture() -> Self {
        let ignored = [libc::SIGPIPE, libc::SIGCHLD].map(|signal| (signal, set_ignored(signal, false)));
        Self { mask: Set::blocked(), ignored }
    }

    pub fn restore_in(self, command: &mut Command) {
        let restore = move || {
            self.ignored.into_iter().for_each(|(signal, is_ignored)| _ = set_ignored(signal, is_ignored));
            self.mask.mask(libc::SIG_SETMASK);
            Ok(())
        };
        // SAFETY: `signal` and `sigprocmask` are async-signal-safe.
        unsafe { command.pre_exec(restore) };
    }
}
