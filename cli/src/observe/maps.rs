//! A process's mappings.

use procfs::FromBufRead;
use procfs::process::{MemoryMap, MemoryMaps};

/// `file` is `maps`, `smaps` or `smaps_rollup`. A path that is not UTF-8 spoils only its own name.
pub fn read(id: i32, file: &str) -> Option<Vec<MemoryMap>> {
    let bytes = std::fs::read(format!("/proc/{id}/{file}")).ok()?;
    Some(MemoryMaps::from_buf_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()?.0)
}

/// In bytes.
pub fn field(map: &MemoryMap, name: &str) -> Option<u64> {
    map.extension.map.get(name).copied()
}
