//! File descriptors that a forked child does not inherit, and the count of forks.
//!
//! One end of a socket learns of the other's death when its last copy is closed, so no child may keep a copy.

use super::{Errno, Table, checked};
use crate::sync::{Lock, Relaxed, plain::AtomicU32};
use std::os::fd::RawFd;

#[cfg(not(all(test, loom)))]
static OPEN: Lock<Table<RawFd>> = Lock::new(Table::new());
#[cfg(all(test, loom))]
static OPEN: std::sync::LazyLock<Lock<Table<RawFd>>> = std::sync::LazyLock::new(|| Lock::new(Table::new()));
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells a process from the ones that it was forked from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Generation(pub(crate) u32);

impl Generation {
    /// This process's.
    #[inline]
    pub fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }

    /// False in a child that was forked since.
    #[inline]
    pub fn is_current(self) -> bool {
        self == Self::current()
    }
}

pub(crate) struct Descriptor {
    pub(super) number: RawFd,
    generation: Generation,
}

impl Descriptor {
    /// Takes over what `open` returns. No thread forks meanwhile, so it must not block.
    pub(super) fn open<const N: usize>(open: impl FnOnce() -> Result<[RawFd; N], Errno>) -> Result<[Self; N], Errno> {
        let mut listed = OPEN.lock();
        let total = listed.len() + N;
        listed.reserve(total).then_some(()).ok_or(libc::ENOMEM)?;
        let numbers = open()?;
        listed.extend(numbers.into_iter());
        Ok(numbers.map(|number| Self { number, generation: Generation::current() }))
    }

    /// The same, for a call that returns one descriptor or -1.
    pub(super) fn from_call(call: impl FnOnce() -> RawFd) -> Result<Self, Errno> {
        Self::open(|| checked(|| call() as isize).map(|number| [number as RawFd])).map(|[descriptor]| descriptor)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.generation.is_current() {
            let mut listed = OPEN.lock();
            let found = listed.iter().position(|&number| number == self.number);
            if let Some(index) = found {
                // SAFETY: a listed descriptor is open, and ours.
                unsafe { close(listed.swap_remove(index)) };
            }
        }
    }
}

/// # Safety
/// The caller owns `number`, and does not use it again.
pub(super) unsafe fn close(number: RawFd) {
    // SAFETY: the caller's promise.
    crate::sync::keeping_errno(|| unsafe { libc::syscall(libc::SYS_close, number) });
}

/// Registers the `fork` handlers that close descriptors and count generations. It is called once.
pub(crate) fn watch_forks() {
    // SAFETY: the last two undo the first.
    if !unsafe { super::process::on_fork_unchecked(before_fork, in_parent, in_child) } {
        super::fatal(format_args!("no memory to register the fork handlers"));
    }
}

extern "C" fn before_fork() {
    OPEN.freeze();
}

/// # Safety
/// This thread has called [`before_fork`].
unsafe extern "C" fn in_parent() {
    // SAFETY: the caller's promise.
    unsafe { OPEN.thaw() };
}

/// # Safety
/// This thread is the copy of one that has called [`before_fork`].
unsafe extern "C" fn in_child() {
    // SAFETY: the caller's promise.
    unsafe { OPEN.thaw() };
    FORKS.fetch_add(1, Relaxed);
    crate::sync::mutex::stop_parking();
    let mut listed = OPEN.lock();
    while let Some(number) = listed.pop() {
        // SAFETY: a listed descriptor is open, and its owner belongs to an earlier generation now.
        unsafe { close(number) };
    }
}
