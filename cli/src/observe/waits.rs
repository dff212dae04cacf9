//! Noticing a pool whose budget keeps requests waiting while it serves none.

use super::boards::Boards;
use crate::recording::Wait;
use std::collections::HashMap;

/// A shorter wait is ordinary back-pressure.
const LEAST_MS: u64 = 2000;

#[derive(Default)]
pub struct Waits {
    /// By board, for pools with waiting requests: since when, and how many requests they had served and room they had then.
    pools: HashMap<u64, (u64, [u64; 2])>,
    /// The board and the start of the wait that was recorded last.
    recorded: Option<(u64, u64)>,
}

impl Waits {
    /// The longest wait, if that is another than at the last call. Its program and its site are left for the caller.
    pub fn update(&mut self, ms: u64, boards: &Boards) -> Option<Wait> {
        let (earlier, mut longest) = (std::mem::take(&mut self.pools), None::<(u64, Wait)>);
        for (board, reading) in boards.readings() {
            let Some(budget) = reading.stats.budget.filter(|budget| budget.waiting > 0) else { continue };
            let progress = [reading.stats.hits.wrapping_add(reading.stats.misses), budget.room as u64];
            let since_ms = earlier.get(&board.number).filter(|known| known.1 == progress).map_or(ms, |known| known.0);
            self.pools.insert(board.number, (since_ms, progress));
            if ms - since_ms >= LEAST_MS && longest.as_ref().is_none_or(|(_, other)| since_ms < other.since_ms) {
                let [requests, wanted_bytes, budget_bytes] =
                    [budget.waiting, budget.wanted, budget.limit].map(|value| value as u64);
                longest = Some((
                    board.number,
                    Wait { since_ms, pid: board.process, requests, wanted_bytes, budget_bytes, ..Wait::default() },
                ));
            }
        }
        let now = longest.as_ref().map(|(board, wait)| (*board, wait.since_ms));
        (std::mem::replace(&mut self.recorded, now) != now).then(|| longest.map(|(_, wait)| wait).unwrap_or_default())
    }
}
