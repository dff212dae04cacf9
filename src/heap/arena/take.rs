//! Choosing the zone and the place of a new block or slab, and taking that span out of the extents.

use super::{Arena, ZoneKind};
use crate::heap::policy::{self, AGE, Expect, Load, SizeRange};
use crate::os::Span;
use crate::os::backing::{CHUNK, PageSize};
use crate::space::{Extent, Pieces, Shape, State};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::heap) enum Purpose {
    Block,
    /// A block for `calloc`, whose fresh pages are left untouched.
    Zeroed,
    Slab,
    /// The new place or the new tail of a block that grows.
    Grown,
}

#[derive(Clone, Copy)]
pub(in crate::heap) struct Request {
    pub(in crate::heap) shape: Shape,
    pub(in crate::heap) purpose: Purpose,
    /// The bytes that the program asked for. For a slab, the size of one block.
    pub(in crate::heap) size: usize,
    /// The range whose history predicts it. With `None`, `expect` stands.
    pub(in crate::heap) range: Option<SizeRange>,
    pub(in crate::heap) expect: Expect,
    /// The zone, if it is not to follow from the prediction.
    pub(in crate::heap) zone: Option<ZoneKind>,
    /// The only pages that it may be placed on, if any will not do.
    pub(in crate::heap) only: Option<State>,
    /// The offsets that other pages will be moved to.
    pub(in crate::heap) moving_in: Span,
    /// The addresses to leave free on each side, for the block and the one below it to grow into. Only on released pages.
    pub(in crate::heap) margin: usize,
}

impl Request {
    pub(in crate::heap) fn new(shape: Shape, purpose: Purpose, expect: Expect) -> Self {
        let (size, moving_in) = (shape.len, Span::EMPTY);
        Self { shape, purpose, size, range: None, expect, zone: None, only: None, moving_in, margin: 0 }
    }
}

/// What has to be done outside the lock before a request can be met.
#[derive(Clone, Copy)]
pub(in crate::heap) enum Need {
    Records(ZoneKind),
    /// A region of at least this many bytes.
    Addresses(ZoneKind, usize),
    /// The same, right above the zone's highest.
    AddressesAtTop(ZoneKind, usize),
    /// Nothing would help.
    Impossible,
}

/// A span that has left the extents.
pub(in crate::heap) struct Taken {
    pub(in crate::heap) zone: ZoneKind,
    pub(in crate::heap) expect: Expect,
    /// With its padding.
    pub(in crate::heap) span: Span,
    pub(in crate::heap) pieces: Pieces,
    /// The span with the rest of the empty chunks at its ends. Those get their pages together with the span, so they
    /// stay out of the extents until then.
    pub(in crate::heap) with_rests: Span,
    /// For empty chunks, if there are any and the span is expected to be filled.
    pub(in crate::heap) page_size: PageSize,
    pub(in crate::heap) can_prefault: bool,
    pub(in crate::heap) is_probe: bool,
    pub(in crate::heap) is_new_peak: bool,
    /// How many idle bytes of the zone should be released before more blocks are placed on them.
    pub(in crate::heap) trim: usize,
}

impl Arena {
    #[inline]
    fn load(&self) -> Load {
        let has_several_threads = self.taker_changed_at.is_some_and(|tick| self.now.wrapping_sub(tick) < AGE.into());
        Load { filled_bytes: self.zones[ZoneKind::Dense as usize].used, has_several_threads }
    }

    /// Notes which thread is about to allocate, and returns whether the last one was another.
    #[inline]
    pub(in crate::heap) fn note_taker(&mut self, thread: usize) -> bool {
        let last = core::mem::replace(&mut self.last_taker, thread);
        if last != thread && last != 0 {
            self.taker_changed_at = Some(self.now);
        }
        last != thread
    }

    #[inline]
    pub(in crate::heap) fn expect(&self, request: &Request) -> Expect {
        request.range.map_or(request.expect, |range| self.predictor.expect(range, request.shape.len, self.load()))
    }

