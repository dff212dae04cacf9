//! The processes of a job, and what the kernel tells of each at little cost.

use crate::recording::Program;
use procfs::process::{Process, StatFlags};
use procfs::{Current, LoadAverage};
use std::collections::BTreeMap;
use std::fs;

const MAX_COMMAND_CHARS: usize = 200;

/// Sizes are in bytes.
#[derive(Clone, Copy, Default)]
pub struct Member {
    /// Changes when the id is used again, and at `exec`.
    pub identity: (u64, u64, bool),
    pub parent: i32,
    /// Whether it was forked, has not called `exec`, and so began with its parent's pages.
    pub is_forked: bool,
    /// Whether this is the first sample under its identity.
    pub is_new: bool,
    pub anonymous: u64,
    pub files: u64,
    pub shared: u64,
    pub code: u64,
    pub threads: u64,
    pub descriptors: u64,
    /// A page for each minor fault.
    pub faulted: u64,
    work_ms: u64,
}

pub struct Tree {
    root: i32,
    /// A process stays when its parent ends.
    pub members: BTreeMap<i32, Member>,
    pub work_ms: u64,
    /// The newest id on the machine, and how many searches have been made since it changed.
    newest: (u32, u32),
}

impl Member {
    /// `None` for a process that has ended.
    fn read(id: i32) -> Option<Self> {
        let process = Process::new(id).ok()?;
        let stat = process.stat().ok()?;
        // A main thread that has ended shows no memory, though the others go on.
        let mut statuses = std::iter::once(process.status().ok()).chain(
            std::iter::once_with(|| process.tasks().ok()).flatten().flatten().flatten().map(|task| task.status().ok()),
        );
        let status = statuses.find_map(|status| status.filter(|status| status.vmrss.is_some()))?;
        let bytes = |kib: Option<u64>| kib.unwrap_or(0) * 1024;
        let is_forked = stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0;
        Some(Self {
            identity: (stat.starttime, stat.startstack, is_forked),
            parent: stat.ppid,
            is_forked,
            is_new: true,
            anonymous: bytes(status.rssanon.or(status.vmrss)),
            files: bytes(status.rssfile),
            shared: bytes(status.rssshmem),
            code: bytes(status.vmlib),
            threads: status.threads,
            descriptors: process.fd_count().unwrap_or(0) as u64,
            faulted: stat.minflt * procfs::page_size(),
            work_ms: (stat.utime + stat.stime) * 1000 / procfs::ticks_per_second(),
        })
    }

    pub fn resident(&self) -> u64 {
        self.anonymous + self.files + self.shared
    }
}

fn children(id: i32) -> Vec<i32> {
    let tasks = Process::new(id).and_then(|process| process.tasks()).into_iter().flatten().flatten();
    tasks.filter_map(|task| task.children().ok()).flatten().map(|child| child as i32).collect()
}

impl Tree {
    pub fn new(root: i32) -> Self {
        Self { root, members: BTreeMap::new(), work_ms: 0, newest: (0, 0) }
    }

    /// Whether `id` is a member, or a descendant of one.
    pub fn reaches(&self, id: i32) -> bool {
        let parent = |&id: &i32| Some(Process::new(id).ok()?.stat().ok()?.ppid);
        std::iter::successors(Some(id), parent).any(|id| id == self.root || self.members.contains_key(&id))
    }

    /// Reads every process again. `strays` are known to belong to the job. False once the root is ending.
    pub fn refresh(&mut self, strays: impl Iterator<Item = i32>) -> bool {
        // A search reads a file for each thread. An id is taken before its process can be found, hence the second.
        let newest = LoadAverage::current().map_or(0, |load| load.latest_pid);
        self.newest =
            (newest, if newest == self.newest.0 && newest != 0 { self.newest.1.saturating_add(1) } else { 0 });
        let must_search = self.newest.1 < 2 || self.newest.1.is_multiple_of(32);

        let known = std::mem::take(&mut self.members);
        let mut waiting: Vec<_> = known.keys().copied().chain(strays).chain([self.root]).collect();
        while let Some(id) = waiting.pop() {
            let Some(mut member) = (!self.members.contains_key(&id)).then(|| Member::read(id)).flatten() else {
                continue;
            };
            let earlier = known.get(&id);
            if earlier.is_some_and(|earlier| earlier.identity.0 != member.identity.0) {
                continue;
            }
            member.is_new = earlier.is_none_or(|earlier| earlier.identity != member.identity);
            member.is_forked &= id != self.root;
            self.work_ms += member.work_ms.saturating_sub(earlier.map_or(0, |earlier| earlier.work_ms));
            self.members.insert(id, member);
            if must_search {
                waiting.extend(children(id));
            }
        }
        self.members.contains_key(&self.root)
    }
}

/// Whether process ids here differ from the host's, whose namespace has a fixed number.
pub fn has_own_ids() -> bool {
    fs::read_link("/proc/self/ns/pid").is_ok_and(|name| name.as_os_str() != "pid:[4026531836]")
}

pub fn arguments(id: i32) -> Vec<String> {
    let line = fs::read(format!("/proc/{id}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&line).trim_end_matches('\0').split('\0').map(str::to_owned).collect()
}

pub fn program(id: i32, forked: bool) -> Program {
    let mut arguments = arguments(id);
    arguments[0] = arguments[0].rsplit('/').next().unwrap_or_default().to_owned();
    let variables = Process::new(id).and_then(|process| process.environ()).unwrap_or_default();
    let rank = variables.get(std::ffi::OsStr::new("RANK")).and_then(|rank| rank.to_str()?.parse().ok());
    Program { command: arguments.join(" ").chars().take(MAX_COMMAND_CHARS).collect(), forked, rank }
}
