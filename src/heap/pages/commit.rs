//! What goes under the released parts of a span that was just taken: idle chunks from elsewhere, huge pages or small ones.

use super::Placed;
use crate::heap::arena::{Purpose, Request, Taken, ZoneId, ZoneKind};
use crate::heap::policy::{AHEAD, AHEAD_FROM, Expect, HUGE_PAGES_FROM, MAX_PREFAULTED, MIN_PREFAULTED};
use crate::heap::{Heap, Reclaimer};
use crate::os::backing::{self, CHUNK, Move, Outcome, PageSize};
use crate::os::{Span, memory, schedule};
use crate::settings;
use crate::space::{GRANULE, State};
use crate::sync::Relaxed;

/// Pages that the thread which took them brings in, once it has purged others to make room.
#[derive(Clone, Copy)]
enum Prefault {
    /// Whole empty chunks, which are timed. Of a huge page, one small page's worth is enough.
    Chunks(Span, PageSize),
    /// Pages that share their chunks with other blocks. One call is cheaper than a fault for each page.
    Gap(Span),
}

/// What a thread still has to do after the heap has grown. It holds no lock by then.
#[derive(Clone, Copy)]
#[must_use]
pub(in crate::heap) struct Growth {
    /// The bytes that were added to the committed ones.
    pub(in crate::heap) bytes: usize,
    pub(in crate::heap) expect: Expect,
    pub(in crate::heap) is_new_peak: bool,
    arena: u8,
    has_planned_ahead: bool,
    prefault: Option<Prefault>,
}

impl Growth {
    pub(in crate::heap) const NONE: Self = Self {
        bytes: 0,
        expect: Expect::Filled,
        is_new_peak: false,
        arena: 0,
        has_planned_ahead: false,
        prefault: None,
    };

    pub(super) fn after(arena: u8, taken: &Taken) -> Self {
        Self { arena, expect: taken.expect, is_new_peak: taken.is_new_peak, ..Self::NONE }
    }

    /// For pages that will be filled, and need nothing more done to them.
    pub(in crate::heap) fn of(bytes: usize) -> Self {
        Self { bytes, ..Self::NONE }
    }

    /// Whether the chunk at `address` is about to be resident as a whole.
    fn backs(&self, address: usize) -> bool {
        backing::is_huge(address) || matches!(self.prefault, Some(Prefault::Chunks(span, _)) if span.contains(address))
    }
}

impl Heap {
    pub(super) fn has_huge_pages(&self) -> bool {
        settings::huge_pages() && self.backing.has_huge_pages()
    }

    /// Readies the released parts of `taken`. After `None`, a failed move has cost a part of it, and the rest is back in
    /// the extents.
    #[inline]
    pub(super) fn commit(&self, arena: u8, taken: &Taken, request: &Request) -> Option<Placed> {
        let mut placed = Placed::new(arena, taken);
        if taken.pieces.has(State::Released) {
            self.commit_fresh(taken, request, &mut placed)?;
        }
        Some(placed)
    }

