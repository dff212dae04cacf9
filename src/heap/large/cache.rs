//! Caches of large blocks, for threads that turn them over very fast.
//!
//! A large block that is cut to size wastes nothing, but takes its arena's lock twice. That is the right cost for one
//! that is filled and passed on, and far too high for a scratch buffer. So a thread that frees and allocates such blocks
//! every few microseconds gets a cache, and only then are its new blocks rounded, to eight sizes for each doubling.
//! It keeps unrounded ones too, so that a block which replaces one of its length takes its place.
//!
//! Rule 1 (slots): a slot is 0 or a free block's *entry*: its address plus the granules that it lacks of its size. Only the owning thread makes one nonzero, and whoever swaps a block out
//! owns it. So another thread can empty the cache with no lock and no fence.

use super::Large;
use super::stacks::{CachedSize, SIZES};
use crate::heap::map::MAP;
use crate::heap::misuse::bad_free;
use crate::heap::pages::ZoneKind;
use crate::heap::policy::{ChurnMeter, DEPTH};
use crate::os::Span;
use crate::settings;
use crate::space::{BadFree, GRANULE};
use crate::sync::plain::{AtomicBool, AtomicU8, AtomicU32};
use crate::sync::{self, Acquire, AtomicUsize, Relaxed, Release};
use core::cell::Cell;

/// The state of one size in one cache.
#[derive(Default)]
struct Stack {
    /// How many blocks it served since the last tick.
    hits: AtomicU32,
    /// The resident pages that one block is taken to have.
    pages: Cell<u16>,
    /// The owner's count, which another thread's draining does not lower.
    len: Cell<u8>,
    /// It grows by one at each miss, within the budget. A tick sets it to 0 if the size is out of use.
    capacity: AtomicU8,
}

/// The cells are for the thread that has its [`OwnLargeCache`]. Valid when zeroed.
#[repr(C)]
pub(in crate::heap) struct LargeCache {
    is_open: AtomicBool,
    /// Whether it is one of the few that may hold blocks. The others pass each block on to the shared stacks.
    holds_blocks: AtomicBool,
    /// A bit for each size that may have a block in its slots.
    used: [sync::plain::AtomicU64; 2],
    meter: Cell<ChurnMeter>,
    stacks: [Stack; SIZES],
    slots: [[AtomicUsize; DEPTH]; SIZES],
}

/// A cache in the hands of its own thread.
#[derive(Clone, Copy)]
pub(in crate::heap) struct OwnLargeCache<'a>(&'a LargeCache);

impl LargeCache {
    /// # Safety
    /// It points to zeroed memory that nobody else uses yet.
    pub(in crate::heap) unsafe fn init(cache: *mut Self) {
        // SAFETY: the caller's promise. The other fields are integers and flags, which are valid when zeroed.
        unsafe { sync::adopt_zeroed((&raw mut (*cache).slots).cast(), SIZES * DEPTH, AtomicUsize::default) };
    }

    pub(in crate::heap) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    fn used_sizes(&self) -> impl Iterator<Item = CachedSize> + use<> {
        let used = [0, 1].map(|word| self.used[word].load(Relaxed));
        (0..if used == [0; 2] { 0 } else { SIZES })
            .filter(move |size| used[size / 64] >> (size % 64) & 1 == 1)
            .map(CachedSize)
    }

    pub(in crate::heap) fn blocks(&self) -> impl Iterator<Item = Span> {
        let entries = |size: CachedSize| self.slots[size.0].iter().map(move |slot| (size, slot.load(Relaxed)));
        self.used_sizes().flat_map(entries).filter(|&(_, entry)| entry != 0).map(|(size, entry)| size.block(entry))
    }
}

impl<'a> OwnLargeCache<'a> {
    /// # Safety
    /// The caller owns the cache, or its owner has ended.
    #[inline(always)]
    pub(in crate::heap) unsafe fn new(cache: &'a LargeCache) -> Self {
        Self(cache)
    }

    /// The size that a request is rounded to, if the thread has a cache for it.
    #[inline]
    pub(super) fn cached_size(self, size: usize, align: usize) -> Option<CachedSize> {
        (self.0.is_open.load(Relaxed) && align <= GRANULE).then(|| CachedSize::of(size))?
    }

    #[inline]
    fn pop_slot(self, size: CachedSize) -> Option<usize> {
        let (stack, slots) = (&self.0.stacks[size.0], &self.0.slots[size.0]);
        loop {
            stack.len.set(stack.len.get().checked_sub(1)?);
            match slots[stack.len.get() as usize].swap(0, Acquire) {
                0 => {}
                block => return Some(block),
            }
        }
    }

