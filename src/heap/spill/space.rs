//! The free extents of the spill files. Everything here runs under one lock, and makes no system call.
//!
//! An idle extent counts against the disk, and has any contents. A released one is whole chunks that do not, and reads as zero.

use super::files::{File, Files};
use super::paging::Hand;
use crate::heap::map::{MAP, MapTags, SPILLED};
use crate::heap::policy::Trends;
use crate::os::Span;
use crate::os::backing::CHUNK;
use crate::space::{Extent, Extents, Pieces, Shape, State, Sweep, donor, highest_run};

/// Extent records that are kept beyond one for each span that is out.
const SPARE_RECORDS: usize = 48;
/// How many extents are looked at while the lock is held once.
const VISITS: usize = 64;
/// The most that one call punches out.
const MAX_PUNCHED: usize = 32 * CHUNK;

pub(in crate::heap) struct Space {
    pub(super) files: Files,
    /// The free extents above the seals.
    pub(super) open: Extents<MapTags>,
    /// What was freed below them, which a child may still need.
    pub(super) waiting: Extents<MapTags>,
    /// Spans that will come back. A record is kept for each, so that `free` cannot fail.
    pub(super) spans_out: usize,
    /// The bytes of large blocks, and the least that they have been since [`Self::take_low_water_gap`].
    large: usize,
    least_large: usize,
    /// The bytes that are never used again.
    retired: usize,
    /// How many forks have sealed the files.
    forks: u32,
    pub(super) trends: Trends,
    pub(super) hand: Hand,
    /// Set for a child whose parent could not seal a file.
    pub(super) is_unsealed: bool,
}

/// What has to be done outside the lock before a request can be met.
pub(super) enum Need {
    Records,
    File,
    Impossible,
}

/// A span that has left the extents.
pub(super) struct Claim {
    pub(super) file: File,
    pub(super) span: Span,
    pub(super) pieces: Pieces,
    /// With the rest of the released chunks at its ends, which stay out until they have disk space.
    with_rests: Span,
}

impl Claim {
    /// The chunks that need disk space.
    pub(super) fn fresh(&self) -> impl Iterator<Item = Span> {
        self.pieces.spans(State::Released).map(|piece| piece.outer(CHUNK))
    }
}

impl Space {
    pub(super) const fn new() -> Self {
        Self {
            files: Files::new(),
            open: Extents::new(MapTags),
            waiting: Extents::new(MapTags),
            spans_out: 0,
            large: 0,
            least_large: 0,
            retired: 0,
            forks: 0,
            trends: Trends::new(),
            hand: Hand::new(),
            is_unsealed: false,
        }
    }

    pub(in crate::heap) fn held(&self) -> usize {
        self.files.all().iter().map(|file| file.held).sum()
    }

    pub(super) fn count_fork(&mut self) -> u32 {
        self.forks += 1;
        self.forks
    }

    pub(in crate::heap) fn large(&self) -> usize {
        self.large
    }

    pub(in crate::heap) fn idle(&self) -> usize {
        self.open.bytes(State::Idle) + self.waiting.bytes(State::Idle) + self.retired
    }

    pub(in crate::heap) fn footprint(&self) -> usize {
        self.open.footprint() + self.waiting.footprint()
    }

    pub(in crate::heap) fn resize_large(&mut self, old: usize, new: usize) {
        self.large = self.large - old + new;
        self.least_large = self.least_large.min(self.large);
    }

    /// How many bytes below their present value the large blocks have been since the last call.
    pub(in crate::heap) fn take_low_water_gap(&mut self) -> usize {
        self.large - core::mem::replace(&mut self.least_large, self.large)
    }

    /// Extents that lack the records for the splits that taking one more span can cause.
    pub(super) fn short_of_records(&mut self) -> Option<&mut Extents<MapTags>> {
        [&mut self.open, &mut self.waiting].into_iter().find(|extents| extents.room() < self.spans_out + SPARE_RECORDS)
    }

    /// With `is_fresh` it uses no idle space.
    pub(super) fn take(&mut self, shape: Shape, is_fresh: bool) -> Result<Claim, Need> {
        self.short_of_records().map_or(Ok(()), |_| Err(Need::Records))?;
        let found = if is_fresh { self.open.find_released(shape) } else { self.open.find(shape) };
        found.map(|(first, span)| self.claim(first, span)).ok_or(Need::File)
    }

    /// Takes `tail`, which lies right above a block, if it is free and that block is not sealed.
    pub(super) fn take_tail(&mut self, tail: Span) -> Result<Claim, Need> {
        self.short_of_records().map_or(Ok(()), |_| Err(Need::Records))?;
        let first = self.open.starting_at(tail.start).filter(|&first| self.open.holds(first, tail));
        let first = first.filter(|_| self.files.at(tail.start).sealed_to < tail.start).ok_or(Need::Impossible)?;
        Ok(self.claim(first, tail))
    }

