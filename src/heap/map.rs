//! The page map: what the heap knows about each granule, kept apart from the blocks.
//!
//! An entry is written under the `pages` lock. The owner of a block may read its entries without the lock, since
//! they do not change while it is out.

use crate::os::Span;
use crate::os::memory::{self, HUGE_PAGE};
use crate::space::classes::ROWS;
use crate::space::{GRANULE, Id, Tags};
use crate::sync::plain::{AtomicPtr, AtomicU8, AtomicU32};
use crate::sync::{Acquire, Relaxed, Release};

/// Addresses are mapped, and given huge pages, in aligned units of this size.
pub(super) const CHUNK: usize = HUGE_PAGE;
/// The kind of a large block's first granule. A slab's granules have its class's index, and all others 0.
pub(super) const LARGE: u8 = ROWS as u8;
/// The kernel maps nothing above this unless asked to.
pub(super) const ADDRESS_LIMIT: usize = 1 << if cfg!(target_arch = "x86_64") { 47 } else { 48 };
pub(super) const BYTES_PER_GRANULE: usize = size_of::<Leaf>() / GRANULES;

const LEAF_SPAN: usize = 1 << 30;
const GRANULES: usize = LEAF_SPAN / GRANULE;

/// Valid when zeroed, and never unmapped.
#[repr(C)]
struct Leaf {
    kinds: [AtomicU8; GRANULES],
    /// Idle granules: the tick at which they were freed. A large block's first: the count of forks when it was made.
    stamps: [AtomicU8; GRANULES],
    /// A slab's granules: its id. A large block's first: its length in granules. A free extent's edges: its tag.
    words: [AtomicU32; GRANULES],
    chunks: [AtomicU32; LEAF_SPAN / CHUNK],
}

pub(super) struct PageMap {
    leaves: [AtomicPtr<Leaf>; ADDRESS_LIMIT / LEAF_SPAN],
}

pub(super) static MAP: PageMap = PageMap { leaves: [const { AtomicPtr::new(core::ptr::null_mut()) }; _] };

fn granule(address: usize) -> usize {
    address % LEAF_SPAN / GRANULE
}

impl PageMap {
    #[inline(always)]
    fn leaf(&self, address: usize) -> Option<&'static Leaf> {
        // SAFETY: an entry is null or a leaf, and leaves are never unmapped.
        unsafe { self.leaves.get(address / LEAF_SPAN)?.load(Acquire).as_ref() }
    }

    /// Makes the leaves for `span`. Entries of other addresses read as 0 and ignore writes.
    #[must_use]
    pub(super) fn cover(&self, span: Span) -> bool {
        span.pieces(LEAF_SPAN).all(|piece| self.leaf(piece.start).is_some() || self.add_leaf(piece.start).is_some())
    }

    fn add_leaf(&self, address: usize) -> Option<()> {
        let entry = self.leaves.get(address / LEAF_SPAN)?;
        let leaf = memory::map_small_pages(size_of::<Leaf>())?;
        if entry.compare_exchange(core::ptr::null_mut(), leaf.as_ptr(), Release, Acquire).is_err() {
            // SAFETY: the mapping was never published.
            unsafe { memory::unmap(leaf) };
        }
        Some(())
    }

    /// Calls `visit` with each leaf under `span` and the range of its granules.
    fn each_leaf(&self, span: Span, mut visit: impl FnMut(&Leaf, core::ops::Range<usize>)) {
        for piece in span.pieces(LEAF_SPAN) {
            if let Some(leaf) = self.leaf(piece.start) {
                visit(leaf, granule(piece.start)..granule(piece.start) + piece.len() / GRANULE);
            }
        }
    }

    #[inline(always)]
    pub(super) fn kind(&self, address: usize) -> u8 {
        self.leaf(address).map_or(0, |leaf| leaf.kinds[granule(address)].load(Relaxed))
    }

    #[inline]
    pub(super) fn word(&self, address: usize) -> u32 {
        self.leaf(address).map_or(0, |leaf| leaf.words[granule(address)].load(Relaxed))
    }

    pub(super) fn stamp(&self, address: usize) -> u8 {
        self.leaf(address).map_or(0, |leaf| leaf.stamps[granule(address)].load(Relaxed))
    }

    pub(super) fn chunk(&self, address: usize) -> u32 {
        self.leaf(address).map_or(0, |leaf| leaf.chunks[address % LEAF_SPAN / CHUNK].load(Relaxed))
    }

    pub(super) fn set(&self, span: Span, kind: u8, word: u32) {
        self.each_leaf(span, |leaf, granules| {
            leaf.kinds[granules.clone()].iter().for_each(|entry| entry.store(kind, Relaxed));
            leaf.words[granules].iter().for_each(|entry| entry.store(word, Relaxed));
        });
    }

    pub(super) fn set_stamps(&self, span: Span, stamp: u8) {
        self.each_leaf(span, |leaf, granules| {
            leaf.stamps[granules].iter().for_each(|entry| entry.store(stamp, Relaxed))
        });
    }

    pub(super) fn set_chunk(&self, address: usize, state: u32) {
        if let Some(leaf) = self.leaf(address) {
            leaf.chunks[address % LEAF_SPAN / CHUNK].store(state, Relaxed);
        }
    }

    /// Gives back the pages of the map that describe only `span`, which holds no block and no extent.
    pub(super) fn forget(&self, span: Span) {
        fn release<T>(entries: &[T]) {
            let pages = Span::at(entries.as_ptr().addr(), size_of_val(entries)).inner(memory::page_size());
            // SAFETY: the entries are atomics, for which zero is valid, and nobody needs their values.
            unsafe { memory::release(pages) };
        }
        self.each_leaf(span, |leaf, granules| {
            release(&leaf.kinds[granules.clone()]);
            release(&leaf.stamps[granules.clone()]);
            release(&leaf.words[granules]);
        });
    }
}

/// The map's words, as the tags of free extents.
pub(super) struct MapTags;

impl Tags for MapTags {
    fn get(&self, address: usize) -> Id {
        MAP.word(address)
    }

    fn set(&mut self, address: usize, id: Id) {
        if let Some(leaf) = MAP.leaf(address) {
            leaf.words[granule(address)].store(id, Relaxed);
        }
    }
}
