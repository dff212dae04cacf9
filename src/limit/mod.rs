//! How near the job is to its memory limit. Nothing here allocates, and nobody waits.
//!
//! Under `millpond run` the command measures the whole job, and a process only reads the job's board. Otherwise the process
//! measures its cgroup, and itself against a stated limit.

mod cgroup;
mod disk;
mod job;
mod level;

pub use cgroup::{CgroupLimit, Cgroups};
pub use disk::Disk;
pub use job::{JobBoard, JobSlot, MAX_PAUSE, Notice};
pub(crate) use level::Level;
pub use level::Unwritten;

use crate::os::process::Resident;
use crate::os::raw::read_numbers;
use crate::settings;
use crate::sync::Relaxed;
use crate::sync::plain::{AtomicUsize, TryLock};
use job::Member;

pub(crate) struct Gauge {
    pub(crate) job: Member,
    /// The notices that have been given, where there is no job to share them with.
    notices: AtomicUsize,
    state: TryLock<State>,
}

struct State {
    unwritten: Unwritten,
    cgroups: Cgroups,
    /// With the next, two flags and no `Option`: the heap starts as zeros, which keeps it out of the library's file.
    has_looked: bool,
    /// As of the first look. Groups that had no limit then are not read again.
    has_cgroup_limit: bool,
}

impl Gauge {
    pub(crate) const fn new() -> Self {
        let state = TryLock::new(State {
            unwritten: Unwritten::new(0),
            cgroups: Cgroups::NONE,
            has_looked: false,
            has_cgroup_limit: false,
        });
        Self { job: Member::new(), notices: AtomicUsize::new(0), state }
    }

    /// The nearest limit, for a caller that has `committed` anonymous bytes. The machine's memory counts as one only
    /// `with_machine`. `None` while another thread is measuring.
    pub(crate) fn measure(&self, committed: usize, with_machine: bool) -> Option<Level> {
        self.state.try_with(|state| {
            self.job.join();
            state.measure(self.job.level(), committed, with_machine)
        })
    }

    /// Whether measuring opens no file. A thread of ours must not take descriptors from a program that has not asked
    /// for a limit: one that believes itself single-threaded may count on their numbers.
    pub(crate) fn is_unobtrusive(&self) -> bool {
        self.job.level().is_some()
    }

    /// True the first time for the whole job.
    pub(crate) fn is_first(&self, notice: Notice) -> bool {
        self.notices.fetch_or(notice as usize, Relaxed) & notice as usize == 0 && self.job.is_first(notice)
    }

    /// # Safety
    /// The caller is the only thread of a forked child, which has inherited `committed` bytes.
    pub(crate) unsafe fn restart_in_child(&self, committed: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.state.reopen(|state, _| state.unwritten.bytes = 0) };
        self.job.restart_in_child(committed);
    }
}

impl State {
    /// The nearest limit, and how much of it holds memory that the kernel cannot reclaim.
    fn measure_cgroups(&mut self) -> Option<[usize; 2]> {
        if core::mem::replace(&mut self.has_looked, true) && !self.has_cgroup_limit {
            return None;
        } else if !self.has_cgroup_limit {
            self.cgroups.find(c"/proc/self/cgroup");
        }
        let CgroupLimit { bytes, free } = self.cgroups.nearest()?;
        self.has_cgroup_limit = true;
        Some([bytes, bytes - free])
    }

    /// `job` is the job's level, with the limit that its command was given.
    fn measure(&mut self, job: Option<(Level, usize)>, committed: usize, with_machine: bool) -> Level {
        let stated = Some(settings::memory_limit()).filter(|&limit| limit > 0 && job.is_none_or(|job| job.1 != limit));
        let job = job.map(|(level, _)| level);
        let cgroup = if job.is_none() { self.measure_cgroups() } else { None };
        let with_machine = with_machine && job.is_none();
        let Some(own) = (stated.is_some() || cgroup.is_some() || with_machine).then(Resident::read).flatten() else {
            return job.unwrap_or(Level::UNLIMITED);
        };
        let (held, unwritten) = (own.anonymous + own.shared, self.unwritten.update(committed, own.anonymous));
        let level = |[limit, resident]: [usize; 2]| Level::new(limit, resident, unwritten);
        // What others have of the machine is no part of the job's limit.
        let available = with_machine.then(|| read_numbers(c"/proc/meminfo", ["MemAvailable:"])[0]).flatten();
        let machine = available.map(|kib| level([held + (kib << 10), held]));
        let stated = stated.map(|limit| Level { is_stated: true, ..level([limit, held]) });
        let levels = [job, cgroup.map(level), machine, stated].into_iter().flatten();
        levels.min_by_key(Level::room).unwrap_or(Level::UNLIMITED)
    }
}

/// For a pool's thread: how many idle bytes of host memory it should give back now, of the `idle` that it has.
pub(crate) fn idle_excess(idle: usize) -> usize {
    static GAUGE: Gauge = Gauge::new();
    GAUGE.measure(0, false).map_or(0, |level| level.idle_excess(idle))
}
