//! The one reader of memory cgroups, for the command and for a heap without it. It does not allocate.

use crate::os::raw::{for_each_line, read_numbers};
use core::ffi::CStr;

/// Version 1 shows a number near 2^63 for no limit.
const NO_LIMIT_FROM: usize = 1 << 60;
/// Room for the longest name of a file, with its slash and its zero.
const NAME_BYTES: usize = 32;

/// The names of a version's files, and of fields in its `memory.stat`.
struct Names {
    /// Files, of which the lowest counts.
    limits: &'static [&'static str],
    usage: &'static str,
    /// Fields.
    reclaimable: [&'static str; 3],
    /// The limit and the usage of swap. In version 1 they include the memory.
    swap: [&'static str; 2],
    events: &'static str,
}

const V1: Names = Names {
    limits: &["/memory.limit_in_bytes"],
    usage: "/memory.usage_in_bytes",
    reclaimable: ["total_active_file ", "total_inactive_file ", "slab_reclaimable "],
    swap: ["/memory.memsw.limit_in_bytes", "/memory.memsw.usage_in_bytes"],
    events: "/memory.oom_control",
};
const V2: Names = Names {
    limits: &["/memory.max", "/memory.high"],
    usage: "/memory.current",
    reclaimable: ["active_file ", "inactive_file ", "slab_reclaimable "],
    swap: ["/memory.swap.max", "/memory.swap.current"],
    events: "/memory.events",
};

/// One group's limit. Swap that the job may use is a part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CgroupLimit {
    /// The whole.
    pub bytes: usize,
    /// With what the kernel can reclaim.
    pub free: usize,
}

/// A process's memory cgroup, and those above it that are mounted. A group is known by the length of its path.
pub struct Cgroups {
    is_v1: bool,
    /// The highest group and the process's own, which is 0 if none was found.
    top: usize,
    own: usize,
    path: [u8; 768],
}

impl Cgroups {
    /// Before [`Self::find`]. That works in place, since the path is too large for the stack of an allocating thread.
    pub const NONE: Self = Self { is_v1: false, top: 0, own: 0, path: [0; _] };

    /// `list` is a process's `cgroup` file in `/proc`.
    pub fn find(&mut self, list: &CStr) {
        self.find_among(list, c"/proc/self/mountinfo");
    }

    fn find_among(&mut self, list: &CStr, mounts: &CStr) {
        let mut group_len = None;
        for_each_line(list, &mut |line| {
            let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
            let (controllers, group) = (fields.next().unwrap_or_default(), fields.next().unwrap_or_default());
            if has_memory(controllers) || (controllers.is_empty() && !self.is_v1) {
                self.is_v1 = !controllers.is_empty();
                let group = group.strip_suffix(b"/").unwrap_or(group);
                self.path[..group.len()].copy_from_slice(group);
                group_len = Some(group.len());
            }
        });
        let Some(group_len) = group_len else { return };
        for_each_line(mounts, &mut |line| {
            if self.own == 0 {
                self.try_mount(line, group_len);
            }
        });
    }

    /// Turns the group's name into its folder's path, if this line of `mountinfo` has it.
    fn try_mount(&mut self, line: &[u8], group_len: usize) -> Option<()> {
        let mut fields = line.split(|&byte| byte == b' ').skip(3);
        let (root, folder) = (fields.next()?, fields.next()?);
        let mut rest = fields.skip_while(|&field| field != b"-").skip(1);
        let (kind, options) = (rest.next()?, rest.nth(1)?);
        let is_memory = if self.is_v1 { kind == b"cgroup" && has_memory(options) } else { kind == b"cgroup2" };

        let root = || unescaped(root.strip_suffix(b"/").unwrap_or(root));
        let (above, below) = self.path[..group_len].split_at_checked(root().count())?;
        let is_within = root().eq(above.iter().copied()) && below.first().is_none_or(|&first| first == b'/');
        let (start, top) = (above.len(), unescaped(folder).count());
        let own = top + below.len();
        if is_memory && is_within && own + NAME_BYTES <= self.path.len() {
            self.path.copy_within(start..group_len, top);
            self.path.iter_mut().zip(unescaped(folder)).for_each(|(place, byte)| *place = byte);
            (self.top, self.own) = (top, own);
        }
        Some(())
    }

