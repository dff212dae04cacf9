//! What all threads share of one size class: its slabs, and a store through which they trade batches.

use crate::heap::map::MAP;
use crate::heap::pages::{Placed, Purpose, chunks};
use crate::heap::{Heap, bad_free};
use crate::metrics::ClassStats;
use crate::os::{Span, Table};
use crate::space::classes::Class;
use crate::space::{Arena, BadFree, GRANULE, Id, Linked, List, Shape, Slab, State};

const STORE_BYTES: usize = 256 << 10;
const STORE_BLOCKS: usize = if cfg!(all(test, loom)) { 2 } else { 4096 };

const PARTIAL: usize = 0;
const TOUCHED: usize = 1;

pub(in crate::heap) struct Central {
    pub(super) slabs: Arena<Slab>,
    /// This generation's slabs that have a free block and are not in flight. The fullest tend to be in front.
    pub(super) partial: List<PARTIAL>,
    /// Slabs that may have vacant pages that are still resident.
    pub(super) touched: List<TOUCHED>,
    /// Blocks that are free, but out as far as their slabs know.
    pub(super) store: Table<usize>,
    /// How many blocks at the bottom of the store nobody has needed since the last tick.
    pub(super) unneeded: usize,
    /// Blocks that are out of their slabs.
    out: usize,
    /// Those of them that were in a cache at a fork, and that this child will never use.
    abandoned: usize,
    pub(super) holes: usize,
    generation: u32,
    /// Set when taking blocks has left the pages unsettled.
    pub(super) must_settle: bool,
}

impl Central {
    pub(super) const fn new() -> Self {
        Self {
            slabs: Arena::new(),
            partial: List::EMPTY,
            touched: List::EMPTY,
            store: Table::new(),
            unneeded: 0,
            out: 0,
            abandoned: 0,
            holes: 0,
            generation: 0,
            must_settle: false,
        }
    }

    pub(in crate::heap) fn footprint(&self) -> usize {
        self.slabs.footprint() + self.store.footprint()
    }

    pub(super) fn stranded(&self, class: &Class) -> usize {
        self.slabs.count() * class.slab_bytes - self.holes - (self.out - self.abandoned) * class.size
    }

    pub(in crate::heap) fn stats(&self, class: &Class, in_bins: usize) -> ClassStats {
        let out = self.out - self.abandoned;
        let cached = (in_bins + self.store.len()).min(out);
        ClassStats {
            size: class.size,
            slabs: self.slabs.count(),
            live: (out - cached) * class.size,
            cached: cached * class.size,
            stranded: self.stranded(class),
        }
    }

    /// Leaves every slab so far to empty out, and writes off the store and `in_bins` more blocks.
    pub(super) fn begin_generation(&mut self, in_bins: usize) {
        self.generation += 1;
        self.partial = List::EMPTY;
        self.abandoned = (self.abandoned + in_bins + self.store.len()).min(self.out);
        self.store.truncate(0);
        self.unneeded = 0;
    }

    /// Hands up to `count` stored blocks to `receive`, the newest last, and returns how many.
    pub(super) fn take_from_store(&mut self, count: usize, mut receive: impl FnMut(usize, usize)) -> usize {
        let left = self.store.len().saturating_sub(count);
        self.store[left..].iter().enumerate().for_each(|(index, &block)| receive(index, block));
        let taken = self.store.len() - left;
        self.store.truncate(left);
        self.unneeded = self.unneeded.min(left);
        taken
    }

    /// Stores all the blocks if they fit.
    pub(super) fn put_in_store(&mut self, class: &Class, blocks: impl ExactSizeIterator<Item = usize>) -> bool {
        let len = self.store.len() + blocks.len();
        let fits = len <= STORE_BLOCKS && len * class.size <= STORE_BYTES && self.store.reserve(len);
        if fits {
            self.store.extend(blocks);
        }
        fits
    }

