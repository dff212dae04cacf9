//! Small blocks: the slow paths between a thread's bins and the classes that all threads share.

mod bins;
mod central;
mod draining;
mod holes;
#[cfg(any(test, fuzzing))]
mod scan;
mod shard;

pub(super) use bins::Bins;
pub(super) use draining::Fenced;
pub(super) use holes::SLABS_PER_STEP;
pub(super) use shard::SHARDS;

use super::arena::{Purpose, Request};
use super::map::MAP;
use super::pages::Growth;
use super::policy::{AGE, Expect, SizeRange};
use super::spill::Home;
use super::{Heap, OwnCache, bad_free};
use crate::os::{Mapping, Span, schedule};
use crate::space::classes::Class;
use crate::space::{BadFree, GRANULE, Shape};
use crate::sync::{AtomicUsize, Lock, Relaxed, const_fn, plain};
use bins::Bin;
use central::{Central, Pending};
use shard::{OWN_LINES_FROM, TransferCache, shard_of};

/// How many of a bin's newest blocks a slow `free` compares with its own.
const RECENT: usize = 16;

pub(super) struct SharedClass {
    pub(super) central: Lock<Central>,
    /// The stranded bytes, or 0 if none can be released. A purge reads it without the lock.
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
    /// Runs `work` under the class's lock, and then what it has left pending. Also returns the bytes of filled holes.
    #[inline]
    fn with_central_growing<T>(&self, class: &Class, work: impl FnOnce(&mut Central) -> T) -> (T, usize) {
        let shared = &self.classes[class.index];
        let mut central = shared.central.lock();
        let result = work(&mut central);
        let loose = if central.touched.len() == 0 { 0 } else { central.stranded(class) };
        if shared.loose.load(Relaxed) != loose {
            shared.loose.store(loose, Relaxed);
        }
        let (Pending { filled, needs_storage }, has_emptied) =
            (core::mem::take(&mut central.pending), central.emptied.len() > 0);
        if filled > 0 {
            self.admission.grow(filled);
        }
        drop(central);
        if has_emptied {
            self.free_emptied_slabs(class);
        }
        if needs_storage > 0 {
            self.add_transfer_storage(class, needs_storage - 1);
        }
        (result, filled)
    }

    #[inline]
    fn with_central<T>(&self, class: &Class, work: impl FnOnce(&mut Central) -> T) -> T {
        self.with_central_growing(class, work).0
    }

    #[inline(never)]
    fn free_emptied_slabs(&self, class: &Class) {
        loop {
            let mut central = self.classes[class.index].central.lock();
            let Some((span, holes, used_at)) = central.pop_emptied(class) else { return };
            let is_last = central.emptied.len() == 0;
            drop(central);
            let age = self.now().wrapping_sub(used_at).cast_signed().clamp(0, AGE.into()) as u8;
            // SAFETY: the slab was emptied, and has just left its class.
            unsafe { self.give_back_slab(class, span, holes, age) };
            if is_last {
                return;
            }
        }
    }

    /// # Safety
    /// As for [`Self::free_slab`].
    unsafe fn give_back_slab(&self, class: &Class, span: Span, holes: u64, age: u8) {
        self.note_freed_size(class.size, span.len());
        // SAFETY: the caller's promise.
        unsafe {
            if MAP.is_spilled(span.start) {
                self.free_spilled(span, true, &|_| ())
            } else {
                self.free_slab(class, span, holes, age)
            }
        }
    }

    #[cold]
    fn add_transfer_storage(&self, class: &Class, shard: usize) {
        if let Some(storage) = Mapping::new(TransferCache::storage_bytes(class)) {
            let unused = self.classes[class.index].central.lock().shards[shard].transfer.add_storage(storage);
            drop(unused);
        }
    }

    pub(super) fn alloc_small(&self, cache: Option<OwnCache>, class: &Class) -> Option<usize> {
        let bin = cache.map(|cache| cache.bins().bin(class));
        let mut should_grow = bin.is_some_and(|bin| bin.note_miss(|| self.clock.now_ns()));
        // Threads that run side by side are on different processors.
        let shard = bin.map_or_else(|| shard_of(class, schedule::cpu()), Bin::shard);
        let mut take = |central: &mut Central| match bin {
            Some(bin) => self.refill(central, class, bin, core::mem::take(&mut should_grow)),
            None => {
                let mut block = None;
                central.take_from_slabs(class, shard, 1, self.now(), |taken| block = Some(taken));
                block
            }
        };
        match self.with_central_growing(class, &mut take) {
            (None, _) => self.alloc_from_new_slab(cache, class, shard, &mut take),
            (block, 0) => block,
            (block, bytes) => {
                self.admit(&Growth::of(bytes));
                block
            }
        }
    }

