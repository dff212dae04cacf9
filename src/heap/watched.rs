//! Showing the heap's counters to `millpond run`.
//!
//! Only `fork` waits for the lock here. Everyone else tries it, and leaves the posting to its holder.

use super::Heap;
use super::map::CHUNK;
use super::pages::chunks;
use crate::metrics::{PoolStats, Stats, Usage};
use crate::os::{self, memory};
use crate::settings;
use crate::space::classes;
use crate::sync::Relaxed;
use crate::watch::{self, Board, Origin, Reading};

/// A smaller heap opens no board, so a tree of short commands pays nothing for being watched.
const POST_FROM: usize = 1 << 20;
pub(super) const PERIOD_MS: u64 = 200;
/// The pause after a count of resident pages is this many times what the count took.
const COUNT_COST_RATIO: u64 = 1000;

pub(super) struct Watched {
    board: Option<Board>,
    is_refused: bool,
    /// The least live bytes of the last period.
    floor: usize,
    floor_until_ms: u64,
    next_count_ms: u64,
    unwritten: usize,
    inherited: Usage,
}

impl Watched {
    pub(super) const NEW: Self = Self {
        board: None,
        is_refused: false,
        floor: 0,
        floor_until_ms: 0,
        next_count_ms: 0,
        unwritten: 0,
        inherited: Usage::ZERO,
    };

    fn post(&mut self, memory: Stats) {
        self.board.take_if(|board| !board.is_this_process());
        if self.board.is_none() && !self.is_refused && memory.current.committed >= POST_FROM {
            let opened = watch::open(watch::COUNTERS, watch::WORDS);
            self.is_refused = !matches!(opened, Ok(_) | Err(libc::EAGAIN | libc::EMFILE | libc::ENOMEM));
            self.board = opened.ok();
        }
        let Some(board) = &self.board else { return };
        let dip = if os::now_ms() < self.floor_until_ms { memory.current.live.saturating_sub(self.floor) } else { 0 };
        let stats = PoolStats { memory, ..PoolStats::default() };
        Reading { origin: Origin::Heap, stats, dip, unwritten: self.unwritten, inherited: self.inherited }.post(board);
    }
}

impl Heap {
    #[inline(never)]
    fn if_watched(&self, work: impl FnOnce(&mut Watched)) {
        if let Some(mut watched) = settings::watcher().and_then(|_| self.watched.try_lock()) {
            work(&mut watched);
        }
    }

    /// Samples the peaks of a heap that has grown.
    pub(super) fn note_growth(&self) {
        let stats = self.stats();
        self.if_watched(|watched| watched.post(stats));
    }

    /// Posts the counters if a period has passed. Only the helper has the time to count resident pages too.
    pub(super) fn post_if_due(&self, now: u64, may_count: bool) {
        if now < self.next_post_ms.load(Relaxed) {
            return;
        }
        // A little short, so that a tick of the same length is never just too early.
        self.next_post_ms.store(now + PERIOD_MS - PERIOD_MS / 10, Relaxed);
        self.if_watched(|watched| {
            // The first dip, and one after a long pause, reach too far back.
            let is_recent = now < core::mem::replace(&mut watched.floor_until_ms, now + PERIOD_MS) + 4 * PERIOD_MS;
            if may_count && now >= watched.next_count_ms {
                let began = os::thread_time_ns();
                watched.unwritten = self.count_unwritten();
                watched.next_count_ms = now + (os::thread_time_ns() - began) * COUNT_COST_RATIO / 1_000_000;
            }
            let small: usize =
                classes::all().iter().map(|class| self.classes[class.index].central.lock().take_dip(class)).sum();
            let dip = small + self.pages.lock().take_dip();
            let stats = self.stats();
            watched.floor = stats.current.live.saturating_sub(if is_recent { dip } else { 0 });
            watched.post(stats);
        });
    }

    /// Whether the counters can go out of date with no call to the heap, as the program fills its blocks.
    pub(super) fn has_unwritten(&self) -> bool {
        self.watched.try_lock().is_some_and(|watched| watched.unwritten > CHUNK && watched.board.is_some())
    }

    /// Without this, filling a block that was allocated long ago would look like growth outside the heap.
    fn count_unwritten(&self) -> usize {
        let pages = self.pages.lock();
        let (before, (range, mapped)) = (pages.committed(), pages.addresses());
        drop(pages);
        let ours = range.inner(CHUNK).pieces(CHUNK).filter(|chunk| chunks::is_ours(chunk.start));
        let vacant: usize = ours.map(|chunk| CHUNK - memory::resident_bytes(chunk).unwrap_or(CHUNK)).sum();
        before.min(self.pages.lock().committed()).saturating_sub(mapped.saturating_sub(vacant))
    }

    /// Leaves the parent's board, and notes what the child starts with.
    pub(super) fn watch_child(&self) {
        self.if_watched(|watched| *watched = Watched { inherited: self.stats().current, ..Watched::NEW });
    }
}
