//! An arena: the free extents that slabs and large blocks are cut from, and what it has learned about the program.
//!
//! Everything here runs under the arena's lock, takes a bounded time and makes no system call. Where one is needed, a
//! method takes the spans concerned out of the extents and returns them, to be worked on with no lock held.

mod addresses;
mod purge;
#[cfg(any(test, fuzzing))]
mod scan;
mod take;
mod zone;

pub(in crate::heap) use purge::Purge;
pub(super) use purge::ReleaseBatch;
pub(super) use take::Need;
pub(super) use zone::{Fate, Lease, Role, Zone};
pub(in crate::heap) use zone::{ZoneId, ZoneKind};

use crate::heap::map::BYTES_PER_GRANULE;
use crate::heap::policy::{self, Contention, FaultCosts, FillMeter, SizeRange};
use crate::os::Span;
use crate::os::backing::CHUNK;
use crate::space::GRANULE;

/// How many chunks can wait for the helper to split their huge pages.
const MAX_BROKEN: usize = 1024;

/// What the arenas add to the heap's terms.
#[derive(Clone, Copy, Default)]
pub(in crate::heap) struct Totals {
    pub(in crate::heap) large: usize,
    pub(in crate::heap) idle: usize,
    pub(in crate::heap) peak_idle: usize,
    pub(in crate::heap) metadata: usize,
}

pub(super) struct Arena {
    /// The tick at which a span was last taken.
    taken_at: u32,
    pub(super) contention: Contention,
    /// The least that its large blocks' bytes have been since [`Self::take_low_water_gap`].
    least_large: usize,
    /// The bytes in use at which the peaks are sampled next.
    sample_at: usize,
    peak_idle: usize,
    /// The newest chunks, which are about to be used and must not be purged.
    pub(super) frontier: Span,
    /// Idle chunks that the helper is bringing in. They may be handed out meanwhile, but are neither released nor moved.
    pub(super) ahead: Span,
    pub(super) costs: FaultCosts,
    zones: [Zone; ZoneKind::ALL.len()],
    broken_count: usize,
    broken: [u32; MAX_BROKEN],
    pub(super) meter: FillMeter,
}

impl Arena {
    pub(super) const fn new() -> Self {
        Self {
            taken_at: 0,
            contention: Contention::new(),
            least_large: 0,
            sample_at: 0,
            peak_idle: 0,
            frontier: Span::EMPTY,
            ahead: Span::EMPTY,
            costs: FaultCosts::new(),
            zones: [const { Zone::new() }; _],
            broken_count: 0,
            broken: [0; _],
            meter: FillMeter::new(),
        }
    }

    #[inline]
    pub(super) fn zone(&mut self, kind: ZoneKind) -> &mut Zone {
        &mut self.zones[kind as usize]
    }

    #[inline]
    pub(super) fn now(&self) -> u32 {
        self.zones[0].now
    }

    #[inline]
    fn sum(&self, term: fn(&Zone) -> usize) -> usize {
        self.zones.iter().map(term).sum()
    }

    #[inline]
    pub(super) fn idle(&self) -> usize {
        self.sum(Zone::idle)
    }

    #[inline]
    pub(super) fn dense_bytes(&self) -> usize {
        self.zones[ZoneKind::Dense as usize].used()
    }

    /// Runs `work` at the tick `now`. Also returns its committed bytes before and after.
    #[inline]
    pub(super) fn visit<T>(&mut self, now: u32, work: impl FnOnce(&mut Self) -> T) -> (T, [usize; 2]) {
        self.zones.iter_mut().for_each(|zone| zone.now = now);
        let before = self.idle() + self.sum(Zone::used);
        let result = work(self);
        self.peak_idle = self.peak_idle.max(self.idle());
        self.least_large = self.least_large.min(self.sum(Zone::usable));
        (result, [before, self.idle() + self.sum(Zone::used)])
    }

    /// The zone for a block of this range that gets no dense pages.
    #[inline]
    pub(super) fn sparse_zone(&self, range: Option<SizeRange>) -> ZoneKind {
        if range.is_some_and(|range| self.meter.is_nearly_empty(range)) {
            ZoneKind::NearlyEmpty
        } else {
            ZoneKind::Sparse
        }
    }

    /// Tells the meter of `len` bytes of a block or slab, whose `span` is about to be freed.
    #[inline]
    pub(super) fn note_freed(&mut self, range: Option<SizeRange>, len: usize, kind: ZoneKind, span: Span) {
        range.inspect(|&range| self.meter.note_freed(range, len, self.zones[kind as usize].leaves_gap(kind, span)));
    }

    pub(super) fn add_to(&self, totals: &mut Totals) {
        totals.large += self.sum(Zone::usable);
        totals.idle += self.idle();
        totals.peak_idle = totals.peak_idle.max(self.peak_idle);
        // The page map is counted for the dense zone only. Sparse blocks touch little of it.
        let described = (self.zones[0].used() + self.zones[0].idle()) / GRANULE;
        totals.metadata += self.sum(|zone| zone.extents.footprint()) + described * BYTES_PER_GRANULE;
    }

    /// How many bytes below their present value the large blocks have been since the last call.
    pub(super) fn take_low_water_gap(&mut self) -> usize {
        let large = self.sum(Zone::usable);
        large - core::mem::replace(&mut self.least_large, large)
    }

    /// Whether its use has risen enough since the last true answer for the peaks to be sampled.
    #[inline]
    fn take_sample(&mut self) -> bool {
        let used = self.sum(Zone::used);
        let is_due = used > self.sample_at;
        if is_due {
            self.sample_at = policy::next_sample(used);
        }
        is_due
    }

    /// Whether a thread is releasing its pages, or bringing them in ahead.
    pub(super) fn is_busy(&self) -> bool {
        !self.ahead.is_empty() || self.sum(Zone::leaving) > 0
    }

    pub(super) fn sparse_spans(&self) -> usize {
        self.sum(Zone::spans_out) - self.zones[ZoneKind::Dense as usize].spans_out()
    }

    /// Queues a chunk whose huge page has holes. False if the queue is full.
    pub(super) fn push_broken(&mut self, chunk: Span) -> bool {
        let Some(slot) = self.broken.get_mut(self.broken_count) else { return false };
        (*slot, self.broken_count) = ((chunk.start / CHUNK) as u32, self.broken_count + 1);
        true
    }

    pub(super) fn pop_broken(&mut self) -> Option<Span> {
        self.broken_count = self.broken_count.checked_sub(1)?;
        Some(Span::at(self.broken[self.broken_count] as usize * CHUNK, CHUNK))
    }

    /// In a forked child: forgets what the parent's other threads were doing, and its peaks.
    pub(super) fn restart(&mut self) {
        (self.ahead, self.broken_count, self.peak_idle) = (Span::EMPTY, 0, self.idle());
        self.sample_at = self.sum(Zone::used);
        self.zones.iter_mut().for_each(Zone::restart);
    }
}
