//! The limit that a job will meet first, and whether the kernel has killed for memory.

use crate::recording::{Limit, Limiter};
use procfs::process::Process;
use procfs::{Current, Meminfo};
use std::fs;
use std::path::{Path, PathBuf};

/// The names of a cgroup's files and fields.
struct Names {
    limit: &'static str,
    usage: &'static str,
    reclaimable: [&'static str; 2],
    events: &'static str,
}

const V1: Names = Names {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_active_file", "total_inactive_file"],
    events: "memory.oom_control",
};
const V2: Names = Names {
    limit: "memory.max",
    usage: "memory.current",
    reclaimable: ["active_file", "inactive_file"],
    events: "memory.events",
};

pub struct Limits {
    names: &'static Names,
    /// The job's cgroup, and then those above it that are mounted.
    groups: Vec<PathBuf>,
    earlier_kills: u64,
}

fn field(file: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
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

impl Limits {
    pub fn of(id: i32) -> Self {
        let (names, groups) = find_groups(id).unwrap_or((&V2, Vec::new()));
        let limits = Self { names, groups, earlier_kills: 0 };
        Self { earlier_kills: limits.oom_kills(), ..limits }
    }

    pub fn oom_kills(&self) -> u64 {
        let kills = self.groups.iter().find_map(|group| field(&group.join(self.names.events), "oom_kill"));
        kills.unwrap_or(0).saturating_sub(self.earlier_kills)
    }

    pub fn nearest(&self) -> Option<Limit> {
        let memory = Meminfo::current().ok()?;
        let machine = Limit { of: Limiter::Machine, bytes: memory.mem_total, free_bytes: memory.mem_available? };
        let groups = self.groups.iter().filter_map(|group| self.read(group, machine.bytes));
        groups.chain([machine]).min_by_key(|limit| limit.free_bytes)
    }

    /// `None` for a group with no limit below `ceiling`.
    fn read(&self, group: &Path, ceiling: u64) -> Option<Limit> {
        let number = |name| fs::read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
        let bytes = number(self.names.limit).filter(|&bytes| bytes < ceiling)?;
        let reclaimable = self.names.reclaimable.iter().filter_map(|name| field(&group.join("memory.stat"), name));
        let used = number(self.names.usage)?.saturating_sub(reclaimable.sum());
        Some(Limit { of: Limiter::Cgroup, bytes, free_bytes: bytes.saturating_sub(used) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_counts_without_its_file_cache() {
        for names in [&V1, &V2] {
            let top = tempfile::tempdir().unwrap();
            let groups = vec![top.path().join("slice/job"), top.path().join("slice"), top.path().to_owned()];
            fs::create_dir_all(&groups[0]).unwrap();
            for (group, (limit, usage)) in groups.iter().zip([("max", 1000), ("9000", 8000), ("20000", 9000)]) {
                let [active, inactive] = names.reclaimable;
                fs::write(group.join(names.limit), format!("{limit}\n")).unwrap();
                fs::write(group.join(names.usage), format!("{usage}\n")).unwrap();
                fs::write(group.join("memory.stat"), format!("anon 1\n{inactive} 200\n{active} 30\n")).unwrap();
            }
            fs::write(groups[0].join(names.events), "oom_kill_disable 0\noom_kill 3\n").unwrap();
            let limits = Limits { names, groups, earlier_kills: 1 };
            assert_eq!(limits.nearest(), Some(Limit { of: Limiter::Cgroup, bytes: 9000, free_bytes: 1230 }));
            assert_eq!(limits.oom_kills(), 2);
        }
    }
}
