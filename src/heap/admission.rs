//! The one count of committed bytes, and the ceiling that their growth is measured against.
//!
//! The ceiling is the recent peak. A thread that takes the heap past it purges idle pages first, and raises the ceiling
//! only by what it could not purge. Only growth and release come here, so reusing idle pages touches nothing shared.

use super::policy::{self, HEADROOM, HELPER_FROM};
use crate::sync::Relaxed;
use crate::sync::plain::AtomicUsize;

pub(super) struct Admission {
    /// The bytes of large blocks with their padding, of slabs less their holes, and of idle extents.
    committed: AtomicUsize,
    ceiling: AtomicUsize,
    /// The least that was committed since the helper thread was last asked for.
    low_water: AtomicUsize,
    sample_at: AtomicUsize,
    /// The bytes of purged gaps that blocks have lately taken again, so that purging them was in vain.
    pub(super) refilled: AtomicUsize,
}

impl Admission {
    pub(super) const fn new() -> Self {
        Self {
            committed: AtomicUsize::new(0),
            ceiling: AtomicUsize::new(0),
            low_water: AtomicUsize::new(0),
            sample_at: AtomicUsize::new(0),
            refilled: AtomicUsize::new(0),
        }
    }

    pub(super) fn committed(&self) -> usize {
        self.committed.load(Relaxed)
    }

    pub(super) fn grow(&self, bytes: usize) {
        self.committed.fetch_add(bytes, Relaxed);
    }

    /// Pages count as gone from the moment that they are chosen, so that two threads do not purge for the same excess.
    pub(super) fn shrink(&self, bytes: usize) {
        self.committed.fetch_sub(bytes, Relaxed);
    }

    pub(super) fn excess(&self) -> usize {
        self.committed().saturating_sub(self.ceiling.load(Relaxed))
    }

    /// Accepts `bytes` of growth. Any other excess is another thread's, which has yet to purge for it.
    pub(super) fn raise_ceiling(&self, bytes: usize) {
        let accepted = bytes.min(self.excess());
        if accepted > 0 {
            self.ceiling.fetch_add(accepted + HEADROOM, Relaxed);
        }
    }

    /// For pages that went back unused, or that turned out not to be resident: they were no part of a real peak.
    pub(super) fn lower_ceiling(&self, bytes: usize) {
        let _ = self.ceiling.fetch_update(Relaxed, Relaxed, |ceiling| Some(ceiling.saturating_sub(bytes)));
        self.low_water.fetch_min(self.committed(), Relaxed);
    }

    /// Whether the heap has grown enough to be worth a helper thread.
    pub(super) fn deserves_helper(&self) -> bool {
        self.committed() >= self.low_water.load(Relaxed) + HELPER_FROM
    }

    /// Counts growth towards a helper thread from now on.
    pub(super) fn reset_low_water(&self) {
        self.low_water.store(self.committed(), Relaxed);
    }

    /// Whether the heap has grown enough since the last true answer for its peaks to be sampled.
    pub(super) fn take_sample(&self) -> bool {
        let committed = self.committed();
        let next = |at| (committed > at).then(|| policy::next_sample(committed));
        self.sample_at.fetch_update(Relaxed, Relaxed, next).is_ok()
    }

    /// Measures a forked child's growth from what it has now.
    pub(super) fn restart(&self) {
        [&self.ceiling, &self.low_water, &self.sample_at].iter().for_each(|mark| mark.store(self.committed(), Relaxed));
    }
}
