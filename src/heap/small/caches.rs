//! The list of all threads' caches, and emptying those that their threads have left or do not use.

use super::lane::LANES;
use super::{Cache, addresses};
use crate::heap::Heap;
use crate::os::Table;
use crate::os::thread::ThreadId;
use crate::space::classes::{self, ROWS};
use crate::sync::{Relaxed, heavy_fence};

/// The ticks for which a bin has to stay closed before it is emptied.
const QUIET_TICKS: u32 = 2;
/// Caches of ended threads that are kept for new ones.
const MAX_SPARE: usize = 16;
/// The part of a cache that a thread typically touches.
const FOOTPRINT: usize = size_of::<Cache>() / 2;

#[derive(Clone, Copy)]
struct Entry {
    cache: &'static Cache,
    owner: ThreadId,
}

/// A cache is unmapped only under this lock, after its owner has given it up or ended.
pub(in crate::heap) struct Caches {
    active: Table<Entry>,
    spare: [Option<&'static Cache>; MAX_SPARE],
    /// The next entry whose owner is checked.
    cursor: usize,
}

impl Caches {
    pub(in crate::heap) const fn new() -> Self {
        Self { active: Table::new(), spare: [None; _], cursor: 0 }
    }

    pub(in crate::heap) fn iter(&self) -> impl Iterator<Item = &'static Cache> {
        self.active.iter().map(|entry| entry.cache)
    }

    pub(in crate::heap) fn footprint(&self) -> usize {
        self.active.footprint() + (self.active.len() + self.spare.iter().flatten().count()) * FOOTPRINT
    }

    pub(in crate::heap) fn count_blocks(&self, counts: &mut [usize; ROWS]) {
        for cache in self.iter() {
            classes::all().iter().for_each(|class| counts[class.index] += cache.bin(class).blocks().len());
        }
    }

    pub(in crate::heap) fn has_living_owner(&self) -> bool {
        self.active.iter().any(|entry| !entry.owner.has_ended())
    }

    fn emptiest_lane(&self) -> u8 {
        let mut threads = [0u32; LANES];
        self.iter().for_each(|cache| threads[cache.lane.load(Relaxed) as usize] += 1);
        (0..LANES).min_by_key(|&lane| threads[lane]).unwrap_or(0) as u8
    }

    /// Drops the entry of an empty cache that nobody owns any more.
    fn remove(&mut self, index: usize) {
        let cache = self.active.swap_remove(index).cache;
        match self.spare.iter_mut().find(|spare| spare.is_none()) {
            Some(spare) => *spare = Some(cache),
            // SAFETY: it has no owner, and is on no list.
            None => unsafe { Cache::destroy(cache) },
        }
    }
}

impl Drop for Caches {
    fn drop(&mut self) {
        // SAFETY: the heap is going, and its caches with it.
        self.iter().chain(self.spare.into_iter().flatten()).for_each(|cache| unsafe { Cache::destroy(cache) });
    }
}

impl Heap {
    /// Gives the calling thread a cache, which is valid until it calls [`Self::retire_cache`] or ends.
    pub(in crate::heap) fn new_cache(&self) -> Option<&'static Cache> {
        let owner = ThreadId::current();
        let mut caches = self.caches.lock();
        // A thread that gets its cache after its exit hooks have run never retires it. Two checks outpace those.
        for _ in 0..caches.active.len().min(2) {
            let index = (caches.cursor + 1) % caches.active.len();
            caches.cursor = index;
            if caches.active[index].owner.has_ended() {
                self.empty_cache(caches.active[index].cache);
                caches.remove(index);
            }
        }
        let count = caches.active.len();
        caches.active.reserve(count + 1).then_some(())?;
        let cache = caches.spare.iter_mut().find_map(Option::take).or_else(Cache::create)?;
        cache.lane.store(caches.emptiest_lane(), Relaxed);
        caches.active.push(Entry { cache, owner });
        Some(cache)
    }

    /// # Safety
    /// `cache` is the calling thread's, which does not use it again.
    pub(in crate::heap) unsafe fn retire_cache(&self, cache: *const Cache) {
        let mut caches = self.caches.lock();
        let found = caches.iter().position(|listed| core::ptr::eq(listed, cache));
        if let Some(index) = found {
            self.empty_cache(caches.active[index].cache);
            caches.remove(index);
        }
    }

    /// For the cache's owner, or for anyone once the owner has ended.
    pub(in crate::heap) fn empty_cache(&self, cache: &Cache) {
        for class in classes::all().iter().filter(|class| cache.bin(class).is_in_use() || cache.bin(class).has_earned())
        {
            let (bin, now) = (cache.bin(class), self.now());
            self.with_central(class, |central| {
                bin.close(now);
                central.put_in_slabs(self, class, addresses(bin.take_closed()), now);
                central.drain_store(self, class, bin.lane(), true);
            });
        }
    }

    /// Closes every bin, and empties those that stayed closed since an earlier call, or `at_once` all of them.
    pub(in crate::heap) fn drain_quiet_bins(&self, at_once: bool) {
        // The lock also makes this the only thread that closes others' bins, as rule 2 (closing) needs.
        let caches = self.caches.lock();
        let now = self.now();
        let bins = || caches.iter().flat_map(|cache| classes::all().iter().map(move |class| (class, cache.bin(class))));
        let is_due = |closed_at: u32| at_once || now.wrapping_sub(closed_at) >= QUIET_TICKS;
        let mut is_any_due = false;
        for (class, bin) in bins().filter(|(_, bin)| bin.is_in_use() || bin.has_earned()) {
            if bin.closed_at().is_none() {
                self.with_central(class, |_| bin.close(now));
            }
            is_any_due |= bin.closed_at().is_some_and(is_due);
        }
        if !is_any_due || !heavy_fence() {
            return;
        }
        for (class, bin) in bins().filter(|(_, bin)| bin.closed_at().is_some()) {
            self.with_central(class, |central| {
                if let Some(closed_at) = bin.closed_at().filter(|&closed_at| is_due(closed_at)) {
                    central.put_in_slabs(self, class, addresses(bin.take_closed()), closed_at);
                }
            });
        }
    }

    /// In a forked child: writes off every cached block, and drops the caches of the threads that are gone.
    pub(in crate::heap) fn abandon_inherited_blocks(&self, own: Option<&Cache>) {
        let mut caches = self.caches.lock();
        let mut counts = [0; ROWS];
        caches.count_blocks(&mut counts);
        for index in (0..caches.active.len()).rev() {
            if own.is_some_and(|own| core::ptr::eq(own, caches.active[index].cache)) {
                caches.active[index].owner = ThreadId::current();
            } else {
                // SAFETY: its owner does not exist in this process, and it leaves the list.
                unsafe { Cache::destroy(caches.active.swap_remove(index).cache) };
            }
        }
        for class in classes::all() {
            self.with_central(class, |central| {
                central.begin_generation(counts[class.index]);
                if let Some(bin) = own.map(|own| own.bin(class)) {
                    bin.close(0);
                    bin.take_closed();
                }
            });
        }
    }
}
