//! The driver boundary. Every CUDA call of ours is made here, or through cudarc inside a [`Scope`].
//!
//! Rule 1 (in scope): while a `Scope` lives, the driver is loaded and has every function that we call, this process
//! is the one that loaded it, and it is not shutting down.

mod context;
mod driver;
mod fence;
mod memory;
mod scope;
mod wait;

#[cfg(native)]
mod foreign;
#[cfg(native)]
mod pinning;

pub use context::Context;
pub(crate) use driver::failed;
pub use fence::{Fence, Stream, stream_id};
pub(crate) use memory::{Allocation, VirtualMemory};
pub(crate) use scope::Guarded;
pub use scope::Scope;
pub(crate) use wait::wait_for_all_work;