    fn claim(&mut self, first: Extent, span: Span) -> Claim {
        let (pieces, mut with_rests) = (self.open.take(first, span), span);
        let neighbours = [self.open.ending_at(span.start), self.open.starting_at(span.end)];
        for (neighbour, rest) in neighbours.into_iter().zip(span.outer(CHUNK).around(span)) {
            if let Some(neighbour) = neighbour.filter(|extent| extent.state == State::Released && !rest.is_empty()) {
                self.open.take(neighbour, rest);
                with_rests = Span { start: with_rests.start.min(rest.start), end: with_rests.end.max(rest.end) };
            }
        }
        self.spans_out += Pieces::MAX;
        let file = self.files.at(span.start);
        let claim = Claim { file: *file, span, pieces, with_rests };
        for chunks in claim.fresh() {
            MAP.set_owner(chunks, SPILLED);
            (file.held, file.top) = (file.held + chunks.len(), file.top.max(chunks.end));
        }
        claim
    }

    /// Ends a claim whose chunks have their disk space. Its span is the caller's to count as out.
    pub(super) fn confirm(&mut self, claim: &Claim, now: u32) {
        self.spans_out -= Pieces::MAX;
        claim.with_rests.around(claim.span).into_iter().for_each(|rest| self.put_idle(rest, now));
    }

    /// Ends a claim whose chunks got none.
    pub(super) fn cancel(&mut self, claim: &Claim, now: u32) {
        self.spans_out -= Pieces::MAX;
        claim.fresh().for_each(|chunks| self.put_released(chunks));
        claim.pieces.spans(State::Idle).for_each(|piece| self.put_idle(piece, now));
    }

    /// Takes back a span that may be empty, and may have been sealed while it was out.
    pub(in crate::heap) fn put_idle(&mut self, span: Span, now: u32) {
        if span.is_empty() {
            return;
        }
        let file = self.files.at(span.start);
        if file.is_inherited {
            file.held -= span.len();
        } else {
            MAP.note_freed(span, now, 0);
            MAP.note_fork(span, true, self.forks);
            if span.start < file.sealed_to { &mut self.waiting } else { &mut self.open }.put(span, State::Idle);
        }
    }

    /// Takes back a span that keeps a protection or a mapping of the program's, with which a new block would fault or read junk.
    pub(super) fn retire(&mut self, span: Span) {
        self.retired += span.len();
    }

    /// Takes back a span that has been punched out. A sealed one is forgotten.
    pub(super) fn put_released(&mut self, span: Span) {
        let file = self.files.at(span.start);
        file.held -= span.len();
        if span.start >= file.sealed_to {
            self.open.put(span, State::Released);
        }
    }

    /// Takes out whole idle chunks that have been unused for `age` ticks, to be punched.
    pub(super) fn detach_idle(&mut self, now: u32, age: u8) -> Option<(File, Span)> {
        let is_old = |chunk: Span| MAP.freed_at(chunk.start).age(now) >= age;
        let old_run = |idle: Span| highest_run(idle.inner(CHUNK), CHUNK, MAX_PUNCHED, is_old);
        self.short_of_records().is_none().then_some(())?;
        let (idle, span) = donor(self.open.longest(State::Idle).take(VISITS), usize::MAX, old_run)?;
        self.open.take(idle, span);
        self.spans_out += 1;
        Some((*self.files.at(span.start), span))
    }

    /// Takes out some of what was freed below a seal, and that no child of the `living` ranges of forks has.
    pub(super) fn detach_waiting(&mut self, sweep: &mut Sweep, living: &[Option<[u32; 2]>]) -> Option<(File, Span)> {
        let is_unneeded = |piece: Span| {
            let [sealed_in, freed_after] = MAP.forks(piece.start);
            living.iter().flatten().all(|&[first, last]| last < sealed_in || first > freed_after)
        };
        self.short_of_records().is_none().then_some(())?;
        let (extent, span) =
            sweep.step(&mut self.waiting, |idle| highest_run(idle, CHUNK, MAX_PUNCHED, is_unneeded))?;
        self.waiting.take(extent, span);
        self.spans_out += 1;
        Some((*self.files.at(span.start), span))
    }

    /// Takes out of the extents the released chunks that lie in `span`.
    pub(super) fn forget_released(&mut self, span: Span) {
        loop {
            let found = self.open.longest(State::Released).find(|extent| !extent.span.overlap(span).is_empty());
            let Some(extent) = found else { return };
            self.open.take(extent, extent.span.overlap(span));
        }
    }

    /// Checks its accounts against the heap's spilled blocks and slabs.
    #[cfg(any(test, fuzzing))]
    pub(in crate::heap) fn scan(&mut self, large: &[Span], slabs: &[Span]) {
        let total = |spans: &[Span]| spans.iter().map(|span| span.len()).sum::<usize>();
        assert_eq!((self.large, self.spans_out), (total(large), large.len() + slabs.len()));
        assert_eq!(self.held(), total(large) + total(slabs) + self.idle(), "a byte has no owner");
        let (open, waiting) = (self.open.scan(), self.waiting.scan());
        for Extent { span, state } in &open {
            assert!(span.start >= self.files.at(span.start).sealed_to && !self.files.at(span.start).is_inherited);
            assert!(*state == State::Idle || span.inner(CHUNK) == *span);
        }
        assert!(waiting.iter().all(|extent| extent.span.end <= self.files.at(extent.span.start).sealed_to));
        let mut all: Vec<_> = open.iter().chain(&waiting).map(|extent| extent.span).collect();
        all.extend(large.iter().chain(slabs));
        all.sort_by_key(|span| span.start);
        assert!(all.windows(2).all(|pair| pair[0].end <= pair[1].start), "a byte has two owners");
    }
}
