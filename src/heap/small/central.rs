//! What all threads share of one size class: its slabs and its transfer caches.
//!
//! This runs under the class's lock. What needs an arena or a system call is left in [`Pending`], for the thread to do
//! once it has unlocked.

use super::shard::{PARTIAL, SHARDS, Shard, TransferCache};
use crate::heap::bad_free;
use crate::heap::map::MAP;
use crate::metrics::ClassStats;
use crate::os::Span;
use crate::space::classes::Class;
use crate::space::{BadFree, GRANULE, Id, Linked, List, Records, Slab};

pub(super) const TOUCHED: usize = 1;
/// A forked child leaves its parent's slabs alone, since a write there copies a page. Once it has itself freed one in
/// this many of a slab's blocks, reusing them is leaner than growing.
const ADOPT_ONE_IN: usize = 12;

#[derive(Default)]
pub(super) struct Pending {
    /// The bytes of holes that blocks were taken from, which are growth.
    pub(super) filled: usize,
    /// A shard whose transfer cache has no storage yet, plus 1, or 0.
    pub(super) needs_storage: usize,
}

pub(in crate::heap) struct Central {
    pub(super) pending: Pending,
    /// Slabs with no block out, on their way back to their arenas.
    pub(super) emptied: List<PARTIAL>,
    /// Slabs that may have vacant pages that are still resident.
    pub(super) touched: List<TOUCHED>,
    /// Blocks that are out of their slabs.
    out: usize,
    least_out: usize,
    /// Those of them that were in a cache at a fork, and that this child will never use.
    abandoned: usize,
    pub(super) holes: usize,
    /// How many blocks were in bins when they were last counted.
    in_bins: usize,
    generation: u32,
    pub(super) slabs: Records<Slab>,
    pub(super) shards: [Shard; SHARDS],
}

impl Central {
    pub(super) const fn new() -> Self {
        Self {
            pending: Pending { filled: 0, needs_storage: 0 },
            emptied: List::EMPTY,
            touched: List::EMPTY,
            out: 0,
            least_out: 0,
            abandoned: 0,
            holes: 0,
            in_bins: 0,
            generation: 0,
            slabs: Records::new(),
            shards: [const { Shard::new() }; _],
        }
    }

    pub(in crate::heap) fn footprint(&self) -> usize {
        self.slabs.footprint() + self.shards.iter().map(|shard| shard.transfer.footprint()).sum::<usize>()
    }

    fn in_transfer(&self) -> usize {
        self.shards.iter().map(|shard| shard.transfer.blocks().len()).sum()
    }

    pub(super) fn stranded(&self, class: &Class) -> usize {
        self.slabs.count() * class.slab_bytes - self.holes - (self.out - self.abandoned) * class.size
    }

