#![doc = include_str!("../README.md")]
// The models leave out the process's one heap, and with it the callers of much else.
#![cfg_attr(all(test, loom), allow(dead_code, unused_imports))]

#[cfg(not(any(unix, windows)))]
compile_error!("millpond needs threads and virtual memory: it supports Unix and Windows");

// The layers, bottom up. Each imports only from those before it. `build.rs` says which systems are native.
#[cfg_attr(not(native), path = "portable/sync.rs")]
mod sync;

#[cfg_attr(not(native), path = "portable/os/mod.rs")]
mod os;

#[cfg_attr(not(native), path = "portable/settings.rs")]
mod settings;

#[cfg(native)]
mod limit;

// Host pools need only a part of it.
#[cfg_attr(not(native), allow(dead_code, unused_imports))]
mod space;

mod metrics;

mod prometheus;

#[cfg_attr(not(native), path = "portable/watch.rs")]
mod watch;

#[cfg_attr(not(native), path = "portable/sampling.rs")]
mod sampling;

#[cfg_attr(not(native), path = "portable/heap.rs")]
mod heap;

mod error;

#[cfg(feature = "cuda")]
mod cuda;

mod pool;

pub use error::{Error, ErrorKind};

#[cfg(all(native, not(all(test, loom))))]
pub use heap::process::{Millpond, set_memory_limit, spill_to, stats, trim};
#[cfg(not(native))]
pub use heap::{Millpond, set_memory_limit, spill_to, stats, trim};
pub use metrics::{Budget, ClassStats, PoolStats, Stats, Usage};
pub use pool::{Buffer, Builder, Frozen, Host, Memory, Pool, Row, Token};
#[cfg(feature = "cuda")]
pub use pool::{Device, DeviceBuffer};
pub use prometheus::Prometheus;
pub use watch::mark;

/// For the build script of the `millpond` command, which compiles this crate into a library. Not part of its API.
#[doc(hidden)]
pub const __SOURCE_FOLDER: &str = env!("CARGO_MANIFEST_DIR");

/// For `libmillpond.so`, the `millpond` command and the wheel, which are released in step with this crate. Not part of its API.
#[doc(hidden)]
#[cfg(all(native, not(all(test, loom))))]
pub mod __private {
    pub use crate::heap::process::*;
    pub use crate::limit::{JobBoard, JobSample};
    pub use crate::os::{fatal, memory::page_size, now_ms, stack::run_on_stack};
    /// What the wheel needs to lend pools' memory to other libraries.
    #[cfg(feature = "cuda")]
    pub mod lending {
        pub use crate::cuda::{Context, Fence, Scope, Stream, stream_id};
        pub use crate::os::thread::{set_name as set_thread_name, spawn as spawn_thread};
        pub use crate::os::{Generation, process::on_fork};
        pub use crate::pool::raw::{
            DeviceTuning, DeviceWork, PER_THREAD, Pinner, Quota, RawBlock, RawDevice, Unfinished,
        };
        pub use crate::pool::raw::{add_stats, error, pinned_in_place, take_polled};
        pub use crate::sync::Mutex;
    }
    pub use crate::settings::{SETTINGS, SIZE_FORMS, WATCHER, is_mistaken, load_settings, parse_size};
    pub use crate::space::GRANULE;
    pub use crate::space::classes::{MAX_MEDIUM, MIN_ALIGN, index_for};
    pub use crate::sync::keeping_errno;
    #[cfg(fuzzing)]
    pub use crate::{heap::tests::fuzz::fuzz_heap, pool::tests::fuzz::fuzz_pool};
    pub use crate::{sampling::*, watch::*};
}
