//! The page map: what the heap knows about each address, kept apart from the blocks.
//!
//! An entry is written by the owner of the span that it describes: under its arena's lock for a free extent, and by the
//! thread that holds it for a block or a slab.

use crate::os::backing::CHUNK;
use crate::os::spill::Traits;
use crate::os::{Mapping, Span, memory};
use crate::space::{GRANULE, Id, Stamp, Tags};
use crate::sync::Relaxed;
use crate::sync::plain::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Published};
use core::ops::Range;

/// The kernel maps nothing above this unless asked to.
pub(super) const ADDRESS_LIMIT: usize = 1 << if cfg!(target_arch = "x86_64") { 47 } else { 48 };
pub(super) const BYTES_PER_GRANULE: usize = size_of::<Edge>() + 1;
/// Set in the word at the start of a large block, beside its length in granules. No id has it.
const IS_LARGE: u32 = 1 << 31;
pub(super) const MAX_LARGE: usize = (IS_LARGE as usize - 1) * GRANULE;
/// The owner of a chunk that the heap has unmapped, and that may be someone else's by now.
pub(super) const FORMER: u8 = u8::MAX;
/// The owners of the chunks of spill files, before and after a `fork`. All zones have lower numbers.
pub(super) const SPILLED: u8 = FORMER - 1;
pub(super) const SEALED: u8 = FORMER - 2;

const LEAF_SPAN: usize = 1 << 30;
const GRANULES: usize = LEAF_SPAN / GRANULE;
/// Where each level of edges starts. Level 0 is for any granule, and each next one for multiples of 16 times as much.
const LEVELS: [usize; 4] = {
    let (top, upper, lower) = (GRANULES >> 12, GRANULES >> 8, GRANULES >> 4);
    [top + upper + lower, top + upper, top, 0]
};

/// What starts and what ends at the boundary between two granules.
#[repr(C)]
struct Edge {
    /// A large block's length, a free extent's id, or the id of the slab that the next granule is in.
    start: AtomicU32,
    /// A large block's notes, a free extent's id, or the owner of the slab that the last granule is in.
    end: AtomicU32,
}

/// Valid when zeroed, and never unmapped. Only the pages that are written take memory. That is why a boundary has its
/// edge on the coarsest level that it is aligned to: the entries of very large blocks then lie close together.
#[repr(C)]
struct Leaf {
    /// For each granule of a slab, the index of its size class.
    classes: [AtomicU8; GRANULES],
    /// For each chunk, the zone that has mapped it, or 0.
    owners: [AtomicU8; LEAF_SPAN / CHUNK],
    /// For each chunk, the last tick at which pages in it were freed.
    freed_at: [AtomicU8; LEAF_SPAN / CHUNK],
    edges: [Edge; LEVELS[0] + GRANULES],
    /// A bit for each granule whose protection or advice the program has changed.
    changed: [AtomicU64; GRANULES / 64],
    /// For each sealed chunk, the fork that sealed it, and the last fork before a free in it.
    forks: [[AtomicU32; 2]; LEAF_SPAN / CHUNK],
    /// For each spilled chunk, whether any of its granules has had traits, and those for each granule.
    has_traits: [AtomicBool; LEAF_SPAN / CHUNK],
    traits: [AtomicU8; GRANULES],
}

#[repr(C)]
pub(super) struct PageMap {
    has_changes: AtomicBool,
    leaves: [Published<Leaf>; ADDRESS_LIMIT / LEAF_SPAN],
}

pub(super) static MAP: PageMap =
    PageMap { has_changes: AtomicBool::new(false), leaves: [const { Published::new() }; _] };

/// Where the map keeps what tells blocks apart, for the command to read it from outside. Offsets are in bytes.
pub struct MapLayout {
    pub address_limit: usize,
    pub granule: usize,
    pub chunk: usize,
    pub leaf_span: usize,
    /// In the map.
    pub leaves: usize,
    /// In a leaf.
    pub classes: usize,
    pub owners: usize,
    pub former_owner: u8,
    pub is_large: u32,
}

/// A change to it changes [`COUNTERS`](crate::watch::COUNTERS).
pub const MAP_LAYOUT: MapLayout = MapLayout {
    address_limit: ADDRESS_LIMIT,
    granule: GRANULE,
    chunk: CHUNK,
    leaf_span: LEAF_SPAN,
    leaves: core::mem::offset_of!(PageMap, leaves),
    classes: core::mem::offset_of!(Leaf, classes),
    owners: core::mem::offset_of!(Leaf, owners),
    former_owner: FORMER,
    is_large: IS_LARGE,
};

impl MapLayout {
    /// Where a leaf has the word for the start of one of its granules.
    pub fn edge_offset(&self, granule: usize) -> usize {
        core::mem::offset_of!(Leaf, edges) + size_of::<Edge>() * edge_index(granule)
    }
}

#[inline(always)]
fn edge_index(granule: usize) -> usize {
    let level = (granule | 1 << 12).trailing_zeros() as usize / 4;
    LEVELS[level] + (granule >> (4 * level))
}

