//! Small blocks: the slow paths between a thread's bins and the slabs.

mod bins;
mod owners;
mod slabs;

pub(super) use bins::Bins;
pub(super) use owners::{Owners, SLABS_PER_STEP};

use super::pages::Growth;
use super::policy::small::{BATCH, SHARDS, shard_of};
use super::store::{SlabSpan, Store};
use crate::os::schedule;
use crate::space::classes::{self, CLASS_ROWS, Class};
use crate::sync::{AcqRel, Acquire, AtomicU32, AtomicUsize, Relaxed, const_fn, heavy_fence, plain};
use bins::{Bin, Closing};
use core::marker::PhantomData;
use core::mem::MaybeUninit;
use crossbeam_utils::CachePadded;

/// Bins in the hands of their own thread.
#[derive(Clone, Copy)]
pub(super) struct OwnBins<'a>(&'a Bins, PhantomData<*const ()>);

impl<'a> OwnBins<'a> {
    /// # Safety
    /// The caller owns the bins, or their owner has ended.
    #[inline(always)]
    pub(super) unsafe fn new(bins: &'a Bins) -> Self {
        Self(bins, PhantomData)
    }
}

/// Proof that a heavy fence has run since the closings with a lower number than this.
#[derive(Clone, Copy)]
pub(super) struct Fenced(u32);

/// A request for which no slab has a free block.
pub(super) struct Refill<'a> {
    class: &'a Class,
    bin: Option<Bin<'a>>,
    /// The slots that it fills, and whose a new slab would be.
    slots: &'a [AtomicUsize],
    owner: u16,
}

impl Refill<'_> {
    /// Has `take` fill slots from the last one down, so that blocks are popped in the order of their addresses. Pops the first.
    #[inline]
    fn fill_from(&self, take: impl FnOnce(&[AtomicUsize]) -> (usize, Growth)) -> Option<(usize, Growth)> {
        let single = [AtomicUsize::new(0)];
        let slots = if self.slots.is_empty() { &single } else { self.slots };
        let (count, growth) = take(slots);
        let (first, rest) = slots[slots.len() - count..].split_last()?;
        let block = first.load(Relaxed);
        if let Some(bin) = self.bin.filter(|_| !rest.is_empty()) {
            let gap = if count < slots.len() { slots } else { &[] };
            gap.iter().zip(rest).for_each(|(slot, block)| slot.store(block.load(Relaxed), Relaxed));
            bin.set_len(rest.len());
        }
        Some((block, growth))
    }
}

/// The size classes.
pub(super) struct Classes {
    /// Counts the bins that have been closed.
    closings: CachePadded<AtomicU32>,
    threads_by_shard: [plain::AtomicU32; SHARDS],
    /// For each class, the blocks that were in a bin at a fork, and that this child will never use.
    abandoned: [plain::AtomicUsize; CLASS_ROWS],
    owners: Owners,
}

impl Classes {
    const_fn! {
        pub(super) fn new() -> Self {
            Self {
                closings: CachePadded::new(AtomicU32::new(0)),
                threads_by_shard: [const { plain::AtomicU32::new(0) }; _],
                abandoned: [const { plain::AtomicUsize::new(0) }; _],
                owners: Owners::new(),
            }
        }
    }

    #[inline]
    pub(super) fn owners(&self) -> &Owners {
        &self.owners
    }

    pub(super) fn abandoned(&self, class: &Class) -> usize {
        self.abandoned[class.index].load(Relaxed)
    }

    /// The address of the lock of a thread's own slabs.
    #[cfg(all(test, not(loom)))]
    pub(super) fn own_lock(&self, OwnBins(bins, _): OwnBins) -> usize {
        self.owners.lock_address(bins.owner().unwrap())
    }

    /// For a thread that has just got its bins.
    pub(super) fn join(&self, OwnBins(bins, _): OwnBins) {
        let shard = (0..SHARDS).min_by_key(|&shard| self.threads_by_shard[shard].load(Relaxed)).unwrap_or(0);
        self.threads_by_shard[shard].fetch_add(1, Relaxed);
        bins.shard.store(shard as u8, Relaxed);
    }