    fn names(&self) -> &'static Names {
        if self.is_v1 { &V1 } else { &V2 }
    }

    /// Calls `visit` with the process's own group, and then with each above it.
    fn for_each(&mut self, mut visit: impl FnMut(&mut Self, usize)) {
        let mut next = Some(self.own).filter(|&own| own > 0);
        while let Some(group) = next {
            visit(self, group);
            next = self.path[..group].iter().rposition(|&byte| byte == b'/').filter(|&parent| parent >= self.top);
        }
    }

    fn fields<const N: usize>(&mut self, group: usize, file: &str, fields: [&str; N]) -> [Option<usize>; N] {
        let Some(name) = self.path[group..].first_chunk_mut::<NAME_BYTES>() else { return [None; N] };
        // The file's name takes the place of a child's for a moment.
        let child = core::mem::take(name);
        name[..file.len()].copy_from_slice(file.as_bytes());
        let numbers = CStr::from_bytes_until_nul(&self.path).map_or([None; N], |path| read_numbers(path, fields));
        self.path[group..][..NAME_BYTES].copy_from_slice(&child);
        numbers
    }

    /// `None` also for `max`.
    fn number(&mut self, group: usize, file: &str) -> Option<usize> {
        self.fields(group, file, [""])[0]
    }

    /// The limit with the least room, if any group has one.
    pub fn nearest(&mut self) -> Option<CgroupLimit> {
        self.nearest_with(|| {
            let free_kib = read_numbers(c"/proc/meminfo", ["SwapFree:"])[0].filter(|&kib| kib > 0)?;
            Some([free_kib << 10, read_numbers(c"/proc/sys/vm/swappiness", [""])[0]?])
        })
    }

    /// `machine_swap` gives the machine's free swap and its swappiness.
    fn nearest_with(&mut self, machine_swap: impl Fn() -> Option<[usize; 2]>) -> Option<CgroupLimit> {
        let mut nearest = None;
        self.for_each(|groups, group| {
            let limit = groups.limit(group, &machine_swap);
            nearest = nearest.into_iter().chain(limit).min_by_key(|limit| limit.free);
        });
        nearest
    }

    fn limit(&mut self, group: usize, machine_swap: impl Fn() -> Option<[usize; 2]>) -> Option<CgroupLimit> {
        let names = self.names();
        // Groups that a container does not have mounted show only here. A group with a mounted parent has that one's limit
        // here too, but only a part of its usage.
        let is_top = self.is_v1 && group == self.top;
        let inherited = is_top.then(|| self.fields(group, "/memory.stat", ["hierarchical_memory_limit "])[0]).flatten();
        let limits = names.limits.iter().filter_map(|file| self.number(group, file)).chain(inherited);
        let bytes = limits.min().filter(|&bytes| bytes < NO_LIMIT_FROM)?;
        let usage = self.number(group, names.usage)?;
        let reclaimable: usize = self.fields(group, "/memory.stat", names.reclaimable).into_iter().flatten().sum();

        let memory = if self.is_v1 { [bytes, usage] } else { [0; 2] };
        let swapped = self.number(group, names.swap[1]).map_or(0, |used| used.saturating_sub(memory[1]));
        let swap_room = machine_swap().map_or(0, |machine| self.swap_room(group, memory, machine));
        let free = bytes.saturating_sub(usage.saturating_sub(reclaimable)) + swap_room;
        Some(CgroupLimit { bytes: bytes + swapped + swap_room, free })
    }

    /// The swap that a group may still take. `memory` is what its limit and usage of swap include.
    fn swap_room(&mut self, limited: usize, memory: [usize; 2], [mut room, swappiness]: [usize; 2]) -> usize {
        // A cgroup's reclaim never swaps at 0, though the machine's does.
        if self.number(self.own, "/memory.swappiness").unwrap_or(swappiness) == 0 {
            return 0;
        }
        self.for_each(|groups, group| {
            if !groups.is_v1 || group == limited {
                let mut read = |which: usize| {
                    Some(groups.number(group, groups.names().swap[which])?.saturating_sub(memory[which]))
                };
                room = read(0).zip(read(1)).map_or(room, |(limit, used)| limit.saturating_sub(used).min(room));
            }
        });
        room
    }

    /// How many processes the kernel has killed for memory in the nearest group that counts them.
    pub fn oom_kills(&mut self) -> usize {
        let mut kills = None;
        self.for_each(|groups, group| {
            kills = kills.or_else(|| groups.fields(group, groups.names().events, ["oom_kill "])[0])
        });
        kills.unwrap_or(0)
    }

    /// Whether a kill for memory ends every process of the group, as under Kubernetes.
    pub fn kills_whole_group(&mut self) -> bool {
        let mut is_set = false;
        self.for_each(|groups, group| is_set |= groups.number(group, "/memory.oom.group") == Some(1));
        is_set
    }
}

fn has_memory(list: &[u8]) -> bool {
    list.split(|&byte| byte == b',').any(|name| name == b"memory")
}

