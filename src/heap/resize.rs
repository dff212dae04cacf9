//! `realloc` between large sizes: in place, else by moving pages, else by copying.

use super::large::{self, RESET_FROM};
use super::map::{CHUNK, MAP};
use super::pages::{Followup, Pages, Purpose};
use super::{Cache, Heap};
use crate::os::Span;
use crate::os::memory::{self, Replaced};
use crate::space::{GRANULE, Shape};
use crate::sync::{Guard, Relaxed};

/// With fewer bytes in whole chunks, copying is no slower than moving.
const MOVE_FROM: usize = 2 * CHUNK;
/// A block that has to be copied gives up its old pages in steps of this size.
const COPY_STEP: usize = 2 * CHUNK;

/// What a block that grows in small steps takes ahead, so that most steps need no lock.
fn spare(len: usize) -> usize {
    (len / 32).min(CHUNK / 4) / GRANULE * GRANULE
}

/// Copies `part` of the block `from` to the same offset of the block `to`.
///
/// # Safety
/// Rule 1 (one owner): the caller owns both blocks, and both reach as far as the part.
unsafe fn copy(part: Span, from: Span, to: Span) {
    let target = Span::at(part.start - from.start + to.start, part.len());
    // SAFETY: the caller's promise. Two blocks never overlap.
    unsafe { target.as_ptr::<u8>().copy_from_nonoverlapping(part.as_ptr(), part.len()) };
}

impl Heap {
    /// After `None` the block is as it was.
    ///
    /// # Safety
    /// `block` is a large block of this heap that the caller owns, and it is aligned to `align`.
    pub(super) unsafe fn resize_large(
        &self,
        cache: Option<&Cache>,
        block: Span,
        size: usize,
        align: usize,
    ) -> Option<usize> {
        let shape = large::shape(size, align)?;
        if shape.len <= block.len() {
            if block.len() - shape.len > 2 * spare(block.len()) {
                self.shrink(block, shape.len);
            }
            return Some(block.start);
        }
        let ahead = (block.len() + spare(block.len())).min(large::MAX_LEN);
        if (ahead > shape.len && self.grow_in_place(block, ahead)) || self.grow_in_place(block, shape.len) {
            return Some(block.start);
        }
        // A block that grows in small steps gets a place with room for the next ones.
        let roomy = large::shape((block.len() + block.len() / 8).max(size), align).unwrap_or(shape);
        let relocate =
            |shape: Shape| self.relocate_by_moving(block, shape).or_else(|| self.relocate_by_copying(block, shape));
        let new = relocate(roomy).or_else(|| self.with_room(cache, || relocate(shape)))?;
        self.shrink(new, shape.len);
        Some(new.start)
    }

    fn shrink(&self, block: Span, len: usize) {
        if len == block.len() {
            return;
        }
        if block.len() >= RESET_FROM {
            // What is left of the block may be too short to be reset when it is freed.
            large::reset(Span { start: block.start + if len < RESET_FROM { 0 } else { len }, ..block });
        }
        self.give_up(block, block.start + len);
    }

    fn grow_in_place(&self, block: Span, len: usize) -> bool {
        let grown = Span::at(block.start, len);
        let mut pages = self.pages.lock();
        if !pages.extend(Span { start: block.end, ..grown }, len) {
            return false;
        }
        large::enter(grown, MAP.stamp(block.start));
        self.unlock_and_follow_up(pages, Followup::NONE);
        true
    }

    fn relocate_by_copying(&self, old: Span, shape: Shape) -> Option<Span> {
        let mut pages = self.pages.lock();
        let new = pages.place(shape, Purpose::Block, Span::EMPTY)?.span;
        self.copy_and_free(pages, old, new, Followup::NONE);
        Some(new)
    }

    /// Fills `new`, which was just placed and is longer, from our block `old`.
    /// At the ceiling, what has been copied is traded for the new pages, so that the block is never resident twice.
    fn copy_and_free(&self, mut pages: Guard<'_, Pages>, mut old: Span, new: Span, earlier: Followup) {
        large::enter(new, self.forks.load(Relaxed));
        let followup = pages.followup(earlier);
        drop(pages);
        let is_stepwise = followup.must_settle && old.len() > COPY_STEP;
        self.follow_up(Followup { must_settle: followup.must_settle && !is_stepwise, ..followup });

        while is_stepwise && self.trade_excess() > 0 && old.len() > COPY_STEP {
            let top = Span { start: (old.end - COPY_STEP).next_multiple_of(CHUNK), ..old };
            // SAFETY: the old block is our caller's, and the new one is ours and longer.
            unsafe { copy(top, old, new) };
            self.shrink(old, old.len() - top.len());
            old.end = top.start;
        }
        // SAFETY: as above.
        unsafe { copy(old, old, new) };
        self.free_large(old);
        self.follow_up(Followup { must_settle: is_stepwise, ..Followup::NONE });
    }

    /// Moves the whole chunks to a place at the same offset in a chunk, and copies the edges.
    fn relocate_by_moving(&self, old: Span, shape: Shape) -> Option<Span> {
        let middle = old.inner(CHUNK);
        if middle.len() < MOVE_FROM || shape.align > CHUNK {
            return None;
        }
        let shape = Shape { align: CHUNK, phase: old.start % CHUNK, ..shape };
        let mut pages = self.pages.lock();
        pages.begin_move(old).then_some(())?;
        let new = pages.place(shape, Purpose::Block, Span::at(middle.start - old.start, middle.len()))?.span;
        let followup = pages.followup(Followup::NONE);
        drop(pages);
        let target = |part: Span| Span::at(part.start - old.start + new.start, part.len());

        large::reset(old);
        // SAFETY: rule 1 (one owner). Both blocks are ours, and the middle is needed at its target only.
        let (moved, outcome) = unsafe { memory::move_chunks(middle, target(middle).start) };
        if outcome == Replaced::Lost {
            let chunk = Span::at(moved.end, CHUNK);
            // SAFETY: both blocks are ours, and what was moved lies below the lost chunk.
            unsafe { copy(target(moved), new, old) };
            let mut pages = self.pages.lock();
            pages.end_block();
            pages.fail_move(target(chunk));
            new.around(target(chunk)).into_iter().for_each(|part| _ = pages.put_part(part));
            return None;
        }
        if moved.is_empty() {
            let mut pages = self.pages.lock();
            pages.fail_move(Span::EMPTY);
            self.copy_and_free(pages, old, new, followup);
            return Some(new);
        }
        // SAFETY: both blocks are ours, and the new one is longer.
        old.around(moved).into_iter().for_each(|part| unsafe { copy(part, old, new) });

        let mut pages = self.pages.lock();
        large::enter(new, MAP.stamp(old.start));
        large::strike(old);
        pages.end_block();
        if outcome == Replaced::Refused {
            pages.fail_move(Span::EMPTY);
        }
        pages.end_move(moved, target(moved));
        old.around(moved).into_iter().for_each(|part| _ = pages.put_part(part));
        self.unlock_and_follow_up(pages, followup);
        Some(new)
    }
}
