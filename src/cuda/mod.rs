//! The driver boundary. Every CUDA call of ours is made here, or through cudarc inside a [`Scope`].
//!
//! Rule 1 (in scope): while a `Scope` lives, the driver is loaded and has every function that we call, this process
//! is the one that loaded it, and it is not shutting down.

mod all_devices;
mod context;
mod driver;
mod fence;
mod memory;
mod scope;
mod wait;

pub(crate) use all_devices::AllDevicesFence;
pub use all_devices::{begin_capture, end_capture};
pub(crate) use context::Context;
pub(crate) use driver::failed;
pub(crate) use fence::{Fence, Stream, stream_id};
pub(crate) use memory::{Allocation, VirtualMemory};
pub(crate) use scope::{Guarded, Scope};
pub(crate) use wait::wait_for_all_work;