    /// For a thread that ends.
    pub(super) fn leave(&self, store: &Store, own @ OwnBins(bins, _): OwnBins) {
        self.empty_own_bins(store, own);
        self.threads_by_shard[bins.shard.load(Relaxed) as usize].fetch_sub(1, Relaxed);
        if let id @ 1.. = bins.owner.swap(0, Relaxed) {
            self.owners.leave(store, id as u16);
        }
    }

    /// The owner's first step on a slow path. Runs `work` on the open bin, under its lock.
    #[inline]
    fn open<'a, T>(store: &Store, OwnBins(bins, _): OwnBins<'a>, class: &Class, work: impl FnOnce(Bin<'a>) -> T) -> T {
        let bin = bins.bin(class);
        let should_grow = bin.note_miss(|| store.pages().upkeep().clock.now_ns());
        let _guard = bins.lock.lock();
        if should_grow {
            bin.grow();
        }
        bin.open();
        work(bin)
    }

    /// A block from the bin or the slabs, or else what [`Self::alloc_from`] needs.
    #[inline]
    pub(super) fn alloc<'a>(
        &self,
        store: &Store,
        own: Option<OwnBins<'a>>,
        class: &'a Class,
    ) -> Result<(usize, Growth), Refill<'a>> {
        let mut refill = Refill { class, bin: None, slots: &[], owner: 0 };
        // Threads that run side by side are on different processors.
        let (mut shard, mut private, mut is_busy) = (if own.is_none() { schedule::cpu() } else { 0 }, 0, false);
        if let Some(own @ OwnBins(bins, _)) = own {
            let kept = Self::open(store, own, class, |bin| {
                (refill.bin, refill.slots, is_busy) =
                    (Some(bin), bin.room().get(..bin.batch()).unwrap_or_default(), bin.has_grown());
                let (block, rest) = bin.blocks().split_last()?;
                bin.set_len(rest.len());
                Some(block.load(Relaxed))
            });
            if let Some(block) = kept {
                return Ok((block, Growth::NONE));
            }
            (shard, private) = (bins.shard.load(Relaxed).into(), bins.owner().unwrap_or(0));
            if is_busy && private == 0 {
                private = self.owners.claim_for_thread(store).unwrap_or(0);
                bins.owner.store(private.into(), Relaxed);
            }
        }
        refill.owner = if is_busy && private != 0 { private } else { self.owners.of_shard(shard_of(class, shard)) };
        let first = Some(private).filter(|&private| private != 0 && private != refill.owner);
        let take = |id| refill.fill_from(|slots| self.owners.take(store, (class, id), slots));
        first.into_iter().chain([refill.owner]).chain(self.owners.lenders(class)).find_map(take).ok_or(refill)
    }

    #[inline(never)]
    pub(super) fn alloc_from(
        &self,
        store: &Store,
        refill: &Refill,
        slab: (SlabSpan, Growth),
    ) -> Option<(usize, Growth)> {
        refill.fill_from(|slots| self.owners.add_slab(store, (refill.class, refill.owner), slab, slots))
    }

    /// Keeps `block` in its bin if it can. A full bin passes a batch on.
    ///
    /// # Safety
    /// `block` is a block of `class` that the caller gives up.
    #[inline(never)]
    pub(super) unsafe fn free(&self, store: &Store, own: Option<OwnBins>, class: &Class, block: usize) {
        let now = store.pages().upkeep().now();
        if let Some(own @ OwnBins(bins, _)) = own {
            let mut room = [MaybeUninit::uninit(); BATCH];
            let count = Self::open(store, own, class, |bin| bin.flush(block, &mut room));
            // SAFETY: that many have just been written.
            let mut batch = unsafe { room[..count].assume_init_mut() };
            // SAFETY: the bins are ours, and so are the blocks that have come out of them.
            let keep = |block: usize| unsafe { bins.push(class.index as u8, block) };
            if let Some(private) = bins.owner().filter(|_| count > 0) {
                batch = self.owners.put_own(store, (class, private), batch, now);
                // A few blocks of other owners wait in the bin until they are a batch.
                while batch.len() * 4 < count && batch.last().is_some_and(|&last| keep(last)) {
                    batch.split_off_last_mut();
                }
            }
            self.owners.send(store, class, batch, now);
            if keep(block) {
                return;
            }
        }
        self.owners.put(store, class, &mut [block], now);
    }

    /// Closes the bins that are open. Returns whether any is due to be emptied, which with `at_once` each is.
    pub(super) fn close_bins(&self, bins: &Bins, now: u32, at_once: bool) -> bool {
        let mut is_any_due = false;
        for bin in classes::all().iter().map(|class| bins.bin(class)).filter(|bin| bin.is_in_use()) {
            if bin.closing().is_none() {
                let _guard = bins.lock.lock();
                bin.close(|| Closing { number: self.closings.fetch_add(1, AcqRel), tick: now });
            }
            is_any_due |= bin.closing().is_some_and(|closing| at_once || closing.is_old(now));
        }
        is_any_due
    }

    /// The second step of rule 2 (closing), for every bin that is closed by now. `None` where the kernel refuses.
    pub(super) fn fence_closed_bins(&self) -> Option<Fenced> {
        let closings = self.closings.load(Acquire);
        heavy_fence().then_some(Fenced(closings))
    }

    /// Empties the bins that have stayed closed since before the fence, and long enough.
    pub(super) fn empty_closed_bins(&self, store: &Store, bins: &Bins, Fenced(fenced): Fenced, at_once: bool) {
        let now = store.pages().upkeep().now();
        let is_due = |closing: &Closing| {
            fenced.wrapping_sub(closing.number).cast_signed() > 0 && (at_once || closing.is_old(now))
        };
        // SAFETY: those that are due were closed before the fence.
        classes::all().iter().for_each(|class| unsafe { self.empty_bin(store, bins, class, &is_due) });
    }

    pub(super) fn empty_own_bins(&self, store: &Store, OwnBins(bins, _): OwnBins) {
        self.close_own_bins(bins, store.pages().upkeep().now());
        // SAFETY: the bins are ours.
        classes::all().iter().for_each(|class| unsafe { self.empty_bin(store, bins, class, &|_| true) });
    }

    /// Closes even those that are closed, since their owner may have pushed a block meanwhile.
    fn close_own_bins(&self, bins: &Bins, tick: u32) {
        let _guard = bins.lock.lock();
        for bin in classes::all().iter().map(|class| bins.bin(class)).filter(|bin| bin.is_in_use()) {
            bin.close(|| Closing { number: self.closings.load(Relaxed), tick });
        }
    }

    /// # Safety
    /// As for [`Bin::take_closed`], if the bin's closing `is_due`.
    #[inline(never)]
    unsafe fn empty_bin(&self, store: &Store, bins: &Bins, class: &Class, is_due: &dyn Fn(&Closing) -> bool) {
        let bin = bins.bin(class);
        while bin.closing().is_some() {
            let (mut batch, guard) = ([0; BATCH.div_ceil(4)], bins.lock.lock());
            let Some(closing) = bin.closing().filter(is_due) else { return };
            // SAFETY: the caller's promise.
            let count = unsafe { bin.take_closed(&mut batch) };
            drop(guard);
            self.owners.put(store, class, &mut batch[..count], closing.tick);
        }
    }

    /// In a forked child: writes off the blocks in `all` bins, and starts on new slabs.
    pub(super) fn restart<'a>(&self, store: &Store, all: impl Iterator<Item = &'a Bins>, own: Option<OwnBins>) {
        for bins in all {
            classes::all()
                .iter()
                .for_each(|class| _ = self.abandoned[class.index].fetch_add(bins.bin(class).len(), Relaxed));
        }
        self.threads_by_shard.iter().for_each(|threads| threads.store(0, Relaxed));
        self.owners.restart(store);
        if let Some(own @ OwnBins(bins, _)) = own {
            self.close_own_bins(bins, 0);
            for bin in classes::all().iter().map(|class| bins.bin(class)) {
                while bin.closing().is_some() {
                    // SAFETY: the bins are ours, and no other thread exists.
                    unsafe { bin.take_closed(&mut [0; 32]) };
                }
            }
            bins.owner.store(0, Relaxed);
            self.join(own);
        }
    }
}
