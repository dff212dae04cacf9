//! The limits of a job's cgroups, and whether the kernel has killed for memory in them.

use crate::recording::{Limit, Limiter};
use procfs::process::Process;
use std::fs;
use std::path::{Path, PathBuf};

/// The names of a cgroup's files, and of fields in its `memory.stat`.
struct Names {
    /// Files, of which the lowest counts.
    limits: &'static [&'static str],
    /// A field with the limit of the groups above, which a container does not have mounted.
    inherited_limit: &'static str,
    usage: &'static str,
    /// Fields.
    reclaimable: &'static [&'static str],
    /// The limit and the usage of swap.
    swap: [&'static str; 2],
    /// Whether those include the memory.
    is_swap_summed: bool,
    events: &'static str,
}

const V1: Names = Names {
    limits: &["memory.limit_in_bytes"],
    inherited_limit: "hierarchical_memory_limit",
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
    swap: ["memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"],
    is_swap_summed: true,
    events: "memory.oom_control",
};
const V2: Names = Names {
    limits: &["memory.max", "memory.high"],
    inherited_limit: "",
    usage: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    swap: ["memory.swap.max", "memory.swap.current"],
    is_swap_summed: false,
    events: "memory.events",
};

pub struct Cgroups {
    names: &'static Names,
    /// The job's cgroup, and then those above it that are mounted.
    groups: Vec<PathBuf>,
    earlier_kills: u64,
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

/// `None` also for `max`.
fn number(group: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(group.join(name)).ok()?.trim().parse().ok()
}

fn find_groups(id: i32) -> Option<(&'static Names, Vec<PathBuf>)> {
    let groups = Process::new(id).ok()?.cgroups().ok()?.0;
    let old = groups.iter().find(|group| group.controllers.iter().any(|name| name == "memory"));
    let group = old.or_else(|| groups.iter().find(|group| group.hierarchy == 0))?;
    Process::myself().ok()?.mountinfo().ok()?.into_iter().find_map(|mount| {
        let is_it = if old.is_some() { mount.super_options.contains_key("memory") } else { mount.fs_type == "cgroup2" };
        let below = Path::new(&group.pathname).strip_prefix(&mount.root).ok().filter(|_| is_it)?;
        let folders = below.ancestors().map(|part| mount.mount_point.join(part)).collect();
        Some((if old.is_some() { &V1 } else { &V2 }, folders))
    })
}

impl Cgroups {
    pub fn of(id: i32) -> Self {
        let (names, groups) = find_groups(id).unwrap_or((&V2, Vec::new()));
        let cgroups = Self { names, groups, earlier_kills: 0 };
        Self { earlier_kills: cgroups.oom_kills(), ..cgroups }
    }

    pub fn oom_kills(&self) -> u64 {
        let read = |group: &PathBuf| field(&fs::read_to_string(group.join(self.names.events)).ok()?, "oom_kill");
        self.groups.iter().find_map(read).unwrap_or(0).saturating_sub(self.earlier_kills)
    }

    /// The limit of each group that has one below the machine's `memory`. Swap that the job may use is a part of it.
    pub fn limits(&self, memory: u64, free_swap: u64) -> impl Iterator<Item = Limit> {
        self.groups.iter().enumerate().filter_map(move |(index, group)| {
            let stat = std::cell::LazyCell::new(|| fs::read_to_string(group.join("memory.stat")).unwrap_or_default());
            let is_top = index + 1 == self.groups.len() && !self.names.inherited_limit.is_empty();
            let inherited = is_top.then(|| field(&stat, self.names.inherited_limit)).flatten();
            let limits = self.names.limits.iter().filter_map(|name| number(group, name)).chain(inherited);
            let bytes = limits.min().filter(|&bytes| bytes < memory)?;
            let usage = number(group, self.names.usage)?;
            let used = usage.saturating_sub(self.names.reclaimable.iter().filter_map(|name| field(&stat, name)).sum());
            let [swap_used, swap_room] = self.swap(index, [bytes, usage], free_swap);
            let free_bytes = bytes.saturating_sub(used) + swap_room;
            Some(Limit { of: Limiter::Cgroup, bytes: bytes + swap_used + swap_room, free_bytes })
        })
    }

    /// The swap that a group uses, and what it may still take. `memory` is its limit and its usage.
    fn swap(&self, index: usize, memory: [u64; 2], free_swap: u64) -> [u64; 2] {
        let read = |group: &PathBuf, which: usize| {
            let memory = if self.names.is_swap_summed { memory[which] } else { 0 };
            Some(number(group, self.names.swap[which])?.saturating_sub(memory))
        };
        let groups = if self.names.is_swap_summed { &self.groups[index..=index] } else { &self.groups[..] };
        let rooms = groups.iter().filter_map(|group| Some(read(group, 0)?.saturating_sub(read(group, 1)?)));
        [read(&self.groups[index], 1).unwrap_or(0), rooms.fold(free_swap, u64::min)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size and the free bytes of each limit, for a job in the group `job`, and the kills there.
    fn limits(names: &'static Names, free_swap: u64, files: &[(&str, &str)]) -> (Vec<[u64; 2]>, u64) {
        let top = tempfile::tempdir().unwrap();
        fs::create_dir(top.path().join("job")).unwrap();
        files.iter().for_each(|(name, text)| fs::write(top.path().join(name), format!("{text}\n")).unwrap());
        let cgroups = Cgroups { names, groups: vec![top.path().join("job"), top.path().into()], earlier_kills: 1 };
        let limits = cgroups.limits(1 << 30, free_swap).map(|limit| [limit.bytes, limit.free_bytes]);
        (limits.collect(), cgroups.oom_kills())
    }

    #[test]
    fn version_2_counts_the_high_mark_reclaimable_memory_and_swap() {
        let files = [
            ("job/memory.max", "max"),
            ("job/memory.high", "9000"),
            ("job/memory.current", "8000"),
            ("job/memory.stat", "anon 1\ninactive_file 200\nactive_file 30\nslab_reclaimable 4"),
            ("job/memory.events", "oom 7\noom_kill 3"),
            ("memory.max", "20000"),
            ("memory.current", "9000"),
            ("memory.swap.max", "500"),
            ("memory.swap.current", "0"),
        ];
        assert_eq!(limits(&V2, 0, &files), (vec![[9000, 1234], [20000, 11000]], 2));
        assert_eq!([300, 7000].map(|swap| limits(&V2, swap, &files).0[0]), [[9300, 1534], [9500, 1734]]);
    }

    #[test]
    fn version_1_counts_a_parent_that_is_not_mounted() {
        let files = [
            ("memory.limit_in_bytes", "9223372036854771712"),
            ("memory.usage_in_bytes", "8000"),
            ("memory.stat", "hierarchical_memory_limit 9000\ntotal_inactive_file 200"),
            ("memory.memsw.limit_in_bytes", "9600"),
            ("memory.memsw.usage_in_bytes", "8100"),
        ];
        assert_eq!(limits(&V1, 7000, &files).0, [[9600, 1700]]);
    }
}
