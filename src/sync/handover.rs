//! The ways in which one thread hands data to another without waiting. Statics need them too, and cannot hold loom's
//! atomics, so under loom this file is compiled for both kinds.

use super::{AtomicPtr, AtomicU32, Shared, const_fn};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// A small number. A thread that reads it sees all that its writer did before.
pub(crate) struct Status(AtomicU32);

impl Status {
    const_fn! {
        pub(crate) fn new() -> Self {
            Self(AtomicU32::new(0))
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> u32 {
        self.0.load(Acquire)
    }

    pub(crate) fn set(&self, value: u32) {
        self.0.store(value, Release);
    }

    /// False if it was not `old`.
    pub(crate) fn replace(&self, old: u32, new: u32) -> bool {
        self.0.compare_exchange(old, new, AcqRel, Relaxed).is_ok()
    }
}

/// A pointer. A thread that reads it sees what its writer has put behind it.
pub(crate) struct Published<T>(AtomicPtr<T>);

impl<T> Default for Published<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Published<T> {
    const_fn! {
        pub(crate) fn new() -> Self {
            Self(AtomicPtr::new(core::ptr::null_mut()))
        }
    }

    pub(crate) fn of(value: *mut T) -> Self {
        Self(AtomicPtr::new(value))
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> *mut T {
        self.0.load(Acquire)
    }

    pub(crate) fn set(&self, value: *mut T) {
        self.0.store(value, Release);
    }

    /// False if it was not `old`.
    pub(crate) fn replace(&self, old: *mut T, new: *mut T) -> bool {
        self.0.compare_exchange(old, new, Release, Relaxed).is_ok()
    }
}

/// A lock that nobody waits for: a thread that finds it held leaves the work to the holder.
pub(crate) struct TryLock<T> {
    is_held: Status,
    value: Shared<T>,
}

// SAFETY: the value is reached only by the thread that has set `is_held`.
unsafe impl<T> Sync for TryLock<T> where T: Send {}

impl<T> TryLock<T> {
    const_fn! {
        pub(crate) fn new(value: T) -> Self {
            Self { is_held: Status::new(), value: Shared::new(value) }
        }
    }

    /// `None` if it is held, even by this thread.
    #[inline]
    pub(crate) fn try_with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        if !self.is_held.replace(0, 1) {
            return None;
        }
        // SAFETY: this thread has set `is_held`.
        let result = work(unsafe { &mut *self.value.get() });
        self.is_held.set(0);
        Some(result)
    }

    /// Opens it in a forked child. `mend` is told whether a thread of the parent was changing the value.
    ///
    /// # Safety
    /// The caller is the only thread, and does not hold it.
    pub(crate) unsafe fn reopen(&self, mend: impl FnOnce(&mut T, bool)) {
        // SAFETY: the caller's promise.
        mend(unsafe { &mut *self.value.get() }, self.is_held.get() != 0);
        self.is_held.set(0);
    }
}