    #[inline(never)]
    fn commit_fresh(&self, taken: &Taken, request: &Request, placed: &mut Placed) -> Option<()> {
        let Taken { span, with_rests, .. } = *taken;
        let moving_in = Span::at(span.start + request.moving_in.start, request.moving_in.len());
        let bytes = taken.pieces.spans(State::Released).map(Span::len).sum();
        placed.growth.bytes = bytes;
        self.admission.grow(bytes);
        // The chunks that pages were moved under are the first ones of each run of empty chunks.
        let (mut has_moved_below, mut has_moved_above, mut lost) = (false, false, None);
        'pieces: for piece in taken.pieces.spans(State::Released) {
            for fresh in piece.around(moving_in).into_iter().filter(|fresh| !fresh.is_empty()) {
                let start = if fresh.start == span.start { with_rests.start } else { fresh.start };
                let empty =
                    Span { start, end: if fresh.end == span.end { with_rests.end } else { fresh.end } }.inner(CHUNK);
                let moved;
                (moved, lost) = self.commit_piece(fresh, empty, taken, request, &mut placed.growth);
                has_moved_below |= moved.contains(with_rests.start);
                has_moved_above |= moved.contains(with_rests.end - 1);
                if lost.is_some() {
                    break 'pieces;
                }
                for hole in
                    fresh.pieces(CHUNK).filter(|at| request.purpose == Purpose::Slab && !moved.contains(at.start))
                {
                    if !placed.growth.backs(hole.start) {
                        let granules = !u64::MAX.unbounded_shl((hole.len() / GRANULE) as u32);
                        placed.holes |= granules << ((hole.start - span.start) / GRANULE);
                        placed.growth.bytes -= hole.len();
                        self.admission.shrink(hole.len());
                    }
                }
            }
        }
        if let Some(lost) = lost {
            self.write_off(placed.zone, taken, placed.holes, lost);
            return None;
        }
        if with_rests != span {
            self.put_rests(taken, [has_moved_below, has_moved_above], placed);
        }
        if let Some(Prefault::Chunks(_, page_size)) = placed.growth.prefault
            && placed.growth.bytes < MAX_PREFAULTED + CHUNK
        {
            self.plan_ahead(with_rests.end, page_size, &mut placed.growth);
        }
        Some(())
    }

    /// Readies `fresh`, whose chunks with no resident page are `empty`. Returns the part of those that pages were moved
    /// under, and what a failed move has cost.
    fn commit_piece(
        &self,
        fresh: Span,
        mut empty: Span,
        taken: &Taken,
        request: &Request,
        growth: &mut Growth,
    ) -> (Span, Option<Span>) {
        if taken.expect != Expect::Filled {
            self.backing.forbid_huge_pages(fresh);
            return (Span::EMPTY, None);
        }
        if settings::idle_ms() == 0 && request.shape.len >= CHUNK {
            // Nothing is to be idle, not even the rest of the last chunk.
            empty.around(fresh.inner(CHUNK)).into_iter().for_each(|edge| _ = self.backing.forbid_huge_pages(edge));
            empty = fresh.inner(CHUNK);
        }
        self.note_refill(fresh.len() - fresh.overlap(empty).len(), request.purpose);

        let (moved, lost) =
            if request.purpose == Purpose::Zeroed { (0, None) } else { self.move_idle_chunks(growth.arena, empty) };
        let (moved, unbacked) = (Span::at(empty.start, moved), Span { start: empty.start + moved, ..empty });
        if lost.is_some() || self.admission.committed() < HUGE_PAGES_FROM || !settings::huge_pages() {
            self.backing.forbid_huge_pages(unbacked);
            return (moved, lost);
        }
        // `calloc` leaves fresh pages untouched, so it has no use for small ones that are brought in at once.
        let is_zeroed = request.purpose == Purpose::Zeroed;
        let prefault = if unbacked.is_empty() {
            let gap = fresh.inner(memory::page_size());
            (empty.is_empty() && gap.len() >= MIN_PREFAULTED && request.purpose == Purpose::Block)
                .then_some(Prefault::Gap(gap))
        } else if (is_zeroed || taken.page_size == PageSize::Huge) && self.has_huge_pages() {
            self.backing.allow_huge_pages(unbacked);
            Some(Prefault::Chunks(Span::at(unbacked.start, GRANULE), PageSize::Huge))
                .filter(|_| backing::is_huge(unbacked.start))
        } else {
            self.backing.forbid_huge_pages(unbacked);
            // What a block has grown by is often filled late, or only in part.
            let most = if request.purpose == Purpose::Grown { CHUNK } else { MAX_PREFAULTED };
            Some(Prefault::Chunks(Span::at(unbacked.start, unbacked.len().min(most)), PageSize::Small))
        };
        growth.prefault = growth.prefault.or(prefault.filter(|_| taken.can_prefault && !is_zeroed));
        (moved, None)
    }

    /// At the ceiling and with gaps to spare, a released gap that is taken again is one that was purged in vain.
    fn note_refill(&self, bytes: usize, purpose: Purpose) {
        let is_at_ceiling = || self.admission.excess() > 0;
        if bytes > 0 && purpose == Purpose::Block && is_at_ceiling() && self.idle(ZoneKind::Dense) > self.slack() / 2 {
            self.admission.refilled.fetch_add(bytes, Relaxed);
        }
    }

    /// Moves idle chunks of the node's arenas to the start of `empty`, which is far cheaper than releasing them and
    /// faulting in new ones. Returns how many bytes it filled, and what was lost in the attempt.
    fn move_idle_chunks(&self, own: u8, empty: Span) -> (usize, Option<Span>) {
        let (node, mut filled) = (self.arenas.get(own).node.load(Relaxed), 0);
        for index in self.arenas.starting_with(own) {
            let shared = self.arenas.get(index);
            let has_chunks = || shared.idle(ZoneKind::Dense) >= CHUNK && shared.node.load(Relaxed) == node;
            while filled < empty.len() && has_chunks() && self.backing.may_move(Move::Reuse) {
                let Some(donor) = self.with_arena(index, |arena| arena.take_donor(empty.len() - filled)) else { break };
                // SAFETY: rule 1 (one owner). The donor is detached, and the target holds nothing yet.
                let (moved, lost) = unsafe { self.backing.move_pages(donor, empty.start + filled) };
                self.admission.shrink(moved);
                self.with_arena(index, |arena| {
                    arena.zone(ZoneKind::Dense).spans_out += 1;
                    arena.finish(ZoneKind::Dense, Span::at(donor.start, moved), Outcome::Released);
                    arena.finish(ZoneKind::Dense, Span { start: donor.start + moved, ..donor }, Outcome::Kept);
                });
                filled += moved;
                if moved < donor.len() {
                    return (filled, lost);
                }
            }
        }
        (filled, None)
    }

    /// Lists the rest of the chunks at the span's ends, as idle if they are resident or about to be.
    fn put_rests(&self, taken: &Taken, has_moved: [bool; 2], placed: &mut Placed) {
        let rests = taken.with_rests.around(taken.span).into_iter().zip(has_moved);
        self.with_arena(placed.zone.arena, |arena| {
            for (rest, has_moved) in rests.filter(|(rest, _)| !rest.is_empty()) {
                arena.zone(taken.zone).spans_out -= 1;
                if has_moved || placed.growth.backs(rest.start) {
                    arena.put_idle(taken.zone, rest, 0);
                    // With the chunks that may be brought in ahead of it.
                    arena.frontier = Span::at(rest.outer(CHUNK).start, CHUNK + AHEAD);
                    placed.growth.bytes += rest.len();
                    self.admission.grow(rest.len());
                } else {
                    arena.zone(taken.zone).put(rest, State::Released);
                }
            }
        });
    }

    /// Returns a span to the extents, less the part that a failed move has cost.
    #[cold]
    fn write_off(&self, id: ZoneId, taken: &Taken, holes: u64, lost: Span) {
        self.admission.grow(taken.with_rests.len() - taken.span.len() + holes.count_ones() as usize * GRANULE);
        self.admission.shrink(lost.len());
        self.with_arena(id.arena, |arena| {
            let zone = arena.zone(id.kind);
            zone.used -= taken.span.len();
            zone.spans_out -= taken.with_rests.around(taken.span).iter().filter(|rest| !rest.is_empty()).count();
            zone.lose(lost);
            taken.with_rests.around(lost).into_iter().for_each(|part| arena.put_idle(id.kind, part, 0));
        });
    }

    /// Makes the chunks from `start` on idle, for the helper to bring in while the program fills those before them. A
    /// page goes to the node of the thread that brings it in, so a machine with several nodes does without.
    fn plan_ahead(&self, start: usize, page_size: PageSize, growth: &mut Growth) {
        let is_wanted = self.reclaimer() == Reclaimer::Helper && self.in_use() >= AHEAD_FROM && settings::idle_ms() > 0;
        if !is_wanted || !start.is_multiple_of(CHUNK) || schedule::has_several_nodes() {
            return;
        }
        let span = Span::at(start, AHEAD);
        let is_taken = self.with_arena(growth.arena, |arena| {
            let is_free = arena.ahead.is_empty();
            let zone = arena.zone(ZoneKind::Dense);
            let next = zone
                .extents
                .starting_at(start)
                .filter(|next| next.state == State::Released && next.span.len() >= AHEAD);
            let Some(next) = next.filter(|_| is_free && zone.has_records()) else { return false };
            zone.extents.take(next, span);
            zone.spans_out += 1;
            arena.ahead = span;
            true
        });
        if !is_taken {
            return;
        }
        match page_size {
            PageSize::Huge => self.backing.allow_huge_pages(span),
            PageSize::Small => _ = self.backing.forbid_huge_pages(span),
        }
        self.admission.grow(AHEAD);
        self.with_arena(growth.arena, |arena| {
            arena.zone(ZoneKind::Dense).spans_out -= 1;
            arena.put_idle(ZoneKind::Dense, span, 0);
        });
        (growth.bytes, growth.has_planned_ahead) = (growth.bytes + AHEAD, true);
    }

    /// For the helper: brings in the chunks that were planned ahead of growth.
    pub(in crate::heap) fn work_ahead(&self) {
        for index in 0..self.arenas.count() {
            let span = self.with_arena(index, |arena| arena.ahead);
            if !span.is_empty() {
                memory::populate(span);
                self.with_arena(index, |arena| arena.ahead = Span::EMPTY);
            }
        }
    }

    /// Purges for the growth, and then brings in the new pages.
    #[inline]
    pub(in crate::heap) fn finish_growth(&self, growth: &Growth) {
        if growth.bytes > 0 || growth.is_new_peak {
            self.admit(growth);
            self.bring_in(growth);
        }
    }

    #[inline(never)]
    pub(in crate::heap) fn bring_in(&self, growth: &Growth) {
        // After the purge: each release has to interrupt every other core that is running one of our threads.
        if growth.has_planned_ahead {
            self.work_waiting.wake();
        }
        match growth.prefault {
            None => {}
            Some(Prefault::Gap(span)) => _ = memory::populate(span),
            Some(Prefault::Chunks(span, page_size)) => {
                let began = self.clock.thread_ns();
                let per_chunk = || self.clock.thread_ns().saturating_sub(began) / span.len().div_ceil(CHUNK) as u64;
                let nanoseconds = memory::populate(span).then(per_chunk);
                self.with_arena(growth.arena, |arena| arena.costs.record(page_size, nanoseconds));
            }
        }
    }
}
