//! Which idle pages go back to the kernel, or move under another block.

use super::{Arena, ZoneKind};
use crate::heap::map::MAP;
use crate::heap::policy::{MAX_BATCH, SizeRange, WORTH_A_HUGE_PAGE};
use crate::os::backing::{self, CHUNK, Outcome};
use crate::os::{Span, memory};
use crate::space::{Extent, GRANULE, State, Tour};

/// How many extents, and how many chunks of each, are looked at while the lock is held once.
const VISITS: usize = 64;
const CHUNKS_PER_VISIT: usize = 4096;
const MAX_SPANS: usize = 8;

/// Idle spans of one zone on their way back to the kernel. They are chosen under the lock and released outside it.
#[derive(Default)]
pub(in crate::heap) struct ReleaseBatch {
    spans: [(Span, Outcome); MAX_SPANS],
    count: usize,
    bytes: usize,
}

impl ReleaseBatch {
    pub(in crate::heap) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(in crate::heap) fn spans(&mut self) -> &mut [(Span, Outcome)] {
        &mut self.spans[..self.count]
    }

    /// How many more bytes it should take.
    fn room(&self) -> usize {
        if self.count == MAX_SPANS { 0 } else { MAX_BATCH.saturating_sub(self.bytes) }
    }
}

/// Which idle pages a purge may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::heap) enum Purge {
    /// Whole chunks, which cost no huge page that is partly in use.
    Chunks,
    /// Also the gaps between blocks.
    Gaps,
}

/// One pass over a zone's idle extents, made in many batches.
#[derive(Clone, Copy)]
pub(in crate::heap) struct Sweep {
    tour: Tour,
    /// The ticks for which a page has to have been idle. With 0 every page goes, whatever it costs.
    age: u8,
    /// Bounds the pass where releases fail, or other threads keep freeing.
    bytes_left: Option<usize>,
    pub(in crate::heap) is_done: bool,
}

impl Sweep {
    pub(in crate::heap) fn new(age: u8, min_len: usize) -> Self {
        Self { tour: Tour::down_to(min_len), age, bytes_left: None, is_done: false }
    }
}

fn longer([below, above]: [Span; 2]) -> Span {
    if below.len() > above.len() { below } else { above }
}

impl Arena {
    /// About `wanted` bytes from the top of the longest idle extent that has any to give.
    fn top_of_longest(&self, kind: ZoneKind, purge: Purge, wanted: usize) -> Option<(Extent, Span)> {
        let (min_len, spared) = if purge == Purge::Chunks { (CHUNK, Span::EMPTY) } else { (GRANULE, self.frontier) };
        let usable = |idle: Span| longer(longer(idle.around(spared)).around(self.ahead)).inner(min_len);
        let long = self.zones[kind as usize].extents.longest(State::Idle).take(VISITS);
        let mut usable = long.take_while(|idle| idle.span.len() >= min_len).map(|idle| (idle, usable(idle.span)));
        let (idle, span) = usable.find(|(_, span)| !span.is_empty())?;
        // Rounded up, since what was left of a short extent would only be a worse gap.
        let len = wanted.next_multiple_of(CHUNK).min(span.len());
        Some((idle, Span::at(span.end - len, len)))
    }

    /// Takes `span` out of `extent`, until [`Self::finish`].
    fn detach(&mut self, kind: ZoneKind, extent: Extent, span: Span) -> Option<Span> {
        let zone = &mut self.zones[kind as usize];
        (!span.is_empty() && span.overlap(self.ahead).is_empty() && zone.has_records()).then_some(())?;
        zone.extents.take(extent, span);
        zone.spans_out += 1;
        zone.releasing += span.len();
        zone.trim.note_gone(span.len());
        Some(span)
    }

    /// Takes back a span that was detached.
    pub(in crate::heap) fn finish(&mut self, kind: ZoneKind, span: Span, outcome: Outcome) {
        let zone = &mut self.zones[kind as usize];
        zone.spans_out -= 1;
        // A forked child has forgotten its parent's.
        zone.releasing = zone.releasing.saturating_sub(span.len());
        match outcome {
            Outcome::Kept => self.put_idle(kind, span, 0),
            Outcome::Released => zone.put(span, State::Released),
            Outcome::Lost => zone.lose(span),
        }
    }

    /// Detaches up to `wanted` bytes of whole idle chunks, for their pages to be moved under a block.
    pub(in crate::heap) fn take_donor(&mut self, wanted: usize) -> Option<Span> {
        let (idle, span) = self.top_of_longest(ZoneKind::Dense, Purge::Chunks, wanted)?;
        self.detach(ZoneKind::Dense, idle, span)
    }

    fn add_to_batch(&mut self, kind: ZoneKind, idle: Extent, span: Span, batch: &mut ReleaseBatch) -> bool {
        let Some(span) = self.detach(kind, idle, span.inner(memory::page_size())) else { return false };
        batch.spans[batch.count] = (span, Outcome::Kept);
        batch.count += 1;
        batch.bytes += span.len();
        true
    }

