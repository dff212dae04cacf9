//! What all threads share of one size class: its slabs, and the stores through which they trade batches.

use super::lane::{LANES, Lane, Store};
use crate::heap::map::{CHUNK, MAP};
use crate::heap::pages::{Followup, Placed, Purpose};
use crate::heap::{Heap, bad_free};
use crate::metrics::ClassStats;
use crate::os::Span;
use crate::space::classes::Class;
use crate::space::{Arena, BadFree, GRANULE, Id, Linked, List, Shape, Slab, State};

const TOUCHED: usize = 1;

pub(in crate::heap) struct Central {
    pub(super) slabs: Arena<Slab>,
    pub(super) lanes: [Lane; LANES],
    /// Slabs that may have vacant pages that are still resident.
    pub(super) touched: List<TOUCHED>,
    /// Blocks that are out of their slabs.
    out: usize,
    least_out: usize,
    /// Those of them that were in a cache at a fork, and that this child will never use.
    abandoned: usize,
    pub(super) holes: usize,
    generation: u32,
    /// Set while blocks are taken, and handed to the taker before the lock is left.
    pub(super) followup: Followup,
}

impl Central {
    pub(super) const fn new() -> Self {
        Self {
            slabs: Arena::new(),
            lanes: [const { Lane::new() }; _],
            touched: List::EMPTY,
            out: 0,
            least_out: 0,
            abandoned: 0,
            holes: 0,
            generation: 0,
            followup: Followup::NONE,
        }
    }

    pub(in crate::heap) fn footprint(&self) -> usize {
        self.slabs.footprint() + self.lanes.iter().map(|lane| lane.store.blocks.footprint()).sum::<usize>()
    }

    fn stored(&self) -> usize {
        self.lanes.iter().map(|lane| lane.store.blocks.len()).sum()
    }

    pub(super) fn stranded(&self, class: &Class) -> usize {
        self.slabs.count() * class.slab_bytes - self.holes - (self.out - self.abandoned) * class.size
    }

    pub(in crate::heap) fn stats(&self, class: &Class, in_bins: usize) -> ClassStats {
        let out = self.out - self.abandoned;
        let cached = (in_bins + self.stored()).min(out);
        ClassStats {
            size: class.size,
            slabs: self.slabs.count(),
            live: (out - cached) * class.size,
            cached: cached * class.size,
            stranded: self.stranded(class),
        }
    }

    /// How many bytes below their present value the blocks that are out have been since the last call.
    pub(in crate::heap) fn take_dip(&mut self, class: &Class) -> usize {
        (self.out - core::mem::replace(&mut self.least_out, self.out)) * class.size
    }

    /// Leaves every slab so far to empty out, and writes off the stores and `in_bins` more blocks.
    pub(super) fn begin_generation(&mut self, in_bins: usize) {
        self.generation += 1;
        self.abandoned = (self.abandoned + in_bins + self.stored()).min(self.out);
        for lane in &mut self.lanes {
            lane.partial = List::EMPTY;
            lane.store.drain(true, |_| ());
        }
    }

    /// Puts back in their slabs the blocks of a lane's store that nobody needed lately, or `all` of them.
    pub(super) fn drain_store(&mut self, heap: &Heap, class: &Class, lane: usize, all: bool) {
        if self.lanes[lane].store.blocks.is_empty() {
            return;
        }
        let mut store = core::mem::replace(&mut self.lanes[lane].store, Store::new());
        store.drain(all, |blocks| self.put_in_slabs(heap, class, blocks.iter().copied(), heap.now().wrapping_sub(1)));
        self.lanes[lane].store = store;
    }

    /// The store of the lane that `block` came from.
    pub(super) fn home_store(&mut self, class: &Class, block: usize) -> &mut Store {
        let lane = self.slabs[self.slab_of(class, block)].lane;
        &mut self.lanes[lane as usize].store
    }

