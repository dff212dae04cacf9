//! Shards keep threads that work side by side off each other's cache lines.
//!
//! Blocks of the smallest classes share lines. If two threads drew them from the same slabs, each write by one would
//! take a line from the other. So each thread allocates from the slabs and the transfer cache of its shard, and a freed
//! batch goes to the shard that it came from. Larger classes have one shard.

use crate::os::Mapping;
use crate::space::List;
use crate::space::classes::Class;

pub(in crate::heap) const SHARDS: usize = if cfg!(all(test, loom)) { 2 } else { 8 };
/// From this size up, every block is whole cache lines.
pub(super) const OWN_LINES_FROM: usize = 512;
/// A transfer cache starts with room for this much. Its room doubles each time that it runs empty after it was full, since
/// the blocks that it turned away were then needed again, and halves at each tick that finds blocks unneeded.
const FIRST_BYTES: usize = 128 << 10;
const MAX_DOUBLINGS: u8 = 4;
const MAX_BLOCKS: usize = if cfg!(all(test, loom)) { 2 } else { 32 << 10 };

pub(super) const PARTIAL: usize = 0;

/// The shard of `class` for a thread or a processor with the number `number`.
pub(super) fn shard_of(class: &Class, number: usize) -> usize {
    if class.size < OWN_LINES_FROM { number % SHARDS } else { 0 }
}

pub(super) struct Shard {
    /// The slabs that blocks may be taken from. The fullest tend to be in front.
    pub(super) partial: List<PARTIAL>,
    pub(super) transfer: TransferCache,
}

impl Shard {
    pub(super) const fn new() -> Self {
        Self { partial: List::EMPTY, transfer: TransferCache::new() }
    }
}

/// A bounded stack of free blocks, through which full bins pass batches to empty ones. For their slabs they are out.
pub(super) struct TransferCache {
    len: usize,
    longest: usize,
    /// How many blocks at the bottom nobody has needed since the last drain.
    unneeded: usize,
    doublings: u8,
    was_full: bool,
    /// Mapped outside the lock, once it has been found missing.
    storage: Option<Mapping>,
}

impl TransferCache {
    pub(super) const fn new() -> Self {
        Self { len: 0, longest: 0, unneeded: 0, doublings: 0, was_full: false, storage: None }
    }

    fn capacity(class: &Class, doublings: u8) -> usize {
        ((FIRST_BYTES << doublings) / class.size).min(MAX_BLOCKS)
    }

    pub(super) fn storage_bytes(class: &Class) -> usize {
        Self::capacity(class, MAX_DOUBLINGS) * size_of::<usize>()
    }

    pub(super) fn has_storage(&self) -> bool {
        self.storage.is_some()
    }

    /// Hands the mapping back if another thread was first.
    #[must_use]
    pub(super) fn add_storage(&mut self, mapping: Mapping) -> Option<Mapping> {
        if self.has_storage() { Some(mapping) } else { self.storage.replace(mapping) }
    }

    pub(super) fn footprint(&self) -> usize {
        (self.longest * size_of::<usize>()).next_multiple_of(crate::space::GRANULE)
    }

    pub(super) fn blocks(&self) -> &[usize] {
        self.storage.as_ref().map_or(&[], |storage| &storage.words()[..self.len])
    }

    /// Hands up to `count` of the newest blocks to `receive`, and returns how many.
    pub(super) fn take(&mut self, count: usize, receive: impl FnOnce(&[usize])) -> usize {
        let count = count.min(self.len);
        receive(&self.blocks()[self.len - count..]);
        self.len -= count;
        self.unneeded = self.unneeded.min(self.len);
        if count == 0 && core::mem::take(&mut self.was_full) {
            self.doublings = (self.doublings + 1).min(MAX_DOUBLINGS);
        }
        count
    }

    /// Stores all the blocks if they fit.
    pub(super) fn put(&mut self, class: &Class, blocks: impl ExactSizeIterator<Item = usize>) -> bool {
        let len = self.len + blocks.len();
        let fits = len <= Self::capacity(class, self.doublings);
        self.was_full |= !fits;
        let Some(storage) = self.storage.as_mut().filter(|_| fits) else { return false };
        storage.words_mut()[self.len..len].iter_mut().zip(blocks).for_each(|(slot, block)| *slot = block);
        (self.len, self.longest) = (len, self.longest.max(len));
        true
    }

    /// Hands to `receive` the blocks that nobody needed since the last call, or `all` of them.
    pub(super) fn drain(&mut self, all: bool, receive: impl FnOnce(&[usize])) {
        let count = if all { self.len } else { self.unneeded };
        self.doublings = self.doublings.saturating_sub((count > 0).into());
        receive(&self.blocks()[..count]);
        self.storage.iter_mut().for_each(|storage| storage.words_mut().copy_within(count..self.len, 0));
        self.len -= count;
        self.unneeded = self.len;
    }
}
