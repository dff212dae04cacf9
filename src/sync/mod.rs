//! Atomics, fences and the lock. Under `--cfg loom` the same names stand for loom's checked types.

mod biased;
mod lock;
pub(crate) mod mutex;
#[cfg_attr(all(test, loom), path = "model.rs")]
#[cfg_attr(not(all(test, loom)), path = "native.rs")]
mod primitives;
mod signal;

pub(crate) use biased::Biased;
pub(crate) use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
#[cfg(any(test, fuzzing))]
pub(crate) use lock::GUARDS;
pub(crate) use lock::{Guard, Lock};
pub use mutex::Mutex;
pub use primitives::keeping_errno;
pub(crate) use primitives::*;
pub(crate) use signal::Signal;

/// Atomics that loom does not see: counters that order nothing, and tables in zeroed mappings whose entries are
/// published by a lock or by the hand-over of a block.
pub(crate) mod plain {
    pub(crate) use core::sync::atomic::{
        AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize,
    };
}