    #[inline(never)]
    pub(super) fn alloc_from_new_slab(
        &self,
        cache: Option<OwnCache>,
        class: &Class,
        shard: usize,
        take: &mut dyn FnMut(&mut Central) -> Option<usize>,
    ) -> Option<usize> {
        let shape = Shape::new(class.slab_bytes, GRANULE);
        if let Home::File = self.choose_home(class.size, shape.len, shape.len)
            && let Some((span, _)) = self.place_spilled(shape, false, &|_, _| ())
        {
            let mut growth = Growth::NONE;
            let block = self.list_slab(class, shard, span, 0, &mut growth, take);
            self.finish_growth(&growth);
            return block;
        }
        // Blocks of up to a page are packed densely whatever the program does.
        let request = Request::new(shape, Purpose::Slab, Expect::Filled);
        let request = Request { size: class.size, range: SizeRange::of(class.size, false), ..request };
        let mut placed = self.place(cache, &request)?;
        if placed.is_probe {
            // A hole has to read as zero, so those under the markers are filled, even if their block is never taken.
            let filled = placed.holes & !(u64::MAX << class.size.div_ceil(GRANULE));
            let bytes = filled.count_ones() as usize * GRANULE;
            self.admission.grow(bytes);
            (placed.holes, placed.growth.bytes) = (placed.holes ^ filled, placed.growth.bytes + bytes);
            // SAFETY: the slab is not listed yet.
            unsafe { self.start_probe(&placed, &request) };
        }
        let block = self.list_slab(class, shard, placed.span, placed.holes, &mut placed.growth, take);
        if block.is_some() {
            self.finish_growth(&placed.growth);
        }
        block
    }

    /// Adds a new slab to its class, and takes a block. Holes that this fills are added to `growth`.
    fn list_slab(
        &self,
        class: &Class,
        shard: usize,
        span: Span,
        holes: u64,
        growth: &mut Growth,
        take: &mut dyn FnMut(&mut Central) -> Option<usize>,
    ) -> Option<usize> {
        loop {
            let (added, filled) = self.with_central_growing(class, |central| {
                if central.slabs.room() == 0 {
                    return Err(central.slabs.table().next_segment_bytes());
                }
                central.add_slab(class, shard, span, holes);
                Ok(take(central))
            });
            growth.bytes += filled;
            match added.map_err(Mapping::new) {
                Ok(block) => break block,
                Err(Some(segment)) => {
                    drop(self.with_central(class, |central| central.slabs.table().add_segment(segment)))
                }
                Err(None) => {
                    self.admission.grow(holes.count_ones() as usize * GRANULE);
                    // SAFETY: the slab was never listed.
                    unsafe { self.give_back_slab(class, span, 0, 0) };
                    break None;
                }
            }
        }
    }

    /// Fills an empty bin part way, and pops a block.
    fn refill(&self, central: &mut Central, class: &Class, bin: Bin<'_>, should_grow: bool) -> Option<usize> {
        if should_grow {
            bin.grow();
        }
        bin.open();
        let (room, mut len) = (bin.room(), bin.blocks().len());
        if len == 0 {
            let (batch, shard) = (bin.batch(), bin.shard());
            if room.is_empty() {
                let mut block = None;
                if central.shards[shard].transfer.take(1, |blocks| block = blocks.first().copied()) == 0 {
                    central.take_from_slabs(class, shard, 1, self.now(), |taken| block = Some(taken));
                }
                return block;
            }
            len = central.shards[shard].transfer.take(batch, |blocks| fill(room, blocks.iter().copied()));
            if len == 0 {
                // Downwards, so that blocks are popped in the order of their addresses.
                let mut slots = room[..batch].iter().rev();
                len = central.take_from_slabs(class, shard, batch, self.now(), |block| {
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

    /// # Safety
    /// `block` is a block of `class` that the caller gives up.
    pub(super) unsafe fn free_small(&self, cache: Option<OwnCache>, class: &Class, block: usize) {
        // SAFETY: the caller's promise.
        if cache.is_some_and(|cache| unsafe { cache.push(class.index as u8, block) }) {
            return;
        }
        let bin = cache.map(|cache| cache.bins().bin(class));
        let should_grow = bin.is_some_and(|bin| bin.note_miss(|| self.clock.now_ns()));
        self.with_central(class, |central| {
            if !bin.is_some_and(|bin| self.flush_and_push(central, class, bin, block, should_grow)) {
                central.put_in_slabs(class, [block].into_iter(), self.now());
            }
        });
    }

    /// Empties a full bin half way, and pushes `block`. False for a bin that holds nothing at all.
    fn flush_and_push(
        &self,
        central: &mut Central,
        class: &Class,
        bin: Bin<'_>,
        block: usize,
        should_grow: bool,
    ) -> bool {
        central.check(class, block);
        if should_grow {
            bin.grow();
        }
        bin.open();
        let blocks = bin.blocks();
        if addresses(blocks).rev().take(RECENT).any(|held| held == block) {
            bad_free(BadFree::AlreadyFree, block);
        }
        let (mut len, capacity) = (blocks.len(), bin.capacity());
        if len >= capacity {
            len = capacity / 2;
            let batch = &blocks[len..];
            let except = (class.size < OWN_LINES_FROM && self.keeps_address_order.load(Relaxed)).then(|| bin.shard());
            // Only busy bins use the transfer cache, so that a quiet class holds nothing back.
            if !(bin.has_grown() && central.put_in_transfer_cache(class, except, block, addresses(batch))) {
                central.put_in_slabs(class, addresses(batch), self.now());
            }
        }
        if capacity > 0 {
            bin.room()[len].store(block, Relaxed);
        }
        bin.set_len(len + usize::from(capacity > 0));
        capacity > 0
    }
}
