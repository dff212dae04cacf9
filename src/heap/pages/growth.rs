//! What growth sets off: a trade at the ceiling, a sample of the peaks, and the helper thread.

use super::{Pages, Prefault};

/// A smaller heap gets no helper thread, and keeps what it has.
const HELPER_FROM: usize = 12 << 20;
/// Growth that finds nothing to trade raises the ceiling by this much extra, so that it does not ask again at once.
const HEADROOM: usize = 256 << 10;

/// What a thread that has taken pages still has to do, once it holds no lock.
#[derive(Clone, Copy)]
#[must_use]
pub(in crate::heap) struct Followup {
    pub(in crate::heap) must_settle: bool,
    pub(in crate::heap) prefault: Option<Prefault>,
    pub(in crate::heap) must_ring: bool,
}

impl Followup {
    pub(in crate::heap) const NONE: Self = Self { must_settle: false, prefault: None, must_ring: false };
}

impl Pages {
    /// Adds to `earlier` what the pages that were just taken call for.
    pub(in crate::heap) fn followup(&mut self, earlier: Followup) -> Followup {
        let must_settle = self.excess() > 0 || self.in_use() > self.sample_at || self.deserves_helper();
        let prefault = self.prefault.take().or(earlier.prefault);
        Followup { must_settle, prefault, must_ring: prefault.is_some() && !self.ahead.is_empty() }
    }

    pub(in crate::heap) fn record_price(&mut self, prefault: Prefault, nanoseconds: Option<u64>) {
        self.prices.record(prefault, nanoseconds);
    }

    pub(in crate::heap) fn excess(&self) -> usize {
        self.committed().saturating_sub(self.ceiling)
    }

    fn deserves_helper(&self) -> bool {
        self.helper_base.is_some_and(|base| self.committed() >= base + HELPER_FROM)
    }

    /// Accepts the `unpaid` bytes for which a thread found nothing to trade. Any other excess is another thread's, which
    /// has yet to trade. Returns whether to sample the peaks, and whether to ask for the helper thread.
    pub(in crate::heap) fn settle(&mut self, unpaid: usize) -> (bool, bool) {
        if unpaid > 0 && self.excess() > 0 {
            self.ceiling += unpaid.min(self.excess()) + HEADROOM;
        }
        let (sample, helper) = (self.in_use() > self.sample_at, self.deserves_helper());
        if sample {
            self.sample_at = self.in_use() + self.in_use() / 256 + HEADROOM;
        }
        if helper {
            self.helper_base = None;
        }
        (sample, helper)
    }

    /// Pages that went back for want of use no longer count towards the recent peak.
    pub(in crate::heap) fn lower_ceiling(&mut self, bytes: usize) {
        self.ceiling = self.ceiling.saturating_sub(bytes).max(self.committed().min(self.ceiling));
    }

    /// Measures a forked child's growth from what it has now.
    pub(in crate::heap) fn start_afresh(&mut self) {
        self.ceiling = self.committed();
        self.helper_base = Some(self.committed());
        self.sample_at = self.in_use();
        self.peak_idle = self.idle();
    }
}
