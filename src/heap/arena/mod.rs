//! An arena: the free extents that slabs and large blocks are cut from, and what it has learned about the program.
//!
//! Everything here runs under the arena's lock, takes a bounded time and makes no system call. Where one is needed, a
//! method takes the spans concerned out of the extents and returns them, for `pages` to work on with no lock held.

mod addresses;
mod purge;
#[cfg(any(test, fuzzing))]
mod scan;
mod take;
mod zone;

pub(super) use purge::{Purge, ReleaseBatch, Sweep};
pub(super) use take::{Need, Purpose, Request, Taken};
pub(super) use zone::{Zone, ZoneId, ZoneKind};

use super::policy::{self, FaultCosts, FillPredictor};
use crate::os::Span;
use crate::os::backing::CHUNK;
use crate::space::State;

/// How many chunks can wait for the helper to split their huge pages.
const MAX_BROKEN: usize = 1024;

pub(super) struct Arena {
    /// The heap's tick.
    pub(super) now: u32,
    /// The tick at which a span was last taken, the thread that took it, and the tick at which that last was another.
    taken_at: u32,
    last_taker: usize,
    taker_changed_at: Option<u32>,
    /// The usable bytes of its large blocks, and the least that they have been since [`Self::take_dip`].
    large: usize,
    least_large: usize,
    /// The bytes in use at which the peaks are sampled next.
    sample_at: usize,
    pub(super) peak_idle: usize,
    /// The newest chunks, which are about to be used and must not be purged.
    pub(super) frontier: Span,
    /// Idle chunks that the helper is bringing in. They may be handed out meanwhile, but are neither released nor moved.
    pub(super) ahead: Span,
    pub(super) costs: FaultCosts,
    pub(super) predictor: FillPredictor,
    zones: [Zone; 2],
    broken_count: usize,
    broken: [u32; MAX_BROKEN],
}

impl Arena {
    pub(super) const fn new() -> Self {
        Self {
            now: 0,
            taken_at: 0,
            last_taker: 0,
            taker_changed_at: None,
            large: 0,
            least_large: 0,
            sample_at: 0,
            peak_idle: 0,
            frontier: Span::EMPTY,
            ahead: Span::EMPTY,
            costs: FaultCosts::new(),
            predictor: FillPredictor::new(),
            zones: [Zone::new(), Zone::new()],
            broken_count: 0,
            broken: [0; _],
        }
    }

    #[inline]
    pub(super) fn zone(&mut self, kind: ZoneKind) -> &mut Zone {
        &mut self.zones[kind as usize]
    }

    pub(super) fn zones(&self) -> &[Zone; 2] {
        &self.zones
    }

    pub(super) fn large(&self) -> usize {
        self.large
    }

    #[inline]
    pub(super) fn idle(&self) -> usize {
        self.zones.iter().map(|zone| zone.extents.bytes(State::Idle)).sum()
    }

    /// Notes that a large block has changed its usable length.
    #[inline]
    pub(super) fn resize_large(&mut self, old: usize, new: usize) {
        self.large = self.large - old + new;
        self.least_large = self.least_large.min(self.large);
    }

    /// How many bytes below their present value the large blocks have been since the last call.
    pub(super) fn take_dip(&mut self) -> usize {
        self.large - core::mem::replace(&mut self.least_large, self.large)
    }

    /// Whether its use has risen enough since the last true answer for the peaks to be sampled.
    #[inline]
    fn take_sample(&mut self) -> bool {
        let used = self.zones[0].used + self.zones[1].used;
        let is_due = used > self.sample_at;
        if is_due {
            self.sample_at = policy::next_sample(used);
        }
        is_due
    }

    /// Takes back a span that was out, with pages that were last used `age` ticks ago.
    #[inline]
    pub(super) fn put_idle(&mut self, kind: ZoneKind, span: Span, age: u8) {
        self.zones[kind as usize].put_idle(span, self.now, age);
        self.peak_idle = self.peak_idle.max(self.idle());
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
        self.sample_at = self.zones[0].used + self.zones[1].used;
        self.zones.iter_mut().for_each(|zone| zone.releasing = 0);
    }
}
