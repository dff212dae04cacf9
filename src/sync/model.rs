//! The primitives of `native.rs`, on loom's types.

use super::plain;
use core::sync::atomic::Ordering::{AcqRel, Relaxed};
use core::time::Duration;
use loom::sync::{Condvar, Mutex};

pub(crate) use loom::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

pub(super) const SPINS: u32 = 0;

macro_rules! const_fn {
    ($($item:tt)*) => { $($item)* };
}

macro_rules! array_of {
    ($value:expr; $count:expr) => {
        core::array::from_fn::<_, { $count }, _>(|_| $value)
    };
}

macro_rules! per_thread {
    (static $name:ident: $type:ty = $value:expr;) => {
        loom::thread_local!(static $name: $type = $value);
    };
}

pub(super) use loom::thread::yield_now;
pub(crate) use {array_of, const_fn, per_thread};

pub(super) struct Shared<T>(loom::cell::UnsafeCell<T>);

impl<T> Shared<T> {
    pub(super) fn new(value: T) -> Self {
        Self(loom::cell::UnsafeCell::new(value))
    }

    pub(super) fn get(&self) -> *mut T {
        self.0.with_mut(|value| value)
    }
}

/// # Safety
/// `first` points to room for `count` values that nobody else uses yet.
pub(crate) unsafe fn adopt_zeroed<T>(first: *mut T, count: usize, make: fn() -> T) {
    for index in 0..count {
        // SAFETY: the caller's promise.
        unsafe { first.add(index).write(make()) };
    }
}

/// A lost wake-up leaves a thread on the condition variable, which loom reports as a deadlock.
pub(crate) struct Futex {
    pub(crate) word: AtomicU32,
    queue: Mutex<()>,
    woken: Condvar,
}

impl Futex {
    pub(crate) fn new() -> Self {
        // Making the fences orders their maker before every later user. So a model's first lock does it, not its first fence.
        let _: &Fences = &FENCES;
        Self { word: AtomicU32::new(0), queue: Mutex::new(()), woken: Condvar::new() }
    }

    pub(crate) fn wait(&self, expected: u32, timeout: Option<Duration>) {
        let queue = self.queue.lock().unwrap();
        // A read-modify-write sees the newest value, as the kernel does.
        if timeout.is_none() && self.word.fetch_add(0, Relaxed) == expected {
            drop(self.woken.wait(queue));
        }
    }

    pub(crate) fn wake_one(&self) {
        let _queue = self.queue.lock().unwrap();
        self.woken.notify_one();
    }
}

/// The models do not look at `errno` afterwards.
pub fn keeping_errno<T>(call: impl FnOnce() -> T) -> (T, i32) {
    (call(), std::io::Error::last_os_error().raw_os_error().unwrap())
}

/// The models do not fork, so no thread needs telling apart.
pub(crate) fn current_thread() -> usize {
    1
}

#[derive(Default)]
struct Fences {
    /// A word for each thread, on which its light fences meet every heavy one.
    words: [AtomicU32; loom::MAX_THREADS],
    threads: plain::AtomicUsize,
}

loom::lazy_static! {
    static ref FENCES: Fences = Fences::default();
}

loom::thread_local! {
    static THREAD: usize = FENCES.threads.fetch_add(1, Relaxed);
}

/// Orders this thread against a heavy fence, and not against another thread's light one.
pub(crate) fn light_fence() {
    THREAD.with(|&thread| FENCES.words[thread].fetch_add(1, AcqRel));
}

pub(crate) fn heavy_fence() -> bool {
    FENCES.words.iter().for_each(|fence| _ = fence.fetch_add(1, AcqRel));
    true
}
