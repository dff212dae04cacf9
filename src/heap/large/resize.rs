//! `realloc` between large sizes: in place, else by moving pages, else by copying.

use super::contents::copy;
use super::{Large, request, shape};
use crate::heap::arena::{Purpose, Request, ZoneKind};
use crate::heap::map::{MAP, MAX_LARGE};
use crate::heap::pages::{Placed, looks_filled};
use crate::heap::policy::{self, Expect, GLIBC_UNMAPS_ABOVE, MOVE_FILLED_FROM, MOVE_SPARSE_FROM, RESET_FROM, spare};
use crate::heap::spill::Home;
use crate::heap::{Heap, OwnCache};
use crate::os::backing::{self, CHUNK, Move};
use crate::os::{Span, memory};
use crate::space::{GRANULE, Shape, State};
use crate::sync::Relaxed;

/// A block that has to be copied gives up its old pages in steps of this size.
const COPY_STEP: usize = 2 * CHUNK;

/// A block that is to grow, and what is known about it.
#[derive(Clone, Copy)]
struct Growing {
    cache: Option<OwnCache>,
    old: Large,
    is_filled: bool,
    is_creeping: bool,
    /// For [`Request::margin`], if its pages are moved.
    margin: usize,
}

impl Growing {
    fn expect(&self, new_len: usize) -> Expect {
        if self.is_filled && policy::growth_will_be_filled(self.old.block.len(), new_len) {
            Expect::Filled
        } else {
            Expect::Partial
        }
    }
}

impl Heap {
    /// After `None` the block is as it was.
    ///
    /// # Safety
    /// `block` is a large block of this heap that the caller owns, and it is aligned to `align`.
    pub(in crate::heap) unsafe fn resize_large(
        &self,
        cache: Option<OwnCache>,
        block: Span,
        size: usize,
        align: usize,
    ) -> Option<usize> {
        if MAP.is_spilled(block.start) {
            // SAFETY: the caller's promise.
            return unsafe { self.resize_spilled(cache, block, size, align) };
        }
        let shape = shape(size, align)?;
        if shape.len > block.len() {
            let home = self.choose_home(shape.len, shape.len, shape.len - block.len());
            // SAFETY: the caller's promise.
            return unsafe {
                let spilled = if let Home::File = home { self.relocate_to_file(cache, block, shape) } else { None };
                spilled.or_else(|| self.grow(cache, block, shape))
            };
        }
        let kept = Span::at(block.start, size);
        if policy::shrinks_by_copying(block.len(), size)
            && (size < MOVE_SPARSE_FROM / 4 || looks_filled(kept))
            && let Some(new) = cache
                .and_then(|cache| cache.pop_large(size, align))
                .or_else(|| self.alloc_large(cache, size, align, false))
        {
            // SAFETY: the old block is our caller's, and the new one is ours and holds what is kept.
            unsafe {
                copy(kept, block, Span::at(new, size), false);
                self.free_large(cache, block);
            }
            return Some(new);
        }
        if block.len() - shape.len > 2 * spare(block.len()) {
            // SAFETY: the caller's promise.
            unsafe { self.shrink(cache, Large::of(block), shape.len) };
        }
        Some(block.start)
    }

    /// # Safety
    /// The caller owns the block, and gives up the rest of it.
    #[inline(never)]
    unsafe fn shrink(&self, cache: Option<OwnCache>, large: Large, len: usize) {
        let Large { block, .. } = large;
        if len < block.len() {
            // What is left of the block may be too short to be reset when it is freed.
            let is_kept_short =
                [RESET_FROM, GLIBC_UNMAPS_ABOVE + 1].iter().any(|limit| (len + 1..=block.len()).contains(limit));
            self.reset(cache, Span { start: block.start + if is_kept_short { 0 } else { len }, ..block }, block.len());
            // SAFETY: the caller's promise.
            unsafe { self.cut_back(large, len) };
        }
    }

