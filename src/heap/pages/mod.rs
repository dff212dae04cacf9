//! The process-wide space that slabs and large blocks are cut from, and the accounts of its pages.

mod backing;
mod choice;
pub(super) mod chunks;
mod flight;
mod growth;
mod prices;
mod put;
mod regions;
#[cfg(any(test, fuzzing))]
mod scan;
mod take;
mod trust;

pub(super) use choice::Sweep;
pub(super) use flight::Flight;
pub(super) use growth::Followup;
pub(super) use take::{Placed, Purpose};

use super::map::{BYTES_PER_GRANULE, CHUNK, MapTags};
use crate::os::Span;
use crate::space::{Extents, GRANULE, State};
use chunks::Chunks;
use prices::{Prefault, Prices};
use trust::Trust;

/// Extent records kept in hand for the splits that are under way.
const SPARE_EXTENTS: usize = 64;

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
    least_large: usize,
    /// Bytes of slabs, and of the holes in them.
    slabs: usize,
    holes: usize,
    in_flight: usize,
    /// The recent peak of committed bytes. Growth past it first trades idle pages.
    ceiling: usize,
    /// The bytes of released gaps that blocks have lately taken again, so that releasing them was in vain.
    refilled: usize,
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
    /// The tick at which a span was last taken.
    taken_at: u32,
    pub(super) peak_idle: usize,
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
            least_large: 0,
            slabs: 0,
            holes: 0,
            in_flight: 0,
            ceiling: 0,
            refilled: 0,
            frontier: Span::EMPTY,
            ahead: Span::EMPTY,
            has_helper: false,
            sample_at: 0,
            helper_base: Some(0),
            now: 0,
            taken_at: 0,
            peak_idle: 0,
        }
    }

    pub(super) fn large(&self) -> usize {
        self.large
    }

    /// How many bytes below their present value the large blocks have been since the last call.
    pub(super) fn take_dip(&mut self) -> usize {
        self.large.saturating_sub(core::mem::replace(&mut self.least_large, self.large))
    }

    /// Where the heap's mappings lie, unless something got in their way, and their bytes.
    pub(super) fn addresses(&self) -> (Span, usize) {
        (if self.base == 0 { Span::EMPTY } else { Span::between(self.base, self.top) }, self.mapped)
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

    /// The same for the gaps between blocks. Work that keeps refilling them earns more, up to a limit.
    fn gap_slack(&self) -> usize {
        self.slack() + (self.refilled / 4).min(self.in_use() / 8)
    }

    /// Moves the heap's tick on, and returns it.
    pub(super) fn pass_time(&mut self, ticks: u32) -> u32 {
        self.refilled = self.refilled.min(self.in_use());
        self.refilled -= self.refilled / 32 * ticks.min(32) as usize;
        self.now = self.now.wrapping_add(ticks);
        self.now
    }

    fn has_room(&mut self) -> bool {
        self.extents.reserve(self.spans_out + SPARE_EXTENTS / 4)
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
}