    /// Chooses about `wanted` bytes, longest extents first.
    pub(in crate::heap) fn choose(&mut self, kind: ZoneKind, purge: Purge, wanted: usize, batch: &mut ReleaseBatch) {
        while batch.bytes < wanted && batch.room() > 0 {
            let found = self.top_of_longest(kind, purge, (wanted - batch.bytes).min(batch.room()));
            if !found.is_some_and(|(idle, span)| self.add_to_batch(kind, idle, span, batch)) {
                return;
            }
        }
    }

    /// Counts the freed `bytes` of a block, or of a slab of blocks, of length `len` towards a trim.
    #[inline]
    pub(in crate::heap) fn note_freed(&mut self, kind: ZoneKind, range: Option<SizeRange>, bytes: usize, len: usize) {
        if let Some(range) = range.filter(|&range| kind == ZoneKind::Sparse && self.predictor.seems_untouched(range)) {
            self.zone(kind).trim.note_freed(bytes, len, range.is_zeroed());
        }
    }

    /// Lists `span` as idle and chooses it. With `whole_extent`, its idle neighbours go too.
    pub(in crate::heap) fn put_and_choose(
        &mut self,
        kind: ZoneKind,
        span: Span,
        whole_extent: bool,
        batch: &mut ReleaseBatch,
    ) {
        let below = self.zone(kind).extents.ending_at(span.start).filter(|below| below.state == State::Idle);
        self.put_idle(kind, span, 0);
        if let Some(idle) = self.zone(kind).extents.starting_at(below.map_or(span, |below| below.span).start) {
            self.add_to_batch(kind, idle, if whole_extent { idle.span } else { span }, batch);
        }
    }

    /// Chooses the next pages of a sweep. `slack` is how much may lie idle before short gaps are worth a huge page.
    pub(in crate::heap) fn choose_old(
        &mut self,
        kind: ZoneKind,
        sweep: &mut Sweep,
        slack: usize,
        batch: &mut ReleaseBatch,
    ) {
        let idle_bytes = self.zone(kind).extents.bytes(State::Idle);
        // A heap that has stopped taking pages has less use for gaps than a busy one.
        let is_quiet = self.now.wrapping_sub(self.taken_at) >= sweep.age.into();
        let is_thorough = sweep.age == 0 || idle_bytes > slack / if is_quiet { 8 } else { 1 };
        let bytes_left = sweep.bytes_left.get_or_insert(idle_bytes);
        for _ in 0..VISITS {
            let Some(idle) = self.zone(kind).extents.visit(&mut sweep.tour).filter(|_| *bytes_left > 0) else {
                sweep.is_done = true;
                return;
            };
            let span = self.old_part(longer(idle.span.around(self.ahead)), sweep.age, is_thorough, batch.room());
            if self.add_to_batch(kind, idle, span, batch) {
                *bytes_left = bytes_left.saturating_sub(span.len());
                if span != idle.span {
                    sweep.tour.revisit();
                }
            }
            if batch.room() == 0 {
                return;
            }
        }
    }

    /// The highest run of pages in `idle` that should go, cut to about `room` bytes. Ages are kept by the chunk.
    fn old_part(&self, idle: Span, age: u8, is_thorough: bool, room: usize) -> Span {
        let goes = |piece: Span| {
            let breaks_a_huge_page = piece.len() < CHUNK && backing::is_huge(piece.start);
            let is_worth_it = !breaks_a_huge_page || is_thorough || piece.len() >= WORTH_A_HUGE_PAGE;
            is_worth_it && piece.len() >= memory::page_size() && MAP.idle_age(piece.start, self.now) >= age
        };
        let piece_below = |end: usize| (end > idle.start).then(|| Span::at(end - 1, 1).outer(CHUNK).overlap(idle));
        let pieces = core::iter::successors(piece_below(idle.end), |above| piece_below(above.start));
        let mut old = pieces.take(CHUNKS_PER_VISIT).skip_while(|&piece| !goes(piece)).take_while(|&piece| goes(piece));
        let mut run = old.next().unwrap_or(Span::EMPTY);
        while let Some(piece) = old.next().filter(|_| run.len() < room) {
            run.start = piece.start;
        }
        run
    }

    /// Detaches the next released chunks that should be unmapped, because they are a run of `min_len`, or else mapped
    /// anew, because pages were moved there. Returns them with whether to unmap, or `None` at the end of the tour.
    pub(in crate::heap) fn next_to_tidy(
        &mut self,
        kind: ZoneKind,
        tour: &mut Tour,
        min_len: usize,
    ) -> Option<Option<(Span, bool)>> {
        let released = self.zone(kind).extents.visit(tour)?;
        let chunks = released.span.inner(CHUNK);
        let moved = || chunks.pieces(CHUNK).filter(|chunk| backing::holds_moved_pages(chunk.start));
        let is_long = chunks.len() >= min_len;
        let span = if is_long { Some(chunks) } else { moved().reduce(|low, high| Span { end: high.end, ..low }) };
        Some(span.and_then(|span| self.detach(kind, released, span)).map(|span| (span, is_long)))
    }
}
