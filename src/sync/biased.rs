//! A value that its own thread reaches with no read-modify-write, and that others can take away at a price.
//!
//! Rule 1 (one visitor): one thread is the owner, and calls [`Biased::visit`] and [`Biased::open`]. Every call but
//! `visit` and `is_open` is made under one lock that the user of this type keeps.

use super::{Acquire, AtomicU32, Relaxed, Release, Shared, heavy_fence, light_fence, yield_now};
use crossbeam_utils::Backoff;
use std::sync::Arc;

pub(crate) struct Biased<T> {
    is_open: AtomicU32,
    is_busy: AtomicU32,
    value: Shared<T>,
}

// SAFETY: rule 1 (one visitor). The value is reached by one thread at a time.
unsafe impl<T: Send> Sync for Biased<T> {}

impl<T> Biased<T> {
    /// It starts closed.
    pub(crate) fn new(value: T) -> Self {
        Self { is_open: AtomicU32::new(0), is_busy: AtomicU32::new(0), value: Shared::new(value) }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed) != 0
    }

    /// Runs `work` if the value is open.
    ///
    /// # Safety
    /// Rule 1 (one visitor). `work` neither unwinds nor comes back here.
    #[inline(always)]
    pub(crate) unsafe fn visit<R>(&self, work: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        self.is_busy.store(1, Relaxed);
        light_fence();
        // SAFETY: whoever closes it after this load sees that it is busy, and waits.
        let result = if self.is_open() { work(unsafe { &mut *self.value.get() }) } else { None };
        self.is_busy.store(0, Release);
        result
    }

    /// Opens the value, and runs `work` on it.
    ///
    /// # Safety
    /// Rule 1 (one visitor). `work` does not come back here.
    pub(crate) unsafe fn open<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        self.is_open.store(1, Relaxed);
        // SAFETY: the lock keeps the others out.
        work(unsafe { &mut *self.value.get() })
    }

    /// Closes each of `all`, and runs `work` on it once its owner has left.
    ///
    /// Returns false, without running `work`, if the kernel refuses the fence that shows whether an owner has left.
    /// Each owner then stops visiting soon, and only it may reach the value, through [`Self::close_own`].
    ///
    /// # Safety
    /// Rule 1 (one visitor).
    #[must_use]
    pub(crate) unsafe fn close(all: &[Arc<Self>], mut work: impl FnMut(&mut T)) -> bool {
        all.iter().for_each(|each| each.is_open.store(0, Relaxed));
        if !all.is_empty() && !heavy_fence() {
            return false;
        }
        for each in all {
            each.wait_for_owner();
            // SAFETY: the owner has left, and finds it closed until it holds the lock.
            work(unsafe { &mut *each.value.get() });
        }
        true
    }

    /// Closes the value on its owner's thread, which needs no fence, and runs `work` on it.
    ///
    /// # Safety
    /// Rule 1 (one visitor). `work` does not come back here.
    pub(crate) unsafe fn close_own(&self, work: impl FnOnce(&mut T)) {
        self.is_open.store(0, Relaxed);
        // SAFETY: the lock keeps the others out.
        work(unsafe { &mut *self.value.get() });
    }

    fn wait_for_owner(&self) {
        let backoff = Backoff::new();
        while self.is_busy.load(Acquire) != 0 {
            if cfg!(all(test, loom)) { yield_now() } else { backoff.snooze() }
        }
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        // SAFETY: `&mut self` shows that nobody else has it.
        unsafe { &mut *self.value.get() }
    }
}
