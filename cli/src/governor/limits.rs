//! The limit that a job will meet first.

use crate::kernel::tree::status_field;
use crate::recording::{Limit, Limiter};
use millpond::__private::limit::{CgroupLimit, Cgroups};
use std::ffi::CString;
use std::path::PathBuf;

/// What the user has said.
#[derive(Clone, Default)]
pub struct Rules {
    pub stated: Option<u64>,
    pub spill: Option<Spill>,
}

#[derive(Clone)]
pub struct Spill {
    pub folder: PathBuf,
    pub limit: Option<u64>,
}

impl Rules {
    pub fn is_any(&self) -> bool {
        self.stated.is_some() || self.spill.is_some()
    }
}

pub struct Limits {
    pub rules: Rules,
    cgroups: Cgroups,
    earlier_kills: usize,
}

/// gVisor lacks fields that procfs insists on.
fn machine() -> Option<Limit> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let field = |name| status_field(&text, name).map(|kib| kib * 1024);
    let [swap, free_swap] = ["SwapTotal", "SwapFree"].map(|name| field(name).unwrap_or(0));
    Some(Limit {
        of: Limiter::Machine,
        bytes: field("MemTotal")? + swap,
        free_bytes: field("MemAvailable")? + free_swap,
    })
}

impl Limits {
    /// With the cgroups of the process `id`.
    pub fn of(id: i32, rules: Rules) -> Self {
        let mut cgroups = Cgroups::NONE;
        cgroups.find(&CString::new(format!("/proc/{id}/cgroup")).expect("it has no zero"));
        Self { rules, earlier_kills: cgroups.oom_kills(), cgroups }
    }

    pub fn oom_kills(&mut self) -> u64 {
        self.cgroups.oom_kills().saturating_sub(self.earlier_kills) as u64
    }

    /// Whether the kernel would kill this command with the job.
    pub fn kills_whole_group(&mut self) -> bool {
        self.cgroups.kills_whole_group()
    }

    /// For a job that has `charged` bytes.
    pub fn nearest(&mut self, charged: u64) -> Option<Limit> {
        let stated = self.rules.stated.map(|bytes| Limit {
            of: Limiter::Stated,
            bytes,
            free_bytes: bytes.saturating_sub(charged),
        });
        let cgroup = self.cgroups.nearest();
        let cgroup = cgroup.map(|CgroupLimit { bytes, free }| Limit {
            of: Limiter::Cgroup,
            bytes: bytes as u64,
            free_bytes: free as u64,
        });
        [stated, cgroup, machine()].into_iter().flatten().min_by_key(|limit| limit.free_bytes)
    }
}
