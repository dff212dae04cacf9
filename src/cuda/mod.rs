//! The driver boundary. Every CUDA call of ours is made here, or through cudarc inside a [`Scope`].
//!
//! Rule 1 (in scope): while a `Scope` lives, the driver is loaded and has every function that we call, this process
//! is the one that loaded it, and it is not shutting down.

mod context;
mod driver;
mod fence;
mod horizon;
mod scope;

pub(crate) use context::{Context, Granule};
pub(crate) use driver::failed;
pub(crate) use fence::{Fence, Stream, stream_id};
pub(crate) use horizon::Horizon;
pub(crate) use scope::{Guarded, Scope};
