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

#[cfg(native)]
mod layout;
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

#[doc(hidden)]
#[cfg(all(native, not(all(test, loom))))]
#[path = "private.rs"]
pub mod __private;
