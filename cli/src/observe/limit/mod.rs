//! The limit that a job will meet first, and whether it is about to. All that concerns the host's limit is here.

mod cgroup;
mod enforce;
mod rules;

pub use enforce::Enforcer;
pub use rules::Rules;

use crate::recording::{Limit, Limiter};
use cgroup::Cgroups;
use millpond::__private::JobSample;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A job is near its limit with this share of it left, or with the second share if that lasts only `HURRY_SECONDS`.
const NEAR_SHARES: [f64; 2] = [0.1, 0.2];
const HURRY_SECONDS: f64 = 0.5;
/// A job that has less than this share of what is in use is not the reason why the limit is near.
const LEAST_OWN_SHARE: f64 = 0.2;
/// How far back a block's allocation counts as recent.
const RECENT: Duration = Duration::from_secs(10);
/// The job's size is looked at before it could fill its room at this speed, which is a few times what one thread does.
const BYTES_PER_SECOND: f64 = 20e9;
const LEAST_PAUSE: Duration = Duration::from_millis(4);
const MAX_AGE: Duration = Duration::from_secs(1);

/// The job's sizes at one sample.
#[derive(Clone, Copy)]
struct Sizes {
    time: Instant,
    resident: u64,
    allocated: u64,
}

pub struct Limits {
    pub rules: Rules,
    cgroups: Cgroups,
    /// The heaps' growth, as read before the sample that is being taken.
    growth: Option<JobSample>,
    disk: Option<Limit>,
    /// As last read, with the job's sizes then.
    nearest: Option<(Limit, Sizes)>,
    recent: VecDeque<Sizes>,
}

/// The machine's memory and what is available of it, and the same for swap. gVisor lacks fields that procfs insists on.
fn machine() -> Option<[u64; 4]> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let field = |name| super::tree::status_field(&text, name).map(|kib| kib * 1024);
    let [swap, free_swap] = ["SwapTotal", "SwapFree"].map(|name| field(name).unwrap_or(0));
    Some([field("MemTotal")?, field("MemAvailable")?, swap, free_swap])
}

/// For a job that has `resident` bytes.
fn nearest(cgroups: &Cgroups, stated: Option<u64>, resident: u64) -> Option<Limit> {
    let [memory, available, swap, free_swap] = machine()?;
    let machine = Limit { of: Limiter::Machine, bytes: memory + swap, free_bytes: available + free_swap };
    let stated = stated.map(|bytes| Limit { of: Limiter::Stated, bytes, free_bytes: bytes.saturating_sub(resident) });
    stated.into_iter().chain(cgroups.limits(memory, free_swap)).chain([machine]).min_by_key(|limit| limit.free_bytes)
}

impl Limits {
    pub fn of(id: i32, rules: Rules) -> Self {
        Self { rules, cgroups: Cgroups::of(id), growth: None, disk: None, nearest: None, recent: VecDeque::new() }
    }

    pub fn oom_kills(&self) -> u64 {
        self.cgroups.oom_kills()
    }

    pub fn nearest(&self) -> Option<Limit> {
        self.nearest.map(|(limit, _)| limit)
    }

    /// That of the spill folder's disk.
    pub fn disk(&self) -> Option<Limit> {
        self.disk
    }

    pub fn begin_sample(&mut self) {
        self.growth = self.rules.sample();
    }

    /// Takes in a sample, and tells the job's heaps. `resident` leaves out mapped files, and `allocated` is what sampled blocks add up to.
    pub fn update(&mut self, resident: u64, allocated: u64) {
        let now = Sizes { time: Instant::now(), resident, allocated };
        let is_stale = |(limit, then): (Limit, Sizes)| {
            then.time.elapsed() > MAX_AGE || then.resident.abs_diff(resident) > limit.free_bytes / 32
        };
        if self.nearest.is_none_or(is_stale) {
            self.nearest = nearest(&self.cgroups, self.rules.stated, resident).map(|limit| (limit, now));
            self.disk = self.rules.disk();
        }
        if let Some((limit, then)) = self.nearest {
            let free_bytes = (limit.free_bytes + then.resident).saturating_sub(resident);
            self.rules.publish(self.growth.take(), Limit { free_bytes, ..limit }, resident);
        }
        self.recent.retain(|sizes| sizes.time.elapsed() < RECENT);
        self.recent.push_back(now);
    }