fn granule(address: usize) -> usize {
    address % LEAF_SPAN / GRANULE
}

fn chunk(address: usize) -> usize {
    address % LEAF_SPAN / CHUNK
}

impl PageMap {
    #[inline(always)]
    fn leaf(&self, address: usize) -> Option<&'static Leaf> {
        // SAFETY: an entry is null or a leaf, and leaves are never unmapped.
        unsafe { self.leaves.get(address / LEAF_SPAN)?.get().as_ref() }
    }

    #[inline(always)]
    fn edge(&self, address: usize) -> Option<&'static Edge> {
        self.leaf(address)?.edges.get(edge_index(granule(address)))
    }

    /// Makes the leaves for `span` and its end. Entries of other addresses read as 0 and ignore writes.
    pub(super) fn cover(&self, span: Span) -> Option<()> {
        for piece in Span::at(span.start, span.len() + 1).pieces(LEAF_SPAN).filter(|at| self.leaf(at.start).is_none()) {
            let (entry, leaf) = (self.leaves.get(piece.start / LEAF_SPAN)?, Mapping::new(size_of::<Leaf>())?);
            if entry.replace(core::ptr::null_mut(), leaf.span().as_ptr()) {
                leaf.leak();
            }
        }
        Some(())
    }

    /// Calls `visit` with each leaf under `span`, and the range of the units there that the span touches.
    #[inline]
    fn each_leaf(&self, span: Span, unit: usize, mut visit: impl FnMut(&Leaf, Range<usize>)) {
        for piece in span.pieces(LEAF_SPAN) {
            if let Some(leaf) = self.leaf(piece.start) {
                visit(leaf, piece.start % LEAF_SPAN / unit..(piece.end - 1) % LEAF_SPAN / unit + 1);
            }
        }
    }

    /// The index of the size class whose slab holds `address`, or 0.
    #[inline(always)]
    pub(super) fn class(&self, address: usize) -> u8 {
        self.class_if_mapped(address).unwrap_or(0)
    }

    /// The same, but `None` far from the heap.
    #[inline(always)]
    pub(super) fn class_if_mapped(&self, address: usize) -> Option<u8> {
        let Some(leaf) = self.leaf(address) else {
            crate::space::cold_path();
            return None;
        };
        Some(leaf.classes[granule(address)].load(Relaxed))
    }

    /// The id of the slab that holds `address`, among those of its owner.
    #[inline]
    pub(super) fn slab(&self, address: usize) -> Id {
        MapTags.get(address / GRANULE * GRANULE)
    }

    #[inline]
    pub(super) fn slab_owner(&self, address: usize) -> u16 {
        MapTags.get_end(address / GRANULE * GRANULE + GRANULE) as u16
    }

    /// Class 0 takes a slab out of the map.
    pub(super) fn set_slab(&self, span: Span, class: u8, owner: u16, id: Id) {
        self.each_leaf(span, GRANULE, |leaf, range| leaf.classes[range].iter().for_each(|at| at.store(class, Relaxed)));
        for granule in span.pieces(GRANULE).filter(|_| class != 0) {
            MapTags.set(granule.start, id);
            MapTags.set_end(granule.end, owner.into());
        }
    }

    /// The large block that starts at `address`.
    #[inline]
    pub(super) fn large(&self, address: usize) -> Option<Span> {
        let granules = MapTags.get(address).checked_sub(IS_LARGE).filter(|_| address.is_multiple_of(GRANULE))?;
        Some(Span::at(address, granules as usize * GRANULE))
    }

    /// `end` is where the block's span ends, with any padding.
    #[inline]
    pub(super) fn set_large(&self, block: Span, end: usize, notes: [u8; 2]) {
        MapTags.set(block.start, IS_LARGE | (block.len() / GRANULE) as u32);
        MapTags.set_end(end, u16::from_ne_bytes(notes).into());
    }

    #[inline]
    pub(super) fn notes(&self, end: usize) -> [u8; 2] {
        (MapTags.get_end(end) as u16).to_ne_bytes()
    }

    #[inline]
    pub(super) fn clear_large(&self, address: usize) {
        MapTags.set(address, 0);
    }

    #[inline]
    pub(super) fn owner(&self, address: usize) -> u8 {
        self.leaf(address).map_or(0, |leaf| leaf.owners[chunk(address)].load(Relaxed))
    }

    #[inline]
    pub(super) fn is_spilled(&self, address: usize) -> bool {
        matches!(self.owner(address), SPILLED | SEALED)
    }

    #[inline]
    pub(super) fn is_sealed(&self, address: usize) -> bool {
        self.owner(address) == SEALED
    }

    pub(super) fn set_owner(&self, chunks: Span, owner: u8) {
        self.each_leaf(chunks, CHUNK, |leaf, range| leaf.owners[range].iter().for_each(|at| at.store(owner, Relaxed)));
    }

    /// The tick at which pages were last freed in the chunk at `address`.
    pub(super) fn freed_at(&self, address: usize) -> Stamp {
        Stamp(self.leaf(address).map_or(0, |leaf| leaf.freed_at[chunk(address)].load(Relaxed)))
    }

    /// Notes that the pages of `span` were last used `age` ticks ago.
    #[inline]
    pub(super) fn note_freed(&self, span: Span, now: u32, age: u8) {
        self.each_leaf(span, CHUNK, |leaf, range| {
            let older = leaf.freed_at[range].iter().filter(|at| Stamp(at.load(Relaxed)).age(now) > age);
            older.for_each(|at| at.store(Stamp::of(now.wrapping_sub(age.into())).0, Relaxed));
        });
    }

    pub(super) fn forks(&self, address: usize) -> [u32; 2] {
        self.leaf(address).map_or([0; 2], |leaf| leaf.forks[chunk(address)].each_ref().map(|fork| fork.load(Relaxed)))
    }

    /// Sets the first of those, or with `is_free` the second.
    pub(super) fn note_fork(&self, span: Span, is_free: bool, fork: u32) {
        let note = |forks: &[AtomicU32; 2]| forks[usize::from(is_free)].store(fork, Relaxed);
        self.each_leaf(span, CHUNK, |leaf, range| leaf.forks[range].iter().for_each(note));
    }

    /// `None` if no granule of its chunk has any.
    #[inline]
    pub(super) fn traits(&self, address: usize) -> Option<Traits> {
        let leaf = self.leaf(address).filter(|leaf| leaf.has_traits[chunk(address)].load(Relaxed))?;
        Some(Traits(leaf.traits[granule(address)].load(Relaxed)))
    }

    pub(super) fn set_traits(&self, span: Span, Traits(bits): Traits) {
        self.each_leaf(span, CHUNK, |leaf, range| leaf.has_traits[range].iter().for_each(|at| at.store(true, Relaxed)));
        self.each_leaf(span, GRANULE, |leaf, range| leaf.traits[range].iter().for_each(|at| at.store(bits, Relaxed)));
    }

    fn each_changed_word(&self, span: Span, mut visit: impl FnMut(&AtomicU64, u64)) {
        self.each_leaf(span, GRANULE, |leaf, range| {
            for word in range.start / 64..range.end.div_ceil(64) {
                let (low, high) = (range.start.saturating_sub(word * 64), range.end - word * 64);
                visit(&leaf.changed[word], u64::MAX << low & !u64::MAX.unbounded_shl(high.min(64) as u32));
            }
        });
    }

    /// Whether any block has ever been marked as changed.
    #[inline]
    pub(super) fn has_changes(&self) -> bool {
        self.has_changes.load(Relaxed)
    }

    pub(super) fn mark_changed(&self, span: Span) {
        self.has_changes.store(true, Relaxed);
        self.each_changed_word(span, |word, bits| _ = word.fetch_or(bits, Relaxed));
    }

    /// Whether any of `span` was marked as changed. It is not afterwards.
    #[inline]
    pub(super) fn take_changed(&self, span: Span) -> bool {
        let mut is_changed = false;
        if self.has_changes() {
            self.each_changed_word(span, |word, bits| {
                if word.load(Relaxed) & bits != 0 {
                    word.fetch_and(!bits, Relaxed);
                    is_changed = true;
                }
            });
        }
        is_changed
    }

    /// Gives back the pages of the map that describe only the inside of `chunks`.
    ///
    /// # Safety
    /// The caller owns the chunks, and they hold no block, slab or listed extent.
    pub(super) unsafe fn forget(&self, chunks: Span) {
        fn pages<T>(entries: &[T]) -> Span {
            Span::at(entries.as_ptr().addr(), size_of_val(entries)).inner(memory::page_size())
        }
        self.each_leaf(chunks, GRANULE, |leaf, range| {
            // The edges of chunks are on a coarser level.
            for span in [pages(&leaf.classes[range.clone()]), pages(&leaf.edges[LEVELS[0]..][range])] {
                // SAFETY: the entries are atomics, for which zero is valid, and nobody needs their values.
                unsafe { memory::release(span) };
            }
        });
    }
}

/// The map's edges, as the tags of free extents.
pub(super) struct MapTags;

impl Tags for MapTags {
    #[inline]
    fn get(&self, address: usize) -> Id {
        MAP.edge(address).map_or(0, |edge| edge.start.load(Relaxed))
    }

    #[inline]
    fn set(&mut self, address: usize, id: Id) {
        MAP.edge(address).inspect(|edge| edge.start.store(id, Relaxed));
    }

    #[inline]
    fn get_end(&self, end: usize) -> Id {
        MAP.edge(end).map_or(0, |edge| edge.end.load(Relaxed))
    }

    #[inline]
    fn set_end(&mut self, end: usize, id: Id) {
        MAP.edge(end).inspect(|edge| edge.end.store(id, Relaxed));
    }
}
