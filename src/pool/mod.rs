//! Buffer pools over host, shared, pinned and device memory.
//!
//! Rule 1 (one holder): a span that the engine has handed out is committed, and is reached only through its block
//! until that is given back. Every byte of host memory in a pool is initialised: pages arrive zeroed, and are written
//! only as `u8` or as plain data.
//!
//! Rule 2 (the engine outlives its blocks): an engine keeps itself, and its source's mappings, until it is closed and
//! no block is out.
//!
//! Rule 3 (free pages): a span that is given to a source to commit, move or release lies in one of that source's
//! regions, is whole pages, and overlaps no block that is out.

// The layers, bottom up. Each imports only from those before it.
mod own_threads;
mod setup;
mod token;

mod source;

mod stock;

mod engine;

#[cfg(native)]
mod remote;

mod block;

mod request;

mod buffer;

mod handle;

#[cfg(feature = "cuda")]
mod gpu;

#[cfg_attr(not(native), path = "../portable/kinds.rs")]
mod kinds;

mod builder;
mod sharing;

#[cfg(all(native, feature = "cuda"))]
pub(crate) mod raw;

#[cfg(all(native, any(test, fuzzing)))]
pub(crate) mod tests;

pub use buffer::{Buffer, Frozen, Row};
pub use builder::Builder;
#[cfg(feature = "cuda")]
pub use gpu::{Device, DeviceBuffer};
pub use handle::{Host, Memory, Pool};
pub use token::Token;