    /// Without a count of the blocks in bins, the last one stands.
    pub(in crate::heap) fn stats(&mut self, class: &Class, in_bins: Option<usize>) -> ClassStats {
        self.in_bins = in_bins.unwrap_or(self.in_bins);
        let out = self.out - self.abandoned;
        let cached = (self.in_bins + self.in_transfer()).min(out);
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

    /// Takes no more blocks from the slabs so far, and writes off the transfer caches and `in_bins` more blocks.
    pub(super) fn begin_generation(&mut self, in_bins: usize) {
        self.generation += 1;
        self.abandoned = (self.abandoned + in_bins + self.in_transfer()).min(self.out);
        for shard in &mut self.shards {
            shard.partial = List::EMPTY;
            shard.transfer.drain(true, |_| ());
        }
    }

    /// Puts back in their slabs the blocks of a transfer cache that nobody needed since the tick before `now`, or `all`.
    pub(super) fn drain_transfer_cache(&mut self, class: &Class, shard: usize, all: bool, now: u32) {
        if self.shards[shard].transfer.blocks().is_empty() {
            return;
        }
        let mut transfer = core::mem::replace(&mut self.shards[shard].transfer, TransferCache::new());
        transfer.drain(all, |blocks| self.put_in_slabs(class, blocks.iter().copied(), now.wrapping_sub(1)));
        self.shards[shard].transfer = transfer;
    }

    /// Offers a batch to the transfer cache of the shard that `block` came from, unless that is `except`.
    pub(super) fn put_in_transfer_cache(
        &mut self,
        class: &Class,
        except: Option<usize>,
        block: usize,
        batch: impl ExactSizeIterator<Item = usize>,
    ) -> bool {
        let shard = self.slabs[self.slab_of(class, block)].shard as usize;
        if except == Some(shard) {
            return false;
        }
        if !self.shards[shard].transfer.has_storage() {
            self.pending.needs_storage = shard + 1;
        }
        self.shards[shard].transfer.put(class, batch)
    }

    /// Hands up to `count` blocks to `receive`, and returns how many. With none, the shard needs a new slab.
    pub(super) fn take_from_slabs(
        &mut self,
        class: &Class,
        shard: usize,
        count: usize,
        now: u32,
        mut receive: impl FnMut(usize),
    ) -> usize {
        let (mut taken, mut filled) = (0, 0);
        while taken < count {
            let Some(id) = self.shards[shard].partial.front().or_else(|| self.adopt_slab(class, shard, now)) else {
                break;
            };
            // A write to a sealed slab would take anonymous memory. A new one is used all the same, to serve its maker.
            if MAP.is_sealed(self.slabs[id].start) && !self.slabs[id].is_unused(class) {
                self.unlist(id);
                self.slabs[id].generation = self.generation.wrapping_sub(1);
                continue;
            }
            let slab = &mut self.slabs[id];
            let holes = slab.holes;
            taken += slab.take(class, count - taken, &mut receive);
            filled += (holes ^ slab.holes).count_ones() as usize * GRANULE;
            slab.used_at = now;
            if slab.free_blocks == 0 {
                self.unlist(id);
            }
        }
        self.out += taken;
        self.holes -= filled;
        self.pending.filled += filled;
        taken
    }

    /// Takes over the oldest slab of another shard, if that shard has more and is not busy filling this one.
    fn adopt_slab(&mut self, class: &Class, shard: usize, now: u32) -> Option<Id> {
        let is_spare = |slab: &Slab| slab.used_at != now || slab.free_blocks as usize >= class.blocks / 2;
        let others = self.shards.iter().filter(|other| other.partial.len() > 1);
        let id = others.filter_map(|other| other.partial.back(&self.slabs)).find(|&id| is_spare(&self.slabs[id]))?;
        self.unlist(id);
        self.slabs[id].shard = shard as u8;
        self.shards[shard].partial.push_front(&mut self.slabs, id);
        Some(id)
    }

    /// Makes `span` the slab that a shard takes from next. There has to be room for its record.
    pub(super) fn add_slab(&mut self, class: &Class, shard: usize, span: Span, holes: u64) {
        let mut slab = Slab::new(class, span.start, self.generation);
        (slab.shard, slab.holes) = (shard as u8, holes);
        self.holes += holes.count_ones() as usize * GRANULE;
        let id = self.slabs.insert(slab);
        MAP.set_slab(span, class.index as u8, id);
        self.shards[shard].partial.push_front(&mut self.slabs, id);
        self.touched.push_back(&mut self.slabs, id);
    }

    /// The slab of a block of this class. It may have gone since, if the block was freed twice.
    #[inline]
    fn slab_of(&self, class: &Class, block: usize) -> Id {
        if MAP.class(block) as usize != class.index {
            bad_free(BadFree::AlreadyFree, block);
        }
        MAP.slab(block / GRANULE * GRANULE)
    }

    /// Ends the process unless `block` is out of its slab.
    pub(super) fn check(&self, class: &Class, block: usize) {
        if let Err(why) = self.slabs[self.slab_of(class, block)].check(class, block) {
            bad_free(why, block);
        }
    }

    /// Takes back blocks that were last used at `tick`.
    pub(super) fn put_in_slabs(&mut self, class: &Class, blocks: impl Iterator<Item = usize>, tick: u32) {
        let mut blocks = blocks.peekable();
        while let Some(&first) = blocks.peek() {
            let id = self.slab_of(class, first);
            let was_listed = self.belongs_in_partial(id);
            let slab = &mut self.slabs[id];
            let free_before = slab.free_blocks;
            if let Err((why, block)) = slab.put_run(class, &mut blocks) {
                bad_free(why, block);
            }
            let count = slab.free_blocks - free_before;
            self.out -= count as usize;
            if tick.wrapping_sub(slab.used_at).cast_signed() > 0 {
                slab.used_at = tick;
            }
            if slab.generation != self.generation {
                slab.frees = count + if slab.freed_in == self.generation { slab.frees } else { 0 };
                slab.freed_in = self.generation;
                if slab.frees as usize * ADOPT_ONE_IN >= class.blocks {
                    slab.generation = self.generation;
                }
            }
            let (is_emptied, is_touched) =
                (slab.is_unused(class) && !slab.is_releasing, slab.link(TOUCHED).is_listed());
            if !is_touched {
                self.touched.push_back(&mut self.slabs, id);
            }
            if !was_listed && self.belongs_in_partial(id) {
                self.shards[self.slabs[id].shard as usize].partial.push_front(&mut self.slabs, id);
            }
            // A shard keeps its last slab until it is old, or a few blocks would make and return one at every turn.
            let is_last =
                || self.belongs_in_partial(id) && self.shards[self.slabs[id].shard as usize].partial.len() == 1;
            if is_emptied && !is_last() {
                self.retire_slab(id);
            }
        }
        self.least_out = self.least_out.min(self.out);
    }

    /// Takes a slab off its shard's list.
    pub(super) fn unlist(&mut self, id: Id) {
        self.shards[self.slabs[id].shard as usize].partial.remove(&mut self.slabs, id);
    }

    #[inline]
    pub(super) fn belongs_in_partial(&self, id: Id) -> bool {
        let slab = &self.slabs[id];
        slab.free_blocks > 0 && !slab.is_releasing && slab.generation == self.generation
    }

    /// Moves a slab with no block out to `emptied`.
    pub(super) fn retire_slab(&mut self, id: Id) {
        if self.belongs_in_partial(id) {
            self.unlist(id);
        }
        if self.slabs[id].link(TOUCHED).is_listed() {
            self.touched.remove(&mut self.slabs, id);
        }
        self.emptied.push_back(&mut self.slabs, id);
    }

    /// Takes an emptied slab out of the class and the page map. Returns its span, its holes and the tick of its last use.
    pub(super) fn pop_emptied(&mut self, class: &Class) -> Option<(Span, u64, u32)> {
        let id = self.emptied.front()?;
        self.emptied.remove(&mut self.slabs, id);
        let Slab { holes, used_at, .. } = self.slabs[id];
        let span = self.slabs[id].span(class);
        self.holes -= holes.count_ones() as usize * GRANULE;
        self.slabs.remove(id);
        MAP.set_slab(span, 0, 0);
        Some((span, holes, used_at))
    }
}