    /// How long the job's size may go unobserved.
    pub fn longest_pause(&self) -> Duration {
        let seconds = |limit: Limit| Duration::from_secs_f64(limit.free_bytes as f64 / BYTES_PER_SECOND);
        self.nearest().map_or(Duration::MAX, seconds).max(LEAST_PAUSE)
    }

    /// Whether the job has grown by so much since the last sample that the next should not wait.
    pub fn is_urgent(&self, growth: u64) -> bool {
        self.nearest().is_some_and(|limit| growth > (limit.free_bytes / 8).max(limit.bytes / 100))
    }

    /// Whether the job would reach its limit within a second, at the rate of the last two samples.
    pub fn is_closing_in(&self) -> bool {
        self.nearest().zip(rate(&self.recent)).is_some_and(|(limit, rate)| rate > limit.free_bytes as f64)
    }

    /// The limit, if the job is about to reach it.
    pub fn near(&self) -> Option<Limit> {
        // A job that spills is expected to come closer, and to allocate more than fits.
        let is_left_room =
            |limit: &Limit| self.disk.is_some() && limit.free_bytes as f64 >= NEAR_SHARES[0] * limit.bytes as f64;
        self.nearest().filter(|limit| !is_left_room(limit) && is_near(*limit, &self.recent).unwrap_or(false))
    }
}

/// In bytes a second.
fn rate(recent: &VecDeque<Sizes>) -> Option<f64> {
    let (now, before) = (recent.back()?, recent.iter().nth_back(1)?);
    Some(now.resident.saturating_sub(before.resident) as f64 / (now.time - before.time).as_secs_f64())
}

fn is_near(limit: Limit, recent: &VecDeque<Sizes>) -> Option<bool> {
    let (now, rate) = (recent.back()?, rate(recent)?);
    let (free, size) = (limit.free_bytes as f64, limit.bytes as f64);
    let is_hurrying = free < NEAR_SHARES[1] * size && free < rate * HURRY_SECONDS;
    // It has allocated more than fits, and has filled a quarter of the room that it had then.
    let is_filling = |then: &Sizes| {
        let filled = now.resident.saturating_sub(then.resident);
        now.allocated.saturating_sub(then.allocated) > filled + limit.free_bytes && filled > limit.free_bytes / 3
    };
    let is_close = free < NEAR_SHARES[0] * size || is_hurrying || (rate > 0.0 && recent.iter().any(is_filling));
    Some(is_close && now.resident as f64 >= LEAST_OWN_SHARE * (size - free))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a job that is alone under a limit of 1000, sampled ten times a second.
    fn is_near_after(samples: &[(u64, u64)]) -> bool {
        let start = Instant::now();
        let sizes = |(&(resident, allocated), tick)| Sizes {
            time: start + Duration::from_millis(100) * tick,
            resident,
            allocated,
        };
        let limit = Limit { of: Limiter::Cgroup, bytes: 1000, free_bytes: 1000 - samples[samples.len() - 1].0 };
        is_near(limit, &samples.iter().zip(0..).map(sizes).collect()).unwrap()
    }

    #[test]
    fn a_job_is_near_when_full_or_fast_or_filling_what_cannot_fit() {
        assert!(is_near_after(&[(909, 0), (910, 0)]) && !is_near_after(&[(849, 0), (850, 0)]));
        assert!(is_near_after(&[(700, 0), (850, 0)]) && !is_near_after(&[(100, 90), (700, 690)]));
        assert!(is_near_after(&[(100, 50), (120, 2050), (400, 2050)]));
        assert!(!is_near_after(&[(100, 50), (120, 2050), (130, 2050)]));
    }
}
