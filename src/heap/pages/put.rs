//! Putting spans back into the free space.

use super::{Pages, SPARE_EXTENTS};
use crate::heap::map::MAP;
use crate::os::Span;
use crate::space::{Extent, GRANULE, State, granule_runs};

impl Pages {
    /// `None` if no record can be had, which the reserve all but rules out. The span is then written off.
    pub(super) fn put(&mut self, span: Span, state: State) -> Option<Extent> {
        if !self.extents.reserve(1) {
            self.mapped -= span.len();
            return None;
        }
        Some(self.extents.put(span, state))
    }

    pub(super) fn put_idle(&mut self, span: Span, tick: u32) -> Option<Extent> {
        MAP.set_stamps(span, tick as u8);
        let extent = self.put(span, State::Idle);
        self.peak_idle = self.peak_idle.max(self.idle());
        extent
    }

    pub(super) fn put_released(&mut self, span: Span) {
        if let Some(extent) = self.put(span, State::Released) {
            self.heal(extent, span);
        }
    }

    /// Takes back a part of a large block, and returns the idle extent that it joined.
    pub(in crate::heap) fn put_part(&mut self, span: Span) -> Option<Extent> {
        self.large -= span.len();
        self.least_large = self.least_large.min(self.large);
        if span.is_empty() { None } else { self.put_idle(span, self.now) }
    }

    /// Notes that the last part of a large block is coming back.
    pub(in crate::heap) fn end_block(&mut self) {
        self.spans_out -= 1;
    }

    /// Whether pages may be moved out of `block`.
    pub(in crate::heap) fn begin_move(&mut self, block: Span) -> bool {
        self.before_release(block);
        self.may_replace() && !self.chunks.is_crowded()
    }

    /// Takes back `from`, a part of a large block whose pages were moved to `to`.
    pub(in crate::heap) fn end_move(&mut self, from: Span, to: Span) {
        self.chunks.note_move(from, to);
        self.large -= from.len();
        self.put_released(from);
    }

    /// Records that a move failed, and writes off `lost`, a part of a large block.
    pub(in crate::heap) fn fail_move(&mut self, lost: Span) {
        self.large -= lost.len();
        self.lose(lost);
    }

    /// Takes back a slab that was last used at `tick`, with its holes.
    pub(in crate::heap) fn put_slab(&mut self, span: Span, mut holes: u64, tick: u32) {
        MAP.set(span, 0, 0);
        self.slabs -= span.len();
        self.holes -= holes.count_ones() as usize * GRANULE;
        self.spans_out -= 1;
        if holes != 0 && !self.extents.reserve(self.spans_out + SPARE_EXTENTS) {
            holes = 0;
        }
        let resident = !holes & !u64::MAX.unbounded_shl((span.len() / GRANULE) as u32);
        for run in granule_runs(span.start, resident) {
            self.put_idle(run, tick);
        }
        granule_runs(span.start, holes).for_each(|run| self.put_released(run));
    }
}
