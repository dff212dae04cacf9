//! What goes under the released parts of a span that was just taken: idle chunks from elsewhere, huge pages or small ones.

use super::arena::{Fate, Lease, ZoneId, ZoneKind};
use super::{Growth, Pages, Placed, Request};
use crate::heap::policy::{self, AHEAD, Call, MIN_PREFAULTED, Supply};
use crate::heap::upkeep::Reclaimer;
use crate::os::backing::{self, CHUNK, Move, PageSize};
use crate::os::{Span, memory, schedule};
use crate::settings;
use crate::space::{GRANULE, State};
use crate::sync::Relaxed;

impl Pages {
    pub(super) fn has_huge_pages(&self) -> bool {
        settings::huge_pages() && self.backing.has_huge_pages()
    }

    fn set_page_size(&self, chunks: Span, page_size: PageSize) {
        if page_size == PageSize::Huge && self.has_huge_pages() {
            self.backing.allow_huge_pages(chunks);
        } else {
            self.backing.forbid_huge_pages(chunks);
        }
    }

    /// Readies the pages of a span. Returns what a failed move has cost.
    #[inline(never)]
    pub(super) fn commit(&self, lease: &mut Lease, request: &Request, placed: &mut Placed) -> Option<Span> {
        let (span, with_rests, arena) = (placed.taken, lease.span(), placed.zone.arena);
        // The tail of a block that grows in place had no choice of pages.
        let pieces = placed.pieces;
        for idle in pieces.spans(State::Idle).filter(|_| placed.supply == Supply::Fresh) {
            if idle.len() >= MIN_PREFAULTED && self.with_arena(arena, |arena| arena.ahead.overlap(idle).is_empty()) {
                // SAFETY: rule 1 (one owner). The span is ours, and holds nothing yet.
                unsafe { self.backing.clear(idle.inner(memory::page_size()), |chunk| self.split_later(arena, chunk)) };
            }
        }
        let moving_in = Span::at(span.start + request.moving_in.start, request.moving_in.len());
        let fresh_parts = pieces.spans(State::Released).flat_map(|piece| piece.around(moving_in));
        // For each end, whether pages were moved there.
        let (mut has_moved, mut has_grown_by_chunks) = ([false; 2], false);
        for fresh in fresh_parts.filter(|fresh| !fresh.is_empty()) {
            let start = if fresh.start == span.start { with_rests.start } else { fresh.start };
            let empty =
                Span { start, end: if fresh.end == span.end { with_rests.end } else { fresh.end } }.inner(CHUNK);
            let is_dense = placed.supply == Supply::Dense;
            let empty = if is_dense || request.is_appended && placed.zone.kind == ZoneKind::Dense {
                empty
            } else {
                Span::EMPTY
            };
            let may_move = is_dense && request.call != Call::Zeroed;
            let (moved, lost) = if may_move { self.move_idle_chunks(arena, empty) } else { (Span::EMPTY, None) };
            if lost.is_some() {
                return lost;
            }
            has_moved[0] |= moved.contains(with_rests.start);
            has_moved[1] |= moved.contains(with_rests.end - 1);
            has_grown_by_chunks |= moved.len() < empty.len();
            placed.growth.bytes += fresh.len();
            self.choose_pages(fresh, [moved, empty], request, placed);
            for hole in fresh.pieces(CHUNK).filter(|at| request.is_slab && !moved.contains(at.start)) {
                if !backing::is_huge(hole.start) && placed.growth.prefault.overlap(hole).is_empty() {
                    let granules = !u64::MAX.unbounded_shl((hole.len() / GRANULE) as u32);
                    placed.holes |= granules << ((hole.start - span.start) / GRANULE);
                    placed.growth.bytes -= hole.len();
                }
            }
        }
        if with_rests != span {
            self.put_rests(lease, has_moved, placed);
        }
        if has_grown_by_chunks && may_prefault(placed, request) {
            self.plan_ahead(with_rests.end, placed.page_size, &mut placed.growth);
        }
        None
    }

    /// Chooses the pages of `fresh`. `empty` is its chunks that had no page, and pages were moved under the first of those.
    fn choose_pages(&self, fresh: Span, [moved, empty]: [Span; 2], request: &Request, placed: &mut Placed) {
        let unbacked = Span { start: empty.start + moved.len(), ..empty };
        let edges = if empty.is_empty() { [fresh, Span::EMPTY] } else { fresh.around(empty) };
        edges.into_iter().for_each(|edge| _ = self.backing.forbid_huge_pages(edge));
        // Pages that may stay untouched have no use for small ones that are brought in at once.
        let is_left_to_faults = request.call == Call::Zeroed || placed.supply != Supply::Dense;
        self.set_page_size(unbacked, if is_left_to_faults { PageSize::Huge } else { placed.page_size });
        // At the ceiling and with gaps to spare, a released gap that is taken again is one that was purged in vain.
        let refilled =
            if request.is_slab || placed.supply == Supply::Fresh { 0 } else { edges[0].len() + edges[1].len() };
        if refilled > 0 && self.admission.excess() > 0 && self.idle_in(placed.zone.kind) > self.slack() / 2 {
            self.admission.refilled.fetch_add(refilled, Relaxed);
        }
        if !may_prefault(placed, request) {
            return;
        }
        let (most, part) = (policy::prefaulted(request.shape.len), if empty.is_empty() { fresh } else { unbacked });
        let part = part.overlap(fresh).inner(memory::page_size());
        // Of a huge page, one small page's worth is enough. It is brought in only to be timed.
        let len = if backing::is_huge(part.start) { usize::from(most >= CHUNK) * GRANULE } else { most };
        if placed.growth.prefault.is_empty() && part.len() >= MIN_PREFAULTED && self.admission.is_roomy() {
            placed.growth.prefault = Span::at(part.start, part.len().min(len));
        }
    }

