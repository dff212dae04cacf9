//! A second allowance of time, for samples while the heap reaches new heights.
//!
//! A leak may be one block in ten of a size that is thinned for the sake of the other nine. Growth is what samples are for, so
//! it is worth more of them, and a job that does not grow pays nothing. As in the budget, a lost update changes no weight.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The live bytes are asked for this often, and a new height counts for that long.
const POLL_MS: u64 = 50;
const GROWING_MS: u64 = 1000;
/// A height is new if it is above the last by this much, and by one part in that many.
const LEAST_RISE: u64 = 1 << 20;
const RISE_SHARE: u64 = 256;
/// A sample should stand for no more than this, or one part in that many of the heap.
const WANTED_WEIGHT: u64 = 1 << 20;
const WEIGHT_SHARE: u64 = 128;
/// A nanosecond of debt is paid by this many on the clock: 2%.
const TIME_PER_CREDIT: u64 = 50;
/// Each time this much debt halves the rate.
const HALVING_DEBT_NS: u64 = 2_000_000;

pub(super) struct Growth {
    next_poll_ms: AtomicU64,
    until_ms: AtomicU64,
    highest: AtomicU64,
    /// The time on the clock, in nanoseconds, at which the debt will have been paid.
    paid_at: AtomicU64,
}

pub(super) static GROWTH: Growth = Growth::new();

impl Growth {
    const fn new() -> Self {
        let [next_poll_ms, until_ms, highest, paid_at] = [const { AtomicU64::new(0) }; _];
        Self { next_poll_ms, until_ms, highest, paid_at }
    }

    /// The highest level for a candidate that weighs `weight` at level 0. `None` unless the heap is growing.
    pub(super) fn most_level(&self, weight: u64, now_ms: u64, live: impl FnOnce() -> u64) -> Option<u8> {
        let highest = self.highest.load(Relaxed);
        if now_ms >= self.next_poll_ms.load(Relaxed) {
            self.next_poll_ms.store(now_ms + POLL_MS, Relaxed);
            let live = live();
            if live >= highest + LEAST_RISE.max(highest / RISE_SHARE) {
                self.highest.store(live, Relaxed);
                // A program's first bytes are no growth.
                self.until_ms.store(if highest == 0 { 0 } else { now_ms + GROWING_MS }, Relaxed);
            }
        }
        if now_ms >= self.until_ms.load(Relaxed) {
            return None;
        }
        let debt = self.paid_at.load(Relaxed).saturating_sub(now_ms * 1_000_000) / TIME_PER_CREDIT;
        let wanted = (WANTED_WEIGHT.max(highest / WEIGHT_SHARE) / weight.max(1)).checked_ilog2().unwrap_or(0);
        u8::try_from(u64::from(wanted) + debt / HALVING_DEBT_NS).ok()
    }

    /// For a sample that the budget alone might not have taken.
    pub(super) fn charge(&self, took_ns: u64, now_ms: u64) {
        // One that took longer was preempted.
        let cost = took_ns.min(HALVING_DEBT_NS) * TIME_PER_CREDIT;
        self.paid_at.store(self.paid_at.load(Relaxed).max(now_ms * 1_000_000) + cost, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of ten seconds that samples take, with a candidate every 0.1 ms.
    fn share(cost_ns: u64, live: impl Fn(u64) -> u64) -> f64 {
        let (growth, mut random, mut spent) = (Growth::new(), fastrand::Rng::with_seed(1), 0);
        for now_ms in (0..100_000).map(|step| 1000 + step / 10) {
            let level = growth.most_level(1 << 19, now_ms, || live(now_ms));
            if level.is_some_and(|level| random.u64(..).trailing_zeros() >= level.into()) {
                growth.charge(cost_ns, now_ms);
                spent += cost_ns;
            }
        }
        spent as f64 / 1e10
    }

    #[test]
    fn only_growth_gets_samples_and_they_keep_to_their_share() {
        for cost_ns in [20_000, 1_000_000] {
            assert!((0.015..0.023).contains(&share(cost_ns, |ms| ms << 14)), "{cost_ns}");
            assert_eq!(share(cost_ns, |ms| (500 << 20) - (ms % 100) * 4096), 0.0);
        }
    }
}
