//! The processes of a job, and what the kernel tells of each at little cost.

use super::listing;
use procfs::process::{Process, StatFlags};
use procfs::{Current, LoadAverage};
use std::collections::{BTreeMap, HashMap};
use std::fs;

/// A list of children is read for each thread, so with more threads it is cheaper to list the machine's processes.
const MANY_THREADS: u64 = 100;

/// Sizes are in bytes.
#[derive(Clone, Copy, Default)]
pub struct Member {
    /// In clock ticks since boot. With the id, it names the process for good.
    pub start_time: u64,
    /// Changes at `exec`.
    image: (u64, bool),
    pub parent: i32,
    /// Whether it was forked, has not called `exec`, and so began with its parent's pages.
    pub is_forked: bool,
    /// Whether this is the first sample since it began or called `exec`.
    pub is_new: bool,
    /// With what is in swap, which is still the job's.
    pub anonymous: u64,
    pub swapped: u64,
    pub files: u64,
    pub shared: u64,
    /// How far a new high-water mark, set since the last sample, lies above what it has now.
    pub missed_peak: u64,
    high_water: u64,
    /// All executable mappings but the program's.
    pub code: u64,
    pub threads: u64,
    pub descriptors: u64,
    /// A page for each minor fault.
    pub faulted: u64,
    work_ms: u64,
}

/// Why an id is taken to be the job's. It is checked against the process that has that id when it is read.
#[derive(Clone, Copy)]
enum Claim {
    StartedAt(u64),
    ChildOf(i32),
}

impl Claim {
    fn holds_for(self, member: &Member) -> bool {
        match self {
            Self::StartedAt(time) => member.start_time == time,
            Self::ChildOf(parent) => member.parent == parent,
        }
    }
}

pub struct Tree {
    pub root: i32,
    /// The root's id may be another's once it has ended.
    root_start_time: Option<u64>,
    /// A process stays when its parent ends.
    pub members: BTreeMap<i32, Member>,
    pub work_ms: u64,
    /// The newest id on the machine, and how many searches have been made since it changed.
    newest: (u32, u32),
    /// The machine's processes with their parents, where they are listed.
    parents: HashMap<i32, i32>,
    has_children_files: bool,
}

/// The number after `name` in a `status` file. The procfs crate insists on fields that gVisor does not have.
pub fn status_field(status: &str, name: &str) -> Option<u64> {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok())
}

/// `None` if the task shows no memory.
fn read_status(path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned()).filter(|status| status.contains("\nVmRSS:"))
}

