//! Choosing the zone and the place of a new block or slab, and taking that span out of the extents.

use super::{Arena, Lease, Role, ZoneKind};
use crate::heap::pages::request::{Growth, Placed, Request};
use crate::heap::policy::resize::ROOM_TO_GROW;
use crate::heap::policy::{self, AHEAD, Supply};
use crate::os::Span;
use crate::os::backing::{CHUNK, PageSize};
use crate::space::{Extent, GRANULE, Shape, State};

/// What has to be done outside the lock before a request can be met.
#[derive(Clone, Copy)]
pub(in crate::heap::pages) enum Need {
    /// A look at the probes of its range.
    Look,
    Records(ZoneKind),
    /// A region of at least this many bytes.
    Addresses(ZoneKind, usize),
    /// The same, right above the zone's highest.
    AddressesAtTop(ZoneKind, usize),
    /// Nothing would help.
    Impossible,
}

impl Arena {
    #[inline]
    pub(in crate::heap::pages) fn supply(&self, request: &Request, may_look: bool) -> Result<Supply, Need> {
        // Blocks of up to a page are packed densely whatever the program does.
        let Some(range) = request.range else { return Ok(if request.is_slab { Supply::Dense } else { Supply::Idle }) };
        let supply = self.meter.supply(range, request.shape.len, self.dense_bytes(), self.now());
        let is_look_due =
            may_look && supply != Supply::Dense && self.meter.is_look_due(range, self.dense_bytes(), self.now());
        if is_look_due { Err(Need::Look) } else { Ok(supply) }
    }

    /// Fills `placed` but for its arena.
    #[inline]
    pub(in crate::heap::pages) fn take(
        &mut self,
        request: &Request,
        supply: Supply,
        placed: &mut Placed,
    ) -> Result<Lease, Need> {
        let kind = request
            .zone
            .unwrap_or_else(|| if supply == Supply::Dense { ZoneKind::Dense } else { self.sparse_zone(request.range) });
        let (first, span) = self.find(kind, request, supply)?;
        let role = if request.is_slab { Role::Pages } else { Role::Block(request.shape.len) };
        let lease;
        (lease, placed.pieces) = self.zone(kind).take(kind, first, span, role);
        self.describe(&lease, span.start, request, supply, placed);
        Ok(lease)
    }

    #[inline(never)]
    fn find(&self, kind: ZoneKind, request: &Request, supply: Supply) -> Result<(Extent, Span), Need> {
        let mut shape = request.shape;
        if kind != ZoneKind::Dense && !request.is_slab {
            let unit = policy::sparse_unit(shape.len);
            shape.align = shape.align.max(unit);
            shape.len = (shape.phase + shape.len).next_multiple_of(unit) - shape.phase;
        }
        let zone = &self.zones[kind as usize];
        if !zone.has_records() {
            return Err(Need::Records(kind));
        }
        // A block that has had to move is likely to grow again, so it starts a longer run if there is one.
        let with_room = |times: &usize| {
            let (first, span) = zone.extents.find_idle(Shape { len: times * shape.len, ..shape })?;
            Some((first, Span::at(span.start, shape.len)))
        };
        let found = match request.only {
            Some(State::Idle) => Some(ROOM_TO_GROW.iter().find_map(with_room).ok_or(Need::Impossible)?),
            None if supply != Supply::Fresh => zone.extents.find(shape),
            _ => None,
        };
        found.map_or_else(
            || {
                let margin = request.margin / shape.align * shape.align;
                let wide = Shape { len: shape.len + 2 * margin, ..shape };
                let (first, span) = zone.extents.find_released(wide).ok_or(Need::Addresses(kind, wide.worst_len()))?;
                Ok((first, Span::at(span.start + margin, shape.len)))
            },
            Ok,
        )
    }