    /// Hands up to `count` blocks to `receive`, and returns how many: none only when memory has run out.
    pub(super) fn take_from_slabs(
        &mut self,
        heap: &Heap,
        class: &Class,
        count: usize,
        mut receive: impl FnMut(usize),
    ) -> usize {
        let (mut taken, mut filled) = (0, 0);
        while taken < count {
            let Some(id) = self.partial.front().or_else(|| self.add_slab(heap, class)) else { break };
            let slab = &mut self.slabs[id];
            let holes = slab.holes;
            taken += slab.take(class, count - taken, &mut receive);
            filled += (holes ^ slab.holes).count_ones() as usize * GRANULE;
            slab.used_at = heap.now();
            if slab.free_blocks == 0 {
                self.partial.remove(&mut self.slabs, id);
            }
        }
        self.out += taken;
        if filled > 0 {
            self.holes -= filled;
            let mut pages = heap.pages.lock();
            pages.fill_holes(filled);
            self.must_settle |= pages.is_unsettled();
        }
        taken
    }

    #[cold]
    fn add_slab(&mut self, heap: &Heap, class: &Class) -> Option<Id> {
        self.slabs.reserve(1).then_some(())?;
        let mut pages = heap.pages.lock();
        let Placed { span, pieces } = pages.place(Shape::new(class.slab_bytes, GRANULE), Purpose::Slab, Span::EMPTY)?;
        let mut slab = Slab::new(class, span.start, self.generation);
        // Fresh small pages become resident only as blocks are taken.
        let fresh = pieces.spans(State::Released).flat_map(|piece| piece.pieces(crate::heap::map::CHUNK));
        slab.holes =
            fresh.filter(|piece| !chunks::is_huge(piece.start)).fold(0, |holes, piece| holes | slab.mask(piece));
        let holes = slab.holes.count_ones() as usize * GRANULE;
        pages.add_holes(holes);
        self.holes += holes;
        self.must_settle |= pages.is_unsettled();
        let id = self.slabs.insert(slab);
        MAP.set(span, class.index as u8, id);
        self.partial.push_front(&mut self.slabs, id);
        self.touched.push_back(&mut self.slabs, id);
        Some(id)
    }

    /// The slab of a block of this class. It may have gone since, if the block was freed twice.
    fn slab_of(&self, class: &Class, block: usize) -> Id {
        if MAP.kind(block) as usize != class.index {
            bad_free(BadFree::AlreadyFree, block);
        }
        MAP.word(block)
    }

    /// Ends the process unless `block` is out of its slab.
    pub(super) fn check(&self, class: &Class, block: usize) {
        if let Err(why) = self.slabs[self.slab_of(class, block)].check(class, block) {
            bad_free(why, block);
        }
    }

    /// Takes back blocks that were last used at `tick`.
    pub(super) fn put_in_slabs(&mut self, heap: &Heap, class: &Class, blocks: impl Iterator<Item = usize>, tick: u32) {
        for block in blocks {
            let id = self.slab_of(class, block);
            let slab = &mut self.slabs[id];
            if let Err(why) = slab.put(class, block) {
                bad_free(why, block);
            }
            self.out -= 1;
            if tick.wrapping_sub(slab.used_at).cast_signed() > 0 {
                slab.used_at = tick;
            }
            let (was_full, is_unused, is_touched) =
                (slab.free_blocks == 1, slab.is_unused(class), slab.link(TOUCHED).is_listed());
            if !is_touched {
                self.touched.push_back(&mut self.slabs, id);
            }
            if was_full && self.belongs_in_partial(id) {
                self.partial.push_front(&mut self.slabs, id);
            }
            if is_unused && !self.slabs[id].in_flight {
                self.remove_slab(heap, class, id);
            }
        }
    }

    pub(super) fn belongs_in_partial(&self, id: Id) -> bool {
        let slab = &self.slabs[id];
        slab.free_blocks > 0 && !slab.in_flight && slab.generation == self.generation
    }

    #[cold]
    pub(super) fn remove_slab(&mut self, heap: &Heap, class: &Class, id: Id) {
        if self.belongs_in_partial(id) {
            self.partial.remove(&mut self.slabs, id);
        }
        if self.slabs[id].link(TOUCHED).is_listed() {
            self.touched.remove(&mut self.slabs, id);
        }
        let slab = &self.slabs[id];
        self.holes -= slab.holes.count_ones() as usize * GRANULE;
        heap.pages.lock().put_slab(slab.span(class), slab.holes, slab.used_at);
        self.slabs.remove(id);
    }
}