/// `mountinfo` writes a space or a backslash as a backslash and three octal digits.
fn unescaped(mut text: &[u8]) -> impl Iterator<Item = u8> {
    core::iter::from_fn(move || {
        let (byte, rest) = match text {
            [b'\\', a, b, c, rest @ ..] => ((a & 3) << 6 | (b & 7) << 3 | c & 7, rest),
            _ => text.split_first().map(|(&byte, rest)| (byte, rest))?,
        };
        text = rest;
        Some(byte)
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use std::ffi::CString;

    const UNIFIED: &str = "1 2 0:3 / /proc rw - proc proc rw\n4 2 0:5 / @ rw shared:4 - cgroup2 cgroup2 rw";
    const UNLIMITED: &str = "9223372036854771712";

    /// Calls `read` on these files. An `@` in `mounts` stands for their folder, whose name needs an escape.
    fn on_files<T>(list: &str, mounts: &str, files: &[(&str, &str)], read: impl FnOnce(&mut Cgroups) -> T) -> T {
        let top = tempfile::Builder::new().prefix("a b").tempdir().unwrap();
        let mounts = mounts.replace('@', &top.path().to_str().unwrap().replace(' ', "\\040"));
        for (name, text) in files.iter().chain(&[("list", list), ("mounts", &mounts)]) {
            std::fs::create_dir_all(top.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(top.path().join(name), format!("{text}\n")).unwrap();
        }
        let [list, mounts] =
            ["list", "mounts"].map(|name| CString::new(top.path().join(name).to_str().unwrap()).unwrap());
        let mut groups = Cgroups::NONE;
        groups.find_among(&list, &mounts);
        read(&mut groups)
    }

    fn nearest(groups: &mut Cgroups, swap: [usize; 2]) -> Option<[usize; 2]> {
        groups.nearest_with(|| Some(swap)).map(|limit| [limit.bytes, limit.free])
    }

    #[test]
    fn version_2_counts_the_high_mark_reclaimable_memory_and_swap() {
        let files = [
            ("a/b/c/memory.max", "max"),
            ("a/b/memory.max", "max"),
            ("a/b/memory.high", "9000"),
            ("a/b/memory.current", "8000"),
            ("a/b/memory.stat", "anon 1\ninactive_file 200\nactive_file 30\nslab_reclaimable 4"),
            ("a/b/memory.events", "oom 7\noom_kill 3"),
            ("a/b/memory.oom.group", "1"),
            ("a/memory.max", "20000"),
            ("a/memory.current", "9000"),
            ("a/memory.swap.max", "500"),
            ("a/memory.swap.current", "0"),
        ];
        on_files("0::/a/b/c", UNIFIED, &files, |groups| {
            let limits = [[0, 60], [300, 60], [7000, 60], [7000, 0]].map(|swap| nearest(groups, swap).unwrap());
            assert_eq!(limits, [[9000, 1234], [9300, 1534], [9500, 1734], [9000, 1234]]);
            assert_eq!((groups.oom_kills(), groups.kills_whole_group()), (3, true));
        });
        assert_eq!(
            on_files("0::/", UNIFIED, &files, |groups| (groups.nearest(), groups.kills_whole_group())),
            (None, false)
        );
    }

    #[test]
    fn a_container_on_version_1_has_its_group_as_the_root_and_counts_a_parent_that_is_not_mounted() {
        let mounts = "1 2 0:3 /docker/a @/cpu rw - cgroup cgroup rw,cpu\n\
                      1 2 0:4 /docker/a @/other rw - cgroup cgroup rw,memory\n\
                      1 2 0:4 /docker/a\\134x2db @ rw - cgroup cgroup rw,memory";
        let files = [
            ("memory.limit_in_bytes", UNLIMITED),
            ("memory.usage_in_bytes", "8000"),
            ("memory.stat", "hierarchical_memory_limit 9000\ninactive_file 1\ntotal_inactive_file 200"),
            ("memory.memsw.limit_in_bytes", "9600"),
            ("memory.memsw.usage_in_bytes", "8100"),
        ];
        let list = "5:cpu:/x\n4:memory:/docker/a\\x2db\n0::/other";
        assert_eq!(on_files(list, mounts, &files, |groups| nearest(groups, [7000, 60])), Some([9600, 1700]));
    }

    #[test]
    fn a_task_sees_its_jobs_usage_and_no_swap_at_swappiness_0() {
        let files = [
            ("job/task/memory.limit_in_bytes", UNLIMITED),
            ("job/task/memory.usage_in_bytes", "1000"),
            ("job/task/memory.stat", "hierarchical_memory_limit 9000"),
            ("job/task/memory.swappiness", "0"),
            ("job/memory.limit_in_bytes", "9000"),
            ("job/memory.usage_in_bytes", "8000"),
        ];
        let mounts = "1 2 0:4 / @ rw - cgroup cgroup rw,memory";
        assert_eq!(
            on_files("4:memory:/job/task", mounts, &files, |groups| nearest(groups, [7000, 60])),
            Some([9000, 1000])
        );
    }
}
