//! What the threads' pace earns them: a cache for large blocks, or more arenas.

use crate::space::GRANULE;

/// The pace is measured over at least this many turns.
const TURNS: u32 = if cfg!(all(test, loom)) { 1 } else { 16 };
/// With longer turns, the arena's lock and bookkeeping are under 3% of the thread's time, and need no cache.
const CACHED_BELOW_NS: u32 = 8000;
/// With shorter turns, resetting the protection of each freed block would be over 10% of the thread's time.
const UNRESET_BELOW_NS: u32 = 64_000;
/// No thread writes faster than this.
const BYTES_PER_NS: usize = 32;

/// Measures how fast a thread frees large blocks and allocates new ones. A turn is a free followed by an allocation.
#[derive(Clone, Copy, Default)]
pub(in crate::heap) struct ChurnMeter {
    since_ns: u64,
    turns: u32,
    /// The mean length of the last turns, or 0 while it is unknown.
    turn_ns: u32,
    has_freed: bool,
}

impl ChurnMeter {
    /// The most resident bytes that a thread's cache of large blocks may hold.
    pub(in crate::heap) const BUDGET: usize = 4 << 20;
    /// No more threads than this keep blocks in one at a time. With thousands, each would keep pages that it uses a few times.
    pub(in crate::heap) const MAX_CACHES: u32 = 64;
    /// A cache that serves fewer requests in a tick is closed.
    pub(in crate::heap) const MIN_HITS_PER_TICK: u32 = 1000;

    pub(in crate::heap) fn note_free(&mut self) {
        self.has_freed = true;
    }

    /// For an allocation that the cache has served.
    #[inline]
    pub(in crate::heap) fn note_hit(&mut self) {
        self.turns = self.turns.saturating_add(1);
    }

    /// For any other. Returns true when a measurement has just ended, with turns that are short enough to earn a cache.
    pub(in crate::heap) fn note_alloc(&mut self, now_ns: impl FnOnce() -> u64) -> bool {
        self.turns = self.turns.saturating_add(core::mem::take(&mut self.has_freed).into());
        if self.turns < TURNS {
            return false;
        }
        let now = now_ns();
        let took = now.saturating_sub(core::mem::replace(&mut self.since_ns, now));
        (self.turns, self.turn_ns) = (0, (took / u64::from(self.turns)).clamp(1, u32::MAX.into()) as u32);
        self.turn_ns < CACHED_BELOW_NS
    }

    /// Whether the thread turns blocks over too fast for a system call on each.
    pub(in crate::heap) fn frees_very_often(&self) -> bool {
        (1..UNRESET_BELOW_NS).contains(&self.turn_ns)
    }

    /// How much of a block that started without resident pages the thread can have written in one turn.
    pub(in crate::heap) fn writable(&self, len: usize) -> usize {
        (self.turn_ns as usize * BYTES_PER_NS).clamp(GRANULE, len)
    }
}

/// A wait counts as much as this many allocations without one. So the score rises if one in nine has to wait.
const WAIT_WEIGHT: u16 = 8;
const MOVE_AT: u16 = 32 * WAIT_WEIGHT;

/// How often a thread that allocates has lately found an arena locked by another one.
pub(in crate::heap) struct Contention {
    score: u16,
    last_thread: usize,
}

impl Contention {
    /// For how many ticks each processor then has its own arena.
    pub(in crate::heap) const TICKS: u32 = 50;

    pub(in crate::heap) const fn new() -> Self {
        Self { score: 0, last_thread: 0 }
    }

    /// Returns whether the threads should spread over more arenas. Waiting for a thread that only frees is no reason, since it
    /// would follow its blocks to any arena.
    #[inline]
    pub(in crate::heap) fn note(&mut self, thread: usize, had_to_wait: bool) -> bool {
        let is_contended = core::mem::replace(&mut self.last_thread, thread) != thread && had_to_wait;
        let score = if is_contended { self.score + WAIT_WEIGHT } else { self.score.saturating_sub(1) };
        self.score = if score >= MOVE_AT { 0 } else { score };
        score >= MOVE_AT
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn earns_a_cache(turn_ns: u64, frees: bool) -> bool {
        let mut meter = ChurnMeter::default();
        (1..1000).any(|turn| {
            if frees {
                meter.note_free();
            }
            meter.note_alloc(|| (1 << 40) + turn * turn_ns)
        })
    }

    #[test]
    fn only_fast_turns_earn_a_cache() {
        assert_eq!(
            [earns_a_cache(200, true), earns_a_cache(20_000, true), earns_a_cache(200, false)],
            [true, false, false]
        );
    }

    #[test]
    fn only_lasting_contention_spreads_the_threads() {
        let moves = |one_in: u32| {
            let mut contention = Contention::new();
            (0..100_000).any(|call| contention.note(call as usize % 2, call % one_in == 0))
        };
        assert_eq!([moves(3), moves(10)], [true, false]);
    }
}
