//! Releasing the vacant pages of slabs that a few blocks keep alive. A released page of a slab is a *hole*.

use super::central::Central;
use crate::heap::Heap;
use crate::heap::arena::ZoneId;
use crate::heap::map::MAP;
use crate::heap::policy::SizeRange;
use crate::os::backing::{self, Outcome};
use crate::os::{Span, memory};
use crate::space::classes::{self, Class};
use crate::space::{GRANULE, Id, granule_runs};
use crate::sync::Relaxed;

/// How many slabs are looked at while the class's lock is held once.
pub(in crate::heap) const SLABS_PER_STEP: usize = 16;
/// Bounds a purge, for slabs that have many free blocks and no vacant page.
const STEPS_PER_PURGE: usize = 64;

/// A slab, and the granules of it that are being released.
#[derive(Clone, Copy, Default)]
struct NewHoles {
    id: Id,
    start: usize,
    granules: u64,
}

impl Central {
    /// Looks at the next touched slab, and sets it aside if it has been unused for `age` ticks and has pages to release.
    fn begin_release(&mut self, class: &Class, now: u32, age: u8, is_thorough: bool) -> Option<NewHoles> {
        let id = self.touched.rotate(&self.slabs)?;
        if now.wrapping_sub(self.slabs[id].used_at) < age.into() || self.slabs[id].is_releasing {
            return None;
        }
        if self.slabs[id].is_unused(class) {
            self.retire_slab(id);
            return None;
        }
        self.touched.remove(&mut self.slabs, id);
        // The kernel takes a file's pages out of memory by itself.
        let slab = Some(&self.slabs[id]).filter(|slab| !MAP.is_spilled(slab.start))?;
        let page = memory::page_size();
        let resident = granule_runs(slab.start, slab.vacant(class, page) & !slab.holes);
        let granules = resident.fold(0u64, |mask, run| mask | slab.mask(run.outer(page)));
        let is_little = (granules.count_ones() as usize) * GRANULE < class.slab_bytes / 4;
        if granules == 0 || (is_little && !is_thorough && backing::is_huge(slab.start)) {
            return None;
        }
        let start = slab.start;
        if self.belongs_in_partial(id) {
            self.unlist(id);
        }
        self.slabs[id].is_releasing = true;
        Some(NewHoles { id, start, granules })
    }

    /// Returns the bytes of the new holes.
    fn finish_release(&mut self, class: &Class, NewHoles { id, granules, .. }: NewHoles) -> usize {
        let slab = &mut self.slabs[id];
        let bytes = (granules & !slab.holes).count_ones() as usize * GRANULE;
        slab.holes |= granules;
        slab.is_releasing = false;
        self.holes += bytes;
        if self.belongs_in_partial(id) {
            // At the back, since its blocks now cost a fault.
            self.shards[self.slabs[id].shard as usize].partial.push_back(&mut self.slabs, id);
        }
        if self.slabs[id].is_unused(class) {
            self.retire_slab(id);
        }
        bytes
    }
}

impl Heap {
    /// How many slabs of a class may have pages to release.
    pub(in crate::heap) fn touched_slabs(&self, class: &Class) -> usize {
        self.classes[class.index].central.lock().touched.len()
    }

    /// Releases the vacant pages of the next few slabs, up to `count`, that have been unused for `age` ticks. Returns their
    /// bytes. Unless it `is_thorough`, it breaks no huge page for less than a quarter of a slab.
    #[inline(never)]
    pub(in crate::heap) fn release_holes(&self, class: &Class, count: usize, age: u8, is_thorough: bool) -> usize {
        let mut slabs = [NewHoles::default(); SLABS_PER_STEP];
        let found = self.with_central(class, |central| {
            let found = (0..count.min(SLABS_PER_STEP))
                .filter_map(|_| central.begin_release(class, self.now(), age, is_thorough));
            slabs.iter_mut().zip(found).map(|(slot, holes)| *slot = holes).count()
        });
        if found == 0 {
            return 0;
        }
        for holes in &mut slabs[..found] {
            let arena = ZoneId::at(holes.start).map_or(0, |zone| zone.arena);
            // The helper is about to bring those pages in.
            let slab = Span::at(holes.start, class.slab_bytes);
            if !self.with_arena(arena, |arena| arena.ahead.overlap(slab).is_empty()) {
                holes.granules = 0;
            }
            // A hole would erase a probe's markers.
            if let range @ Some(_) = SizeRange::of(class.size, false) {
                // SAFETY: the span is empty.
                unsafe { self.end_prediction(arena, range, Span::at(holes.start, 0), |_| ()) };
            }
            for run in granule_runs(holes.start, holes.granules) {
                // SAFETY: rule 1 (one owner). No block that is out touches these pages, and the slab gives out none. The
                // run is too short to be mapped anew, so it cannot be lost.
                if unsafe { self.backing.release(run, |chunk| self.split_later(arena, chunk)) } != Outcome::Released {
                    holes.granules = 0;
                    break;
                }
            }
        }
        self.with_central(class, |central| {
            let bytes = slabs[..found].iter().map(|&holes| central.finish_release(class, holes)).sum();
            self.admission.shrink(bytes);
            bytes
        })
    }

    /// Releases about `wanted` bytes, or none, from slabs while more than `slack` is stranded in them.
    pub(in crate::heap) fn purge_holes(&self, wanted: usize, slack: usize) -> usize {
        let loose = |class: &&Class| self.classes[class.index].loose.load(Relaxed);
        let mut released = 0;
        for _ in 0..STEPS_PER_PURGE {
            let is_needed =
                released < wanted && classes::all().iter().map(|class| loose(&class)).sum::<usize>() > slack;
            let Some(class) = classes::all().iter().max_by_key(loose).filter(|_| is_needed) else { break };
            released += self.release_holes(class, SLABS_PER_STEP, 0, false);
        }
        released
    }
}
