//! Atomics, fences and the lock. Under `--cfg loom` the same names stand for loom's checked types.

mod biased;
mod handover;
mod lock;
pub(crate) mod mutex;
#[cfg_attr(all(test, loom), path = "model.rs")]
#[cfg_attr(not(all(test, loom)), path = "native.rs")]
mod primitives;
mod signal;

pub(crate) use biased::Biased;
pub(crate) use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
pub(crate) use handover::{Published, Status, TryLock};
#[cfg(any(test, fuzzing))]
pub(crate) use lock::GUARDS;
#[cfg(all(test, not(loom)))]
pub(crate) use lock::locks_taken_by;
pub(crate) use lock::{Guard, Lock};
pub use mutex::Mutex;
pub use primitives::keeping_errno;
pub(crate) use primitives::*;
pub(crate) use signal::Signal;

/// What loom does not see. The atomics are only ever used with `Relaxed`, which `tests/orderings.rs` checks: they are counters,
/// or tables whose entries are published by a lock or by the hand-over of a block. The other types are for statics.
pub(crate) mod plain {
    pub(crate) use core::sync::atomic::{
        AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize,
    };

    #[cfg(all(test, loom))]
    pub(crate) use super::unchecked::{Published, Status, TryLock};
    #[cfg(not(all(test, loom)))]
    pub(crate) use super::{Published, Status, TryLock};
}

#[cfg(all(test, loom))]
#[path = "."]
#[allow(clippy::duplicate_mod, dead_code, unused_imports, unused_macros)]
mod unchecked {
    mod handover;
    mod native;

    pub(crate) use handover::{Published, Status, TryLock};
    use native::{AtomicPtr, AtomicU32, Shared, const_fn};
}

#[cfg(all(test, loom))]
mod models;
