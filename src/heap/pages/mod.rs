//! The process-wide space that slabs and large blocks are cut from, and the accounts of its pages.

mod backing;
mod choice;
pub(super) mod chunks;
mod flight;
mod prices;
mod regions;
#[cfg(test)]
mod scan;
mod trust;

pub(super) use choice::Sweep;
pub(super) use flight::Flight;
pub(super) use prices::Prefault;

use super::map::{BYTES_PER_GRANULE, CHUNK, MAP, MapTags};
use crate::os::Span;
use crate::space::{Extent, Extents, GRANULE, Pieces, Shape, State, granule_runs};
use chunks::Chunks;
use prices::Prices;
use trust::Trust;

/// A smaller heap gets no helper thread, and keeps what it has.
const HELPER_FROM: usize = 12 << 20;
/// Growth that finds nothing to trade raises the ceiling by this much extra, so that it does not ask again at once.
const HEADROOM: usize = 256 << 10;
/// Extent records kept in hand for the splits that are under way.
const SPARE_EXTENTS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Block,
    /// Judged apart from other blocks, since sparse tables come from `calloc`.
    Zeroed,
    Slab,
    /// A slab of one medium block, which is no likelier to be filled than any other block.
    Medium,
}

pub(super) struct Pages {
    extents: Extents<MapTags>,
    chunks: Chunks,
    trust: [Trust; 2],
    prices: Prices,
    /// Set while pages are taken, and handed to the taker before the lock is left.
    prefault: Option<Prefault>,
    /// The range in which new regions are sought.
    base: usize,
    top: usize,
    mapped: usize,
    failed_replacements: u32,
    /// Spans that will come back. An extent record is reserved for each, so that `free` cannot fail.
    spans_out: usize,
    /// Bytes of large blocks.
    large: usize,
    /// Bytes of slabs, and of the holes in them.
    slabs: usize,
    holes: usize,
    in_flight: usize,
    /// The recent peak of committed bytes. Growth past it first trades idle pages.
    ceiling: usize,
    /// The newest chunks, which are about to be used and must not be traded.
    frontier: Span,
    /// Idle chunks that the helper is bringing in. They may be handed out meanwhile, but are not chosen for release.
    pub(super) ahead: Span,
    pub(super) has_helper: bool,
    /// The bytes in use at which the peaks are sampled next.
    sample_at: usize,
    /// The committed bytes from which growth counts towards a helper thread, until it has been asked for.
    helper_base: Option<usize>,
    /// The heap's tick.
    pub(super) now: u32,
    pub(super) peak_idle: usize,
}

/// What a thread that has taken pages still has to do, once it holds no lock.
#[derive(Clone, Copy)]
#[must_use]
pub(super) struct Followup {
    pub(super) must_settle: bool,
    pub(super) prefault: Option<Prefault>,
    pub(super) must_ring: bool,
}

impl Followup {
    pub(super) const NONE: Self = Self { must_settle: false, prefault: None, must_ring: false };
}

/// A span that was just taken.
pub(super) struct Placed {
    pub(super) span: Span,
    pub(super) pieces: Pieces,
}

impl Pages {
    pub(super) const fn new() -> Self {
        Self {
            extents: Extents::new(MapTags),
            chunks: Chunks::new(),
            trust: [Trust::new(), Trust::new()],
            prices: Prices::new(),
            prefault: None,
            base: 0,
            top: 0,
            mapped: 0,
            failed_replacements: 0,
            spans_out: 0,
            large: 0,
            slabs: 0,
            holes: 0,
            in_flight: 0,
            ceiling: 0,
            frontier: Span::EMPTY,
            ahead: Span::EMPTY,
            has_helper: false,
            sample_at: 0,
            helper_base: Some(0),
            now: 0,
            peak_idle: 0,
        }
    }

    pub(super) fn large(&self) -> usize {
        self.large
    }

    pub(super) fn in_use(&self) -> usize {
        self.large + self.slabs - self.holes
    }

    pub(super) fn idle(&self) -> usize {
        self.extents.bytes(State::Idle) + self.in_flight
    }

    pub(super) fn committed(&self) -> usize {
        self.in_use() + self.idle()
    }

    /// An estimate, which counts the page map in full for every mapped address.
    pub(super) fn metadata(&self) -> usize {
        self.extents.footprint() + self.mapped / GRANULE * BYTES_PER_GRANULE
    }

    /// How much may lie unused in partly used chunks before it is worth breaking huge pages for.
    pub(super) fn slack(&self) -> usize {
        CHUNK + self.in_use() / 16
    }

    fn has_room(&mut self) -> bool {
        self.extents.reserve(self.spans_out + SPARE_EXTENTS / 4)
    }

    /// Takes a span for a new block or slab. `moving_in` gives the offsets that other pages will be moved to.
    pub(super) fn place(&mut self, shape: Shape, purpose: Purpose, moving_in: Span) -> Option<Placed> {
        if !self.extents.reserve(self.spans_out + SPARE_EXTENTS) {
            return None;
        }
        // Pages that move in would destroy idle ones.
        let find = if moving_in.is_empty() { Extents::find } else { Extents::find_released };
        let (first, span) = find(&self.extents, shape).or_else(|| {
            self.grow(shape.worst_len())?;
            find(&self.extents, shape)
        })?;
        let moving_in = Span::at(span.start + moving_in.start, moving_in.len());
        let pieces = self.claim(first, span, span.len(), purpose, moving_in)?;
        self.spans_out += 1;
        Some(Placed { span, pieces })
    }

