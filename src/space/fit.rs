//! Where a new block goes: on idle pages if it fits, else on as many idle pages as it can.

use super::{Extent, Extents, GRANULE, Pieces, State, Tags};
use crate::os::Span;

/// How many extents of one bin are compared, and how many long idle ones are tried as a start.
const CANDIDATES: usize = 8;

/// A wanted span: `len` bytes that start `phase` bytes after a multiple of `align`. All are whole granules.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) len: usize,
    pub(crate) align: usize,
    pub(crate) phase: usize,
}

impl Shape {
    pub(crate) fn new(len: usize, align: usize) -> Self {
        Self { len, align: align.max(GRANULE), phase: 0 }
    }

    /// The length of an extent that holds it wherever the extent begins.
    pub(crate) fn worst_len(self) -> usize {
        self.len + self.align - GRANULE
    }

    fn lowest_from(self, start: usize) -> Span {
        Span::at(start + (self.phase.wrapping_sub(start) & (self.align - 1)), self.len)
    }
}

impl<T: Tags> Extents<T> {
    /// A free span of this shape, and the extent in which it begins.
    pub(crate) fn find(&self, shape: Shape) -> Option<(Extent, Span)> {
        if let Some(found) = self.find_idle(shape) {
            return Some(found);
        }
        self.longest(State::Idle).take(CANDIDATES).find_map(|idle| self.covering(idle, shape)).or_else(|| {
            let extent = self.best_fit(State::Released, shape)?;
            let with_idle_neighbour = self.ending_at(extent.span.start).and_then(|idle| self.begin_in(idle, shape));
            with_idle_neighbour.or_else(|| self.begin_in(extent, shape))
        })
    }

    /// Like [`Self::find`], but on idle pages only.
    pub(crate) fn find_idle(&self, shape: Shape) -> Option<(Extent, Span)> {
        self.best_fit(State::Idle, shape).map(|extent| (extent, shape.lowest_from(extent.span.start)))
    }

    /// Like [`Self::find`], but on no idle page.
    pub(crate) fn find_released(&self, shape: Shape) -> Option<(Extent, Span)> {
        self.begin_in(self.best_fit(State::Released, shape)?, shape)
    }

    fn best_fit(&self, state: State, shape: Shape) -> Option<Extent> {
        let fits = |extent: &Extent| shape.lowest_from(extent.span.start).end <= extent.span.end;
        self.bins_from(state, shape.len).find_map(|bin| {
            // Where a bin has one length only, its newest extent is as good as any.
            let count = if shape.worst_len() < 64 * GRANULE && shape.align == GRANULE { 1 } else { CANDIDATES };
            bin.take(count).filter(fits).min_by_key(|extent| extent.span.len())
        })
    }

    /// A place that begins in `idle`, or failing that in the free extents just below it.
    fn covering(&self, idle: Extent, shape: Shape) -> Option<(Extent, Span)> {
        self.begin_in(idle, shape).or_else(|| {
            let start = self.free_until(idle, usize::MAX).checked_sub(shape.worst_len())?;
            let span = shape.lowest_from(start);
            let below = core::iter::successors(Some(idle), |extent| self.ending_at(extent.span.start));
            let first = below.take(Pieces::MAX).find(|extent| extent.span.contains(span.start))?;
            self.holds(first, span).then_some((first, span))
        })
    }

    fn begin_in(&self, first: Extent, shape: Shape) -> Option<(Extent, Span)> {
        let span = shape.lowest_from(first.span.start);
        self.holds(first, span).then_some((first, span))
    }

    /// Whether the free extents around `extent` are few, and have no more than `most` idle bytes.
    pub(crate) fn is_gap(&self, extent: Extent, most: usize) -> bool {
        let below = core::iter::successors(Some(extent), |extent| self.ending_at(extent.span.start));
        let above =
            core::iter::successors(self.starting_at(extent.span.end), |extent| self.starting_at(extent.span.end));
        let add = |idle: usize, (count, extent): (usize, Extent)| {
            let idle = idle + if extent.state == State::Idle { extent.span.len() } else { 0 };
            (idle <= most && count < Pieces::MAX).then_some(idle)
        };
        below.chain(above).enumerate().try_fold(0, add).is_some()
    }

    /// Whether [`Self::take`] can take `span` from `first` on.
    pub(crate) fn holds(&self, first: Extent, span: Span) -> bool {
        first.span.contains(span.start) && self.free_until(first, span.end) >= span.end
    }

    /// Where the free extents from `first` on end. It looks no further than `enough`.
    fn free_until(&self, first: Extent, enough: usize) -> usize {
        let next = |extent: &Extent| self.starting_at(extent.span.end).filter(|_| extent.span.end < enough);
        core::iter::successors(Some(first), next).take(Pieces::MAX).last().unwrap_or(first).span.end
    }
}
