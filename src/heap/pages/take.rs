//! Taking spans out of the free space.

use super::{Pages, SPARE_EXTENTS};
use crate::os::Span;
use crate::space::{Extent, Extents, Pieces, Shape, State};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::heap) enum Purpose {
    Block,
    /// Judged apart from other blocks, since sparse tables come from `calloc`.
    Zeroed,
    Slab,
    /// A slab of one medium block, which is no likelier to be filled than any other block.
    Medium,
}

/// A span that was just taken.
pub(in crate::heap) struct Placed {
    pub(in crate::heap) span: Span,
    pub(in crate::heap) pieces: Pieces,
}

impl Pages {
    /// Takes a span for a new block or slab. `moving_in` gives the offsets that other pages will be moved to.
    pub(in crate::heap) fn place(&mut self, shape: Shape, purpose: Purpose, moving_in: Span) -> Option<Placed> {
        if !self.extents.reserve(self.spans_out + SPARE_EXTENTS) {
            return None;
        }
        // Pages that move in would destroy idle ones.
        let find = if moving_in.is_empty() { Extents::find } else { Extents::find_released };
        // A failed move can spoil a place. Moves end after a few failures.
        loop {
            let (first, span) = find(&self.extents, shape).or_else(|| {
                self.grow(shape.worst_len())?;
                find(&self.extents, shape)
            })?;
            let moving_in = Span::at(span.start + moving_in.start, moving_in.len());
            if let Some(pieces) = self.claim(first, span, span.len(), purpose, moving_in) {
                self.spans_out += 1;
                return Some(Placed { span, pieces });
            }
        }
    }

    /// Takes `tail`, if it is free, for the large block of `block_len` bytes that it completes.
    pub(in crate::heap) fn extend(&mut self, tail: Span, block_len: usize) -> bool {
        let first = self.extents.starting_at(tail.start).filter(|&first| self.extents.holds(first, tail));
        let Some(first) = first.filter(|_| self.has_room()) else { return false };
        self.claim(first, tail, block_len, Purpose::Block, Span::EMPTY).is_some()
    }

    fn claim(
        &mut self,
        first: Extent,
        span: Span,
        block_len: usize,
        purpose: Purpose,
        moving_in: Span,
    ) -> Option<Pieces> {
        match purpose {
            Purpose::Slab | Purpose::Medium => self.slabs += span.len(),
            Purpose::Block | Purpose::Zeroed => self.large += span.len(),
        }
        self.taken_at = self.now;
        let pieces = self.extents.take(first, span);
        let (mut purpose, mut lost) = (purpose, None);
        let released = pieces.spans(State::Released).flat_map(|piece| piece.around(moving_in));
        for fresh in released.filter(|fresh| !fresh.is_empty()) {
            if let Some(chunk) = self.back(fresh, block_len, purpose) {
                // Nothing is moved for this purpose, so no second chunk is lost.
                (purpose, lost) = (Purpose::Zeroed, Some(chunk));
            }
        }
        let Some(lost) = lost else { return Some(pieces) };
        self.prefault = None;
        self.large -= span.overlap(lost).len();
        self.lose(lost);
        span.around(lost).into_iter().for_each(|part| _ = self.put_part(part));
        None
    }
}
