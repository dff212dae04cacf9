//! Growth for a source that commits and releases in segments, which no block may span.
//!
//! Long segments pack better than many short ones. So each miss replaces the idle ones that were too short by one
//! longer one, and the pool soon has a few that serve every request. A thread that may not release them adds a
//! segment with room to spare instead, so that slowly growing sizes do not each get their own.

use super::growth::total;
use super::{Growth, Pages, Release};
use crate::os::Span;
use crate::space::{Extent, Shape};

/// Segments are at least this long, where the budget allows, since each costs a call into the driver.
const MIN_SEGMENT: usize = 2 << 20;
/// A new segment is at most this many times as long as its first block, since one live block keeps all of it.
const MAX_RATIO: usize = 16;

impl Pages {
    pub(super) fn is_segment(&self, span: Span) -> bool {
        self.segments.get(&span.start) == Some(&span.len())
    }

    pub(super) fn idle_segments(&self) -> impl Iterator<Item = Extent> {
        let extents = self.segments.keys().filter_map(|&start| self.extents.starting_at(start));
        extents.filter(|extent| self.is_segment(extent.span))
    }

    /// Whether a block of `len` bytes should get a new segment rather than begin the idle extent `idle`.
    pub(super) fn is_too_long_for(&self, idle: Span, len: usize) -> bool {
        let is_affordable = || self.committed + self.promised + self.cost(len) <= self.ceiling();
        idle.len() > (4 * MAX_RATIO * len).max(MIN_SEGMENT) && self.is_segment(idle) && is_affordable()
    }

    /// Takes out the idle segments that are shorter than `len`, and more until that length fits under the ceiling.
    fn evict_segments_for(&mut self, len: usize) -> Vec<Span> {
        let too_short: Vec<_> = self.idle_segments().filter(|idle| idle.span.len() < len).collect();
        too_short.iter().for_each(|&idle| _ = self.cut_out(idle, idle.span));
        let mut evicted: Vec<_> = too_short.into_iter().map(|idle| idle.span).collect();
        self.committed -= total(&evicted);
        evicted.extend(self.evict_down_to(self.ceiling().saturating_sub(len), usize::MAX, self.traits.page));
        evicted
    }

    pub(super) fn plan_segment(&mut self, len: usize, may_evict: bool) -> Option<Growth> {
        let (page, least) = (self.traits.page, self.cost(len));
        self.peak_in_use = self.peak_in_use.max(self.in_use + len);
        let lasting = if may_evict { least } else { least + least / 2 };
        let longest = self.cost((MAX_RATIO * least).max(MIN_SEGMENT).min(self.ceiling()).max(lasting));
        let find = |len| self.extents.find_released(Shape::new(len + page, 1));
        let (released, room) = find(longest).or_else(|| find(least))?;

        let evicted = if may_evict { self.evict_segments_for(least) } else { Vec::new() };

        let below = |bound: usize| bound.saturating_sub(self.committed + self.promised);
        let below_ceiling = below(self.ceiling());
        // The last of the slack is left for small blocks' segments.
        let roomy = (total(&evicted) + 2 * least).min(below_ceiling.saturating_sub(self.traits.slack_bytes));
        let wanted = roomy.max(lasting.min(below(self.limit))).max(MIN_SEGMENT.min(below_ceiling)) / page * page;
        let segment = Span::at(room.start, wanted.clamp(least, room.len() - page));
        self.cut_out(released, Span::at(segment.start, segment.len() + page));
        self.segments.insert(segment.start, segment.len());
        self.committed += segment.len();
        let span = Span::at(segment.start, len);
        self.add_use(span);
        let evicted = evicted.into_iter().map(Release::from).collect();
        Some(Growth { span, evicted, fresh: vec![(segment, Vec::new())], reused: Vec::new() })
    }
}
