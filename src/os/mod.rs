//! Every system call, apart from the two that `sync` is made of. Nothing here changes the caller's `errno`. Nothing
//! that the heap uses allocates or is a cancellation point.

pub(crate) mod board;
pub(crate) mod descriptor;
#[cfg(any(test, fuzzing))]
pub(crate) mod faults;
pub(crate) mod memfd;
pub(crate) mod memory;
pub(crate) mod process;
mod report;
pub(crate) mod socket;
mod span;
mod table;
pub(crate) mod thread;
mod trials;

pub(crate) use descriptor::{Descriptor, Generation};
pub use report::fatal;
pub(crate) use report::report;
pub(crate) use span::Span;
pub(crate) use table::Table;

use crate::sync::keeping_errno;

/// An error number from the kernel.
pub(crate) type Errno = i32;

/// Makes a call that returns -1 on failure.
fn checked(call: impl FnOnce() -> isize) -> Result<usize, Errno> {
    #[cfg(any(test, fuzzing))]
    faults::next()?;
    match keeping_errno(call) {
        (-1, errno) => Err(errno),
        (value, _) => Ok(value as usize),
    }
}

/// The same, again after each signal.
fn restarting(mut call: impl FnMut() -> isize) -> Result<usize, Errno> {
    loop {
        match checked(&mut call) {
            Err(libc::EINTR) => {}
            result => return result,
        }
    }
}

fn clock_ns(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    keeping_errno(|| unsafe { libc::clock_gettime(clock, &mut time) });
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Milliseconds on a cheap, monotonic clock that moves in steps of a few.
pub fn now_ms() -> u64 {
    clock_ns(libc::CLOCK_MONOTONIC_COARSE) / 1_000_000
}

/// The processor time that this thread has used, in nanoseconds.
pub(crate) fn thread_time_ns() -> u64 {
    clock_ns(libc::CLOCK_THREAD_CPUTIME_ID)
}