    #[inline]
    pub(in crate::heap) fn take(&mut self, request: &Request, expect: Expect) -> Result<Taken, Need> {
        let dense = &self.zones[ZoneKind::Dense as usize].extents;
        let kind = request.zone.unwrap_or_else(|| match expect {
            Expect::Filled => ZoneKind::Dense,
            Expect::Unknown if dense.find_idle(request.shape).is_some() => ZoneKind::Dense,
            _ => ZoneKind::Sparse,
        });
        let mut shape = request.shape;
        if kind == ZoneKind::Sparse && request.purpose != Purpose::Slab {
            let unit = policy::sparse_unit(shape.len);
            shape.align = shape.align.max(unit);
            shape.len = (shape.phase + shape.len).next_multiple_of(unit) - shape.phase;
        }
        let zone = &mut self.zones[kind as usize];
        if !zone.has_records() {
            return Err(Need::Records(kind));
        }
        let margin = request.margin / shape.align * shape.align;
        let with_margins = Shape { len: shape.len + 2 * margin, ..shape };
        let (first, span) = match request.only {
            None => zone.extents.find(shape),
            Some(State::Released) => zone
                .extents
                .find_released(with_margins)
                .map(|(first, span)| (first, Span::at(span.start + margin, shape.len))),
            Some(State::Idle) => Some(zone.extents.find_idle(shape).ok_or(Need::Impossible)?),
        }
        .ok_or(Need::Addresses(kind, with_margins.worst_len()))?;
        zone.spans_out += 1;
        if request.purpose != Purpose::Slab {
            self.large += request.shape.len;
        }
        let mut taken = self.claim(kind, first, span, expect);
        if let Some(range) = request.range {
            taken.is_probe = self.predictor.note_taken(range, request.shape.len, self.load(), self.now);
        }
        Ok(taken)
    }

    /// Takes what the large block `old` needs above it to become `new`, if that is free.
    pub(in crate::heap) fn extend(
        &mut self,
        kind: ZoneKind,
        old: Span,
        new: Span,
        expect: Expect,
    ) -> Result<Taken, Need> {
        let zone = &mut self.zones[kind as usize];
        let tail = Span { start: kind.padded(old).end, end: kind.padded(new).end };
        let first = zone.extents.starting_at(tail.start);
        if !zone.has_records() {
            return Err(Need::Records(kind));
        }
        if !tail.is_empty() && !first.is_some_and(|first| zone.extents.holds(first, tail)) {
            let top = zone.addresses.range().end;
            let is_free_to_top = || first.is_some_and(|first| zone.extents.holds(first, Span { end: top, ..tail }));
            let is_last = tail.contains(top) && (top == tail.start || is_free_to_top());
            return Err(if is_last { Need::AddressesAtTop(kind, tail.end - top) } else { Need::Impossible });
        }
        self.resize_large(old.len(), new.len());
        Ok(self.claim(kind, first.unwrap_or_default(), tail, expect))
    }

    #[inline]
    fn claim(&mut self, kind: ZoneKind, first: Extent, span: Span, expect: Expect) -> Taken {
        let zone = &mut self.zones[kind as usize];
        let pieces = if span.is_empty() { Pieces::default() } else { zone.extents.take(first, span) };
        zone.used += span.len();
        zone.note_use();
        zone.trim.note_gone(span.len());
        self.taken_at = self.now;
        let mut taken = Taken {
            zone: kind,
            expect: if kind == ZoneKind::Sparse && expect == Expect::Filled { Expect::Partial } else { expect },
            span,
            pieces,
            with_rests: span,
            page_size: PageSize::Small,
            can_prefault: self.costs.can_prefault(),
            is_probe: false,
            trim: zone.trim.wanted(),
            is_new_peak: self.take_sample(),
        };
        if taken.expect == Expect::Filled && pieces.has(State::Released) {
            self.take_rests(&mut taken);
        }
        taken
    }

    #[inline(never)]
    fn take_rests(&mut self, taken: &mut Taken) {
        let zone = &mut self.zones[taken.zone as usize];
        let released = |extent: Option<Extent>| extent.filter(|extent| extent.state == State::Released);
        let mut has_empty_chunks = false;
        for fresh in taken.pieces.spans(State::Released) {
            let neighbours = [zone.extents.ending_at(fresh.start), zone.extents.starting_at(fresh.end)].map(released);
            let [below, above] = neighbours.map(|extent| extent.map_or(fresh, |extent| extent.span));
            let empty = Span { start: below.start, end: above.end }.inner(CHUNK).overlap(fresh.outer(CHUNK));
            if empty.is_empty() {
                continue;
            }
            has_empty_chunks = true;
            for (neighbour, rest) in neighbours.into_iter().zip(empty.around(fresh)) {
                if let Some(neighbour) = neighbour.filter(|_| !rest.is_empty()) {
                    zone.extents.take(neighbour, rest);
                    zone.spans_out += 1;
                    let Span { start, end } = taken.with_rests;
                    taken.with_rests = Span { start: start.min(rest.start), end: end.max(rest.end) };
                }
            }
        }
        if has_empty_chunks {
            taken.page_size = self.costs.choose();
        }
    }
}
