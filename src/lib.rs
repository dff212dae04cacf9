#![doc = include_str!("../README.md")]
// The models leave out the process's one heap, and with it the callers of much else.
#![cfg_attr(all(test, loom), allow(dead_code, unused_imports))]

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("millpond supports Linux on x86-64 and aarch64");

// The layers, bottom up. Each imports only from those before it.
mod sync;

mod os;

mod settings;

mod space;

mod metrics;

mod prometheus;

mod watch;

mod sampling;

mod heap;

mod error;

#[cfg(feature = "cuda")]
mod cuda;

mod pool;

pub use error::{Error, ErrorKind};

#[cfg(not(all(test, loom)))]
pub use heap::process::{Millpond, stats, trim};
pub use metrics::{Budget, ClassStats, PoolStats, Stats, Usage};
pub use pool::{Buffer, Builder, Frozen, Host, Memory, Pool, Row, Token};
#[cfg(feature = "cuda")]
pub use pool::{Device, DeviceBuffer};
pub use prometheus::Prometheus;
pub use watch::mark;

/// For `libmillpond.so`, the `millpond` command and the wheel, which are released in step with this crate. Not part of its API.
#[doc(hidden)]
#[cfg(not(all(test, loom)))]
pub mod __private {
    pub use crate::heap::process::{
        Slot, alloc, alloc_cached, alloc_slow, alloc_zeroed, free_cached, free_slow, is_cut_to_size, owns, realloc,
        register_fork_handlers, trim_with, usable_size,
    };
    pub use crate::os::{fatal, memory::page_size, now_ms};
    #[cfg(feature = "cuda")]
    pub use crate::pool::foreign;
    pub use crate::settings::{SETTINGS, WATCHER, is_mistaken};
    pub use crate::space::GRANULE;
    pub use crate::space::classes::{MAX_MEDIUM, MIN_ALIGN, index_for};
    pub use crate::sync::keeping_errno;
    #[cfg(fuzzing)]
    pub use crate::{heap::tests::fuzz::fuzz_heap, pool::tests::fuzz::fuzz_pool};
    pub use crate::{sampling::*, watch::*};
}
