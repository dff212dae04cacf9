//! The part of `os` that the pools use, on POSIX or on Windows.

#[path = "../../os/span.rs"]
mod span;
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(windows), path = "posix.rs")]
mod system;
pub(crate) mod thread;

pub(crate) use span::Span;
pub(crate) use system::watch_forks;

use crate::sync::{Relaxed, plain::AtomicU32};
use core::fmt::Arguments;
use core::ops::{Deref, DerefMut};

/// An error number of the system.
pub(crate) type Errno = i32;

pub(crate) mod memory {
    pub(crate) use super::system::{commit, decommit, page_size, reserve, unmap};

    /// The unit in which a pool keeps the age of its pages.
    pub(crate) const HUGE_PAGE: usize = 2 << 20;
}

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells a process from the ones that it was forked from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Generation(pub(crate) u32);

impl Generation {
    #[inline]
    pub(crate) fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self == Self::current()
    }
}

/// Ends the process.
#[cold]
pub(crate) fn fatal(message: Arguments<'_>) -> ! {
    eprintln!("millpond: {message}");
    std::process::abort()
}

/// A growable array. No heap is built on it here, so it may allocate.
pub(crate) struct Table<T>(Vec<T>);

impl<T> Table<T> {
    pub(crate) const fn new() -> Self {
        Self(Vec::new())
    }

    pub(crate) fn footprint(&self) -> usize {
        self.0.capacity() * size_of::<T>()
    }

    /// Makes room for `total` items.
    #[must_use]
    pub(crate) fn reserve(&mut self, total: usize) -> bool {
        self.0.try_reserve(total.saturating_sub(self.0.len())).is_ok()
    }
}

impl<T> Deref for Table<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T> DerefMut for Table<T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}
