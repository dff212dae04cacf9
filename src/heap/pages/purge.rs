//! Releasing idle pages: to make room for growth, because they stayed unused, near the limit, or because no helper would do it later.

use super::Pages;
use super::arena::{Arena, Fate, Purge, ReleaseBatch, ZoneId, ZoneKind};
use crate::heap::map::{FORMER, MAP};
use crate::heap::policy::{self, HELPER_FROM, KEPT_WITHOUT_HELPER, MAX_BATCH, WORTH_RELEASING};
use crate::os::backing::{self, CHUNK, Outcome};
use crate::os::{Span, memory};
use crate::space::{Sweep, Tour};
use crate::sync::Relaxed;

#[derive(Clone, Copy, Default)]
pub(in crate::heap) struct Released {
    pub(in crate::heap) bytes: usize,
    /// How many of them were found not to be resident, if that was measured.
    pub(in crate::heap) vacant: usize,
}

impl Pages {
    /// Releases what `choose` puts in a batch.
    #[inline(never)]
    pub(super) fn release_batch(
        &self,
        id: ZoneId,
        measure: bool,
        choose: &mut dyn FnMut(&mut Arena, &mut ReleaseBatch),
    ) -> Released {
        let (mut batch, mut released) = (ReleaseBatch::default(), Released::default());
        self.add_records(id);
        self.with_arena(id.arena, |arena| choose(arena, &mut batch));
        if batch.bytes == 0 {
            return released;
        }
        for (lease, outcome) in batch.spans.iter_mut().flatten() {
            let vacant = |piece: Span| piece.len() - memory::resident_bytes(piece).unwrap_or(piece.len());
            let (span, vacant) = (lease.span(), if measure { lease.span().pieces(CHUNK).map(vacant).sum() } else { 0 });
            // SAFETY: rule 1 (one owner). The span is out of the extents, and is whole pages.
            *outcome = unsafe { self.backing.release(span, |chunk| self.split_later(id.arena, chunk)) };
            if *outcome != Outcome::Kept {
                released = Released { bytes: released.bytes + span.len(), vacant: released.vacant + vacant };
            }
        }
        let done = batch.spans.iter_mut().filter_map(Option::take);
        self.with_zone(id, |zone| done.for_each(|(lease, outcome)| zone.finish(lease, outcome.into())));
        released
    }

    fn release_from(&self, id: ZoneId, purge: Purge, wanted: usize, measure: bool) -> Released {
        let least = if purge == Purge::Chunks { CHUNK } else { 1 };
        if self.arenas.idle(id) < least {
            return Released::default();
        }
        self.release_batch(id, measure, &mut |arena, batch| arena.choose(id.kind, purge, wanted, batch))
    }

    /// Releases one batch of about `wanted` bytes from the first zone of a kind that has any. Idle pages outside the dense zone may
    /// not be resident, and then make no room for pages that will be, so it can `measure` that.
    pub(in crate::heap) fn purge(
        &self,
        kind: ZoneKind,
        purge: Purge,
        wanted: usize,
        measure: bool,
    ) -> Option<Released> {
        let zones = self.zones().filter(|id| id.kind == kind);
        zones
            .map(|id| self.release_from(id, purge, wanted, measure && kind != ZoneKind::Dense))
            .find(|done| done.bytes > 0)
    }

    /// The same from the gaps between blocks, if those have come to be worth breaking huge pages for.
    pub(in crate::heap) fn purge_gaps(
        &self,
        kinds: &[ZoneKind],
        wanted: usize,
        will_be_written: bool,
    ) -> Option<Released> {
        // Blocks that stay unwritten are mostly addresses, so the gaps between them are a larger share of the real memory.
        let in_use = self.in_use() / if will_be_written { 1 } else { 2 };
        let slack = policy::gap_slack(in_use, self.arena_count().into(), self.admission.refilled.load(Relaxed));
        (self.has_idle_to_spare() && kinds.iter().map(|&kind| self.idle_in(kind)).sum::<usize>() > slack)
            .then_some(())?;
        self.purge(*kinds.iter().max_by_key(|&&kind| self.idle_in(kind))?, Purge::Gaps, wanted, will_be_written)
    }

    fn has_idle_to_spare(&self) -> bool {
        self.idle() > self.admission.earned()
    }

    /// Releases whole idle chunks for `wanted` bytes of growth.
    pub(in crate::heap) fn purge_chunks(&self, kinds: &[ZoneKind], wanted: usize, measure: bool) -> Option<Released> {
        self.has_idle_to_spare().then_some(())?;
        kinds.iter().find_map(|&kind| self.purge(kind, Purge::Chunks, wanted, measure))
    }

    pub(in crate::heap) fn pass_time(&self, ticks: u32) {
        self.admission.forget_purges(ticks);
        self.upkeep.advance(ticks);
        let refilled = &self.admission.refilled;
        refilled.store(policy::fade(refilled.load(Relaxed), self.in_use(), ticks), Relaxed);
    }

    /// Splitting a huge page takes most of a millisecond, so the next tick does it, unless too many are waiting.
    pub(super) fn split_later(&self, index: u8, chunk: Span) {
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

    /// Releases what an arena has idle beyond the limit for a heap without a helper, but little more than `freed` bytes.
    #[cold]
    pub(super) fn limit_idle_pages(&self, arena: u8, freed: usize) {
        for _ in 0..=freed / MAX_BATCH {
            let zones = ZoneKind::ALL.map(|kind| ZoneId { arena, kind });
            let wanted =
                zones.iter().map(|&id| self.arenas.idle(id)).sum::<usize>().saturating_sub(KEPT_WITHOUT_HELPER);
            let idlest = zones.into_iter().max_by_key(|&id| self.arenas.idle(id)).unwrap_or(zones[0]);
            match self.release_from(idlest, Purge::Gaps, wanted, false).bytes {
                0 => break,
                released => self.admission.lower_ceiling(released),
            }
        }
        // A program that goes on allocating is better served by keeping them for a while.
        self.upkeep.ask_for_helper();
    }

    /// For a helper that ends. Nobody will give idle pages back while the program sleeps.
    pub(in crate::heap) fn keep_few_idle_pages(&self) {
        for index in 0..self.arena_count() {
            let idle = self.with_arena(index, |arena| arena.idle());
            if idle > HELPER_FROM {
                self.limit_idle_pages(index, idle);
            }
        }
    }

    /// Releases about `wanted` idle bytes, which are no part of a peak.
    pub(in crate::heap) fn shed(&self, mut wanted: usize) {
        for id in self.zones() {
            while wanted >= WORTH_RELEASING / 2
                && let Released { bytes: released @ 1.., .. } = self.release_from(id, Purge::Gaps, wanted, false)
            {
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
        let Some((lease, is_long)) = found else { return true };
        // SAFETY: rule 1 (one owner). The chunks are out of the extents, and hold nothing.
        let fate = unsafe {
            match is_long {
                true if self.unmap(id, lease.span()) => Fate::Unmapped,
                false if self.backing.remap(lease.span(), self.page_size_for(id)) == Outcome::Lost => Fate::Lost,
                _ => Fate::Released,
            }
        };
        self.with_zone(id, |zone| zone.finish(lease, fate));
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
