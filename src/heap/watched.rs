//! Showing the heap's counters to `millpond run`.

use super::stats::{Accounts, Effort};
use crate::metrics::PoolStats;
use crate::os;
use crate::os::backing::CHUNK;
use crate::os::board::Board;
use crate::settings;
use crate::sync::Relaxed;
use crate::sync::plain::{AtomicU64, TryLock};
use crate::watch::{self, Counters, HeapPlaces, Origin};

/// A smaller heap opens no board, so a tree of short commands pays nothing for being watched.
const POST_FROM: usize = 1 << 20;
pub(super) const PERIOD_MS: u64 = 200;
/// The pause after a count of resident pages is this many times what the count took.
const COUNT_COST_RATIO: u64 = 1000;

pub(super) struct Watched {
    next_post_ms: AtomicU64,
    state: TryLock<State>,
}

struct State {
    board: Option<Board>,
    is_refused: bool,
    /// The least live bytes of the last period.
    floor: usize,
    floor_until_ms: u64,
    next_count_ms: u64,
    /// Kept here, since it is too large for the stack of an allocating thread.
    counters: Counters,
}

impl Watched {
    pub(super) const fn new() -> Self {
        let state = State {
            board: None,
            is_refused: false,
            floor: 0,
            floor_until_ms: 0,
            next_count_ms: 0,
            counters: Counters::new(Origin::Heap, PoolStats::EMPTY),
        };
        Self { next_post_ms: AtomicU64::new(0), state: TryLock::new(state) }
    }
}

impl State {
    #[inline(never)]
    fn post(&mut self) {
        let current = &self.counters.stats.memory.current;
        self.board.take_if(|board| !board.is_this_process());
        if self.board.is_none() && !self.is_refused && current.committed >= POST_FROM {
            let opened = watch::open(watch::COUNTERS, watch::COUNTER_WORDS);
            self.is_refused = !matches!(opened, Ok(_) | Err(libc::EAGAIN | libc::EMFILE | libc::ENOMEM));
            self.board = opened.ok();
        }
        let Some(board) = &self.board else { return };
        self.counters.low_water_gap =
            if os::now_ms() < self.floor_until_ms { current.live.saturating_sub(self.floor) } else { 0 };
        self.counters.post(board);
    }
}

impl Watched {
    fn if_watched<T>(&self, work: impl FnOnce(&mut State) -> T) -> Option<T> {
        settings::watcher().and_then(|_| self.state.try_with(work))
    }

    /// Tells where the heap that this is a part of lies.
    pub(super) fn set_places(&self, places: HeapPlaces) {
        self.state.try_with(|state| state.counters.places = places);
    }

    /// Samples the peaks of a heap that has grown.
    #[inline(never)]
    pub(super) fn note_growth(&self, accounts: Accounts) {
        let post = |state: &mut State| {
            accounts.fill_stats(Effort::Bounded, &mut state.counters.stats.memory);
            state.post();
        };
        if self.if_watched(post).is_none() {
            accounts.usage(Effort::Bounded);
        }
    }

    /// Posts the counters if a period has passed. Only the helper has the time to be exact, and to count resident pages.
    #[inline(never)]
    pub(super) fn post_if_due(&self, accounts: Accounts, now: u64, effort: Effort) {
        if now < self.next_post_ms.load(Relaxed) {
            return;
        }
        // A little short, so that a tick of the same length is never just too early.
        self.next_post_ms.store(now + PERIOD_MS - PERIOD_MS / 10, Relaxed);
        self.if_watched(|state| {
            // Ignore the low-water mark if the last report is over a second old.
            let is_recent = now < core::mem::replace(&mut state.floor_until_ms, now + PERIOD_MS) + 4 * PERIOD_MS;
            if effort == Effort::Exact && now >= state.next_count_ms {
                let began = os::thread_time_ns();
                state.counters.unwritten = accounts.count_unwritten();
                state.counters.unwritten_counts += 1;
                state.next_count_ms = now + (os::thread_time_ns() - began) * COUNT_COST_RATIO / 1_000_000;
            }
            let (low_water_gap, stats) = (accounts.take_low_water_gap(), &mut state.counters.stats.memory);
            accounts.fill_stats(effort, stats);
            state.floor = stats.current.live.saturating_sub(if is_recent { low_water_gap } else { 0 });
            state.post();
        });
    }

    /// Whether the counters can go out of date with no call to the heap, as the program fills its blocks.
    pub(super) fn has_unwritten(&self) -> bool {
        self.if_watched(|state| state.counters.unwritten > CHUNK && state.board.is_some()) == Some(true)
    }

    /// Leaves the parent's board, and notes what the child starts with.
    ///
    /// # Safety
    /// The caller is the only thread.
    pub(super) unsafe fn restart(&self, accounts: Accounts) {
        // A board that a thread of the parent was using is not dropped.
        let forget = |state: &mut State, was_held: bool| core::mem::forget(state.board.take_if(|_| was_held));
        // SAFETY: the caller's promise.
        unsafe { self.state.reopen(forget) };
        self.if_watched(|state| {
            (state.board, state.is_refused, state.floor_until_ms, state.next_count_ms) = (None, false, 0, 0);
            state.counters.unwritten = 0;
            [state.counters.inherited, _] = accounts.usage(Effort::Exact);
        });
    }
}