    /// The same for what the large block `old` needs above it to have the requested length, if that is free.
    pub(in crate::heap::pages) fn take_tail(
        &mut self,
        (kind, old): (ZoneKind, Span),
        request: &Request,
        supply: Supply,
        placed: &mut Placed,
    ) -> Result<Lease, Need> {
        let zone = &mut self.zones[kind as usize];
        let tail = Span { start: kind.padded(old).end, end: kind.padded(Span::at(old.start, request.shape.len)).end };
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
        let first = first.unwrap_or_default();
        let lease;
        (lease, placed.pieces) = zone.take(kind, first, tail, Role::Pages);
        self.describe(&lease, old.start, request, supply, placed);
        Ok(lease)
    }

    /// For a span of the block at `start`.
    #[inline(never)]
    fn describe(&mut self, lease: &Lease, start: usize, request: &Request, supply: Supply, placed: &mut Placed) {
        let (len, now, dense_bytes) = (request.shape.len, self.now(), self.dense_bytes());
        let supply = if supply == Supply::Dense && lease.kind() != ZoneKind::Dense { Supply::Idle } else { supply };
        let blank = Span::at(start + request.blank.start, request.blank.len()).inner(GRANULE);
        let is_untouched = supply != Supply::Dense && request.range.is_some_and(|range| self.meter.is_untouched(range));
        self.taken_at = now;
        (placed.span, placed.taken, placed.zone.kind) = (Span::at(start, len), lease.span(), lease.kind());
        (placed.supply, placed.is_slab, placed.holes) = (supply, request.is_slab, 0);
        (placed.page_size, placed.can_prefault) = (PageSize::Small, self.costs.can_prefault());
        placed.growth = Growth {
            untouched_in: is_untouched.then_some(lease.kind()),
            is_new_peak: self.take_sample(),
            ..Growth::NONE
        };
        placed.range = request.range;
        placed.probe =
            request.range.and_then(|range| self.meter.note_taken(range, (len, blank), supply, dense_bytes, now));
    }

    /// Chooses the page size for a dense span's empty chunks. With `is_roomy`, it takes the rest of those at its ends.
    #[inline(never)]
    pub(in crate::heap::pages) fn plan_chunks(&mut self, lease: &mut Lease, placed: &mut Placed, is_roomy: bool) {
        let zone = &mut self.zones[ZoneKind::Dense as usize];
        let released = |extent: Option<Extent>| extent.filter(|extent| is_roomy && extent.state == State::Released);
        let mut has_empty_chunks = false;
        for fresh in placed.pieces.spans(State::Released) {
            let neighbours = [zone.extents.ending_at(fresh.start), zone.extents.starting_at(fresh.end)].map(released);
            let [below, above] = neighbours.map(|extent| extent.map_or(fresh, |extent| extent.span));
            let empty = Span { start: below.start, end: above.end }.inner(CHUNK).overlap(fresh.outer(CHUNK));
            has_empty_chunks |= !empty.is_empty();
            for (neighbour, rest) in neighbours.into_iter().zip(empty.around(fresh)) {
                if let Some(neighbour) = neighbour.filter(|_| !empty.is_empty() && !rest.is_empty()) {
                    zone.widen(lease, neighbour, rest);
                }
            }
        }
        if has_empty_chunks {
            placed.page_size = self.costs.choose();
        }
    }

    /// Takes the released chunks from `start` on for the helper to bring in, unless it has work.
    pub(in crate::heap::pages) fn take_ahead(&mut self, start: usize) -> Option<Lease> {
        let zone = &mut self.zones[ZoneKind::Dense as usize];
        let is_enough = |next: &Extent| next.state == State::Released && next.span.len() >= AHEAD;
        let next = zone.extents.starting_at(start).filter(is_enough)?;
        (self.ahead.is_empty() && zone.has_records()).then_some(())?;
        self.ahead = Span::at(start, AHEAD);
        Some(zone.take(ZoneKind::Dense, next, self.ahead, Role::Pages).0)
    }
}
