//! Getting a span from an arena, and providing what the arena lacks for that: records, addresses or a look at probes.

use super::Growth;
use crate::heap::arena::{Arena, Need, Purpose, Request, Taken, ZoneId, ZoneKind};
use crate::heap::map::MAP;
use crate::heap::policy::{self, CLEANED_PER_BYTE, Expect, HUGE_PAGES_FROM, MAX_BATCH};
use crate::heap::{Heap, OwnCache};
use crate::os::backing::{CHUNK, PageSize};
use crate::os::{Mapping, Span};
use crate::space::{Pieces, State};

/// A span that is ready for use.
pub(in crate::heap) struct Placed {
    pub(in crate::heap) zone: ZoneId,
    pub(in crate::heap) expect: Expect,
    /// With its padding.
    pub(in crate::heap) span: Span,
    /// Which parts were idle, and which released.
    pub(in crate::heap) pieces: Pieces,
    /// For a slab, a bit for each granule that is not resident and does not count as committed.
    pub(in crate::heap) holes: u64,
    /// What [`Heap::finish_growth`] still has to do.
    pub(in crate::heap) growth: Growth,
    pub(in crate::heap) is_probe: bool,
}

impl Heap {
    /// Takes a span for a new block or slab. `None` if the kernel has no room, or the request cannot be met as asked.
    #[inline]
    pub(in crate::heap) fn place(&self, cache: Option<OwnCache>, request: &Request) -> Option<Placed> {
        let index = self.own_arena(cache);
        let (mut request, mut may_look) = (*request, true);
        let mut may_change_zone = request.zone.is_none();
        loop {
            let attempt = self.with_own_arena(cache, index, |arena| {
                let expect = arena.expect(&request);
                let is_due = |range| arena.predictor.due(range, expect, arena.now).is_some();
                if may_look && request.range.is_some_and(is_due) {
                    Err(None)
                } else {
                    arena.take(&request, expect).map_err(Some)
                }
            });
            match attempt {
                // A failed move can spoil a place. Moves end after a few failures.
                Ok(taken) => match self.commit(index, &taken, &request) {
                    Some(placed) => {
                        if taken.trim > 0 {
                            self.trim_zone(
                                placed.zone,
                                taken.trim.min(CLEANED_PER_BYTE * placed.span.len() + MAX_BATCH),
                            );
                        }
                        return Some(placed);
                    }
                    None => self.give_back_spoiled(index, request.purpose, request.shape.len),
                },
                Err(None) => {
                    self.look_at_probes(index, &request);
                    may_look = false;
                }
                Err(Some(need)) if self.provide(index, need).is_some() => {}
                // The other zone may have room in its partly used chunks, and the dense one needs no padding.
                Err(Some(Need::Addresses(kind, _) | Need::Records(kind))) if may_change_zone => {
                    request.zone = Some(ZoneKind::BOTH[1 - kind as usize]);
                    may_change_zone = false;
                }
                Err(Some(_)) => return None,
            }
        }
    }

    /// Takes the addresses above the large block `old` that it needs to become `new`, if they are free.
    pub(in crate::heap) fn place_tail(&self, zone: ZoneId, old: Span, new: Span, expect: Expect) -> Option<Placed> {
        let request = Request::new(crate::space::Shape::new(new.len(), 1), Purpose::Grown, expect);
        let mut may_map = true;
        loop {
            match self.with_arena(zone.arena, |arena| arena.extend(zone.kind, old, new, expect)) {
                Ok(taken) => {
                    let placed = self.commit(zone.arena, &taken, &request);
                    if placed.is_none() {
                        self.with_arena(zone.arena, |arena| arena.resize_large(new.len(), old.len()));
                    }
                    return placed;
                }
                Err(Need::AddressesAtTop(..)) if !may_map => return None,
                Err(need) => {
                    may_map &= matches!(need, Need::Records(_));
                    self.provide(zone.arena, need)?;
                }
            }
        }
    }

    /// Undoes the accounts of a new span that [`Self::commit`] has returned to the extents.
    #[cold]
    fn give_back_spoiled(&self, index: u8, purpose: Purpose, len: usize) {
        self.with_arena(index, |arena| {
            arena.zone(ZoneKind::Dense).spans_out -= 1;
            if purpose != Purpose::Slab {
                arena.resize_large(len, 0);
            }
        });
    }

    #[cold]
    fn provide(&self, arena: u8, need: Need) -> Option<()> {
        match need {
            Need::Records(kind) => self.map_records(ZoneId { arena, kind }, true),
            Need::Addresses(kind, len) => self.add_region(ZoneId { arena, kind }, len, false),
            Need::AddressesAtTop(kind, len) => self.add_region(ZoneId { arena, kind }, len, true),
            Need::Impossible => None,
        }
    }

    /// Gives a zone that is in use more extent records, unless it has enough or the kernel refuses.
    pub(super) fn add_records(&self, id: ZoneId) {
        self.map_records(id, false);
    }

    fn map_records(&self, id: ZoneId, even_if_unused: bool) -> Option<()> {
        let wanted = |arena: &mut Arena| {
            let zone = arena.zone(id.kind);
            (zone.wants_records() && (even_if_unused || zone.mapped > 0))
                .then(|| zone.extents.table().next_segment_bytes())
        };
        if let Some(bytes) = self.with_arena(id.arena, wanted) {
            let segment = Mapping::new(bytes)?;
            drop(self.with_arena(id.arena, |arena| arena.zone(id.kind).extents.table().add_segment(segment)));
        }
        Some(())
    }

    /// The page size that a zone's chunks get when they are mapped.
    pub(super) fn page_size_for(&self, id: ZoneId) -> PageSize {
        let may_be_huge =
            id.kind == ZoneKind::Dense && self.admission.committed() >= HUGE_PAGES_FROM && self.has_huge_pages();
        if may_be_huge { self.with_arena(id.arena, |arena| arena.costs.cheaper()) } else { PageSize::Small }
    }

    /// Adds a released extent of at least `len` bytes to a zone.
    fn add_region(&self, id: ZoneId, len: usize, at_top: bool) -> Option<()> {
        let needed = len.next_multiple_of(CHUNK);
        let step = self.with_arena(id.arena, |arena| policy::region_step(arena.zone(id.kind).mapped));
        let roomy = if step > needed { self.map_region(id, step, at_top) } else { None };
        roomy.or_else(|| self.map_region(id, needed, at_top))
    }

    fn map_region(&self, id: ZoneId, len: usize, at_top: bool) -> Option<()> {
        let hint = self.with_arena(id.arena, |arena| arena.zone(id.kind).addresses.reserve(len, at_top));
        let region = self.backing.map(hint.start, len, self.page_size_for(id)).filter(|&region| {
            let is_covered = MAP.cover(region).is_some();
            if is_covered {
                id.own(region);
            } else {
                // SAFETY: nobody has seen the region.
                unsafe { self.backing.unmap(region) };
            }
            is_covered
        });
        self.with_arena(id.arena, |arena| {
            let zone = arena.zone(id.kind);
            let Some(region) = region else { return zone.addresses.vacate(hint) };
            if region != hint {
                zone.addresses.note_taken_by_others(hint);
            }
            zone.mapped += len;
            zone.put(region, State::Released);
        });
        region.map(drop)
    }
}

impl Placed {
    pub(super) fn new(arena: u8, taken: &Taken) -> Self {
        Self {
            zone: ZoneId { arena, kind: taken.zone },
            expect: taken.expect,
            span: taken.span,
            pieces: taken.pieces,
            holes: 0,
            growth: Growth::after(arena, taken),
            is_probe: taken.is_probe,
        }
    }
}
