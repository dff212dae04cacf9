//! Returning to their slabs the small blocks that wait unused in bins and transfer caches.

use super::bins::Closing;
use super::{Bins, SHARDS, addresses};
use crate::heap::Heap;
use crate::heap::policy::QUIET_TICKS;
use crate::space::classes::{self, Class};
use crate::sync::{AcqRel, Acquire, heavy_fence};

/// Proof that a heavy fence has run since the closings with a lower number than this.
#[derive(Clone, Copy)]
pub(in crate::heap) struct Fenced(u32);

impl Heap {
    /// Closes a bin that is open. Returns whether it is due to be emptied, which with `at_once` it always is.
    pub(in crate::heap) fn close_bin(&self, bins: &Bins, class: &Class, at_once: bool) -> bool {
        let bin = bins.bin(class);
        if !bin.is_in_use() {
            return false;
        }
        if bin.closing().is_none() {
            let closing = || Closing { number: self.closings.fetch_add(1, AcqRel), tick: self.now() };
            self.with_central(class, |_| bin.close(closing));
        }
        bin.closing().is_some_and(|closing| self.is_due(closing, at_once))
    }

    fn is_due(&self, closing: Closing, at_once: bool) -> bool {
        at_once || self.now().wrapping_sub(closing.tick) >= QUIET_TICKS
    }

    /// The second step of rule 2 (closing), for every bin that is closed by now. `None` where the kernel refuses.
    pub(in crate::heap) fn fence_closed_bins(&self) -> Option<Fenced> {
        let closings = self.closings.load(Acquire);
        heavy_fence().then_some(Fenced(closings))
    }

    /// Empties a bin that has stayed closed since before the fence, and long enough.
    pub(in crate::heap) fn empty_closed_bin(&self, bins: &Bins, class: &Class, Fenced(fenced): Fenced, at_once: bool) {
        let bin = bins.bin(class);
        let is_due =
            |&closing: &Closing| fenced.wrapping_sub(closing.number).cast_signed() > 0 && self.is_due(closing, at_once);
        if bin.closing().is_some() {
            self.with_central(class, |central| {
                if let Some(closing) = bin.closing().filter(is_due) {
                    // SAFETY: it was closed before the fence.
                    central.put_in_slabs(class, addresses(unsafe { bin.take_closed() }), closing.tick);
                }
            });
        }
    }

    /// # Safety
    /// The caller owns the bins, or their owner has ended.
    pub(in crate::heap) unsafe fn empty_own_bins(&self, bins: &Bins) {
        for (class, bin) in
            classes::all().iter().map(|class| (class, bins.bin(class))).filter(|(_, bin)| bin.is_in_use())
        {
            let tick = self.now();
            self.with_central(class, |central| {
                bin.close(|| Closing { number: 0, tick });
                // SAFETY: the caller's promise.
                central.put_in_slabs(class, addresses(unsafe { bin.take_closed() }), tick);
                central.drain_transfer_cache(class, bin.shard(), true, tick);
            });
        }
    }

    /// Puts back in their slabs the blocks in transfer that nobody needed since the last call, or `all` of them.
    pub(in crate::heap) fn drain_transfer_caches(&self, class: &Class, all: bool) {
        self.with_central(class, |central| {
            (0..SHARDS).for_each(|shard| central.drain_transfer_cache(class, shard, all, self.now()))
        });
    }

    /// In a forked child: writes off a class's cached blocks, of which `in_bins` are in bins, and starts on new slabs.
    ///
    /// # Safety
    /// The caller owns `own`.
    pub(in crate::heap) unsafe fn abandon_inherited_blocks(&self, class: &Class, in_bins: usize, own: Option<&Bins>) {
        self.with_central(class, |central| {
            central.begin_generation(in_bins);
            if let Some(bin) = own.map(|own| own.bin(class)) {
                bin.close(|| Closing { number: 0, tick: 0 });
                // SAFETY: the caller's promise.
                unsafe { bin.take_closed() };
            }
        });
    }
}