    /// # Safety
    /// As for [`Self::resize_large`].
    #[inline(never)]
    unsafe fn grow(&self, cache: Option<OwnCache>, block: Span, shape: Shape) -> Option<usize> {
        let mut old = Large::of(block);
        if let Some(range) = old.range.take() {
            // SAFETY: the caller's promise.
            unsafe { self.end_prediction(old.zone.arena, Some(range), block, |_| old.register()) };
        }
        let is_dense = old.zone.kind == ZoneKind::Dense;
        let is_filled = if block.len() < MOVE_SPARSE_FROM { is_dense } else { looks_filled(block) };
        let is_creeping = policy::is_creeping(block.len(), shape.len);
        let growing = Growing { cache, old, is_filled, is_creeping, margin: policy::margin(block.len(), shape.len) };

        let ahead = (block.len() + spare(block.len())).min(MAX_LARGE);
        let in_place =
            || (ahead > shape.len && self.grow_in_place(&growing, ahead)) || self.grow_in_place(&growing, shape.len);
        // A block that has proved to be filled moves to where it gets huge pages.
        let should_change_zone =
            !is_dense && !growing.is_creeping && shape.len >= CHUNK && growing.expect(shape.len) == Expect::Filled;
        if !should_change_zone && in_place() {
            return Some(block.start);
        }
        // A block that grows in small steps gets a place with room for the next ones.
        let roomy = Shape {
            len: (block.len() + block.len() / 8).clamp(shape.len, MAX_LARGE).next_multiple_of(GRANULE),
            ..shape
        };
        let new = self.with_room(cache, |is_first_try| {
            let (growing, shape) =
                if is_first_try { (growing, roomy) } else { (Growing { margin: 0, ..growing }, shape) };
            // SAFETY: the caller's promise.
            let relocated = unsafe { self.relocate(&growing, shape) };
            relocated.or_else(|| in_place().then_some(block.start))
        })?;
        let new = MAP.large(new)?;
        if new.start != block.start {
            // SAFETY: the block is our caller's now, which asked for no more.
            unsafe { self.cut_back(Large::of(new), shape.len) };
        }
        Some(new.start)
    }

    #[inline(never)]
    fn grow_in_place(&self, growing: &Growing, len: usize) -> bool {
        let Large { block, zone, .. } = growing.old;
        let grown = Large { block: Span::at(block.start, len), ..growing.old };
        let Some(placed) = self.place_tail(zone, block, grown.block, growing.expect(len)) else { return false };
        grown.register();
        self.finish_growth(&placed.growth);
        true
    }

    /// Returns the start of the block in its new place.
    ///
    /// # Safety
    /// The caller owns the block.
    unsafe fn relocate(&self, growing: &Growing, shape: Shape) -> Option<usize> {
        let (old, expect) = (growing.old.block, growing.expect(shape.len));
        let copied = if growing.is_creeping {
            Request::new(shape, Purpose::Grown, Expect::Partial)
        } else if growing.is_filled && expect != Expect::Filled {
            request(shape, shape.len, Purpose::Block)
        } else {
            Request::new(shape, Purpose::Grown, expect)
        };
        // Where idle pages take a sparse block, copying it is faster than moving it and faulting in its old place again.
        let is_short = old.len() <= GLIBC_UNMAPS_ABOVE && (!growing.is_filled || growing.is_creeping);
        // SAFETY: the caller's promise, in each case.
        unsafe {
            let onto_idle =
                is_short.then(|| self.relocate_by_copying(growing, &Request { only: Some(State::Idle), ..copied }));
            onto_idle
                .flatten()
                .or_else(|| self.relocate_by_moving(growing, shape))
                .or_else(|| self.relocate_by_copying(growing, &copied))
        }
    }

    /// # Safety
    /// The caller owns the block.
    #[inline(never)]
    unsafe fn relocate_by_copying(&self, growing: &Growing, request: &Request) -> Option<usize> {
        let placed = self.place(growing.cache, request)?;
        // SAFETY: the caller's promise.
        Some(unsafe { self.copy_and_free(growing, &placed, request) })
    }

    /// Fills the span that was just placed, which is longer, from the old block. At the ceiling, the pages that have been
    /// copied are purged for the new ones, so that the block is never resident twice.
    ///
    /// # Safety
    /// The caller owns the old block, and gives it up.
    unsafe fn copy_and_free(&self, growing: &Growing, placed: &Placed, request: &Request) -> usize {
        let (mut old, new) = (growing.old, Span::at(placed.span.start, request.shape.len));
        Large { block: new, zone: placed.zone, forks: self.forks.load(Relaxed), range: request.range }.register();
        let mut growth = placed.growth;
        let is_stepwise = growing.is_filled && old.block.len() > COPY_STEP;
        if !is_stepwise {
            self.admit(&growth);
        }
        self.bring_in(&growth);
        while is_stepwise && old.block.len() > COPY_STEP {
            growth.bytes = self.purge_excess(&growth);
            if growth.bytes == 0 {
                break;
            }
            let top = Span { start: (old.block.end - COPY_STEP).next_multiple_of(CHUNK), ..old.block };
            // SAFETY: the old block is our caller's, and the new one is ours and longer.
            unsafe {
                copy(top, old.block, new, false);
                self.shrink(None, old, top.start - old.block.start);
            }
            old.block.end = top.start;
        }
        // SAFETY: as above.
        unsafe {
            copy(old.block, old.block, new, !growing.is_filled);
            self.free_large(growing.cache, old.block);
        }
        if is_stepwise {
            self.admit(&growth);
        }
        new.start
    }

