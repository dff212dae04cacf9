//! Releasing the vacant pages of slabs that a few blocks keep alive.

use super::central::Central;
use crate::heap::Heap;
use crate::heap::pages::chunks;
use crate::heap::reclaim::Gate;
use crate::os::{Span, memory};
use crate::space::classes::{self, Class};
use crate::space::{GRANULE, Id, granule_runs};
use crate::sync::Relaxed;

/// How many slabs are looked at while the class's lock is held once.
const BATCH: usize = 16;

/// A slab in flight, and the granules that are being released.
#[derive(Clone, Copy, Default)]
struct Punch {
    id: Id,
    start: usize,
    granules: u64,
}

#[derive(Clone, Copy)]
struct Rule {
    /// The ticks for which a slab has to have been unused.
    age: u8,
    /// Whether to break a huge page for less than a quarter of a slab.
    is_thorough: bool,
}

impl Central {
    /// Looks at the next touched slab, and puts it in flight if it has pages to release.
    fn next_punch(&mut self, class: &Class, now: u32, rule: Rule) -> Option<Punch> {
        let id = self.touched.rotate(&self.slabs)?;
        if now.wrapping_sub(self.slabs[id].used_at) < rule.age.into() {
            return None;
        }
        self.touched.remove(&mut self.slabs, id);
        let slab = &self.slabs[id];
        let page = memory::page_size();
        let resident = granule_runs(slab.start, slab.vacant(class, page) & !slab.holes);
        let granules = resident.fold(0u64, |mask, run| mask | slab.mask(run.outer(page)));
        let is_little = (granules.count_ones() as usize) * GRANULE < class.slab_bytes / 4;
        if granules == 0 || (is_little && !rule.is_thorough && chunks::is_huge(slab.start)) {
            return None;
        }
        let start = slab.start;
        if self.belongs_in_partial(id) {
            self.unlist(id);
        }
        self.slabs[id].in_flight = true;
        Some(Punch { id, start, granules })
    }

    /// Returns the bytes of the new holes.
    fn land(&mut self, heap: &Heap, class: &Class, Punch { id, granules, .. }: Punch) -> usize {
        let slab = &mut self.slabs[id];
        let bytes = (granules & !slab.holes).count_ones() as usize * GRANULE;
        slab.holes |= granules;
        slab.in_flight = false;
        self.holes += bytes;
        heap.pages.lock().add_holes(bytes);
        if self.belongs_in_partial(id) {
            // At the back, since its blocks now cost a fault.
            self.lanes[self.slabs[id].lane as usize].partial.push_back(&mut self.slabs, id);
        }
        if self.slabs[id].is_unused(class) {
            self.remove_slab(heap, class, id);
        }
        bytes
    }
}

impl Heap {
    /// Releases the vacant pages of up to `count` slabs, and returns their bytes.
    fn punch(&self, _: &Gate<'_>, class: &Class, count: usize, rule: Rule) -> usize {
        let mut punches = [Punch::default(); BATCH];
        let found = self.with_central(class, |central| {
            let found = (0..count.min(BATCH)).filter_map(|_| central.next_punch(class, self.now(), rule));
            punches.iter_mut().zip(found).map(|(slot, punch)| *slot = punch).count()
        });
        let punches = &mut punches[..found];
        if punches.is_empty() {
            return 0;
        }
        let mut pages = self.pages.lock();
        punches.iter().for_each(|punch| pages.before_hole(Span::at(punch.start, class.slab_bytes)));
        drop(pages);
        for punch in punches.iter_mut() {
            // SAFETY: rule 1 (one owner). No block that is out touches these pages, and the slab gives out none.
            if !granule_runs(punch.start, punch.granules).all(|run| unsafe { memory::release(run) }) {
                punch.granules = 0;
            }
        }
        self.with_central(class, |central| punches.iter().map(|&punch| central.land(self, class, punch)).sum())
    }

    /// Releases the vacant pages of the slabs that have been unused for `age` ticks.
    pub(in crate::heap) fn release_holes(&self, class: &Class, age: u8) -> usize {
        let rule = Rule { age, is_thorough: age == 0 };
        let count = self.classes[class.index].central.lock().touched.len();
        (0..count).step_by(BATCH).map(|done| self.punch(&self.flight.lock(), class, count - done, rule)).sum()
    }

    /// Releases about `wanted` bytes, or none, from slabs while more than `slack` is stranded in them.
    pub(in crate::heap) fn trade_holes(&self, gate: &Gate<'_>, wanted: usize, slack: usize) -> usize {
        let loose = |class: &&Class| self.classes[class.index].loose.load(Relaxed);
        let mut released = 0;
        // Bounded, for slabs that have many free blocks and no vacant page.
        for _ in 0..64 {
            let is_needed =
                released < wanted && classes::all().iter().map(|class| loose(&class)).sum::<usize>() > slack;
            let Some(class) = classes::all().iter().max_by_key(loose).filter(|_| is_needed) else { break };
            released += self.punch(gate, class, BATCH, Rule { age: 0, is_thorough: false });
        }
        released
    }
}
