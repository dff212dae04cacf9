//! Releasing idle pages: to make room for growth, because they stayed unused, near the limit, or because no helper would do it later.

use super::Growth;
use crate::heap::arena::{Arena, Purge, ReleaseBatch, Sweep, ZoneId, ZoneKind};
use crate::heap::map::{FORMER, MAP};
use crate::heap::policy::{self, Expect, KEPT_WITHOUT_HELPER, MAX_BATCH, WORTH_RELEASING};
use crate::heap::{Heap, Reclaimer};
use crate::os::backing::{self, CHUNK, Outcome};
use crate::os::{Span, memory};
use crate::space::Tour;
use crate::sync::Relaxed;

/// How many batches without a resident page one growth may release before it gives up.
const MAX_FRUITLESS: usize = 8;

#[derive(Clone, Copy, Default)]
pub(in crate::heap) struct Released {
    pub(in crate::heap) bytes: usize,
    /// How many of them were found not to be resident, if that was measured.
    vacant: usize,
}

impl Heap {
    /// Releases what `choose` puts in a batch.
    #[inline(never)]
    pub(in crate::heap) fn release_batch(
        &self,
        id: ZoneId,
        measure: bool,
        choose: &mut dyn FnMut(&mut Arena, &mut ReleaseBatch),
    ) -> Released {
        let (mut batch, mut released) = (ReleaseBatch::default(), Released::default());
        self.add_records(id);
        self.with_arena(id.arena, |arena| {
            choose(arena, &mut batch);
            self.admission.shrink(batch.bytes());
        });
        if batch.bytes() == 0 {
            return released;
        }
        for (span, outcome) in batch.spans() {
            let vacant = |piece: Span| piece.len() - memory::resident_bytes(piece).unwrap_or(piece.len());
            let vacant = if measure { span.pieces(CHUNK).map(vacant).sum() } else { 0 };
            // SAFETY: rule 1 (one owner). The span is detached, and is whole pages.
            *outcome = unsafe { self.backing.release(*span, |chunk| self.split_later(id.arena, chunk)) };
            if *outcome != Outcome::Kept {
                released = Released { bytes: released.bytes + span.len(), vacant: released.vacant + vacant };
            }
        }
        self.admission.grow(batch.bytes() - released.bytes);
        self.report_size();
        self.with_arena(id.arena, |arena| {
            batch.spans().iter().for_each(|&(span, outcome)| arena.finish(id.kind, span, outcome))
        });
        released
    }

    /// Splitting a huge page takes most of a millisecond, so the next tick does it, unless too many are waiting.
    pub(in crate::heap) fn split_later(&self, index: u8, chunk: Span) {
        if !self.with_arena(index, |arena| arena.push_broken(chunk)) {
            memory::split_huge_page(chunk);
        }
    }

    /// Splits one of the huge pages that got holes. False if none is waiting.
    pub(in crate::heap) fn split_next(&self, index: u8) -> bool {
        let chunk = self.with_arena(index, Arena::pop_broken);
        chunk
            .filter(|chunk| ZoneId::at(chunk.start).is_some() && !backing::is_huge(chunk.start))
            .inspect(|&chunk| memory::split_huge_page(chunk));
        chunk.is_some()
    }

    /// Follows growth, before the new pages are written: purges idle ones for them, and then accepts the new size.
    #[inline(never)]
    pub(in crate::heap) fn admit(&self, growth: &Growth) {
        // Blocks that stay untouched take no memory, so nothing has to go for them.
        let unpaid = if growth.expect == Expect::Untouched { growth.bytes } else { self.purge_excess(growth) };
        self.admission.raise_ceiling(unpaid);
        if self.reclaimer() == Reclaimer::Nobody && self.admission.deserves_helper() {
            self.wants_helper.store(true, Relaxed);
        }
        self.report_size();
        if self.measure_if_grown() {
            self.shed_idle_pages();
        }
        if self.admission.take_sample() || growth.is_new_peak {
            self.note_growth();
        }
    }

    /// Releases idle pages for as much of `growth` as lies above the ceiling, and returns for how much there were none.
    pub(in crate::heap) fn purge_excess(&self, growth: &Growth) -> usize {
        let (mut owed, mut fruitless) = (growth.bytes, 0);
        loop {
            owed = owed.min(self.admission.excess());
            if owed == 0 || fruitless == MAX_FRUITLESS {
                return owed;
            }
            let Released { bytes: released @ 1.., vacant } = self.purge_some(owed, growth.expect) else { return owed };
            self.admission.lower_ceiling(vacant);
            fruitless += usize::from(released - vacant < released / 2);
            owed = owed.saturating_sub(released - vacant);
        }
    }

    /// Releases about `wanted` bytes, from where it hurts least.
    fn purge_some(&self, wanted: usize, expect: Expect) -> Released {
        let from_zones = |kind, purge| {
            let least = if purge == Purge::Chunks { CHUNK } else { 1 };
            // Idle pages of the sparse zone may not be resident, and then make no room for pages that will be.
            let measure = kind == ZoneKind::Sparse && expect == Expect::Filled;
            let mut choose = |arena: &mut Arena, batch: &mut _| arena.choose(kind, purge, wanted, batch);
            let arenas = (0..self.arenas.count()).filter(|&index| self.arenas.get(index).idle(kind) >= least);
            arenas
                .map(|arena| self.release_batch(ZoneId { arena, kind }, measure, &mut choose))
                .find(|done| done.bytes > 0)
        };
        let from_slabs = || {
            Some(Released { bytes: self.purge_holes(wanted, self.slack()), vacant: 0 }).filter(|done| done.bytes > 0)
        };
        let from_gaps = || {
            let refilled = self.admission.refilled.load(Relaxed);
            let [dense, sparse] = ZoneKind::BOTH.map(|kind| self.idle(kind));
            (dense + sparse > policy::gap_slack(self.in_use(), self.arenas.count().into(), refilled)).then_some(())?;
            from_zones(if dense > sparse { ZoneKind::Dense } else { ZoneKind::Sparse }, Purge::Gaps)
        };
        let from_chunks =
            || from_zones(ZoneKind::Dense, Purge::Chunks).or_else(|| from_zones(ZoneKind::Sparse, Purge::Chunks));
        from_chunks().or_else(from_slabs).or_else(from_gaps).unwrap_or_default()
    }