    /// Takes `tail`, if it is free, for the large block of `block_len` bytes that it completes.
    pub(super) fn extend(&mut self, tail: Span, block_len: usize) -> bool {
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
        *if matches!(purpose, Purpose::Slab | Purpose::Medium) { &mut self.slabs } else { &mut self.large } +=
            span.len();
        let pieces = self.extents.take(first, span);
        let (mut purpose, mut lost) = (purpose, None);
        for fresh in
            pieces.spans(State::Released).flat_map(|piece| piece.around(moving_in)).filter(|fresh| !fresh.is_empty())
        {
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

    /// `None` if no record can be had, which the reserve all but rules out. The span is then written off.
    fn put(&mut self, span: Span, state: State) -> Option<Extent> {
        if !self.extents.reserve(1) {
            self.mapped -= span.len();
            return None;
        }
        Some(self.extents.put(span, state))
    }

    fn put_idle(&mut self, span: Span, tick: u32) -> Option<Extent> {
        MAP.set_stamps(span, tick as u8);
        let extent = self.put(span, State::Idle);
        self.peak_idle = self.peak_idle.max(self.idle());
        extent
    }

    fn put_released(&mut self, span: Span) {
        if let Some(extent) = self.put(span, State::Released) {
            self.heal(extent, span);
        }
    }

    /// Takes back a part of a large block, and returns the idle extent that it joined.
    pub(super) fn put_part(&mut self, span: Span) -> Option<Extent> {
        self.large -= span.len();
        if span.is_empty() { None } else { self.put_idle(span, self.now) }
    }

    /// Notes that the last part of a large block is coming back.
    pub(super) fn end_block(&mut self) {
        self.spans_out -= 1;
    }

    /// Whether pages may be moved out of `block`.
    pub(super) fn begin_move(&mut self, block: Span) -> bool {
        self.before_release(block);
        self.may_replace() && !self.chunks.is_crowded()
    }

    /// Takes back `from`, a part of a large block whose pages were moved to `to`.
    pub(super) fn end_move(&mut self, from: Span, to: Span) {
        self.chunks.note_move(from, to);
        self.large -= from.len();
        self.put_released(from);
    }

    /// Records that a move failed, and writes off `lost`, a part of a large block.
    pub(super) fn fail_move(&mut self, lost: Span) {
        self.large -= lost.len();
        self.lose(lost);
    }

    /// Takes back a slab that was last used at `tick`, with its holes.
    pub(super) fn put_slab(&mut self, span: Span, mut holes: u64, tick: u32) {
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

    /// Judges the probes in `span`, and calls off the helper, before its pages go.
    fn before_release(&mut self, span: Span) {
        self.trust.iter_mut().for_each(|trust| trust.before_release(span));
        if !span.overlap(self.ahead).is_empty() {
            self.ahead = Span::EMPTY;
        }
    }

    /// Readies the chunks at the edges of `span` for its release.
    pub(super) fn before_hole(&mut self, span: Span) {
        self.before_release(span);
        span.around(span.inner(CHUNK)).into_iter().for_each(|edge| self.chunks.break_up(edge));
    }

    /// A chunk whose huge page has holes by now, and should be split.
    pub(super) fn next_broken_chunk(&mut self) -> Option<Span> {
        self.chunks.next_broken()
    }

    pub(super) fn add_holes(&mut self, bytes: usize) {
        self.holes += bytes;
    }

    pub(super) fn fill_holes(&mut self, bytes: usize) {
        self.holes -= bytes;
    }

    /// Adds to `earlier` what the pages that were just taken call for.
    pub(super) fn followup(&mut self, earlier: Followup) -> Followup {
        let must_settle = self.excess() > 0 || self.in_use() > self.sample_at || self.deserves_helper();
        let prefault = self.prefault.take().or(earlier.prefault);
        Followup { must_settle, prefault, must_ring: prefault.is_some() && !self.ahead.is_empty() }
    }

    pub(super) fn record_price(&mut self, prefault: Prefault, nanoseconds: Option<u64>) {
        self.prices.record(prefault, nanoseconds);
    }

    pub(super) fn excess(&self) -> usize {
        self.committed().saturating_sub(self.ceiling)
    }

    fn deserves_helper(&self) -> bool {
        self.helper_base.is_some_and(|base| self.committed() >= base + HELPER_FROM)
    }

    /// Accepts the present size. Returns whether to sample the peaks, and whether to ask for the helper thread.
    pub(super) fn settle(&mut self) -> (bool, bool) {
        if self.excess() > 0 {
            self.ceiling = self.committed() + HEADROOM;
        }
        let (sample, helper) = (self.in_use() > self.sample_at, self.deserves_helper());
        if sample {
            self.sample_at = self.in_use() + self.in_use() / 256 + HEADROOM;
        }
        if helper {
            self.helper_base = None;
        }
        (sample, helper)
    }

    /// Pages that went back for want of use no longer count towards the recent peak.
    pub(super) fn lower_ceiling(&mut self, bytes: usize) {
        self.ceiling = self.ceiling.saturating_sub(bytes).max(self.committed().min(self.ceiling));
    }

    /// Measures a forked child's growth from what it has now.
    pub(super) fn start_afresh(&mut self) {
        self.ceiling = self.committed();
        self.helper_base = Some(self.committed());
        self.sample_at = self.in_use();
        self.peak_idle = self.idle();
    }
}