    /// A large block, if the cache is open and has one.
    #[inline(always)]
    pub(in crate::heap) fn pop(self, size: usize, align: usize) -> Option<usize> {
        let (wanted, size) = (size, self.cached_size(size, align)?);
        let hits = &self.0.stacks[size.0].hits;
        hits.store(hits.load(Relaxed).wrapping_add(1), Relaxed);
        let entry = self.pop_slot(size)?;
        if size.block(entry).len() < wanted {
            self.push_slot(size, entry);
            return None;
        }
        self.update_meter(ChurnMeter::note_hit);
        Some(size.block(entry).start)
    }

    /// Keeps `block` if its stack has room.
    ///
    /// # Safety
    /// `block` is a large block, which the caller gives up if the answer is true.
    #[inline(always)]
    unsafe fn push(self, block: Span) -> bool {
        let Some(size) = self.cached_size(block.len(), GRANULE) else {
            return false;
        };
        let (stack, slots) = (&self.0.stacks[size.0], &self.0.slots[size.0]);
        if slots
            .get((stack.len.get() as usize).wrapping_sub(1))
            .is_some_and(|last| last.load(Relaxed) == size.entry(block))
        {
            bad_free(BadFree::AlreadyFree, block.start);
        }
        let has_room = stack.len.get() < stack.capacity.load(Relaxed);
        if has_room {
            self.push_slot(size, size.entry(block));
        }
        has_room
    }

    /// Keeps a block without a lock or a system call, for an address that may be no large block's. It skips the
    /// precautionary `mprotect`: a system call for each free would dominate this thread's time.
    ///
    /// # Safety
    /// `address` is a block of this heap, which the caller gives up if the answer is true.
    #[inline(always)]
    pub(in crate::heap) unsafe fn push_if_open(self, address: usize) -> bool {
        let block = self.0.is_open().then(|| MAP.large(address)).flatten();
        // SAFETY: the caller's promise.
        block.is_some_and(|block| !MAP.has_changes() && unsafe { self.push(block) })
    }

    #[inline]
    fn push_slot(self, size: CachedSize, entry: usize) {
        let stack = &self.0.stacks[size.0];
        self.0.slots[size.0][stack.len.get() as usize].store(entry, Release);
        stack.len.set(stack.len.get() + 1);
    }

    #[inline]
    fn update_meter<T>(self, change: impl FnOnce(&mut ChurnMeter) -> T) -> T {
        let cell = &self.0.meter;
        let mut meter = cell.get();
        let result = change(&mut meter);
        cell.set(meter);
        result
    }

    /// How many blocks of a size pass to or from the shared stack at a time. With 0 the budget has not let its own grow in full.
    fn batch(self, size: CachedSize) -> usize {
        match self.0.holds_blocks.load(Relaxed) {
            true => usize::from(self.0.stacks[size.0].capacity.load(Relaxed) as usize == DEPTH) * DEPTH / 2,
            false => 1,
        }
    }

    /// Whether the thread turns large blocks over too fast for a system call on each.
    pub(super) fn frees_very_often(self) -> bool {
        self.0.meter.get().frees_very_often()
    }

    /// Lets the cache hold one more block of a size that it missed, if the budget allows. `zone` is where that came from.
    pub(super) fn note_miss(self, size: CachedSize, zone: ZoneKind) {
        let LargeCache { stacks, meter, used, .. } = self.0;
        let (stack, capacity) = (&stacks[size.0], stacks[size.0].capacity.load(Relaxed));
        let resident = if zone == ZoneKind::Dense { size.len() } else { meter.get().writable(size.len()) };
        stack.pages.set((resident / GRANULE) as u16);
        let charged = || {
            stacks.iter().map(|stack| stack.pages.get() as usize * stack.capacity.load(Relaxed) as usize).sum::<usize>()
        };
        if self.0.holds_blocks.load(Relaxed)
            && (capacity as usize) < DEPTH
            && charged() * GRANULE + resident <= ChurnMeter::BUDGET
        {
            used[size.0 / 64].fetch_or(1 << (size.0 % 64), Relaxed);
            stack.capacity.store(capacity + 1, Relaxed);
        }
    }
}

