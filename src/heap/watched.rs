//! Showing the heap's counters to `millpond run`.
//!
//! Rule 1 (one poster): the state belongs to the thread that has set `is_busy`. Nobody waits for it: a thread that finds it
//! set leaves the posting to the other.

use super::Heap;
use super::arena::ZoneId;
use super::stats::Effort;
use crate::metrics::PoolStats;
use crate::os::backing::CHUNK;
use crate::os::board::Board;
use crate::os::{self, Span, memory};
use crate::settings;
use crate::space::classes;
use crate::sync::plain::{AtomicBool, AtomicU64};
use crate::sync::{Acquire, Relaxed, Release};
use crate::watch::{self, Counters, Origin};
use core::cell::UnsafeCell;

/// A smaller heap opens no board, so a tree of short commands pays nothing for being watched.
const POST_FROM: usize = 1 << 20;
pub(super) const PERIOD_MS: u64 = 200;
/// The pause after a count of resident pages is this many times what the count took.
const COUNT_COST_RATIO: u64 = 1000;

pub(super) struct Watched {
    is_busy: AtomicBool,
    next_post_ms: AtomicU64,
    state: UnsafeCell<State>,
}

// SAFETY: rule 1 (one poster).
unsafe impl Sync for Watched {}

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
        Self { is_busy: AtomicBool::new(false), next_post_ms: AtomicU64::new(0), state: UnsafeCell::new(state) }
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
        self.counters.dip =
            if os::now_ms() < self.floor_until_ms { current.live.saturating_sub(self.floor) } else { 0 };
        self.counters.post(board);
    }
}

impl Heap {
    /// Returns whether it ran `work`.
    fn if_watched(&self, work: impl FnOnce(&mut State)) -> bool {
        let is_ours = settings::watcher().is_some() && !self.watched.is_busy.swap(true, Acquire);
        if is_ours {
            // SAFETY: rule 1 (one poster).
            work(unsafe { &mut *self.watched.state.get() });
            self.watched.is_busy.store(false, Release);
        }
        is_ours
    }

    /// Samples the peaks of a heap that has grown.
    #[inline(never)]
    pub(super) fn note_growth(&self) {
        let is_posted = self.if_watched(|state| {
            self.fill_stats(Effort::Bounded, &mut state.counters.stats.memory);
            state.post();
        });
        if !is_posted {
            self.usage(Effort::Bounded, &mut |_, _| ());
        }
    }

    /// Posts the counters if a period has passed. Only the helper has the time to be exact, and to count resident pages.
    #[inline(never)]
    pub(super) fn post_if_due(&self, now: u64, effort: Effort) {
        if now < self.watched.next_post_ms.load(Relaxed) {
            return;
        }
        // A little short, so that a tick of the same length is never just too early.
        self.watched.next_post_ms.store(now + PERIOD_MS - PERIOD_MS / 10, Relaxed);
        self.if_watched(|state| {
            // The first dip, and one after a long pause, reach too far back.
            let is_recent = now < core::mem::replace(&mut state.floor_until_ms, now + PERIOD_MS) + 4 * PERIOD_MS;
            if effort == Effort::Exact && now >= state.next_count_ms {
                let began = os::thread_time_ns();
                state.counters.unwritten = self.count_unwritten();
                state.counters.unwritten_counts += 1;
                state.next_count_ms = now + (os::thread_time_ns() - began) * COUNT_COST_RATIO / 1_000_000;
            }
            let small = classes::all().iter().map(|class| self.classes[class.index].central.lock().take_dip(class));
            let large = (0..self.arenas.count()).map(|index| self.with_arena(index, |arena| arena.take_dip()));
            let spilled = self.spill.has_files().then(|| self.spill.with_space(|space| space.take_dip()));
            let dip: usize = small.chain(large).chain(spilled).sum();
            let stats = &mut state.counters.stats.memory;
            self.fill_stats(effort, stats);
            state.floor = stats.current.live.saturating_sub(if is_recent { dip } else { 0 });
            state.post();
        });
    }

    /// Whether the counters can go out of date with no call to the heap, as the program fills its blocks.
    pub(super) fn has_unwritten(&self) -> bool {
        let mut has_unwritten = false;
        self.if_watched(|state| has_unwritten = state.counters.unwritten > CHUNK && state.board.is_some());
        has_unwritten
    }

    /// Without this, filling a block that was allocated long ago would look like growth outside the heap.
    #[inline(never)]
    fn count_unwritten(&self) -> usize {
        let accounted = || {
            let [current, _] = self.usage(Effort::Bounded, &mut |_, _| ());
            (current.committed - current.metadata).saturating_sub(current.spilled)
        };
        let (before, mut resident) = (accounted(), 0);
        for id in (0..2 * self.arenas.count()).map(ZoneId::from_index) {
            let (range, mapped) =
                self.with_arena(id.arena, |arena| (arena.zone(id.kind).addresses.range(), arena.zone(id.kind).mapped));
            let ours = Some(range).filter(|range| range.start != 0).unwrap_or(Span::EMPTY).pieces(CHUNK);
            let ours = ours.filter(|chunk| ZoneId::at(chunk.start) == Some(id));
            resident +=
                mapped.saturating_sub(ours.map(|chunk| CHUNK - memory::resident_bytes(chunk).unwrap_or(CHUNK)).sum());
        }
        before.min(accounted()).saturating_sub(resident)
    }

    /// Leaves the parent's board, and notes what the child starts with.
    ///
    /// # Safety
    /// The caller is the only thread.
    pub(super) unsafe fn watch_child(&self) {
        if self.watched.is_busy.swap(false, Relaxed) {
            // SAFETY: the caller's promise. A thread of the parent was using the board, so it is not dropped.
            unsafe { (&raw mut (*self.watched.state.get()).board).write(None) };
        }
        self.if_watched(|state| {
            (state.board, state.is_refused, state.floor_until_ms, state.next_count_ms) = (None, false, 0, 0);
            state.counters.unwritten = 0;
            [state.counters.inherited, _] = self.usage(Effort::Exact, &mut |_, _| ());
        });
    }
}
