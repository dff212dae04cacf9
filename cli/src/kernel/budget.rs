//! Keeping one kind of work to a share of a core.

use rustix::time::{ClockId, clock_gettime};
use std::time::Instant;

/// Work that is out of credit is still done after this many times its last cost, once that is also this share of the
/// run so far. A series that stalled for longer would read as flat.
const OVERDUE_COSTS: f64 = 20.0;
const OVERDUE_SHARE: f64 = 1.0 / 24.0;

pub struct Budget {
    share: f64,
    /// In seconds of processor time, as of `since`.
    credit: f64,
    since: Instant,
    most_credit: f64,
    started: Instant,
    last_cost: f64,
}

/// The processor time of this thread.
pub fn thread_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The usual cost of some work, after it has taken `latest` seconds. One slow turn does not raise it by much.
pub fn smoothed_cost(usual: f64, latest: f64) -> f64 {
    0.8 * usual + 0.2 * latest.clamp(0.0, 4.0 * usual + 0.001)
}

impl Budget {
    /// `advance` is the seconds that it may spend before it has earned any.
    pub fn new(share: f64, advance: f64) -> Self {
        let (now, most_credit) = (Instant::now(), advance.max(60.0 * share));
        Self { share, credit: advance, since: now, most_credit, started: now, last_cost: 0.0 }
    }

    pub fn credit(&self) -> f64 {
        self.credit + self.share * self.idle_seconds()
    }

    pub fn idle_seconds(&self) -> f64 {
        self.since.elapsed().as_secs_f64()
    }

    /// Whether work of this cost has waited too long, whatever the credit.
    pub fn is_overdue(&self, cost: f64) -> bool {
        self.idle_seconds() > (OVERDUE_COSTS * cost).max(OVERDUE_SHARE * self.started.elapsed().as_secs_f64())
    }

    /// Whether it is out of debt or overdue, and has rested for `seconds`.
    pub fn is_due(&self, seconds: f64) -> bool {
        (self.credit() >= 0.0 || self.is_overdue(self.last_cost)) && self.idle_seconds() >= seconds
    }

    /// Whether this many times its last cost have passed, whatever the credit.
    pub fn has_rested_for_costs(&self, costs: f64) -> bool {
        self.idle_seconds() >= costs * self.last_cost
    }

    /// Runs `work`, and returns its result and its cost.
    pub fn spend<T>(&mut self, work: impl FnOnce() -> T) -> (T, f64) {
        let began = thread_seconds();
        let result = work();
        let cost = thread_seconds() - began;
        self.charge(cost);
        (result, cost)
    }

    /// For work that has just taken these seconds. Long savings lapse.
    pub fn charge(&mut self, cost: f64) {
        (self.credit, self.since) = ((self.credit() - cost).min(self.most_credit), Instant::now());
        self.last_cost = cost;
    }
}
