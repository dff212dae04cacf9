//! Blocks that other threads have freed, in the batches in which they came. A thread that produces what another one frees
//! gets them back with two short copies, and neither thread touches a slab's record.

use super::Slabs;
use crate::heap::map::MAP;
use crate::heap::policy::small::{BATCH, INBOX_BATCHES, INBOX_BYTES};
use crate::space::GRANULE;
use crate::space::classes::{CLASSES, Class};
use crate::sync::{AtomicUsize, Relaxed};

/// Valid when zeroed. The lowest free place is used first, so only a thread that receives much touches many pages.
pub(super) struct Inbox {
    bytes: usize,
    /// For each place, its class or 0, and how many blocks it holds.
    classes: [u8; INBOX_BATCHES],
    lens: [u8; INBOX_BATCHES],
    batches: [[usize; BATCH]; INBOX_BATCHES],
}

impl Inbox {
    #[cfg(any(test, fuzzing))]
    pub(super) fn blocks(&self) -> impl Iterator<Item = &usize> {
        self.batches.iter().zip(self.lens).flat_map(|(batch, len)| &batch[..len.into()])
    }
}

/// Whether all of `blocks` lie in the slabs of one class and owner.
pub(in crate::heap::small) fn have_one_owner((class, owner): (&Class, u16), blocks: &[usize]) -> bool {
    let mut granule = 0;
    blocks.iter().all(|&block| {
        core::mem::replace(&mut granule, block / GRANULE) == granule
            || (usize::from(MAP.class(block)), MAP.slab_owner(block)) == (class.index, owner)
    })
}

impl Slabs {
    fn set_batch_len(&mut self, class: &Class, place: usize, len: usize) {
        let old = usize::from(core::mem::replace(&mut self.inbox.lens[place], len as u8));
        self.inbox.classes[place] = if len == 0 { 0 } else { class.index as u8 };
        self.inbox.bytes = self.inbox.bytes + len * class.size - old * class.size;
        self.rows[class.index].in_inbox = self.rows[class.index].in_inbox + len - old;
    }

    /// Keeps a batch of its own blocks for its thread, and returns whether there was room.
    #[inline]
    pub(in crate::heap::small) fn receive(&mut self, class: &Class, blocks: &[usize]) -> bool {
        let has_room = self.has_thread && self.inbox.bytes + blocks.len() * class.size <= INBOX_BYTES;
        let Some(place) = self.inbox.classes.iter().position(|&held| held == 0).filter(|_| has_room) else {
            return false;
        };
        self.inbox.batches[place][..blocks.len()].copy_from_slice(blocks);
        self.change(class, |this| this.set_batch_len(class, place, blocks.len()));
        true
    }

    /// As [`Self::take`], within its change of the row, which has blocks in the inbox.
    #[inline]
    pub(super) fn take_from_inbox(&mut self, class: &Class, slots: &[AtomicUsize]) -> usize {
        let Some(place) = self.inbox.classes.iter().position(|&held| usize::from(held) == class.index) else {
            return 0;
        };
        let blocks = &self.inbox.batches[place][..self.inbox.lens[place].into()];
        let count =
            slots.iter().rev().zip(blocks.iter().rev()).map(|(slot, &block)| slot.store(block, Relaxed)).count();
        self.set_batch_len(class, place, blocks.len() - count);
        count
    }

    /// Puts every block of the inbox in its slab.
    pub(in crate::heap::small) fn empty_inbox(&mut self, tick: u32) {
        for place in 0..INBOX_BATCHES {
            let (class, len) = (&CLASSES[usize::from(self.inbox.classes[place])], self.inbox.lens[place]);
            for index in (0..len.into()).rev() {
                let block = self.inbox.batches[place][index];
                self.change(class, |this| this.set_batch_len(class, place, index));
                self.put((class, MAP.slab_owner(block)), &mut [block], tick);
            }
        }
    }
}