    /// Moves the block's pages to a new place, and copies its edges. A filled block moves by whole chunks, which keeps
    /// its huge pages.
    ///
    /// # Safety
    /// The caller owns the block.
    #[inline(never)]
    unsafe fn relocate_by_moving(&self, growing: &Growing, shape: Shape) -> Option<usize> {
        let Growing { cache, old: large @ Large { block: old, .. }, is_filled, is_creeping, margin } = *growing;
        let is_by_chunks = (is_filled && !is_creeping) || old.pieces(CHUNK).any(|chunk| backing::is_huge(chunk.start));
        let (unit, least) =
            if is_by_chunks { (CHUNK, MOVE_FILLED_FROM) } else { (memory::page_size(), MOVE_SPARSE_FROM / 2) };
        let middle = old.inner(unit);
        let blocks = || self.with_arena(large.zone.arena, |arena| arena.zone(ZoneKind::Sparse).spans_out);
        if middle.len() < least || shape.align > CHUNK || !self.backing.may_move(Move::Resize { blocks: blocks() }) {
            return None;
        }
        let request = Request {
            zone: Some(if is_by_chunks { ZoneKind::Dense } else { ZoneKind::Sparse }),
            // Pages that move in would destroy idle ones.
            only: Some(State::Released),
            moving_in: Span::at(middle.start - old.start, middle.len()),
            margin,
            ..Request::new(
                Shape { align: shape.align.max(unit), phase: old.start % unit, ..shape },
                Purpose::Grown,
                growing.expect(shape.len),
            )
        };
        let mut placed = self.place(cache, &request)?;
        let new = Span::at(placed.span.start, shape.len);
        let target = |part: Span| Span::at(part.start - old.start + new.start, part.len());

        self.reset(None, old, old.len());
        // SAFETY: rule 1 (one owner). Both blocks are ours, and the middle is needed at its target only.
        let (moved, lost) = unsafe { self.backing.move_pages(middle, target(middle).start) };
        let moved = Span::at(middle.start, moved);
        if let Some(lost) = lost {
            // SAFETY: both blocks are ours, and what was moved lies below what was lost.
            unsafe { copy(target(moved), new, old, !is_filled) };
            self.write_off_block(&placed, new.len(), lost);
            return None;
        }
        if moved.is_empty() {
            // SAFETY: the caller's promise.
            return Some(unsafe { self.copy_and_free(growing, &placed, &request) });
        }
        // SAFETY: both blocks are ours, and the new one is longer.
        old.around(moved).into_iter().for_each(|part| unsafe { copy(part, old, new, !is_filled) });
        Large { block: new, zone: placed.zone, ..large }.register();

        // A chunk that was moved from in part has a hole now.
        moved.around(moved.inner(CHUNK)).into_iter().for_each(|edge| _ = self.backing.forbid_huge_pages(edge));
        self.admission.shrink(moved.len());
        let idle = self.with_arena(large.zone.arena, |arena| {
            large.unregister();
            arena.resize_large(old.len(), 0);
            let zone = arena.zone(large.zone.kind);
            (zone.used, zone.spans_out) = (zone.used - large.padded().len(), zone.spans_out - 1);
            zone.put(moved, State::Released);
            large.padded().around(moved).into_iter().for_each(|part| arena.put_idle(large.zone.kind, part, 0));
            arena.idle()
        });
        placed.growth.bytes -= moved.len();
        self.finish_growth(&placed.growth);
        self.after_free(large.zone.arena, old.len() - moved.len(), idle);
        Some(new.start)
    }

    /// Returns the span of a block that was never handed out, less the part that a failed move has cost.
    #[cold]
    fn write_off_block(&self, placed: &Placed, len: usize, lost: Span) {
        self.admission.shrink(lost.len());
        self.with_arena(placed.zone.arena, |arena| {
            arena.resize_large(len, 0);
            let zone = arena.zone(placed.zone.kind);
            (zone.used, zone.spans_out) = (zone.used - placed.span.len(), zone.spans_out - 1);
            zone.lose(lost);
            placed.span.around(lost).into_iter().for_each(|part| arena.put_idle(placed.zone.kind, part, 0));
        });
        // The helper may have been promised work.
        self.work_waiting.wake();
    }
}
