//! Finding shared memory: memfds, files in `/dev/shm` and System V segments.

use procfs::process::{MMapPath, MemoryMap};
use std::collections::HashMap;
use std::fs::{self, DirEntry, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub const FOLDER: &str = "/dev/shm";

/// A device and an inode, or 0 and the id of a System V segment.
pub type Key = (u64, u64);

pub fn key_of_file(file: &Metadata) -> Key {
    (file.dev(), file.ino())
}

pub fn key_of_mapping(map: &MemoryMap) -> Key {
    match map.pathname {
        MMapPath::Vsys(_) => (0, map.inode),
        _ => (rustix::fs::makedev(map.dev.0 as u32, map.dev.1 as u32), map.inode),
    }
}

/// The bytes of its pages that exist.
pub fn bytes_of(file: &Metadata) -> u64 {
    file.blocks() * 512
}

pub fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// Whether a descriptor's target, or a mapping's path, is a file in memory.
pub fn is_segment(target: &Path) -> bool {
    target.starts_with(FOLDER) || target.as_os_str().as_encoded_bytes().starts_with(b"/memfd:")
}

/// A process's descriptors, each as its link in `/proc` and that link's target.
pub fn descriptors(id: i32) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    entries(format!("/proc/{id}/fd")).filter_map(|entry| Some((entry.path(), fs::read_link(entry.path()).ok()?)))
}

/// The bytes that a process has passed to `write` and its like.
pub fn written_bytes(id: i32) -> u64 {
    procfs::process::Process::new(id).and_then(|process| process.io()).map_or(0, |io| io.wchar)
}

/// The segments that a job would find if it started now, with their bytes: the files in [`FOLDER`], and this process's own.
pub fn existing() -> HashMap<Key, u64> {
    let open = descriptors(std::process::id() as i32).filter(|(_, target)| is_segment(target)).map(|(link, _)| link);
    let files = entries(FOLDER).map(|entry| entry.path()).chain(open).filter_map(|path| fs::metadata(path).ok());
    files.map(|file| (key_of_file(&file), bytes_of(&file))).collect()
}