    /// Releases what an arena has idle beyond the limit for a heap without a helper, but little more than `freed` bytes.
    #[cold]
    pub(in crate::heap) fn limit_idle_pages(&self, index: u8, freed: usize) {
        for _ in 0..=freed / MAX_BATCH {
            let [dense, sparse] = ZoneKind::BOTH.map(|kind| self.arenas.get(index).idle(kind));
            let kind = if dense > sparse { ZoneKind::Dense } else { ZoneKind::Sparse };
            let wanted = (dense + sparse).saturating_sub(KEPT_WITHOUT_HELPER);
            let mut choose = |arena: &mut Arena, batch: &mut _| arena.choose(kind, Purge::Gaps, wanted, batch);
            match self.release_batch(ZoneId { arena: index, kind }, false, &mut choose).bytes {
                0 => break,
                released => self.admission.lower_ceiling(released),
            }
        }
        // A program that goes on allocating is better served by keeping them for a while.
        self.wants_helper.store(true, Relaxed);
    }

    /// Releases about `wanted` idle bytes of a zone, which are no part of a peak.
    #[cold]
    pub(super) fn trim_zone(&self, id: ZoneId, mut wanted: usize) {
        while wanted > 0 {
            let mut choose = |arena: &mut Arena, batch: &mut _| arena.choose(id.kind, Purge::Gaps, wanted, batch);
            let Released { bytes: released @ 1.., .. } = self.release_batch(id, false, &mut choose) else {
                return self.with_arena(id.arena, |arena| arena.zone(id.kind).trim.note_gone(usize::MAX));
            };
            self.admission.lower_ceiling(released);
            wanted = wanted.saturating_sub(released);
        }
    }

    /// Releases the idle pages that the job cannot afford so near its limit.
    #[inline(never)]
    pub(in crate::heap) fn shed_idle_pages(&self) {
        let mut wanted = self.level().idle_excess(self.all_idle());
        for id in (0..2 * self.arenas.count()).map(ZoneId::from_index) {
            while wanted >= WORTH_RELEASING / 2 && self.arenas.get(id.arena).idle(id.kind) > 0 {
                let mut choose = |arena: &mut Arena, batch: &mut _| arena.choose(id.kind, Purge::Gaps, wanted, batch);
                let Released { bytes: released @ 1.., .. } = self.release_batch(id, false, &mut choose) else { break };
                self.admission.lower_ceiling(released);
                wanted = wanted.saturating_sub(released);
            }
        }
    }

    /// Releases the next batch of a sweep, and returns its bytes.
    pub(in crate::heap) fn sweep_once(&self, id: ZoneId, sweep: &mut Sweep) -> usize {
        let slack = self.slack();
        self.release_batch(id, false, &mut |arena, batch| arena.choose_old(id.kind, sweep, slack, batch)).bytes
    }

    /// Unmaps the next released extent of a tour if it has `min_len` bytes of whole chunks. Otherwise maps anew those of
    /// its chunks that pages were moved to. False at the end of the tour.
    pub(in crate::heap) fn tidy_once(&self, id: ZoneId, tour: &mut Tour, min_len: usize) -> bool {
        self.add_records(id);
        let Some(found) = self.with_arena(id.arena, |arena| arena.next_to_tidy(id.kind, tour, min_len)) else {
            return false;
        };
        let Some((chunks, is_long)) = found else { return true };
        // SAFETY: rule 1 (one owner). The chunks are detached, and hold nothing.
        let is_unmapped = is_long && unsafe { self.unmap(id, chunks) };
        // SAFETY: as above.
        let is_lost = !is_long && unsafe { self.backing.remap(chunks, self.page_size_for(id)) } == Outcome::Lost;
        self.with_arena(id.arena, |arena| {
            if is_unmapped {
                let zone = arena.zone(id.kind);
                (zone.mapped, zone.spans_out) = (zone.mapped - chunks.len(), zone.spans_out - 1);
                zone.releasing = zone.releasing.saturating_sub(chunks.len());
                zone.addresses.vacate(chunks);
            } else {
                arena.finish(id.kind, chunks, if is_lost { Outcome::Lost } else { Outcome::Released });
            }
        });
        true
    }

    /// # Safety
    /// Rule 1 (one owner): the chunks are the caller's, and hold nothing.
    unsafe fn unmap(&self, id: ZoneId, chunks: Span) -> bool {
        // First, because another thread may map these addresses, or free a foreign block there, as soon as they are vacant.
        MAP.set_owner(chunks, FORMER);
        // SAFETY: the caller's promise.
        let is_unmapped = unsafe {
            MAP.forget(chunks);
            self.backing.unmap(chunks)
        };
        if !is_unmapped {
            id.own(chunks);
        }
        is_unmapped
    }
}
