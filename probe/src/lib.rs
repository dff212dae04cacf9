//! What `millpond run` puts in a watched process, and the layouts that this shares with the command.
//!
//! It is released in step with the command, and has no stable API.

// The layers, bottom up. Each imports only from those before it.
mod memory;

pub mod cpython;
pub mod mapped;
#[cfg(feature = "sampler")]
mod unwind;

pub mod board;

#[cfg(feature = "sampler")]
pub mod sampler;

/// For the build script of the command, which compiles this crate into a library.
pub const SOURCE_FOLDER: &str = env!("CARGO_MANIFEST_DIR");
