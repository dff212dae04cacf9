//! Listing folders whose entries come and go, as in `/proc`. What cannot be read is left out.

use std::fs::{self, DirEntry};
use std::path::Path;

pub fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// The names that are numbers, as those of processes and descriptors are.
pub fn numbers(folder: &str) -> impl Iterator<Item = i32> {
    entries(folder).filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}
