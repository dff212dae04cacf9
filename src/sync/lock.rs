//! A futex lock that never allocates and survives `fork`.
//!
//! Rule 1 (one guard): a guard exists only on the thread that took the lock, or on the thread that froze it, and
//! that thread holds one at a time. The heap never takes a lock that it already holds.

use super::{Acquire, Futex, Relaxed, Release, SPINS, Shared, const_fn, current_thread, plain};
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use crossbeam_utils::{Backoff, CachePadded};

const OPEN: u32 = 0;
const HELD: u32 = 1;
const WAITED_FOR: u32 = 2;

/// Padded, so that two locks never share a cache line.
pub(crate) struct Lock<T>(CachePadded<Inner<T>>);

#[repr(C)]
struct Inner<T> {
    state: Futex,
    /// The thread that holds the lock across a `fork`, or 0.
    frozen_by: plain::AtomicUsize,
    value: Shared<T>,
}

// SAFETY: rule 1 (one guard). The value is reached by one thread at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

#[cfg(any(test, fuzzing))]
std::thread_local! {
    /// How many guards this thread holds.
    pub(crate) static GUARDS: core::cell::Cell<usize> = const { core::cell::Cell::new(0) };
}

#[cfg(all(test, not(loom)))]
std::thread_local! {
    static TAKEN: core::cell::RefCell<Option<Vec<usize>>> = const { core::cell::RefCell::new(None) };
}

/// The address of each lock that this thread takes in `work`.
#[cfg(all(test, not(loom)))]
pub(crate) fn locks_taken_by(work: impl FnOnce()) -> Vec<usize> {
    TAKEN.set(Some(Vec::new()));
    work();
    TAKEN.take().unwrap_or_default()
}

impl<T> Lock<T> {
    const_fn! {
        pub(crate) fn new(value: T) -> Self {
            let frozen_by = plain::AtomicUsize::new(0);
            Self(CachePadded::new(Inner { state: Futex::new(), frozen_by, value: Shared::new(value) }))
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.guard(self.try_take() || self.wait())
    }

    /// `None` if it is held or frozen, even by this thread.
    #[inline]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.try_take().then(|| self.guard(true))
    }

    #[inline]
    fn guard(&self, taken: bool) -> Guard<'_, T> {
        #[cfg(any(test, fuzzing))]
        GUARDS.set(GUARDS.get() + 1);
        #[cfg(all(test, not(loom)))]
        TAKEN.with_borrow_mut(|taken| taken.iter_mut().for_each(|taken| taken.push(core::ptr::from_ref(self).addr())));
        Guard { lock: self, taken, value: PhantomData }
    }

    #[inline]
    fn try_take(&self) -> bool {
        self.0.state.word.compare_exchange(OPEN, HELD, Acquire, Relaxed).is_ok()
    }

    /// Returns false, at once, to the thread that froze the lock.
    #[cold]
    fn wait(&self) -> bool {
        if self.is_frozen_here() {
            return false;
        }
        let backoff = Backoff::new();
        for _ in core::iter::repeat_n((), SPINS as usize) {
            backoff.spin();
            if self.0.state.word.load(Relaxed) == OPEN && self.try_take() {
                return true;
            }
        }
        while self.0.state.word.swap(WAITED_FOR, Acquire) != OPEN {
            self.0.state.wait(WAITED_FOR, None);
        }
        true
    }

    #[inline]
    fn open(&self) {
        if self.0.state.word.swap(OPEN, Release) == WAITED_FOR {
            self.0.state.wake_one();
        }
    }

    /// Shuts other threads out until [`Self::thaw`]. This thread may still lock, as other libraries' `fork`
    /// handlers do when they allocate.
    pub(crate) fn freeze(&self) {
        self.lock().taken = false;
        self.0.frozen_by.store(current_thread(), Relaxed);
    }

    /// Ends a freeze.
    ///
    /// # Safety
    /// This thread froze the lock, and holds no guard of it.
    pub(crate) unsafe fn thaw(&self) {
        self.0.frozen_by.store(0, Relaxed);
        self.open();
    }

    pub(crate) fn is_frozen_here(&self) -> bool {
        self.0.frozen_by.load(Relaxed) == current_thread()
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
        unsafe { &*self.lock.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: rule 1 (one guard).
        unsafe { &mut *self.lock.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        #[cfg(any(test, fuzzing))]
        GUARDS.set(GUARDS.get() - 1);
        if self.taken {
            self.lock.open();
        }
    }
}
