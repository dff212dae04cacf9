//! One look at the limit, and what follows from it.

use super::board::Board;
use super::charges::Charges;
use super::kill;
use super::limits::Limits;
use super::pause::Pause;
use crate::kernel::budget::{smoothed_cost, thread_seconds};
use crate::kernel::segments::Key;
use crate::kernel::tree;
use crate::recording::{Limit, Limiter};
use millpond::__private::settings::WATCHER;
use parking_lot::Mutex;
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

/// The limit is looked at before the job could fill its room at this speed, which is a few times what one thread does.
const BYTES_PER_SECOND: f64 = 20e9;
const LEAST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// The pause is at least this many times what a look costs: while the job's size stays, and while it is rising fast.
const PAUSE_IN_COSTS: [f64; 2] = [100.0, 5.0];
/// How long heaps and pools have to give back the idle pages that alone put a job over its limit. A job that may spill always
/// gets this time, since its heaps learn only then of memory that has grown outside them.
const GRACE: Duration = Duration::from_secs(1);
/// How long a job that has been stopped for its kill is left for the observer's last sample.
const LAST_SAMPLE_TIME: Duration = Duration::from_millis(300);

/// What the governor last saw.
#[derive(Clone, Copy, Default)]
pub struct Status {
    pub limit: Option<Limit>,
    /// The number of a pause in the heaps' growth that waits for the observer.
    pub pause: Option<u32>,
    /// The stated limit, once the job is being killed for passing it.
    pub killed_at: Option<Limit>,
    /// The kernel's, since the job began. They are counted at the end.
    pub oom_kills: u64,
    /// Whether a spill file has. It is known at the end.
    pub has_lost_data: bool,
}

/// All that the governor shares with other threads.
#[derive(Default)]
pub struct Link {
    /// It is held only to copy the value.
    status: Mutex<Status>,
    /// From the observer: the free bytes that the job's heaps and pools could give back.
    pub idle_bytes: AtomicU64,
    /// From the observer: the last pause that it has looked at, and whether it has seen the job stopped for its kill.
    pub answered_pause: AtomicU32,
    pub has_last_sample: AtomicBool,
    /// Whether the user has been told that the limit is near.
    pub is_warned: AtomicBool,
}

impl Link {
    pub fn status(&self) -> Status {
        *self.status.lock()
    }
}

pub(super) struct Steps {
    limits: Limits,
    board: Option<Board>,
    /// Only for a job whose own size matters. A cgroup and the machine count for themselves.
    charges: Option<Charges>,
    pause: Option<Pause>,
    link: Arc<Link>,
    status: Status,
    over_since: Option<Instant>,
    /// The free bytes when the observer was last woken, or since then at their most.
    free_at_wake: u64,
    /// In seconds of processor time, smoothed.
    cost: f64,
}

impl Steps {
    pub(super) fn new(
        root: i32,
        limits: Limits,
        board: Option<Board>,
        pauses: bool,
        existing: HashSet<Key>,
        link: Arc<Link>,
    ) -> Self {
        let charges = limits.rules.is_any().then(|| Charges::new(root, existing));
        let (pause, status) = (pauses.then(Pause::default), Status::default());
        Self { limits, board, charges, pause, link, status, over_since: None, free_at_wake: 0, cost: 0.0 }
    }

