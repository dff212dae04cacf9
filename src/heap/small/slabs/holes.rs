//! Choosing the vacant pages of slabs that a few blocks keep alive. A released page of a slab is a *hole*.

use super::{Slabs, bytes_of};
use crate::heap::map::MAP;
use crate::os::{backing, memory};
use crate::space::classes::CLASSES;
use crate::space::{Id, granule_runs};

/// A slab, and the granules of it that are being released.
#[derive(Clone, Copy, Default)]
pub(in crate::heap::small) struct NewHoles {
    id: Id,
    pub(in crate::heap::small) class: u8,
    pub(in crate::heap::small) range: u8,
    pub(in crate::heap::small) start: usize,
    pub(in crate::heap::small) granules: u64,
}

impl Slabs {
    /// Looks at the next touched slab, and sets it aside if it has been unused for `age` ticks and has pages to release.
    /// Unless it `is_thorough`, it breaks no huge page for less than a quarter of a slab.
    pub(in crate::heap::small) fn begin_release(&mut self, now: u32, age: u8, is_thorough: bool) -> Option<NewHoles> {
        let id = self.touched.rotate(&self.records)?;
        let (slab, page) = (&self.records[id], memory::page_size());
        let (class, start) = (&CLASSES[slab.class as usize], slab.start);
        if now.wrapping_sub(slab.used_at) < age.into() || slab.is_releasing {
            return None;
        } else if slab.is_spare {
            self.rows[class.index].room = self.rows[class.index].room.saturating_sub(1);
            self.change(class, |this| this.retire(class, id));
            return None;
        }
        let resident = granule_runs(start, slab.vacant(class, page) & !slab.holes);
        let granules = resident.fold(0u64, |mask, run| mask | slab.mask(run.outer(page)));
        let is_little = bytes_of(granules) < class.slab_bytes / 4 && !is_thorough && backing::is_huge(start);
        self.touched.remove(&mut self.records, id);
        // The kernel takes a file's pages out of memory by itself.
        (granules != 0 && !is_little && !MAP.is_spilled(start)).then_some(())?;
        self.change(class, |this| this.unlist(class, id));
        self.records[id].is_releasing = true;
        Some(NewHoles { id, class: class.index as u8, range: self.records[id].range, start, granules })
    }

    pub(in crate::heap::small) fn finish_release(&mut self, NewHoles { id, class, granules, .. }: NewHoles) {
        let class = &CLASSES[class as usize];
        self.change(class, |this| {
            let slab = &mut this.records[id];
            this.rows[class.index].holes += bytes_of(granules & !slab.holes);
            (slab.holes, slab.is_releasing) = (slab.holes | granules, false);
            // At the back, since its blocks now cost a fault.
            this.relist(class, id, false);
        });
    }
}