impl Member {
    /// `None` for a process that has ended.
    fn read(id: i32) -> Option<Self> {
        let process = Process::new(id).ok()?;
        let stat = process.stat().ok()?;
        // A main thread that has ended shows no memory, though the others go on.
        let status = read_status(&format!("/proc/{id}/status")).or_else(|| {
            process
                .tasks()
                .ok()?
                .flatten()
                .find_map(|task| read_status(&format!("/proc/{id}/task/{}/status", task.tid)))
        })?;
        let field = |name| status_field(&status, name);
        let bytes = |name| field(name).unwrap_or(0) * 1024;
        let is_forked = stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0;
        Some(Self {
            start_time: stat.starttime,
            image: (stat.startstack, is_forked),
            parent: stat.ppid,
            is_forked,
            is_new: true,
            anonymous: field("RssAnon").or(field("VmRSS"))? * 1024 + bytes("VmSwap"),
            swapped: bytes("VmSwap"),
            files: bytes("RssFile"),
            shared: bytes("RssShmem"),
            missed_peak: 0,
            high_water: bytes("VmHWM"),
            code: bytes("VmLib"),
            threads: field("Threads").unwrap_or(1),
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

fn parent(id: i32) -> Option<i32> {
    Some(Process::new(id).ok()?.stat().ok()?.ppid)
}

pub fn start_time(id: i32) -> Option<u64> {
    Some(Process::new(id).ok()?.stat().ok()?.starttime)
}

/// `id`, its parent, and so on.
pub fn ancestors(id: i32) -> impl Iterator<Item = i32> {
    std::iter::successors(Some(id), |&id| parent(id).filter(|&parent| parent > 0))
}

/// The resident bytes of a process that are anonymous, at the least cost.
pub fn anonymous_bytes(id: i32) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{id}/statm")).ok()?;
    let mut pages = text.split(' ').skip(1).map(str::parse::<u64>);
    Some(pages.next()?.ok()?.saturating_sub(pages.next()?.ok()?) * procfs::page_size())
}

/// Whether any of a process's first threads is on a processor, or waits for one or for the disk.
pub fn is_running(id: i32) -> bool {
    let tasks = Process::new(id).and_then(|process| process.tasks()).into_iter().flatten().flatten();
    let mut states = tasks.map(|task| task.stat().map_or('X', |stat| stat.state)).enumerate();
    states.any(|(index, state)| matches!(state, 'R' | 'D') || index as u64 > MANY_THREADS)
}

impl Tree {
    pub fn new(root: i32) -> Self {
        let has_children_files =
            fs::exists(format!("/proc/self/task/{}/children", std::process::id())).unwrap_or(false);
        Self {
            root,
            root_start_time: start_time(root),
            members: BTreeMap::new(),
            work_ms: 0,
            newest: (0, 0),
            parents: HashMap::new(),
            has_children_files,
        }
    }

    /// Whether `id` is a member, or a descendant of one.
    pub fn reaches(&self, id: i32) -> bool {
        ancestors(id).any(|id| id == self.root || self.members.contains_key(&id))
    }

    /// Only processes that are new are read.
    fn list_processes(&mut self) {
        let ids = listing::numbers("/proc");
        self.parents =
            ids.filter_map(|id| Some((id, self.parents.get(&id).copied().or_else(|| parent(id))?))).collect();
    }

    /// [`Self::refresh`], with a search for children even if no process seems to be new.
    pub fn search_again(&mut self) {
        self.newest = (0, 0);
        self.refresh(std::iter::empty());
    }

    /// Reads every process again. `strays` are known to belong to the job, each with its start time. False once the root is ending.
    pub fn refresh(&mut self, strays: impl Iterator<Item = (i32, u64)>) -> bool {
        // An id is taken before its process can be found, hence the second.
        let newest = LoadAverage::current().map_or(0, |load| load.latest_pid);
        self.newest =
            (newest, if newest == self.newest.0 && newest != 0 { self.newest.1.saturating_add(1) } else { 0 });
        let must_search = self.newest.1 < 2 || self.newest.1.is_multiple_of(32);

        let known = std::mem::take(&mut self.members);
        let is_listing =
            !self.has_children_files || known.values().map(|member| member.threads).sum::<u64>() > MANY_THREADS;
        if must_search && is_listing {
            self.list_processes();
        }
        let strays = strays.chain(self.root_start_time.map(|time| (self.root, time)));
        let members = known.iter().map(|(&id, member)| (id, member.start_time));
        let mut waiting: Vec<_> = members.chain(strays).map(|(id, time)| (id, Claim::StartedAt(time))).collect();
        while let Some((id, claim)) = waiting.pop() {
            let member = (!self.members.contains_key(&id)).then(|| Member::read(id)).flatten();
            let Some(mut member) = member.filter(|member| claim.holds_for(member)) else { continue };
            let earlier = known.get(&id).filter(|earlier| earlier.start_time == member.start_time);
            // The kernel shows no stack once the main thread has begun to exit.
            if let Some(earlier) = earlier.filter(|_| member.image.0 == 0) {
                member.image = earlier.image;
            }
            member.is_new = earlier.is_none_or(|earlier| earlier.image != member.image);
            member.is_forked &= id != self.root;
            if !member.is_new && earlier.is_some_and(|earlier| earlier.high_water < member.high_water) {
                member.missed_peak = member.high_water.saturating_sub(member.resident());
            }
            self.work_ms += member.work_ms.saturating_sub(earlier.map_or(0, |earlier| earlier.work_ms));
            self.members.insert(id, member);
            let claim = Claim::ChildOf(id);
            if must_search && is_listing {
                waiting
                    .extend(self.parents.iter().filter(|&(_, &parent)| parent == id).map(|(&child, _)| (child, claim)));
            } else if must_search {
                waiting.extend(children(id).into_iter().map(|child| (child, claim)));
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

/// A variable as the process was started with it.
pub fn variable(id: i32, name: &str) -> Option<String> {
    Process::new(id).and_then(|process| process.environ()).ok()?.remove(std::ffi::OsStr::new(name))?.into_string().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_needs_only_the_fields_that_are_used() {
        let sandboxed = "Name:\tVmRSS: 9\nState:\tR (running)\nVmSize:\t900 kB\nVmRSS:\t  120 kB\nThreads:\t3\n";
        let fields = ["VmRSS", "Threads", "RssAnon", "Vm"].map(|name| status_field(sandboxed, name));
        assert_eq!(fields, [Some(120), Some(3), None, None]);
    }

    #[test]
    fn an_id_that_another_process_has_now_is_no_member() {
        let [mut root, mut other] = [(); 2].map(|()| std::process::Command::new("sleep").arg("30").spawn().unwrap());
        let (mut tree, id) = (Tree::new(root.id() as i32), other.id() as i32);
        let found = [1, 0].map(|earlier| {
            tree.refresh([(id, start_time(id).unwrap() - earlier)].into_iter()) && tree.members.contains_key(&id)
        });
        let _ = (root.kill(), root.wait(), other.kill(), other.wait());
        assert_eq!(found, [false, true]);
    }

    #[test]
    fn children_are_found_by_either_method() {
        let mut child = std::process::Command::new("sleep").arg("30").spawn().unwrap();
        let found = [true, false].map(|has_children_files| {
            let mut tree = Tree { has_children_files, ..Tree::new(std::process::id() as i32) };
            tree.refresh(std::iter::empty()) && tree.members.contains_key(&(child.id() as i32))
        });
        let _ = (child.kill(), child.wait());
        assert_eq!(found, [true; 2]);
    }
}
