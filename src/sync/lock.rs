//! A futex lock that never allocates and survives `fork`.
//!
//! Rule 1 (one guard): a guard exists only on the thread that took the lock, or on the thread that froze it, and
//! that thread holds one at a time. The heap never takes a lock that it already holds.

use super::{Acquire, Futex, Relaxed, Release, SPINS, Shared, const_fn, current_thread, plain};
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};

const OPEN: u32 = 0;
const HELD: u32 = 1;
const WAITED_FOR: u32 = 2;

/// Aligned so that two locks never share a pair of cache lines.
#[repr(C, align(128))]
pub(crate) struct Lock<T> {
    state: Futex,
    /// The thread that holds the lock across a `fork`, or 0.
    frozen_by: plain::AtomicUsize,
    value: Shared<T>,
}

// SAFETY: rule 1 (one guard). The value is reached by one thread at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    const_fn! {
        pub(crate) fn new(value: T) -> Self {
            Self { state: Futex::new(), frozen_by: plain::AtomicUsize::new(0), value: Shared::new(value) }
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        let taken = self.try_take() || self.wait();
        Guard { lock: self, taken, value: PhantomData }
    }

    /// `None` if it is held or frozen, even by this thread.
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.try_take().then(|| Guard { lock: self, taken: true, value: PhantomData })
    }

    fn try_take(&self) -> bool {
        self.state.word.compare_exchange(OPEN, HELD, Acquire, Relaxed).is_ok()
    }

    /// Returns false, at once, to the thread that froze the lock.
    #[cold]
    fn wait(&self) -> bool {
        if self.is_frozen_here() {
            return false;
        }
        for _ in core::iter::repeat_n((), SPINS as usize) {
            core::hint::spin_loop();
            if self.state.word.load(Relaxed) == OPEN && self.try_take() {
                return true;
            }
        }
        while self.state.word.swap(WAITED_FOR, Acquire) != OPEN {
            self.state.wait(WAITED_FOR, None);
        }
        true
    }

    fn open(&self) {
        if self.state.word.swap(OPEN, Release) == WAITED_FOR {
            self.state.wake_one();
        }
    }

    /// Shuts other threads out until [`Self::thaw`]. This thread may still lock, as other libraries' `fork`
    /// handlers do when they allocate.
    pub(crate) fn freeze(&self) {
        core::mem::forget(self.lock());
        self.frozen_by.store(current_thread(), Relaxed);
    }

    /// Ends this thread's freeze. It must hold no guard.
    pub(crate) fn thaw(&self) {
        self.frozen_by.store(0, Relaxed);
        self.open();
    }

    pub(crate) fn is_frozen_here(&self) -> bool {
        self.frozen_by.load(Relaxed) == current_thread()
    }
}

pub(crate) struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// False inside a freeze, which outlasts the guard.
    taken: bool,
    value: PhantomData<*mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: rule 1 (one guard).
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: rule 1 (one guard).
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.taken {
            self.lock.open();
        }
    }
}