    /// Hands up to `count` blocks to `receive`, and returns how many: none only when memory has run out.
    pub(super) fn take_from_slabs(
        &mut self,
        heap: &Heap,
        class: &Class,
        lane: usize,
        count: usize,
        mut receive: impl FnMut(usize),
    ) -> usize {
        let (mut taken, mut filled) = (0, 0);
        while taken < count {
            let own = self.lanes[lane].partial.front();
            let Some(id) =
                own.or_else(|| self.adopt_slab(heap, class, lane)).or_else(|| self.add_slab(heap, class, lane))
            else {
                break;
            };
            let slab = &mut self.slabs[id];
            let holes = slab.holes;
            taken += slab.take(class, count - taken, &mut receive);
            filled += (holes ^ slab.holes).count_ones() as usize * GRANULE;
            slab.used_at = heap.now();
            if slab.free_blocks == 0 {
                self.unlist(id);
            }
        }
        self.out += taken;
        if filled > 0 {
            self.holes -= filled;
            let mut pages = heap.pages.lock();
            pages.fill_holes(filled);
            self.followup = pages.followup(self.followup);
        }
        taken
    }

    /// Takes over the oldest slab of another lane, if that lane has more and is not busy filling this one.
    fn adopt_slab(&mut self, heap: &Heap, class: &Class, lane: usize) -> Option<Id> {
        let is_spare = |slab: &Slab| slab.used_at != heap.now() || slab.free_blocks as usize >= class.blocks / 2;
        let others = self.lanes.iter().filter(|other| other.partial.len() > 1);
        let id = others.filter_map(|other| other.partial.back(&self.slabs)).find(|&id| is_spare(&self.slabs[id]))?;
        self.unlist(id);
        self.slabs[id].lane = lane as u8;
        self.lanes[lane].partial.push_front(&mut self.slabs, id);
        Some(id)
    }

    #[cold]
    fn add_slab(&mut self, heap: &Heap, class: &Class, lane: usize) -> Option<Id> {
        self.slabs.reserve(1).then_some(())?;
        let mut pages = heap.pages.lock();
        let purpose = if class.blocks == 1 { Purpose::Medium } else { Purpose::Slab };
        let Placed { span, pieces } = pages.place(Shape::new(class.slab_bytes, GRANULE), purpose, Span::EMPTY)?;
        let mut slab = Slab::new(class, span.start, self.generation);
        slab.lane = lane as u8;
        // Fresh small pages become resident only as blocks are taken.
        let fresh = pieces.spans(State::Released).flat_map(|piece| piece.pieces(CHUNK));
        slab.holes =
            fresh.filter(|piece| !pages.is_backed(piece.start)).fold(0, |holes, piece| holes | slab.mask(piece));
        let holes = slab.holes.count_ones() as usize * GRANULE;
        pages.add_holes(holes);
        self.holes += holes;
        self.followup = pages.followup(self.followup);
        let id = self.slabs.insert(slab);
        MAP.set(span, class.index as u8, id);
        self.lanes[lane].partial.push_front(&mut self.slabs, id);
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
                self.lanes[self.slabs[id].lane as usize].partial.push_front(&mut self.slabs, id);
            }
            if is_unused && !self.slabs[id].in_flight {
                self.remove_slab(heap, class, id);
            }
        }
        self.least_out = self.least_out.min(self.out);
    }

    /// Takes a slab off its lane's list.
    pub(super) fn unlist(&mut self, id: Id) {
        self.lanes[self.slabs[id].lane as usize].partial.remove(&mut self.slabs, id);
    }

    pub(super) fn belongs_in_partial(&self, id: Id) -> bool {
        let slab = &self.slabs[id];
        slab.free_blocks > 0 && !slab.in_flight && slab.generation == self.generation
    }

    #[cold]
    pub(super) fn remove_slab(&mut self, heap: &Heap, class: &Class, id: Id) {
        if self.belongs_in_partial(id) {
            self.unlist(id);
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
