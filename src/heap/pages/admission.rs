//! The one count of committed bytes, and the ceiling that their growth is measured against.
//!
//! The ceiling is the recent peak. A thread that takes the heap past it purges idle pages first, and raises the ceiling
//! only by what it could not purge. Only growth and release come here, so reusing idle pages touches nothing shared.

use crate::heap::policy::{self, HEADROOM, HELPER_FROM, ROOMY_FROM};
use crate::sync::Relaxed;
use crate::sync::plain::AtomicUsize;

pub(in crate::heap) struct Admission {
    /// The bytes of large blocks with their padding, of slabs less their holes, and of idle extents.
    committed: AtomicUsize,
    ceiling: AtomicUsize,
    /// The least that was committed since the helper thread was last asked for.
    low_water: AtomicUsize,
    /// What a forked child still has of its parent's, at most.
    inherited: AtomicUsize,
    sample_at: AtomicUsize,
    /// The bytes of purged gaps that blocks have lately taken again, so that purging them was in vain.
    pub(super) refilled: AtomicUsize,
    /// The bytes that were lately purged for growth.
    purged: AtomicUsize,
}

impl Admission {
    pub(super) const fn new() -> Self {
        // SAFETY: it is all integers.
        unsafe { core::mem::zeroed() }
    }

    pub(in crate::heap) fn committed(&self) -> usize {
        // The holes of a new slab may be subtracted by one thread before another's slab has been added.
        self.committed.load(Relaxed).cast_signed().max(0).cast_unsigned()
    }

    /// For whoever unlocks an arena or a set of slabs, whose part of the count has gone from `old` to `new`. Pages count as gone
    /// from the moment that they are chosen, so that two threads do not purge for the same excess.
    #[inline]
    pub(in crate::heap) fn update(&self, old: usize, new: usize) {
        if old != new {
            self.committed.fetch_add(new.wrapping_sub(old), Relaxed);
        }
    }

    pub(in crate::heap) fn excess(&self) -> usize {
        self.committed().saturating_sub(self.ceiling.load(Relaxed))
    }

    /// Accepts `bytes` of growth. Any other excess is another thread's, which has yet to purge for it.
    pub(in crate::heap) fn raise_ceiling(&self, bytes: usize) {
        let accepted = bytes.min(self.excess());
        if accepted > 0 {
            self.ceiling.fetch_add(accepted + HEADROOM, Relaxed);
        }
    }

    /// For pages that went back unused, or that turned out not to be resident: they were no part of a real peak.
    pub(in crate::heap) fn lower_ceiling(&self, bytes: usize) {
        if bytes > 0 {
            let _ = self.ceiling.fetch_update(Relaxed, Relaxed, |ceiling| Some(ceiling.saturating_sub(bytes)));
            [&self.low_water, &self.inherited].iter().for_each(|mark| _ = mark.fetch_min(self.committed(), Relaxed));
        }
    }

    pub(in crate::heap) fn note_purged(&self, bytes: usize) {
        self.purged.fetch_add(policy::purge_cost(bytes), Relaxed);
    }

    pub(super) fn forget_purges(&self, ticks: u32) {
        self.purged.store(policy::fade_purged(self.purged.load(Relaxed), ticks), Relaxed);
    }

    /// The unused bytes that are safe from purging.
    pub(in crate::heap) fn earned(&self) -> usize {
        policy::earned_by(self.purged.load(Relaxed))
    }

    /// Whether a few chunks would be a small share of what the process has committed itself.
    pub(super) fn is_roomy(&self) -> bool {
        self.committed() >= self.inherited.load(Relaxed) + ROOMY_FROM
    }

    /// Whether the heap has grown enough to be worth a helper thread.
    pub(in crate::heap) fn deserves_helper(&self) -> bool {
        self.committed() >= self.low_water.load(Relaxed) + HELPER_FROM
    }

    /// Counts growth towards a helper thread from now on.
    pub(in crate::heap) fn reset_low_water(&self) {
        self.low_water.store(self.committed(), Relaxed);
    }

    /// Whether the heap has grown enough since the last true answer for its peaks to be sampled.
    pub(in crate::heap) fn take_sample(&self) -> bool {
        let committed = self.committed();
        let next = |at| (committed > at).then(|| policy::next_sample(committed));
        self.sample_at.fetch_update(Relaxed, Relaxed, next).is_ok()
    }

    /// Measures a forked child's growth from what it has now.
    pub(super) fn restart(&self) {
        for mark in [&self.ceiling, &self.low_water, &self.inherited, &self.sample_at] {
            mark.store(self.committed(), Relaxed);
        }
    }
}
