//! Which idle pages go back to the kernel, or move under another block.

use super::{Arena, Fate, Lease, Role, ZoneKind};
use crate::heap::map::MAP;
use crate::heap::policy::{MAX_BATCH, WORTH_A_HUGE_PAGE};
use crate::os::backing::{self, CHUNK, Outcome};
use crate::os::{Span, memory};
use crate::space::{self, Extent, GRANULE, State, Sweep, Tour};

/// How many of the longest extents are tried.
const CANDIDATES: usize = 64;

/// Idle spans of one zone on their way back to the kernel. They are chosen under the lock and released outside it.
#[derive(Default)]
pub(in crate::heap::pages) struct ReleaseBatch {
    pub(in crate::heap::pages) spans: [Option<(Lease, Outcome)>; 8],
    pub(in crate::heap::pages) bytes: usize,
}

impl ReleaseBatch {
    /// How many more bytes it should take.
    fn room(&self) -> usize {
        if self.spans.iter().all(Option::is_some) { 0 } else { MAX_BATCH.saturating_sub(self.bytes) }
    }
}

/// Which idle pages a purge may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::heap) enum Purge {
    /// Whole chunks, which cost no huge page that is partly in use.
    Chunks,
    /// Also the gaps between blocks.
    Gaps,
}

fn longer([below, above]: [Span; 2]) -> Span {
    if below.len() > above.len() { below } else { above }
}

impl Arena {
    /// About `wanted` bytes of the longest idle extent that has any to give.
    fn donor(&self, kind: ZoneKind, purge: Purge, wanted: usize) -> Option<(Extent, Span)> {
        let (min_len, spared) = if purge == Purge::Chunks { (CHUNK, Span::EMPTY) } else { (GRANULE, self.frontier) };
        let usable = |idle: Span| longer(longer(idle.around(spared)).around(self.ahead)).inner(min_len);
        let long = self.zones[kind as usize].extents.longest(State::Idle).take(CANDIDATES);
        // Rounded up, since what was left of a short extent would only be a worse gap.
        space::donor(long.take_while(|idle| idle.span.len() >= min_len), wanted.next_multiple_of(CHUNK), usable)
    }

    fn detach(&mut self, kind: ZoneKind, (extent, span): (Extent, Span)) -> Option<Lease> {
        let zone = &mut self.zones[kind as usize];
        let may_go =
            !span.is_empty() && span.overlap(self.ahead).is_empty() && zone.has_records_to_give_back(extent.state);
        may_go.then(|| zone.take(kind, extent, span, Role::Leaving).0)
    }

    /// Up to `wanted` bytes of whole idle chunks, for their pages to be moved under a block.
    pub(in crate::heap::pages) fn take_donor(&mut self, wanted: usize) -> Option<Lease> {
        self.detach(ZoneKind::Dense, self.donor(ZoneKind::Dense, Purge::Chunks, wanted)?)
    }

    fn add_to_batch(&mut self, kind: ZoneKind, (idle, span): (Extent, Span), batch: &mut ReleaseBatch) -> Option<()> {
        let slot = batch.spans.iter_mut().find(|slot| slot.is_none())?;
        let lease = self.detach(kind, (idle, span.inner(memory::page_size())))?;
        batch.bytes += lease.span().len();
        *slot = Some((lease, Outcome::Kept));
        Some(())
    }

    /// Chooses about `wanted` bytes, longest extents first.
    pub(in crate::heap::pages) fn choose(
        &mut self,
        kind: ZoneKind,
        purge: Purge,
        wanted: usize,
        batch: &mut ReleaseBatch,
    ) {
        while batch.bytes < wanted
            && batch.room() > 0
            && let Some(found) = self.donor(kind, purge, (wanted - batch.bytes).min(batch.room()))
            && self.add_to_batch(kind, found, batch).is_some()
        {}
    }

    /// Lists a span as idle and chooses it. With `whole_extent`, its idle neighbours go too.
    pub(in crate::heap::pages) fn put_and_choose(
        &mut self,
        lease: Lease,
        whole_extent: bool,
        batch: &mut ReleaseBatch,
    ) {
        let (kind, span) = (lease.kind(), lease.span());
        let below = self.zone(kind).extents.ending_at(span.start).filter(|below| below.state == State::Idle);
        self.zone(kind).finish(lease, Fate::Idle(0));
        if let Some(idle) = self.zone(kind).extents.starting_at(below.map_or(span, |below| below.span).start) {
            self.add_to_batch(kind, (idle, if whole_extent { idle.span } else { span }), batch);
        }
    }

    /// Chooses the next pages of a sweep. `slack` is how much may lie idle before short gaps are worth a huge page.
    pub(in crate::heap::pages) fn choose_old(
        &mut self,
        kind: ZoneKind,
        sweep: &mut Sweep,
        slack: usize,
        batch: &mut ReleaseBatch,
    ) {
        let (now, age, ahead) = (self.now(), sweep.age, self.ahead);
        // A heap that has stopped taking pages has less use for gaps than a busy one. At the age of 0 every page goes.
        let is_quiet = now.wrapping_sub(self.taken_at) >= age.into();
        let is_thorough = age == 0 || self.zone(kind).idle() > slack / if is_quiet { 8 } else { 1 };
        let goes = |piece: Span| {
            let breaks_a_huge_page = piece.len() < CHUNK && backing::is_huge(piece.start);
            let is_worth_it = !breaks_a_huge_page || is_thorough || piece.len() >= WORTH_A_HUGE_PAGE;
            is_worth_it && piece.len() >= memory::page_size() && MAP.freed_at(piece.start).age(now) >= age
        };
        while let room @ 1.. = batch.room()
            && let Some(found) = sweep.step(&mut self.zone(kind).extents, |idle| {
                space::highest_run(longer(idle.around(ahead)), CHUNK, room, goes)
            })
            && self.add_to_batch(kind, found, batch).is_some()
        {}
    }

    /// Takes the next released chunks that should be unmapped, because they are a run of `min_len`, or else mapped
    /// anew, because pages were moved there. Returns them with whether to unmap, or `None` at the end of the tour.
    pub(in crate::heap::pages) fn next_to_tidy(
        &mut self,
        kind: ZoneKind,
        tour: &mut Tour,
        min_len: usize,
    ) -> Option<Option<(Lease, bool)>> {
        let released = self.zone(kind).extents.visit(tour)?;
        let chunks = released.span.inner(CHUNK);
        let moved = || chunks.pieces(CHUNK).filter(|chunk| backing::holds_moved_pages(chunk.start));
        let is_long = chunks.len() >= min_len;
        let span = if is_long { Some(chunks) } else { moved().reduce(|low, high| Span { end: high.end, ..low }) };
        Some(span.and_then(|span| self.detach(kind, (released, span))).map(|lease| (lease, is_long)))
    }
}
