//! Plans for a block that no idle extent holds: which pages are added, and which idle ones are evicted to pay for them.

use super::{Pages, Release};
use crate::os::Span;
use crate::pool::source::Style;
use crate::space::{Extent, GRANULE, Shape, State, donor};
use core::time::Duration;

/// Small pools grow by this much at a time, and those from [`CHUNKS_FROM`] by whole chunks.
const SMALL_STEP: usize = 64 << 10;
const CHUNKS_FROM: usize = 8 << 20;
/// About what a MiB of fixed pages costs to release and to commit elsewhere, given that some will lie in place.
const EVICTION_COST_PER_MIB: Duration = Duration::from_micros(500);
/// How long a request waits for a buffer to come back before it takes a pool of segments past its budget.
const WAIT_BEFORE_EXCESS: Duration = Duration::from_secs(1);

/// Spans that are out of the extents while the source works on them.
pub(in crate::pool) struct Growth {
    /// The new block, which already counts as held.
    pub(in crate::pool) span: Span,
    /// To be released, first.
    pub(in crate::pool) evicted: Vec<Release>,
    /// To be committed, in order, each with its donors.
    pub(in crate::pool) fresh: Vec<(Span, Vec<Span>)>,
    /// The parts of the block that were idle.
    pub(super) reused: Vec<Span>,
}

pub(super) fn total(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.len()).sum()
}

impl Pages {
    /// How long a request that fits the budget should wait for a better place, if placing it now means a costly eviction.
    pub(in crate::pool) fn hold_out_time(&self, size: usize) -> Option<Duration> {
        match self.traits.style {
            _ if self.excess(size) == 0 || self.held == 0 => None,
            Style::Movable => None,
            _ if self.would_pass_budget(size) => Some(WAIT_BEFORE_EXCESS),
            Style::Segmented | Style::Fixed => {
                Some(EVICTION_COST_PER_MIB * (size >> 20) as u32).filter(|wait| !wait.is_zero())
            }
        }
    }

    /// How far new pages for `size` bytes would pass the budget if none were evicted.
    pub(in crate::pool) fn excess(&self, size: usize) -> usize {
        (self.committed + self.promised + self.cost(size)).saturating_sub(self.limit)
    }

    /// Whether too few segments can go to make room for a new one.
    fn would_pass_budget(&self, size: usize) -> bool {
        let can_go = || self.idle_segments().map(|idle| idle.span.len()).sum();
        self.traits.style == Style::Segmented && self.excess(size) > 0 && self.excess(size) > can_go()
    }

    /// The committed bytes beyond which idle pages are evicted to make room for new ones.
    pub(super) fn ceiling(&self) -> usize {
        (self.peak_in_use + self.peak_in_use / 100 * self.traits.slack_percent + self.traits.slack_bytes)
            .min(self.limit)
    }

    /// Plans a block of `size` bytes that the budget has room for. `None` if that takes a new region. Only segments
    /// heed `may_evict`.
    pub(in crate::pool) fn plan(&mut self, size: usize, may_evict: bool) -> Option<Growth> {
        let len = size.max(GRANULE);
        if self.traits.style == Style::Segmented {
            return self.plan_segment(len, may_evict);
        }
        let (first, span) = self.extents.find(Shape::new(len, 1))?;
        Some(self.plan_at(first, span))
    }

    /// Plans the lengthening of a block by `tail`, if those addresses are free and the budget has room.
    pub(in crate::pool) fn plan_tail(&mut self, tail: Span) -> Option<Growth> {
        let first = self.extents.starting_at(tail.start).filter(|&first| self.extents.holds(first, tail))?;
        self.has_room_for(self.cost(tail.len())).then(|| self.plan_at(first, tail))
    }

