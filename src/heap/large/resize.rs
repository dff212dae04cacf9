//! `realloc` between large sizes: carrying out what `policy::resize` plans.

use super::contents::{copy, copy_to_new};
use super::{Large, shape};
use crate::heap::map::{MAP, MAX_LARGE};
use crate::heap::pages::{Block, Forecast, Growth, Placed, Purge, Request, ZoneId, ZoneKind, looks_filled};
use crate::heap::policy::resize::{
    BY_PAGES_FROM, Growing, MOVE_FILLED_FROM, MOVE_SPARSE_FROM, Step, shrinks_by_copying, spare,
};
use crate::heap::policy::{Call, GLIBC_UNMAPS_ABOVE, RESET_FROM};
use crate::heap::spill::Home;
use crate::os::backing::{self, CHUNK};
use crate::os::{Span, memory};
use crate::space::{GRANULE, Shape, State};

impl Large<'_> {
    /// After `None` the block is as it was. A second try, after memory has run out, takes no more than it needs.
    ///
    /// # Safety
    /// `block` is a large block of this heap that the caller owns, and it is aligned to `align`.
    pub(in crate::heap) unsafe fn resize(
        &self,
        block: Span,
        size: usize,
        align: usize,
        is_first_try: bool,
    ) -> Option<(usize, Growth)> {
        let shape = shape(size, align)?;
        if MAP.is_spilled(block.start) {
            // SAFETY: the caller's promise.
            return unsafe { self.resize_spilled(block, shape, size) };
        }
        if shape.len > block.len() {
            let home = self.store.files().choose_home(shape.len, shape.len, shape.len - block.len());
            // SAFETY: the caller's promise.
            return unsafe {
                let spilled = if let Home::File = home { self.relocate_to_file(block, shape) } else { None };
                spilled.or_else(|| self.grow(Block::of(block), shape, is_first_try))
            };
        }
        let kept = Span::at(block.start, size);
        let cached = || Some((self.cache?.pop(size, align)?, Growth::NONE));
        if shrinks_by_copying(block.len(), size, || self.pages().leaves_unwritten(block, size))
            && (size < MOVE_SPARSE_FROM / 4 || looks_filled(kept))
            && let Some((new, growth)) = cached().or_else(|| self.alloc(size, align, false, true))
        {
            let is_sparse = size >= BY_PAGES_FROM && ZoneId::at(new).is_some_and(|id| id.kind != ZoneKind::Dense);
            // SAFETY: the old block is our caller's, and the new one is ours and holds what is kept.
            unsafe {
                copy(kept, block, Span::at(new, size), is_sparse);
                self.free(block);
            }
            return Some((new, growth));
        }
        if block.len() - shape.len > 2 * spare(block.len()) {
            // SAFETY: the caller's promise.
            unsafe { self.shrink(block, shape.len) };
        }
        Some((block.start, Growth::NONE))
    }

    /// # Safety
    /// The caller owns the block, and gives up the rest of it.
    #[inline(never)]
    unsafe fn shrink(&self, block: Span, len: usize) {
        // What is left of the block may be too short to be reset when it is freed.
        let is_kept_short =
            [RESET_FROM, GLIBC_UNMAPS_ABOVE + 1].iter().any(|limit| (len + 1..=block.len()).contains(limit));
        self.reset(Span { start: block.start + if is_kept_short { 0 } else { len }, ..block }, block.len());
        // SAFETY: the caller's promise.
        unsafe { self.cut_back(block, len) };
    }

    /// # Safety
    /// As for [`Self::resize`].
    #[inline(never)]
    unsafe fn grow(&self, mut block: Block, shape: Shape, is_first_try: bool) -> Option<(usize, Growth)> {
        let (old, is_dense) = (block.span.len(), block.zone.kind == ZoneKind::Dense);
        let mut request = Request::block(shape, Span { start: old, end: shape.len }, Call::Grown);
        // SAFETY: the caller's promise.
        let Forecast { supply, stays_unwritten, sparse_zone } =
            unsafe { self.pages().prepare_growth(&mut block, &request) };
        let is_filled = if old < MOVE_SPARSE_FROM { is_dense } else { looks_filled(block.span) };
        let growing = Growing { old, new: shape.len, is_dense, is_filled, supply, stays_unwritten };
        request.is_appended = growing.is_appended();
        if is_first_try {
            // A block that grows in small steps gets a place with room for the next ones.
            request.shape.len = (old + old / 8).clamp(shape.len, MAX_LARGE).next_multiple_of(GRANULE);
            let zone = if is_filled { ZoneKind::Sparse } else { sparse_zone };
            request.zone = (!growing.wants_dense_pages()).then_some(zone);
            request.margin = growing.margin();
        }
        let placed = &mut { Placed::NONE };
        // SAFETY: the caller's promise, in each case.
        growing.plan().find_map(|step| unsafe {
            match step {
                Step::InPlace => self.grow_in_place(block, &request, shape.len, placed),
                Step::CopyToIdlePages => self.grow_by_copying(block, &request, Some(State::Idle), is_filled, placed),
                Step::MovePages => self.grow_by_moving(block, &request, &growing, placed),
                Step::Copy => self.grow_by_copying(block, &request, None, is_filled, placed),
            }
        })?;
        // SAFETY: the block is our caller's now, which has asked for no more, and has written nothing past its old length.
        unsafe {
            if placed.span.start != block.span.start && placed.span.len() > shape.len {
                self.cut_back(placed.span, shape.len);
            }
            self.pages().watch(placed);
        }
        Some((placed.span.start, placed.growth))
    }

    #[inline(never)]
    fn grow_in_place(&self, block: Block, request: &Request, len: usize, placed: &mut Placed) -> Option<()> {
        let (old, ahead) = (block.span.len(), (block.span.len() + spare(block.span.len())).min(MAX_LARGE));
        let to =
            |len| Request { shape: Shape { len, ..request.shape }, blank: Span { start: old, end: len }, ..*request };
        [ahead, len]
            .into_iter()
            .skip(usize::from(ahead <= len))
            .find_map(|len| self.pages().extend(block, &to(len), placed))
    }

    /// # Safety
    /// The caller owns the block.
    #[inline(never)]
    unsafe fn grow_by_copying(
        &self,
        block: Block,
        request: &Request,
        only: Option<State>,
        is_filled: bool,
        placed: &mut Placed,
    ) -> Option<()> {
        self.pages().alloc(&Request { only, margin: 0, ..*request }, placed)?;
        // SAFETY: the caller's promise.
        unsafe { self.copy_and_free(block, placed, is_filled) };
        Some(())
    }

    /// Fills the span that was just placed, which is longer, from the old block. At the ceiling, the pages that have been
    /// copied are purged for the new ones, so that the block is never resident twice.
    ///
    /// # Safety
    /// The caller owns the old block, and gives it up.
    unsafe fn copy_and_free(&self, block: Block, placed: &mut Placed, is_filled: bool) {
        let (mut old, pages) = (block.span, self.pages());
        pages.bring_in(&mut placed.growth);
        while is_filled && old.len() > MOVE_FILLED_FROM && pages.admission().excess() > 0 {
            let top = Span { start: (old.end - MOVE_FILLED_FROM).next_multiple_of(CHUNK), ..old };
            // SAFETY: the old block is our caller's, and the new one is ours and longer.
            unsafe {
                copy(top, old, placed.span, false);
                self.shrink(old, top.start - old.start);
            }
            pages.purge(block.zone.kind, Purge::Chunks, top.len(), false);
            old.end = top.start;
        }
        // SAFETY: as above.
        unsafe {
            copy_to_new(old, placed, is_filled);
            self.free(old);
        }
    }

    /// Moves the block's pages to a new place, and copies its edges. A filled block moves by whole chunks, which keeps
    /// its huge pages.
    ///
    /// # Safety
    /// The caller owns the block.
    #[inline(never)]
    unsafe fn grow_by_moving(
        &self,
        block: Block,
        request: &Request,
        growing: &Growing,
        placed: &mut Placed,
    ) -> Option<()> {
        let (old, pages, is_sparse) = (block.span, self.pages(), !growing.is_filled);
        let is_by_chunks = growing.wants_dense_pages() || old.pieces(CHUNK).any(|chunk| backing::is_huge(chunk.start));
        let (unit, least) =
            if is_by_chunks { (CHUNK, MOVE_FILLED_FROM) } else { (memory::page_size(), MOVE_SPARSE_FROM / 2) };
        let middle = old.inner(unit);
        (middle.len() >= least && request.shape.align <= CHUNK && pages.may_move(block)).then_some(())?;
        let request = Request {
            shape: Shape { align: request.shape.align.max(unit), phase: old.start % unit, ..request.shape },
            zone: Some(if is_by_chunks { ZoneKind::Dense } else { request.zone.unwrap_or(ZoneKind::Sparse) }),
            // Pages that move in would destroy idle ones.
            only: Some(State::Released),
            moving_in: Span::at(middle.start - old.start, middle.len()),
            ..*request
        };
        pages.alloc(&request, placed)?;
        let new = placed.span;
        let target = |part: Span| Span::at(part.start - old.start + new.start, part.len());
        Large { cache: None, ..*self }.reset(old, old.len());
        // SAFETY: rule 1 (one owner). Both blocks are ours, and the new one is longer. What was moved lies below what was lost.
        unsafe {
            let (moved, lost) = pages.move_pages(middle, target(middle).start);
            if let Some(lost) = lost {
                copy(target(moved), new, old, is_sparse);
                pages.free_around(Block::of(new), lost, true);
                // The helper may have been promised work.
                pages.upkeep().work_waiting.wake();
                return None;
            } else if moved.is_empty() {
                placed.growth.bytes += middle.len();
                self.copy_and_free(block, placed, growing.is_filled);
            } else {
                old.around(moved).into_iter().for_each(|part| copy(part, old, new, is_sparse));
                Block::of(new).take_age_of(block);
                self.store.limit().after_free(pages.free_around(block, moved, false));
            }
        }
        Some(())
    }
}
