//! Every system call, apart from the two that `sync` is made of. Nothing here changes the caller's `errno`. Nothing
//! that the heap uses allocates or is a cancellation point.

pub(crate) mod backing;
pub(crate) mod board;
pub(crate) mod descriptor;
#[cfg(any(test, fuzzing))]
pub(crate) mod faults;
pub(crate) mod imports;
pub(crate) mod memfd;
pub(crate) mod memory;
pub(crate) mod process;
pub(crate) mod raw;
mod report;
pub(crate) mod schedule;
pub(crate) mod socket;
mod span;
pub(crate) mod spill;
pub(crate) mod stack;
mod table;
pub(crate) mod thread;
mod trials;

pub(crate) use descriptor::Descriptor;
pub use descriptor::Generation;
pub use report::fatal;
pub(crate) use report::report;
pub(crate) use span::Span;
pub(crate) use table::{Mapping, Table};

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

/// Fills as much of `text` as it can from the start of a small file.
fn read_start(path: &core::ffi::CStr, text: &mut [u8]) {
    // SAFETY: `path` is a C string.
    let open = || unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), libc::O_CLOEXEC) } as isize;
    let Ok(file) = checked(open) else { return };
    // SAFETY: `text` is valid for writing its length.
    let _ = checked(|| unsafe { libc::syscall(libc::SYS_read, file, text.as_mut_ptr(), text.len()) } as isize);
    // SAFETY: the descriptor is ours.
    keeping_errno(|| unsafe { libc::syscall(libc::SYS_close, file) });
}

pub(crate) fn exists(path: &core::ffi::CStr) -> bool {
    raw::open_at(libc::AT_FDCWD, path, libc::O_PATH).is_ok()
}

fn clock_ns(clock: libc::clockid_t) -> u64 {
    #[cfg(any(test, fuzzing))]
    faults::check_locks();
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    keeping_errno(|| unsafe { libc::clock_gettime(clock, &mut time) });
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Milliseconds on a cheap, monotonic clock that moves in steps of a few.
pub fn now_ms() -> u64 {
    clock_ns(libc::CLOCK_MONOTONIC_COARSE) / 1_000_000
}

/// Nanoseconds on the exact monotonic clock.
pub(crate) fn now_ns() -> u64 {
    clock_ns(libc::CLOCK_MONOTONIC)
}

/// The processor time that this thread has used, in nanoseconds.
pub(crate) fn thread_time_ns() -> u64 {
    clock_ns(libc::CLOCK_THREAD_CPUTIME_ID)
}
