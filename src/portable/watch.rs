//! `millpond run` is for Linux, so nothing watches a process on other systems.

/// The kind of a pool's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    HostPool,
    #[cfg(feature = "cuda")]
    DevicePool,
}

/// On Linux, labels this moment in the report of `millpond run`. On this system it does nothing.
pub fn mark(_label: &str) {}