impl Large<'_> {
    /// For a cache that has no block of `wanted` bytes on top. Frees the one that is too short, or else takes a batch from the
    /// shared stack, and tries again.
    pub(super) fn refill(&self, cache: OwnLargeCache, size: CachedSize, wanted: usize) -> Option<usize> {
        if let Some(entry) = cache.pop_slot(size) {
            self.free_cached(entry);
        } else if let count @ 1.. = cache.batch(size) {
            let mut shared = self.shared.stacks.lock();
            shared.note_used(size);
            core::iter::from_fn(|| shared.pop(size)).take(count).for_each(|entry| cache.push_slot(size, entry));
        }
        let block = cache.pop(wanted, GRANULE);
        // Reclaim does not look into a cache that is to hold nothing.
        if cache.0.stacks[size.0].capacity.load(Relaxed) == 0 {
            core::iter::from_fn(|| cache.pop_slot(size)).for_each(|entry| self.free_cached(entry));
        }
        block
    }

    /// Counts an allocation that the cache did not serve, and opens the cache if the thread has earned that.
    pub(super) fn note_alloc(&self, cache: OwnLargeCache) {
        let has_earned = cache.update_meter(|meter| meter.note_alloc(|| self.pages().upkeep().clock.now_ns()));
        let add_one = |count| (count < ChurnMeter::MAX_CACHES).then_some(count + 1);
        if has_earned && !cache.0.is_open() && settings::idle_ms() > 0 {
            if !cache.0.holds_blocks.load(Relaxed)
                && self.shared.open_caches.fetch_update(Relaxed, Relaxed, add_one).is_ok()
            {
                cache.0.holds_blocks.store(true, Relaxed);
            }
            cache.0.is_open.store(true, Relaxed);
        }
    }

    /// Keeps a freed block in the thread's cache if there is room, or else passes it to the shared stack with some others.
    ///
    /// # Safety
    /// `block` is a large block of this heap, which the caller gives up if the answer is true.
    #[inline]
    pub(super) unsafe fn keep(&self, cache: OwnLargeCache, block: Span) -> bool {
        let pass_on = |size: CachedSize| {
            let count = Some(cache.batch(size)).filter(|&count| count > 0)?;
            let mut shared = self.shared.stacks.lock();
            if !shared.has_room(size, count) {
                return None;
            }
            if shared.top(size) == Some(size.entry(block)) {
                bad_free(BadFree::AlreadyFree, block.start);
            }
            core::iter::from_fn(|| cache.pop_slot(size)).take(count - 1).for_each(|entry| shared.push(size, entry));
            shared.push(size, size.entry(block));
            Some(())
        };
        // SAFETY: the caller's promise.
        let is_kept =
            unsafe { cache.push(block) } || cache.cached_size(block.len(), GRANULE).and_then(pass_on).is_some();
        if !is_kept {
            cache.update_meter(ChurnMeter::note_free);
        }
        is_kept
    }

    /// Frees a block that was swapped out of a slot or a shared stack.
    fn free_cached(&self, entry: usize) {
        let address = entry - entry % GRANULE;
        let block = MAP.large(address).unwrap_or_else(|| bad_free(BadFree::AlreadyFree, address));
        // SAFETY: rule 1 (slots).
        unsafe { self.free_to_store(block) };
    }

    /// Empties the sizes that any thread's cache has not served since the last call. If it has served few requests, or with
    /// `all`, it is closed and emptied whole.
    pub(in crate::heap) fn drain_cache(&self, cache: &LargeCache, all: bool) {
        let LargeCache { stacks, is_open, holds_blocks, .. } = cache;
        let hits = cache.used_sizes().fold(0u32, |sum, size| sum.saturating_add(stacks[size.0].hits.load(Relaxed)));
        let all = all || hits < ChurnMeter::MIN_HITS_PER_TICK;
        if all && (is_open.load(Relaxed) || holds_blocks.load(Relaxed)) {
            is_open.store(false, Relaxed);
            self.shared.open_caches.fetch_sub(holds_blocks.swap(false, Relaxed).into(), Relaxed);
        }
        for size in cache.used_sizes() {
            if stacks[size.0].hits.swap(0, Relaxed) == 0 || all {
                stacks[size.0].capacity.store(0, Relaxed);
                for slot in &cache.slots[size.0] {
                    if let Ok(block) = slot.fetch_update(Acquire, Relaxed, |block| (block != 0).then_some(0)) {
                        self.free_cached(block);
                    }
                }
            }
        }
    }

    /// Empties the shared stacks that no cache has drawn from since the last call, or `all` of them.
    pub(in crate::heap) fn drain_stacks(&self, all: bool) {
        for size in (0..SIZES).map(CachedSize) {
            let mut shared = self.shared.stacks.lock();
            if shared.bytes() == 0 {
                return;
            }
            let count = shared.unneeded(size, all);
            drop(shared);
            (0..count).map_while(|_| self.shared.stacks.lock().pop(size)).for_each(|block| self.free_cached(block));
        }
    }
}
