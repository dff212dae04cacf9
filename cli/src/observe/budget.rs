//! Keeping one kind of work to a share of a core.

use rustix::time::{ClockId, clock_gettime};
use std::time::Instant;

pub struct Budget {
    share: f64,
    /// In seconds of processor time, as of `since`.
    credit: f64,
    since: Instant,
    most_credit: f64,
}

fn thread_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

impl Budget {
    /// `advance` is the seconds that it may spend before it has earned any.
    pub fn new(share: f64, advance: f64) -> Self {
        Self { share, credit: advance, since: Instant::now(), most_credit: advance.max(60.0 * share) }
    }

    pub fn credit(&self) -> f64 {
        self.credit + self.share * self.idle_seconds()
    }

    pub fn idle_seconds(&self) -> f64 {
        self.since.elapsed().as_secs_f64()
    }

    /// Whether it is out of debt, and has rested for `seconds`.
    pub fn is_due(&self, seconds: f64) -> bool {
        self.credit() >= 0.0 && self.idle_seconds() >= seconds
    }

    /// Runs `work`, and returns its result and its cost. Long savings lapse.
    pub fn spend<T>(&mut self, work: impl FnOnce() -> T) -> (T, f64) {
        let began = thread_seconds();
        let result = work();
        let cost = thread_seconds() - began;
        (self.credit, self.since) = ((self.credit() - cost).min(self.most_credit), Instant::now());
        (result, cost)
    }
}
