//! The sizes that large blocks are cached in, and the stacks through which caches pass blocks to each other.

use crate::heap::policy::{DEPTH, GLIBC_UNMAPS_ABOVE};
use crate::os::Span;
use crate::space::GRANULE;
use crate::space::classes::MAX_SMALL;

pub(super) const SIZES: usize = 8 * (GLIBC_UNMAPS_ABOVE / MAX_SMALL).ilog2() as usize;
/// The most blocks of one size in the shared stacks.
const SHARED_DEPTH: usize = 4 * DEPTH;

/// One of the sizes that a cache holds.
#[derive(Clone, Copy)]
pub(super) struct CachedSize(pub(super) usize);

impl CachedSize {
    /// The smallest that holds `size` bytes.
    #[inline]
    pub(super) fn of(size: usize) -> Option<Self> {
        (size > MAX_SMALL && size <= GLIBC_UNMAPS_ABOVE).then(|| {
            let doubling = (size - 1).ilog2();
            Self(8 * (doubling - MAX_SMALL.ilog2()) as usize + ((size - 1) >> (doubling - 3)) - 8)
        })
    }

    #[inline]
    pub(super) fn len(self) -> usize {
        ((9 + self.0 % 8) * (MAX_SMALL / 8)) << (self.0 / 8)
    }

    #[inline]
    pub(super) fn entry(self, block: Span) -> usize {
        block.start + (self.len() - block.len()) / GRANULE
    }

    #[inline]
    pub(super) fn block(self, entry: usize) -> Span {
        Span::at(entry - entry % GRANULE, self.len() - entry % GRANULE * GRANULE)
    }
}

/// For each size, the blocks that full caches have passed on for empty ones. They keep their places, so that blocks of
/// which only the head is written keep using the same pages.
pub(in crate::heap) struct SharedStacks {
    bytes: usize,
    lens: [u8; SIZES],
    was_used: [bool; SIZES],
    blocks: [[usize; SHARED_DEPTH]; SIZES],
}

impl SharedStacks {
    pub(in crate::heap) const fn new() -> Self {
        Self { bytes: 0, lens: [0; _], was_used: [false; _], blocks: [[0; _]; _] }
    }

    pub(in crate::heap) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn has_room(&self, size: CachedSize, count: usize) -> bool {
        self.lens[size.0] as usize + count <= SHARED_DEPTH
    }

    /// How many blocks of a size should go: none if it was drawn from since the last call, unless `all` should.
    pub(super) fn unneeded(&mut self, size: CachedSize, all: bool) -> u8 {
        if core::mem::take(&mut self.was_used[size.0]) && !all { 0 } else { self.lens[size.0] }
    }

    pub(super) fn note_used(&mut self, size: CachedSize) {
        self.was_used[size.0] = true;
    }

    pub(super) fn top(&self, size: CachedSize) -> Option<usize> {
        self.blocks[size.0][..self.lens[size.0] as usize].last().copied()
    }

    pub(super) fn pop(&mut self, size: CachedSize) -> Option<usize> {
        self.lens[size.0] = self.lens[size.0].checked_sub(1)?;
        let entry = self.blocks[size.0][self.lens[size.0] as usize];
        self.bytes -= size.block(entry).len();
        Some(entry)
    }

    pub(super) fn push(&mut self, size: CachedSize, entry: usize) {
        self.blocks[size.0][self.lens[size.0] as usize] = entry;
        self.lens[size.0] += 1;
        self.bytes += size.block(entry).len();
    }

    #[cfg(any(test, fuzzing))]
    pub(in crate::heap) fn iter(&self) -> impl Iterator<Item = usize> {
        self.blocks
            .iter()
            .zip(self.lens)
            .flat_map(|(blocks, len)| blocks[..len as usize].iter().map(|entry| entry - entry % GRANULE))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn every_length_gets_the_smallest_size_that_holds_it() {
        let sizes: Vec<_> = (0..SIZES).map(|size| CachedSize(size).len()).collect();
        assert_eq!((sizes[0], sizes[SIZES - 1]), (36 << 10, GLIBC_UNMAPS_ABOVE));
        for len in sizes.iter().flat_map(|&size| [size - 1, size, size + 1]) {
            assert_eq!(CachedSize::of(len).map(CachedSize::len), sizes.iter().copied().find(|&size| size >= len));
        }
    }
}