    /// Moves idle chunks of the node's arenas to the start of `empty`, which is far cheaper than releasing them and
    /// faulting in new ones. Returns the part that it filled, and what was lost in the attempt.
    fn move_idle_chunks(&self, own: u8, empty: Span) -> (Span, Option<Span>) {
        let mut filled = Span::at(empty.start, 0);
        for id in self.arenas.near(own).map(|arena| ZoneId { arena, kind: ZoneKind::Dense }) {
            while filled.end < empty.end && self.arenas.idle(id) >= CHUNK && self.backing.may_move(Move::Reuse) {
                let Some(donor) = self.with_arena(id.arena, |arena| arena.take_donor(empty.end - filled.end)) else {
                    break;
                };
                let from = donor.span();
                // SAFETY: rule 1 (one owner). The donor is out of the extents, and the target holds nothing yet.
                let (moved, lost) = unsafe { self.backing.move_pages(from, filled.end) };
                self.with_zone(id, |zone| zone.finish_around(donor, Span::at(from.start, moved), Fate::Released));
                filled.end += moved;
                if moved < from.len() {
                    return (filled, lost);
                }
            }
        }
        (filled, None)
    }

    /// Lists the rest of the chunks at the span's ends, as idle if they are resident or about to be.
    fn put_rests(&self, lease: &mut Lease, has_moved: [bool; 2], placed: &mut Placed) {
        let rests = lease.span().around(placed.taken).into_iter().zip(has_moved);
        self.with_arena(placed.zone.arena, |arena| {
            for (rest, has_moved) in rests.filter(|(rest, _)| !rest.is_empty()) {
                let is_idle = has_moved || backing::is_huge(rest.start);
                let fate = if is_idle { Fate::Idle(0) } else { Fate::Released };
                arena.zone(ZoneKind::Dense).give_back(lease, rest, fate);
                if is_idle {
                    // With the chunks that may be brought in ahead of it.
                    arena.frontier = Span::at(rest.outer(CHUNK).start, CHUNK + AHEAD);
                    placed.growth.bytes += rest.len();
                }
            }
        });
    }

    /// Makes the chunks from `start` on idle, for the helper to bring in while the program fills those before them. A
    /// page goes to the node of the thread that brings it in, so a machine with several nodes does without.
    fn plan_ahead(&self, start: usize, page_size: PageSize, growth: &mut Growth) {
        let is_wanted = self.upkeep.reclaimer() == Reclaimer::Helper
            && self.is_roomy()
            && policy::works_ahead(self.in_use(), growth.bytes);
        if !is_wanted || !start.is_multiple_of(CHUNK) || schedule::has_several_nodes() {
            return;
        }
        let Some(lease) = self.with_arena(growth.arena, |arena| arena.take_ahead(start)) else { return };
        self.set_page_size(lease.span(), page_size);
        self.with_arena(growth.arena, |arena| arena.zone(ZoneKind::Dense).finish(lease, Fate::Idle(0)));
        growth.bytes += AHEAD;
        growth.has_planned_ahead = true;
    }

    /// For the helper: brings in the chunks that were planned ahead of growth.
    pub(in crate::heap) fn work_ahead(&self) {
        for index in 0..self.arena_count() {
            let span = self.with_arena(index, |arena| arena.ahead);
            if !span.is_empty() {
                self.populate(index, span);
                self.with_arena(index, |arena| arena.ahead = Span::EMPTY);
            }
        }
    }

    /// For a helper that ends, or never starts.
    pub(in crate::heap) fn cancel_work_ahead(&self) {
        self.each_arena(|arena| arena.ahead = Span::EMPTY).for_each(drop);
    }

    /// Brings in the pages of a growth. That comes after its purge, since each release has to interrupt every other core
    /// that is running one of our threads.
    #[inline]
    pub(in crate::heap) fn bring_in(&self, growth: &mut Growth) {
        if core::mem::take(&mut growth.has_planned_ahead) {
            self.upkeep.work_waiting.wake();
        }
        if !growth.prefault.is_empty() {
            self.populate(growth.arena, core::mem::take(&mut growth.prefault));
        }
    }

    /// Whole chunks are timed.
    #[inline(never)]
    fn populate(&self, arena: u8, span: Span) {
        let page_size = if backing::is_huge(span.start) { PageSize::Huge } else { PageSize::Small };
        if page_size == PageSize::Small && span.len() < CHUNK {
            memory::populate(span);
            return;
        }
        let began = self.upkeep.clock.thread_ns();
        let per_chunk = || self.upkeep.clock.thread_ns().saturating_sub(began) / span.len().div_ceil(CHUNK) as u64;
        let nanoseconds = memory::populate(span).then(per_chunk);
        self.with_arena(arena, |arena| arena.costs.record(page_size, nanoseconds));
    }
}

fn may_prefault(placed: &Placed, request: &Request) -> bool {
    placed.supply == Supply::Dense && placed.can_prefault && request.call != Call::Zeroed && settings::huge_pages()
}
