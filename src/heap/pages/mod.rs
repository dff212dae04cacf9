//! The page layer: the spans of anonymous memory that slabs and large blocks lie on.
//!
//! An arena decides under its lock what to take or release. The methods here have the backing do it, with no lock held.

mod admission;
mod arena;
mod arenas;
mod block;
mod commit;
mod place;
mod probe;
mod purge;
mod request;

pub(super) use admission::Admission;
pub(super) use arena::{Purge, Totals, ZoneId, ZoneKind};
pub(super) use block::Block;
pub(super) use probe::looks_filled;
pub(super) use purge::Released;
pub(super) use request::{Forecast, Growth, Placed, Request};

use super::policy;
use super::upkeep::Upkeep;
use crate::os::backing::{Backing, CHUNK};
use crate::os::{Span, memory};
use crate::sync::const_fn;
use arena::Arena;
use arenas::Arenas;
use crossbeam_utils::CachePadded;

pub(super) struct Pages {
    upkeep: Upkeep,
    backing: Backing,
    admission: CachePadded<Admission>,
    arenas: Arenas,
}

impl Pages {
    const_fn! {
        pub(super) fn new() -> Self {
            let admission = CachePadded::new(Admission::new());
            Self { upkeep: Upkeep::new(), backing: Backing::new(), admission, arenas: Arenas::new() }
        }
    }

    #[inline]
    pub(super) fn upkeep(&self) -> &Upkeep {
        &self.upkeep
    }

    #[inline]
    pub(super) fn admission(&self) -> &Admission {
        &self.admission
    }

    #[inline]
    pub(super) fn arena_count(&self) -> u8 {
        self.arenas.count()
    }

    pub(super) fn zones(&self) -> impl Iterator<Item = ZoneId> + use<> {
        (0..ZoneKind::COUNT * self.arena_count()).map(ZoneId::from_index)
    }

    fn each_arena<T>(&self, mut work: impl FnMut(&mut Arena) -> T) -> impl Iterator<Item = T> {
        (0..self.arena_count()).map(move |index| self.with_arena(index, &mut work))
    }

    /// The idle bytes of one kind of zone, in all arenas.
    fn idle_in(&self, kind: ZoneKind) -> usize {
        (0..self.arena_count()).map(|arena| self.arenas.idle(ZoneId { arena, kind })).sum()
    }

    pub(super) fn idle(&self) -> usize {
        ZoneKind::ALL.map(|kind| self.idle_in(kind)).iter().sum()
    }

    pub(super) fn in_use(&self) -> usize {
        self.admission.committed().saturating_sub(self.idle())
    }

    pub(super) fn slack(&self) -> usize {
        policy::slack(self.in_use(), self.arena_count().into())
    }

    pub(super) fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        self.each_arena(|arena| arena.add_to(&mut totals)).for_each(drop);
        totals
    }

    /// How many bytes below their present value the large blocks have been since the last call.
    pub(super) fn take_low_water_gap(&self) -> usize {
        self.each_arena(Arena::take_low_water_gap).sum()
    }

    /// Whether a thread is releasing pages, or bringing them in ahead.
    pub(super) fn is_busy(&self) -> bool {
        self.each_arena(|arena| arena.is_busy()).any(|is_busy| is_busy)
    }

    /// Asks the kernel how many of the mapped bytes are resident.
    pub(super) fn count_resident(&self) -> usize {
        let resident_in = |id: ZoneId| {
            let (range, mapped) = self.with_zone(id, |zone| (zone.addresses.range(), zone.mapped()));
            let chunks = Some(range).filter(|range| range.start != 0).unwrap_or(Span::EMPTY).pieces(CHUNK);
            let ours = chunks.filter(|chunk| ZoneId::at(chunk.start) == Some(id));
            mapped.saturating_sub(ours.map(|chunk| CHUNK - memory::resident_bytes(chunk).unwrap_or(CHUNK)).sum())
        };
        self.zones().map(resident_in).sum()
    }

    /// Undoes what the program may have done to the protection and advice of `part`.
    #[cold]
    pub(super) fn make_ordinary(&self, part: Span) {
        let pages = part.inner(memory::page_size());
        if !pages.is_empty() {
            memory::make_ordinary(pages);
            self.backing.restore_advice(pages);
        }
    }

    /// In a forked child: forgets what the parent's other threads were doing, and measures growth from here.
    pub(super) fn restart(&self) {
        self.each_arena(Arena::restart).for_each(drop);
        self.admission.restart();
    }

    #[cfg(all(test, loom))]
    pub(super) fn set_ahead(&self, span: Span) {
        self.with_arena(0, |arena| arena.ahead = span);
    }

    /// Checks the arenas against the large blocks and the slabs. Returns the released extents, and the mapped bytes.
    #[cfg(any(test, fuzzing))]
    pub(super) fn scan(&self, large: &[Span], slabs: &[Span]) -> (Vec<Span>, usize) {
        let scan = |index| self.with_arena(index, |arena| arena.scan(index, large, slabs));
        let mapped = self.zones().map(|id| self.with_zone(id, |zone| zone.mapped())).sum();
        ((0..self.arena_count()).flat_map(scan).collect(), mapped)
    }
}
