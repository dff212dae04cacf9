//! Whether a job is about to reach the limit that the governor has found.

use crate::governor::Spill;
use crate::recording::{Limit, Limiter};
use millpond::__private::limit::Disk;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A job is near its limit with this share of it left, or with the second share if that lasts only `HURRY_SECONDS`.
const NEAR_SHARES: [f64; 2] = [0.1, 0.2];
/// All growth spills when a twentieth is left, so a job that may spill is near only with less.
const SPILLING_NEAR_SHARE: f64 = 0.04;
const HURRY_SECONDS: f64 = 0.5;
/// A job that has less than this share of what is in use is not the reason why the limit is near.
const LEAST_OWN_SHARE: f64 = 0.2;
/// How far back a block's allocation counts as recent.
const RECENT: Duration = Duration::from_secs(10);
/// How often the spill folder's disk is asked for its room.
const DISK_PERIOD: Duration = Duration::from_millis(500);

/// The job's sizes at one sample.
#[derive(Clone, Copy)]
struct Sizes {
    time: Instant,
    resident: u64,
    allocated: u64,
}

pub struct Approach {
    spill: Option<Spill>,
    /// With when it was read.
    disk: Option<(Limit, Instant)>,
    nearest: Option<Limit>,
    recent: VecDeque<Sizes>,
}

impl Approach {
    pub fn new(spill: Option<Spill>) -> Self {
        Self { spill, disk: None, nearest: None, recent: VecDeque::new() }
    }

    pub fn nearest(&self) -> Option<Limit> {
        self.nearest
    }

    /// The room that the job has on the spill folder's disk.
    pub fn disk(&self) -> Option<Limit> {
        self.disk.map(|(limit, _)| limit)
    }

    /// Takes in a sample. `resident` leaves out mapped files, and `allocated` is what sampled blocks add up to.
    pub fn update(&mut self, nearest: Option<Limit>, resident: u64, allocated: u64, spilled: u64) {
        self.nearest = nearest;
        if self.disk.is_none_or(|(_, time)| time.elapsed() > DISK_PERIOD) {
            self.disk = self.spill.as_ref().and_then(|spill| {
                let disk = rustix::fs::statvfs(&spill.folder).ok()?;
                let [bytes, free] = [disk.f_blocks, disk.f_bavail].map(|blocks| (blocks * disk.f_frsize) as usize);
                let (limit, held) = (spill.limit.unwrap_or(0) as usize, spilled as usize);
                let free_bytes = Disk { bytes, free, limit, held, unwritten: 0 }.room() as u64;
                Some((Limit { of: Limiter::Disk, bytes: spilled + free_bytes, free_bytes }, Instant::now()))
            });
        }
        self.recent.retain(|sizes| sizes.time.elapsed() < RECENT);
        self.recent.push_back(Sizes { time: Instant::now(), resident, allocated });
    }

    /// Whether the job would reach its limit within a second, at the rate of the last two samples.
    pub fn is_closing_in(&self) -> bool {
        self.nearest().zip(rate(&self.recent)).is_some_and(|(limit, rate)| rate > limit.free_bytes as f64)
    }

    /// The limit, if the job is about to reach it. A job whose growth `is_paused` shows no rate.
    pub fn near(&self, is_paused: bool) -> Option<Limit> {
        // A job that spills is expected to come closer, and to allocate more than fits.
        let is_left_room = |limit: &Limit| {
            let share =
                |disk: Limit| if disk.free_bytes > limit.free_bytes { SPILLING_NEAR_SHARE } else { NEAR_SHARES[0] };
            self.disk().is_some_and(|disk| limit.free_bytes as f64 >= share(disk) * limit.bytes as f64)
        };
        self.nearest().filter(|limit| !is_left_room(limit) && is_near(*limit, &self.recent, is_paused).unwrap_or(false))
    }
}

/// In bytes a second.
fn rate(recent: &VecDeque<Sizes>) -> Option<f64> {
    let (now, before) = (recent.back()?, recent.iter().nth_back(1)?);
    Some(now.resident.saturating_sub(before.resident) as f64 / (now.time - before.time).as_secs_f64())
}

fn is_near(limit: Limit, recent: &VecDeque<Sizes>, is_paused: bool) -> Option<bool> {
    let (now, rate) = (recent.back()?, rate(recent).unwrap_or(0.0));
    let (free, size) = (limit.free_bytes as f64, limit.bytes as f64);
    let is_hurrying = free < NEAR_SHARES[1] * size && (is_paused || free < rate * HURRY_SECONDS);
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
        is_near(limit, &samples.iter().zip(0..).map(sizes).collect(), false).unwrap()
    }

    #[test]
    fn a_job_is_near_when_full_or_fast_or_filling_what_cannot_fit() {
        assert!(is_near_after(&[(909, 0), (910, 0)]) && !is_near_after(&[(849, 0), (850, 0)]));
        assert!(is_near_after(&[(700, 0), (850, 0)]) && !is_near_after(&[(100, 90), (700, 690)]));
        assert!(is_near_after(&[(100, 50), (120, 2050), (400, 2050)]));
        assert!(!is_near_after(&[(100, 50), (120, 2050), (130, 2050)]));
    }
}
