//! Finding shared memory: memfds, files in `/dev/shm` and System V segments.

use super::listing::entries;
use super::tree::Member;
use procfs::process::{MMapPath, MemoryMap};
use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub const FOLDER: &str = "/dev/shm";
/// A process with no more shared memory resident, as one is with only its boards, is taken to map none.
pub const LITTLE: u64 = 256 << 10;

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

/// Whether a descriptor's target, or a mapping's path, is a file in memory.
pub fn is_segment(target: &Path) -> bool {
    target.starts_with(FOLDER) || target.as_os_str().as_encoded_bytes().starts_with(b"/memfd:")
}

/// A process's descriptors, each as its link in `/proc` and that link's target.
pub fn descriptors(id: i32) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    entries(format!("/proc/{id}/fd")).filter_map(|entry| Some((entry.path(), fs::read_link(entry.path()).ok()?)))
}

/// The most that a process can have put in segments: the bytes that it has written or faulted in, less those that it still has.
pub fn output_bytes(id: i32, member: &Member) -> u64 {
    let written = procfs::process::Process::new(id).and_then(|process| process.io()).map_or(0, |io| io.wchar);
    (written + member.faulted).saturating_sub(member.anonymous)
}

/// The segments that a job would find if it started now, with their bytes: the files in [`FOLDER`], and this process's own.
pub fn existing() -> HashMap<Key, u64> {
    let open = descriptors(std::process::id() as i32).filter(|(_, target)| is_segment(target)).map(|(link, _)| link);
    let files = entries(FOLDER).map(|entry| entry.path()).chain(open).filter_map(|path| fs::metadata(path).ok());
    files.map(|file| (key_of_file(&file), bytes_of(&file))).collect()
}
