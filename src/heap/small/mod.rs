//! Small blocks: the slow paths between a thread's cache and the classes that all threads share.

mod cache;
mod caches;
mod central;
mod holes;
mod lane;
mod medium;
#[cfg(any(test, fuzzing))]
mod scan;

pub(super) use cache::Cache;
pub(super) use caches::Caches;

use super::pages::Followup;
use super::{Heap, bad_free};
use crate::space::BadFree;
use crate::space::classes::Class;
use crate::sync::{AtomicUsize, Lock, Relaxed, const_fn, plain};
use cache::Bin;
use central::Central;
use lane::LANES;

/// How many of a bin's newest blocks a slow `free` compares with its own.
const RECENT: usize = 16;

pub(super) struct SharedClass {
    pub(super) central: Lock<Central>,
    /// The stranded bytes, or 0 if none can be released. A trade reads it without the lock.
    loose: plain::AtomicUsize,
}

impl SharedClass {
    const_fn! {
        pub(super) fn new() -> Self {
            Self { central: Lock::new(Central::new()), loose: plain::AtomicUsize::new(0) }
        }
    }
}

fn addresses(slots: &[AtomicUsize]) -> impl ExactSizeIterator<Item = usize> + DoubleEndedIterator {
    slots.iter().map(|slot| slot.load(Relaxed))
}

fn fill(slots: &[AtomicUsize], blocks: impl Iterator<Item = usize>) {
    slots.iter().zip(blocks).for_each(|(slot, block)| slot.store(block, Relaxed));
}

impl Heap {
    #[inline]
    fn with_central<T>(&self, class: &Class, work: impl FnOnce(&mut Central) -> T) -> T {
        let shared = &self.classes[class.index];
        let mut central = shared.central.lock();
        let result = work(&mut central);
        let loose = if central.touched.len() == 0 { 0 } else { central.stranded(class) };
        if shared.loose.load(Relaxed) != loose {
            shared.loose.store(loose, Relaxed);
        }
        result
    }

    pub(super) fn alloc_small(&self, cache: Option<&Cache>, class: &Class) -> Option<usize> {
        // The callers' fast paths know the small classes only.
        if let Some(block) = cache.and_then(|cache| cache.pop(class.index as u8)) {
            return Some(block);
        }
        let (block, followup) = self.with_central(class, |central| {
            let mut block = None;
            match cache {
                Some(cache) => block = self.refill(central, class, cache.bin(class)),
                None => _ = central.take_from_slabs(self, class, 0, 1, |taken| block = Some(taken)),
            }
            (block, core::mem::replace(&mut central.followup, Followup::NONE))
        });
        self.follow_up(followup);
        block
    }

    /// Fills an empty bin half way, and pops a block.
    fn refill(&self, central: &mut Central, class: &Class, bin: Bin<'_>) -> Option<usize> {
        bin.open();
        let (room, mut len) = (bin.room(), bin.blocks().len());
        if len == 0 {
            bin.note_miss();
            let batch = (bin.capacity() / 2).max(1);
            len = central.lanes[bin.lane()].store.take(batch, |blocks| fill(room, blocks.iter().copied()));
            if len == 0 {
                // Downwards, so that blocks are popped in the order of their addresses.
                let mut slots = room[..batch].iter().rev();
                len = central.take_from_slabs(self, class, bin.lane(), batch, |block| {
                    _ = slots.next().map(|slot| slot.store(block, Relaxed))
                });
                if len < batch {
                    fill(room, addresses(&room[batch - len..batch]));
                }
            }
        }
        let top = len.checked_sub(1)?;
        bin.set_len(top);
        Some(room[top].load(Relaxed))
    }

    pub(super) fn free_small(&self, cache: Option<&Cache>, class: &Class, block: usize) {
        if cache.is_some_and(|cache| cache.push(class.index as u8, block)) {
            return;
        }
        self.with_central(class, |central| {
            central.check(class, block);
            if !cache.is_some_and(|cache| self.flush_and_push(central, class, cache.bin(class), block)) {
                central.put_in_slabs(self, class, [block].into_iter(), self.now());
            }
        });
    }

    /// Empties a full bin half way, and pushes `block`. False for a bin that holds nothing at all.
    fn flush_and_push(&self, central: &mut Central, class: &Class, bin: Bin<'_>, block: usize) -> bool {
        bin.open();
        let blocks = bin.blocks();
        if addresses(blocks).rev().take(RECENT).any(|held| held == block) {
            bad_free(BadFree::AlreadyFree, block);
        }
        let mut len = blocks.len();
        if len >= bin.capacity() {
            bin.note_miss();
        }
        if len >= bin.capacity() {
            len = bin.capacity() / 2;
            let batch = &blocks[len..];
            // Only busy bins use the store, so that a quiet class holds nothing back.
            if !(bin.has_earned() && central.home_store(class, block).put(class, addresses(batch))) {
                central.put_in_slabs(self, class, addresses(batch), self.now());
            }
        }
        let has_room = bin.capacity() > 0;
        if has_room {
            bin.room()[len].store(block, Relaxed);
        }
        bin.set_len(len + usize::from(has_room));
        has_room
    }

    /// Puts back in their slabs the stored blocks that nobody needed since the last call, or `all` of them.
    pub(super) fn drain_store(&self, class: &Class, all: bool) {
        self.with_central(class, |central| {
            (0..LANES).for_each(|lane| central.drain_store(self, class, lane, all));
        });
    }
}
