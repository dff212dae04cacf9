//! The primitives as they ship.

use core::ffi::c_long;
use core::sync::atomic::{Ordering::SeqCst, compiler_fence};
use core::time::Duration;

pub(crate) use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

/// How often a waiter polls a lock, with growing pauses, before it sleeps. That takes a few microseconds, and most
/// critical sections end sooner.
pub(super) const SPINS: u32 = 8;

/// Declares a constructor that is `const`, except under loom.
macro_rules! const_fn {
    ($(#[$meta:meta])* $vis:vis fn $($rest:tt)*) => { $(#[$meta])* $vis const fn $($rest)* };
}

/// `[value; count]` for values that are not `Copy`.
macro_rules! array_of {
    ($value:expr; $count:expr) => {
        [const { $value }; $count]
    };
}

/// Declares a thread-local value with a constant start.
macro_rules! per_thread {
    (static $name:ident: $type:ty = $value:expr;) => {
        std::thread_local!(static $name: $type = const { $value });
    };
}

pub(super) use std::thread::yield_now;
pub(crate) use {array_of, const_fn, per_thread};

pub(super) struct Shared<T>(core::cell::UnsafeCell<T>);

impl<T> Shared<T> {
    pub(super) const fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    pub(super) fn get(&self) -> *mut T {
        self.0.get()
    }
}

/// Makes `count` values of zeroed memory. They are valid as they are, so their pages stay untouched. Only loom needs `make`.
///
/// # Safety
/// `first` points to zeroed room for `count` values that nobody else uses yet, and zeros are what `make` returns.
pub(crate) unsafe fn adopt_zeroed<T>(_first: *mut T, _count: usize, _make: fn() -> T) {}

/// A word that threads can sleep on.
pub(crate) struct Futex {
    pub(crate) word: AtomicU32,
}

impl Futex {
    pub(crate) const fn new() -> Self {
        Self { word: AtomicU32::new(0) }
    }

    /// Sleeps while the word is `expected`. It may return early, so callers check again.
    pub(crate) fn wait(&self, expected: u32, timeout: Option<Duration>) {
        let timeout = timeout.map(|t| libc::timespec { tv_sec: t.as_secs() as _, tv_nsec: t.subsec_nanos().into() });
        self.call(libc::FUTEX_WAIT, expected, timeout.as_ref());
    }

    pub(crate) fn wake_one(&self) {
        self.call(libc::FUTEX_WAKE, 1, None);
    }

    fn call(&self, operation: i32, value: u32, timeout: Option<&libc::timespec>) {
        let timeout = timeout.map_or(core::ptr::null(), core::ptr::from_ref);
        let operation = operation | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: the kernel only reads the word and the timeout, and both outlive the call.
        keeping_errno(|| unsafe { libc::syscall(libc::SYS_futex, self.word.as_ptr(), operation, value, timeout) });
    }
}

/// Runs `call`, and returns its result with the `errno` that it left. The caller's `errno` is put back.
pub fn keeping_errno<T>(call: impl FnOnce() -> T) -> (T, i32) {
    // SAFETY: the call has no preconditions.
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: `errno` is this thread's own, and lives as long as the thread.
    let saved = unsafe { errno.read() };
    let result = call();
    // SAFETY: as above.
    (result, unsafe { errno.replace(saved) })
}

/// A number for this thread that is never 0, and is the same in a child that this thread forks.
pub(crate) fn current_thread() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// The free half of a fence pair: it acts as a full fence against [`heavy_fence`] only.
#[inline(always)]
pub(crate) fn light_fence() {
    compiler_fence(SeqCst);
}

/// Runs a full fence on every thread of the process. Returns false where the kernel refuses.
pub(crate) fn heavy_fence() -> bool {
    let membarrier = |command: libc::c_int| -> c_long {
        // SAFETY: the call takes no pointers.
        keeping_errno(|| unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) }).0
    };
    membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0
        || (membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) == 0
            && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0)
}
