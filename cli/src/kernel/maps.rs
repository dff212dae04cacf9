//! A process's mappings. A framework has thousands, so only the lines that matter are parsed.

use procfs::FromBufRead;
use procfs::process::{MemoryMap, MemoryMaps};

/// The fields that are read from `smaps` and `smaps_rollup`.
const FIELDS: [&str; 6] = ["VmFlags:", "Rss:", "Pss", "Anonymous:", "Private_Dirty:", "SwapPss:"];

/// A path that is not UTF-8 spoils only its own name.
fn read(id: i32, file: &str, is_wanted: impl Fn(&&str) -> bool) -> Option<Vec<MemoryMap>> {
    let bytes = std::fs::read(format!("/proc/{id}/{file}")).ok()?;
    let text: String = String::from_utf8_lossy(&bytes).split_inclusive('\n').filter(is_wanted).collect();
    Some(MemoryMaps::from_buf_read(text.as_bytes()).ok()?.0)
}

/// The mappings whose permissions, as in `r-xp`, have `letter`.
pub fn with_permission(id: i32, letter: char) -> Vec<MemoryMap> {
    read(id, "maps", |line| line.split(' ').nth(1).is_some_and(|letters| letters.contains(letter))).unwrap_or_default()
}

/// `file` is `smaps` or `smaps_rollup`. Either walks the page tables.
pub fn with_sizes(id: i32, file: &str) -> Option<Vec<MemoryMap>> {
    read(id, file, |line| !line.starts_with(char::is_uppercase) || FIELDS.iter().any(|field| line.starts_with(field)))
}

/// In bytes.
pub fn field(map: &MemoryMap, name: &str) -> Option<u64> {
    map.extension.map.get(name).copied()
}
