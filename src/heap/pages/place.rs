//! Getting a span from an arena, and providing what the arena lacks for that: records, addresses or a look at probes.

use super::arena::{Arena, Fate, Lease, Need, ZoneId, ZoneKind};
use super::{Pages, Placed, Request};
use crate::heap::map::MAP;
use crate::heap::policy::{self, Supply};
use crate::os::backing::{CHUNK, PageSize};
use crate::os::{Mapping, Span};
use crate::settings;
use crate::space::State;
use crate::space::classes::MAX_SMALL;

impl Pages {
    /// Whether a span may get more pages than it needs itself.
    #[inline]
    pub(super) fn is_roomy(&self) -> bool {
        self.admission.is_roomy() && settings::idle_ms() > 0
    }

    /// Takes a new span, or with `below` the addresses above that block that it needs to meet the request. `None` if the kernel
    /// has no room, or the request cannot be met as asked.
    #[inline(always)]
    pub(super) fn place(&self, below: Option<(ZoneId, Span)>, request: &Request, placed: &mut Placed) -> Option<Lease> {
        let index = below.map_or_else(|| self.own_arena(), |(zone, _)| zone.arena);
        let (mut request, mut may_look) = (*request, below.is_none());
        let mut other_zones = if request.zone.is_none() && below.is_none() { ZoneKind::COUNT - 1 } else { 0 };
        let mut may_map_top = true;
        // Its exact size is noted once, however many tries it takes.
        let mut is_size_to_note = !request.is_slab && request.shape.len > MAX_SMALL;
        loop {
            let take = |arena: &mut Arena| {
                if core::mem::take(&mut is_size_to_note) {
                    request.range = request.range.map(|range| arena.meter.range_for(range, request.blank.end));
                }
                let supply = arena.supply(&request, may_look)?;
                let mut lease = match below {
                    None => arena.take(&request, supply, placed)?,
                    Some((zone, block)) => arena.take_tail((zone.kind, block), &request, supply, placed)?,
                };
                if placed.supply == Supply::Dense && placed.pieces.has(State::Released) {
                    arena.plan_chunks(&mut lease, placed, self.is_roomy());
                }
                Ok(lease)
            };
            match self.with_own_arena(index, below.is_some(), take) {
                Ok(mut lease) => {
                    (placed.zone.arena, placed.growth.arena) = (index, index);
                    let is_ready = !placed.pieces.has(State::Released) && placed.supply != Supply::Fresh;
                    // A failed move can spoil a place. Moves end after a few failures.
                    match if is_ready { None } else { self.commit(&mut lease, &request, placed) } {
                        None => return Some(lease),
                        Some(lost) => self.with_zone(placed.zone, |zone| zone.finish_around(lease, lost, Fate::Lost)),
                    }
                }
                Err(Need::AddressesAtTop(..)) if !core::mem::take(&mut may_map_top) => return None,
                Err(need) if self.provide(index, need, &request).is_some() => may_look = false,
                // Another zone may have room in its partly used chunks, and the dense one needs no padding.
                Err(Need::Addresses(kind, _) | Need::Records(kind)) if other_zones > 0 => {
                    other_zones -= 1;
                    request.zone = ZoneKind::ALL.into_iter().cycle().nth(kind as usize + 1);
                }
                Err(_) => return None,
            }
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn provide(&self, arena: u8, need: Need, request: &Request) -> Option<()> {
        match need {
            Need::Look => request.range.map(|range| self.look_for_request(arena, range, request.shape.len)),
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
        if let Some(bytes) =
            self.with_zone(id, |zone| zone.wanted_records().filter(|_| even_if_unused || zone.mapped() > 0))
        {
            let segment = Mapping::new(bytes)?;
            drop(self.with_zone(id, |zone| zone.add_records(segment)));
        }
        Some(())
    }

    /// The page size that a zone's chunks get when they are mapped.
    pub(super) fn page_size_for(&self, id: ZoneId) -> PageSize {
        let may_be_huge = id.kind == ZoneKind::Dense && self.admission.is_roomy() && self.has_huge_pages();
        if may_be_huge { self.with_arena(id.arena, |arena| arena.costs.cheaper()) } else { PageSize::Small }
    }

    /// Adds a released extent of at least `len` bytes to a zone.
    fn add_region(&self, id: ZoneId, len: usize, at_top: bool) -> Option<()> {
        let needed = len.next_multiple_of(CHUNK);
        let step = self.with_zone(id, |zone| policy::region_step(zone.mapped()));
        let roomy = if step > needed { self.map_region(id, step, at_top) } else { None };
        roomy.or_else(|| self.map_region(id, needed, at_top))
    }

    fn map_region(&self, id: ZoneId, len: usize, at_top: bool) -> Option<()> {
        let hint = self.with_zone(id, |zone| zone.addresses.reserve(len, at_top));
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
        self.with_zone(id, |zone| {
            let Some(region) = region else { return zone.addresses.vacate(hint) };
            if region != hint {
                zone.addresses.note_taken_by_others(hint);
            }
            zone.add_region(region);
        });
        region.map(drop)
    }
}
