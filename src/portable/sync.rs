//! The part of `sync` that the pools use, on the standard library alone.

#[path = "../sync/biased.rs"]
mod biased;
#[path = "../sync/handover.rs"]
#[allow(dead_code)]
mod handover;
#[path = "../sync/mutex.rs"]
pub(crate) mod mutex;
#[path = "../sync/signal.rs"]
mod signal;

pub(crate) use biased::Biased;
pub(crate) use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
pub(crate) use mutex::Mutex;
pub(crate) use signal::Signal;

use core::sync::atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst, fence};
use core::time::Duration;
use std::sync::{Condvar, PoisonError};
use std::thread::yield_now;

pub(crate) mod plain {
    pub(crate) use super::handover::Published;
    pub(crate) use core::sync::atomic::*;
}

macro_rules! const_fn {
    ($vis:vis fn $($rest:tt)*) => { $vis const fn $($rest)* };
}
use const_fn;

type Shared<T> = core::cell::UnsafeCell<T>;

/// Declares a thread-local value with a constant start.
macro_rules! per_thread {
    (static $name:ident: $type:ty = $value:expr;) => {
        std::thread_local!(static $name: $type = const { $value });
    };
}
pub(crate) use per_thread;

/// A word that threads can sleep on. It is not `parking_lot`'s, whose table of sleepers does not survive `fork`.
struct Futex {
    word: AtomicU32,
    sleepers: std::sync::Mutex<()>,
    woken: Condvar,
}

impl Futex {
    const fn new() -> Self {
        Self { word: AtomicU32::new(0), sleepers: std::sync::Mutex::new(()), woken: Condvar::new() }
    }

    /// Sleeps while the word is `expected`. It may return early, so callers check again.
    fn wait(&self, expected: u32, timeout: Option<Duration>) {
        let sleepers = self.sleepers.lock().unwrap_or_else(PoisonError::into_inner);
        match timeout {
            _ if self.word.load(Relaxed) != expected => {}
            Some(timeout) => drop(self.woken.wait_timeout(sleepers, timeout)),
            None => drop(self.woken.wait(sleepers)),
        }
    }

    fn wake_one(&self) {
        drop(self.sleepers.lock());
        self.woken.notify_one();
    }
}

/// No call fences every thread, so both halves of the pair are full fences.
#[inline(always)]
fn light_fence() {
    fence(SeqCst);
}

pub(crate) fn heavy_fence() -> bool {
    fence(SeqCst);
    true
}
