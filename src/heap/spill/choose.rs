//! Whether a new block or slab goes to RAM or to a file.

use super::Spiller;
use crate::heap::policy::Stage;
use crate::heap::pressure::Promise;
use crate::sync::Relaxed;

pub(in crate::heap) enum Home<'a> {
    /// Other threads and processes count the growth from now on. It is dropped once the heap has committed the pages.
    Ram(#[expect(dead_code)] Option<Promise<'a>>),
    File,
}

impl<'a> Spiller<'a> {
    /// For `bytes` of blocks of `size`, which would need `growth` more bytes of RAM.
    #[inline]
    pub(in crate::heap) fn choose_home(&self, size: usize, bytes: usize, growth: usize) -> Home<'a> {
        if self.spill.is_on() { self.weigh(size, bytes, growth) } else { Home::Ram(None) }
    }

    #[inline(never)]
    fn weigh(&self, size: usize, bytes: usize, growth: usize) -> Home<'a> {
        // Inside `fork` the files are sealed already, and both sides would share a new block.
        if self.spill.space.is_frozen_here() || self.spill.locks_new_memory.load(Relaxed) {
            return Home::Ram(None);
        }
        let (promise, level, used) = self.limit.promise(growth);
        let (has_overflowed, other_files) = (self.spill.has_overflowed.load(Relaxed), self.spill.pager.other_files());
        let stage = Stage::of(&level, [used, growth], other_files, has_overflowed);
        if self.spill.is_learning.load(Relaxed) != (stage > Stage::Far) {
            self.spill.is_learning.store(stage > Stage::Far, Relaxed);
            self.spill.pager.note_other_files(!self.spill.has_files());
        }
        let is_overflowing = stage >= Stage::Selective || (has_overflowed && stage > Stage::Far);
        if is_overflowing != has_overflowed {
            self.spill.has_overflowed.store(is_overflowing, Relaxed);
        }
        let is_rising = stage > Stage::Far && self.spill.space.lock().trends.note_alloc(size, bytes);
        if stage == Stage::Full || (stage == Stage::Selective && is_rising) { Home::File } else { Home::Ram(promise) }
    }

    /// Counts `bytes` of blocks of `size` as freed, from RAM or from a file.
    #[inline]
    pub(in crate::heap) fn note_freed_size(&self, size: usize, bytes: usize) {
        if self.spill.is_learning.load(Relaxed) {
            self.spill.space.lock().trends.note_free(size, bytes);
        }
    }
}