    /// Returns how long to pause.
    pub(super) fn step(&mut self, wake: &impl Fn()) -> Duration {
        let (began, before) = (thread_seconds(), self.status);
        let growth = self.board.as_mut().map(Board::growth);
        self.refresh_charges();
        let mut charged = self.charges.as_ref().map_or(0, Charges::estimate);
        self.status.limit = self.limits.nearest(charged);
        self.cost = smoothed_cost(self.cost, thread_seconds() - began);
        if let Some(corrected) = self.walk_if_needed(charged, wake) {
            (charged, self.status.limit) = (corrected, self.limits.nearest(corrected));
        }
        let Some(limit) = self.status.limit else { return LONGEST_PAUSE };
        if let Some((board, growth)) = self.board.as_ref().zip(growth) {
            let promised = board.publish(&growth, limit, charged);
            if let Some(pause) = &mut self.pause {
                pause.update(
                    board,
                    limit,
                    promised,
                    self.link.answered_pause.load(Acquire),
                    self.link.is_warned.load(Acquire),
                );
                self.status.pause = pause.open();
            }
        }
        *self.link.status.lock() = self.status;

        let has_fallen_far = |free: u64| free.saturating_sub(limit.free_bytes) > (free / 8).max(limit.bytes / 100);
        self.free_at_wake = self.free_at_wake.max(limit.free_bytes);
        if has_fallen_far(self.free_at_wake) || self.status.pause > before.pause {
            self.free_at_wake = limit.free_bytes;
            wake();
        }
        let is_rising = before.limit.is_none_or(|before| before.free_bytes > limit.free_bytes + limit.free_bytes / 32);
        let affordable = PAUSE_IN_COSTS[usize::from(is_rising || self.status.pause.is_some())] * self.cost;
        Duration::from_secs_f64(affordable.max(limit.free_bytes as f64 / BYTES_PER_SECOND))
            .clamp(LEAST_PAUSE, LONGEST_PAUSE)
    }

    fn refresh_charges(&mut self) {
        let Some(charges) = &mut self.charges else { return };
        // A process whose parent ended between two looks is known by the key that it inherited.
        let identify = |(key, id): (u64, i32)| {
            let start_time = tree::start_time(id)?;
            (tree::variable(id, WATCHER)? == key.to_string()).then_some((id, start_time))
        };
        let claimants = self.board.iter().flat_map(|board| board.claimants().map(|id| (board.key, id)));
        let strays: Vec<_> =
            claimants.filter(|(_, id)| !charges.tree.members.contains_key(id)).filter_map(identify).collect();
        charges.refresh(strays.into_iter());
    }

    /// Checks the estimate against the page tables, and kills a job that is over its limit. Returns the new figure.
    fn walk_if_needed(&mut self, estimate: u64, wake: &impl Fn()) -> Option<u64> {
        let (charges, rules) = (self.charges.as_mut().filter(|_| self.status.killed_at.is_none())?, &self.limits.rules);
        let nearest = rules.stated.or(self.status.limit.map(|limit| estimate + limit.free_bytes))?;
        let is_over = |bytes: u64| rules.stated.is_some_and(|limit| bytes > limit);
        if !is_over(estimate) && !charges.wants_walk(nearest) {
            self.over_since = None;
            return None;
        }
        let known = Some(charges.walk(false)).filter(|&known| !is_over(known)).unwrap_or_else(|| charges.walk(true));
        self.over_since = is_over(known).then(|| self.over_since.unwrap_or_else(Instant::now));
        let in_use = known.saturating_sub(self.link.idle_bytes.load(Relaxed));
        let is_hopeless = is_over(in_use) && rules.spill.is_none();
        if self.over_since.is_some_and(|since| is_hopeless || since.elapsed() > GRACE) {
            let limit = Some(Limit { of: Limiter::Stated, bytes: nearest, free_bytes: 0 });
            self.status = Status { limit, killed_at: limit, ..self.status };
            *self.link.status.lock() = self.status;
            kill::stop(&mut charges.tree);
            let stopped = Instant::now();
            wake();
            while !self.link.has_last_sample.load(Relaxed) && stopped.elapsed() < LAST_SAMPLE_TIME {
                std::thread::sleep(LEAST_PAUSE);
            }
            kill::kill(&charges.tree);
        }
        Some(known)
    }

    pub(super) fn finish(mut self) {
        let (oom_kills, has_lost_data) =
            (self.limits.oom_kills(), self.board.as_ref().is_some_and(Board::has_lost_data));
        let mut status = self.link.status.lock();
        *status = Status { oom_kills, has_lost_data, ..*status };
    }
}