    fn plan_at(&mut self, first: Extent, span: Span) -> Growth {
        let pieces = self.cut_out(first, span);
        self.add_use(span);
        self.peak_in_use = self.peak_in_use.max(self.in_use);
        let (page, chunk) = (self.traits.page, self.traits.chunk());
        let wants_chunks = span.len() >= chunk || self.held >= CHUNKS_FROM;
        let step = if wants_chunks { chunk } else { SMALL_STEP.max(page) };
        let step = if self.has_room_for(2 * step) { step } else { page };
        let mut fresh: Vec<_> = pieces.spans(State::Released).map(|piece| (self.widen(piece, step), vec![])).collect();
        self.committed += fresh.iter().map(|(span, _)| span.len()).sum::<usize>();

        let (ceiling, mut evicted) = (self.ceiling(), Vec::new());
        let mut tolerated = ceiling;
        if self.traits.style == Style::Movable {
            for (span, donors) in &mut fresh {
                *donors = self.evict_down_to(ceiling, span.inner(chunk).len(), chunk);
            }
            evicted = self.evict_down_to(ceiling, usize::MAX, chunk);
            // Releasing the gaps between blocks breaks huge pages.
            tolerated = (ceiling + ceiling / 24 + 2 * chunk).min(self.limit);
        }
        evicted.extend(self.evict_down_to(tolerated, usize::MAX, page));
        let evicted = evicted.into_iter().map(Release::from).collect();
        Growth { span, evicted, fresh, reused: pieces.spans(State::Idle).collect() }
    }

    /// Takes the released neighbours of `piece` up to the next multiples of `step`, and returns the whole.
    fn widen(&mut self, piece: Span, step: usize) -> Span {
        let mut wide = piece;
        for next in [self.extents.ending_at(piece.start), self.extents.starting_at(piece.end)].into_iter().flatten() {
            let rest = next.span.overlap(piece.outer(step));
            if next.state == State::Released && !rest.is_empty() {
                self.cut_out(next, rest);
                wide = Span { start: wide.start.min(rest.start), end: wide.end.max(rest.end) };
            }
        }
        wide
    }

    /// Takes out idle `unit`s, `at_most` bytes of them, until no more than `target` bytes stay committed.
    pub(super) fn evict_down_to(&mut self, target: usize, at_most: usize, unit: usize) -> Vec<Span> {
        let mut wanted = self.committed.saturating_sub(target).next_multiple_of(unit).min(at_most);
        let mut spans = Vec::new();
        while wanted > 0 {
            // Short extents go first: no block is likely to fit them.
            let idle = self.extents.bins_from(State::Idle, unit).flatten();
            let most = if self.traits.style == Style::Segmented { usize::MAX } else { wanted };
            let Some((idle, span)) = donor(idle, most, |idle| self.releasable(idle, unit)) else { break };
            self.cut_out(idle, span);
            wanted = wanted.saturating_sub(span.len());
            spans.push(span);
        }
        self.committed -= total(&spans);
        spans
    }

    /// Takes back the spans of a plan that was carried out, apart from the block.
    pub(in crate::pool) fn finish_growth(&mut self, Growth { span, evicted, fresh, .. }: Growth) {
        for (committed, donors) in fresh {
            committed.around(span).into_iter().for_each(|rest| self.put_idle(rest));
            donors.into_iter().for_each(|donor| self.put_released(donor));
        }
        evicted.into_iter().for_each(|release| self.put_after_release(release));
    }

    /// Takes back the spans of a plan whose commit number `failed` was refused, and which ended there.
    pub(in crate::pool) fn undo(&mut self, growth: Growth, failed: usize, is_lost: bool) {
        self.remove_use(growth.span);
        growth.reused.into_iter().for_each(|span| self.put_idle(span));
        growth.evicted.into_iter().for_each(|release| self.put_after_release(release));
        for (index, (span, donors)) in growth.fresh.into_iter().enumerate() {
            if index < failed {
                self.put_idle(span);
            } else {
                self.committed -= span.len();
                if index > failed || !is_lost {
                    self.put_released(span);
                }
            }
            if index > failed {
                self.committed += total(&donors);
                donors.into_iter().for_each(|donor| self.put_idle(donor));
            } else {
                donors.into_iter().for_each(|donor| self.put_released(donor));
            }
        }
    }
}
