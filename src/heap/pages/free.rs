//! Returning the span of a large block or a slab to its arena.

use super::probe;
use crate::heap::arena::{Arena, ZoneId};
use crate::heap::policy::{HELPER_FROM, SizeRange};
use crate::heap::{Heap, Reclaimer};
use crate::os::Span;
use crate::space::classes::Class;
use crate::space::{GRANULE, State, granule_runs};

impl Heap {
    /// Ends the prediction for `block`, and runs `work` on its arena. A probe is looked at first, with no lock held.
    ///
    /// # Safety
    /// Rule 1 (one owner): the block is the caller's.
    #[inline]
    pub(in crate::heap) unsafe fn end_prediction<T>(
        &self,
        index: u8,
        range: Option<SizeRange>,
        block: Span,
        mut work: impl FnMut(&mut Arena) -> T,
    ) -> T {
        let attempt = self.with_arena(index, |arena| {
            match range.and_then(|range| Some((range, arena.predictor.note_freed(range, block.start, block.len())?))) {
                Some(probe) => Err(probe),
                None => Ok(work(arena)),
            }
        });
        attempt.unwrap_or_else(|(range, probe)| {
            // SAFETY: the caller's promise.
            let fill = unsafe { probe::inspect(probe.block, probe.fresh_places, range, block) };
            self.with_arena(index, |arena| {
                arena.predictor.judge(range, probe, fill);
                work(arena)
            })
        })
    }

    /// Follows a free of `len` bytes, after which its arena has `idle` bytes.
    #[inline]
    pub(in crate::heap) fn after_free(&self, index: u8, len: usize, idle: usize) {
        if idle > HELPER_FROM && self.reclaimer() == Reclaimer::Nobody {
            self.limit_idle_pages(index, len);
        }
        if idle > self.pressure.max_idle() {
            self.measure_if_stale();
            self.shed_idle_pages();
        }
    }

    /// Takes back a slab that was last used `age` ticks ago.
    ///
    /// # Safety
    /// Rule 1 (one owner): the slab has left its class and the page map, and none of its blocks is out.
    pub(in crate::heap) unsafe fn free_slab(&self, class: &Class, span: Span, holes: u64, age: u8) {
        let Some(ZoneId { arena: index, kind }) = ZoneId::at(span.start) else { return };
        if holes != 0 {
            self.add_records(ZoneId { arena: index, kind });
        }
        let range = SizeRange::of(class.size, false);
        let put_back = |arena: &mut Arena| {
            let zone = arena.zone(kind);
            zone.spans_out -= 1;
            zone.used -= span.len();
            // Its runs of holes may need more records than there are. They then count as resident.
            let holes = if holes == 0 || zone.has_records() {
                holes
            } else {
                self.admission.grow(holes.count_ones() as usize * GRANULE);
                0
            };
            granule_runs(span.start, holes).for_each(|run| zone.put(run, State::Released));
            let resident = !holes & !u64::MAX.unbounded_shl((span.len() / GRANULE) as u32);
            granule_runs(span.start, resident).for_each(|run| arena.put_idle(kind, run, age));
            arena.note_freed(kind, range, resident.count_ones() as usize * GRANULE, class.size);
            arena.idle()
        };
        // SAFETY: the caller's promise.
        let idle = unsafe { self.end_prediction(index, range, span, put_back) };
        self.after_free(index, span.len(), idle);
    }
}
