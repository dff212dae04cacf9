//! Lanes keep threads that work side by side off each other's cache lines.
//!
//! Blocks of the smallest classes share lines. If two threads drew them from the same slabs, each write by one would
//! take a line from the other. So each thread allocates from the slabs and the store of its lane, and a freed batch
//! goes to the store of the lane that it came from. Larger classes have one lane.

use crate::os::Table;
use crate::space::List;
use crate::space::classes::Class;

pub(super) const LANES: usize = if cfg!(all(test, loom)) { 2 } else { 8 };
/// From this size up, every block is whole cache lines.
const OWN_LINES_FROM: usize = 512;
const STORE_BYTES: usize = 128 << 10;
const STORE_BLOCKS: usize = if cfg!(all(test, loom)) { 2 } else { 4096 };

pub(super) const PARTIAL: usize = 0;

/// The lane of `class` for a thread whose own is `lane`.
pub(super) fn lane_of(class: &Class, lane: u8) -> usize {
    if class.size < OWN_LINES_FROM { lane as usize % LANES } else { 0 }
}

pub(super) struct Lane {
    /// This generation's slabs that have a free block and are not in flight. The fullest tend to be in front.
    pub(super) partial: List<PARTIAL>,
    pub(super) store: Store,
}

impl Lane {
    pub(super) const fn new() -> Self {
        Self { partial: List::EMPTY, store: Store::new() }
    }
}

/// A bounded stack of blocks that are free, but out as far as their slabs know.
pub(super) struct Store {
    pub(super) blocks: Table<usize>,
    /// How many blocks at the bottom nobody has needed since the last drain.
    unneeded: usize,
}

impl Store {
    pub(super) const fn new() -> Self {
        Self { blocks: Table::new(), unneeded: 0 }
    }

    /// Hands up to `count` of the newest blocks to `receive`, and returns how many.
    pub(super) fn take(&mut self, count: usize, receive: impl FnOnce(&[usize])) -> usize {
        let count = count.min(self.blocks.len());
        let left = self.blocks.len() - count;
        receive(&self.blocks[left..]);
        self.blocks.truncate(left);
        self.unneeded = self.unneeded.min(left);
        count
    }

    /// Stores all the blocks if they fit.
    pub(super) fn put(&mut self, class: &Class, blocks: impl ExactSizeIterator<Item = usize>) -> bool {
        let len = self.blocks.len() + blocks.len();
        let fits = len <= STORE_BLOCKS && len * class.size <= STORE_BYTES && self.blocks.reserve(len);
        if fits {
            self.blocks.extend(blocks);
        }
        fits
    }

    /// Hands to `receive` the blocks that nobody needed since the last call, or `all` of them.
    pub(super) fn drain(&mut self, all: bool, receive: impl FnOnce(&[usize])) {
        let count = if all { self.blocks.len() } else { self.unneeded };
        receive(&self.blocks[..count]);
        self.blocks.copy_within(count.., 0);
        self.unneeded = self.blocks.len() - count;
        self.blocks.truncate(self.unneeded);
    }
}
