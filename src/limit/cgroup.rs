//! The process's own reading of its memory cgroup, in the usual place. Swap is not counted as room.

use crate::os::raw::{for_each_line, read_numbers};
use core::ffi::CStr;

const MOUNT: &[u8] = b"/sys/fs/cgroup";
/// Version 1 shows a number near 2^63 for no limit.
const NO_LIMIT_FROM: usize = 1 << 60;

/// The names of a version's files, and of fields in its `memory.stat`.
struct Names {
    /// Each a file and its field. The lowest counts.
    limits: [(&'static str, &'static str); 2],
    usage: &'static str,
    reclaimable: [&'static str; 3],
}

const V1: Names = Names {
    limits: [("/memory.limit_in_bytes", ""), ("/memory.stat", "hierarchical_memory_limit ")],
    usage: "/memory.usage_in_bytes",
    reclaimable: ["total_active_file ", "total_inactive_file ", "slab_reclaimable "],
};
const V2: Names = Names {
    limits: [("/memory.max", ""), ("/memory.high", "")],
    usage: "/memory.current",
    reclaimable: ["active_file ", "inactive_file ", "slab_reclaimable "],
};

pub(super) struct Cgroup {
    is_searched: bool,
    is_v1: bool,
    /// The length of the path of the group with the lowest limit, or 0 if none has one.
    len: usize,
    /// Kept here, since it is too large for the stack of an allocating thread.
    path: [u8; 768],
}

impl Cgroup {
    pub(super) const fn new() -> Self {
        Self { is_searched: false, is_v1: false, len: 0, path: [0; _] }
    }

    /// The limit, and how much of it holds memory that the kernel cannot reclaim.
    pub(super) fn measure(&mut self) -> Option<[usize; 2]> {
        if !core::mem::replace(&mut self.is_searched, true) {
            self.search(c"/proc/self/cgroup", MOUNT);
        }
        let (len, names) = (Some(self.len).filter(|&len| len > 0)?, self.names());
        let (limit, [usage]) = (self.limit(len)?, self.read(len, names.usage, [""]));
        let reclaimable = self.read(len, "/memory.stat", names.reclaimable).into_iter().flatten().sum();
        Some([limit, usage?.saturating_sub(reclaimable)])
    }

    fn names(&self) -> &'static Names {
        if self.is_v1 { &V1 } else { &V2 }
    }

    /// Reads a file of the group whose path has `len` bytes, which overwrites the rest of the path.
    fn read<const N: usize>(&mut self, len: usize, file: &str, fields: [&str; N]) -> [Option<usize>; N] {
        let end = append(&mut self.path, len, &[file.as_bytes(), b"\0"]);
        let path = end.and_then(|end| CStr::from_bytes_until_nul(&self.path[..end]).ok());
        path.map_or([None; N], |path| read_numbers(path, fields))
    }

    fn limit(&mut self, len: usize) -> Option<usize> {
        let limits = self.names().limits.map(|(file, field)| self.read(len, file, [field])[0]);
        limits.into_iter().flatten().min().filter(|&limit| limit < NO_LIMIT_FROM)
    }

    /// A container may have its own group mounted as the root, and then the folders below do not exist.
    fn search(&mut self, list: &CStr, mount: &[u8]) {
        let mut whole = None;
        for_each_line(list, &mut |line| {
            let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
            let (controllers, group) = (fields.next().unwrap_or_default(), fields.next().unwrap_or_default());
            let is_v1 = controllers.split(|&byte| byte == b',').any(|name| name == b"memory");
            if is_v1 || (controllers.is_empty() && !self.is_v1) {
                self.is_v1 = is_v1;
                whole = append(&mut self.path, 0, &[mount, if is_v1 { b"/memory" } else { b"" }, group]);
            }
        });
        let (mut lowest, mut lowest_len) = (usize::MAX, 0);
        let mut ends = whole;
        while let Some(len) = ends.filter(|&len| len >= mount.len()) {
            // A file's name takes the place of the child's, which may be needed again.
            let Some(&overwritten) = self.path[len..].first_chunk::<32>() else { break };
            if let Some(limit) = self.limit(len).filter(|&limit| limit < lowest) {
                (lowest, lowest_len) = (limit, len);
            }
            self.path[len..][..overwritten.len()].copy_from_slice(&overwritten);
            ends = self.path[..len].iter().rposition(|&byte| byte == b'/');
        }
        self.len = lowest_len;
    }
}

/// Writes `parts` from `len` on, and returns their end if they fit.
fn append(path: &mut [u8], len: usize, parts: &[&[u8]]) -> Option<usize> {
    parts.iter().try_fold(len, |len, part| {
        path.get_mut(len..len + part.len())?.copy_from_slice(part);
        Some(len + part.len())
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use std::os::unix::ffi::OsStrExt;

    fn measure(list: &str, files: &[(&str, &str)]) -> Option<[usize; 2]> {
        let top = tempfile::tempdir().unwrap();
        for (name, text) in files.iter().chain(&[("list", list)]) {
            std::fs::create_dir_all(top.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(top.path().join(name), format!("{text}\n")).unwrap();
        }
        let list = std::ffi::CString::new(top.path().join("list").as_os_str().as_bytes()).unwrap();
        let mut cgroup = Cgroup { is_searched: true, ..Cgroup::new() };
        cgroup.search(&list, top.path().as_os_str().as_bytes());
        cgroup.measure()
    }

    #[test]
    fn the_lowest_limit_counts_and_reclaimable_memory_is_room() {
        let files = [
            ("a/b/c/memory.max", "max"),
            ("a/b/memory.max", "9000"),
            ("a/b/memory.high", "8000"),
            ("a/b/memory.current", "7000"),
            ("a/b/memory.stat", "anon 1\ninactive_file 200\nactive_file 30\nslab_reclaimable 4"),
            ("a/memory.max", "20000"),
        ];
        assert_eq!(measure("0::/a/b/c", &files), Some([8000, 6766]));
        assert_eq!(measure("0::/", &files), None);
    }

    #[test]
    fn a_container_on_version_1_finds_its_group_at_the_root() {
        let files = [
            ("memory/memory.limit_in_bytes", "9223372036854771712"),
            ("memory/memory.usage_in_bytes", "8000"),
            ("memory/memory.stat", "hierarchical_memory_limit 9000\ninactive_file 1\ntotal_inactive_file 200"),
        ];
        assert_eq!(measure("5:cpu:/x\n4:memory:/docker/abc\n0::/other", &files), Some([9000, 7800]));
    }
}
