//! Holding the heaps' growth near the limit until the user has been warned.
//!
//! Where a kill for memory ends the whole cgroup, it ends this command too, and a job can fill its last tenth in less time
//! than it takes to look up one line. Nothing but the heaps waits, and they do so a few times at most.

use super::board::Board;
use crate::recording::Limit;
use millpond::__private::limit::MAX_PAUSE;
use std::time::Instant;

/// The share of the limit from which heaps wait. What is left has to hold this command's reading of debug information.
const FIRST_SHARE: f64 = 0.85;
/// A job that allocates much and writes little is paused for nothing, so not often.
const MAX_PAUSES: u32 = 8;

#[derive(Default)]
pub struct Pause {
    /// The promised bytes from which heaps wait, unless [`FIRST_SHARE`] is more.
    from: u64,
    since: Option<Instant>,
    ended: u32,
}

impl Pause {
    /// The number of the pause that has yet to be answered, from 1.
    pub fn open(&self) -> Option<u32> {
        self.since.map(|_| self.ended + 1)
    }

    /// `answered` is the last pause that the observer has looked at, and `is_warned` whether the user has been told.
    pub fn update(&mut self, board: &Board, limit: Limit, promised: u64, answered: u32, is_warned: bool) {
        if is_warned || self.since.is_some_and(|since| since.elapsed() >= MAX_PAUSE) {
            (self.since, self.ended) = (None, MAX_PAUSES);
        } else if self.open().is_some_and(|open| answered >= open) {
            (self.since, self.ended, self.from) = (None, self.ended + 1, promised + limit.free_bytes / 2);
        }
        let from = self.from.max((FIRST_SHARE * limit.bytes as f64) as u64);
        board.pause_from((self.ended < MAX_PAUSES).then_some(from));
        if board.is_paused() {
            self.since.get_or_insert_with(Instant::now);
        }
    }
}
