//! A fast and lean memory allocator for data pipelines, and buffer pools for their loaders. Each works without the other.
//!
//! # The allocator
//!
//! Make [`Millpond`] the global allocator. It reuses freed pages before it asks for new ones, whichever thread or size
//! freed them, and gives them back to the system when nobody has needed them for a second.
//!
//! ```
//! #[global_allocator]
//! static ALLOCATOR: millpond::Millpond = millpond::Millpond;
//!
//! let rows = vec![1u8; 8 << 20];
//! println!("{}", millpond::stats());
//! # drop(rows);
//! ```
//!
//! [`stats`] says how many bytes are live, cached, stranded and idle, and [`trim`] gives the free ones back at once.
//! [`set_memory_limit`] and [`spill_to`] let a job outgrow its memory, and [`Prometheus`] formats the figures for a
//! dashboard.
//!
//! # Buffer pools
//!
//! A [`Pool`] hands out zeroed [`Buffer`]s of any size within a budget. A loader that runs ahead of its consumer waits
//! until a buffer comes back, so it needs no other back-pressure.
//!
//! ```
//! let pool = millpond::Pool::builder().budget(64 << 20).host()?;
//! let (sender, batches) = std::sync::mpsc::channel();
//! std::thread::spawn(move || {
//!     for number in 0..10 {
//!         let mut batch = pool.take(24 << 20).unwrap(); // waits while two batches are out
//!         batch.fill(number);
//!         sender.send(batch).unwrap();
//!     }
//! });
//! for (number, batch) in (0..).zip(batches) {
//!     assert_eq!(batch[0], number);
//! } // each batch goes back to the pool here
//! # Ok::<(), millpond::Error>(())
//! ```
//!
//! The last call of the [`Builder`] chooses the memory: [`host`](Builder::host) for this process,
//! [`shared`](Builder::shared) for worker processes, which pass buffers on with [`Buffer::send`], and with the feature
//! `cuda` pinned or GPU memory. [`Pool::take_async`] waits on any async runtime, and [`Buffer::freeze`] makes a buffer
//! that many can read.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `bytes` | `BufMut` and `Buf` for buffers, and their conversion to `Bytes` without a copy |
//! | `arrow` | Their conversion to Arrow's `Buffer` without a copy |
//! | `bytemuck`, `ndarray` | Views of a buffer as numbers, and as an array |
//! | `allocator-api2` | A host pool as the allocator of collections |
//! | `cuda` | Pinned and device pools, for cudarc's copies and launches. It builds without a CUDA toolkit. |
//! | `serde` | Serialisation of [`Stats`] and [`PoolStats`] |
//!
//! # Platforms
//!
//! The heap, and shared and CUDA pools, are for Linux on x86-64 and aarch64. Elsewhere the crate still builds: `Millpond`
//! is then the system's allocator, and the only pools are host pools.
//!
//! # Finding out why memory grows
//!
//! The command `millpond run -- PROGRAM` runs any program, says why its memory grows and names the line. [`mark`] labels
//! its timeline. The manual for the command, the Python package and this crate is the folder `docs` of the source.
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

/// Runs the README's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

/// Runs the walk-through of the pools' manual as a test. Its other examples are fragments.
#[cfg(all(doctest, native))]
#[doc = include_str!("../docs/pools.md")]
struct PoolsManual;

/// For the build script of the `millpond` command, which compiles this crate into a library. Not part of its API.
#[doc(hidden)]
pub const __SOURCE_FOLDER: &str = env!("CARGO_MANIFEST_DIR");

#[doc(hidden)]
#[cfg(all(native, not(all(test, loom))))]
#[path = "private.rs"]
pub mod __private;
