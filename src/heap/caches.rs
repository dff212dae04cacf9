//! The threads' caches: making one, listing it, and taking it back when its thread ends.
//!
//! A cache is never unmapped while other threads exist, and the list only grows. So any thread can walk it with no lock,
//! and the cache of an ended thread waits for the next new one.
//!
//! Rule 4 (own cache): a cache's cells, and the methods that say so, are for the one thread that has its [`OwnCache`].

use super::Heap;
use super::large::LargeCache;
use super::pages::ArenaChoice;
use super::small::{Bins, SHARDS};
use crate::os::thread::ThreadId;
use crate::os::{Mapping, Span, memory};
use crate::space::{GRANULE, classes};
use crate::sync::plain::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
use crate::sync::{AcqRel, Acquire, Lock, Relaxed, Release, const_fn};
use core::cell::Cell;
use core::marker::PhantomData;

/// The part of a cache that a thread typically touches.
const FOOTPRINT: usize = 4 * GRANULE;

/// Valid when zeroed, but for the atomics that `Bins::init` and `LargeCache::init` write.
#[repr(C)]
pub(super) struct Cache {
    /// The cache that was made before this one.
    older: AtomicPtr<Cache>,
    next_spare: AtomicPtr<Cache>,
    /// Its thread's id, or 0.
    owner: AtomicU64,
    arena_choice: Cell<ArenaChoice>,
    pub(super) large: LargeCache,
    pub(super) bins: Bins,
    pub(super) large_slots: super::large::LargeSlots,
}

// SAFETY: rule 4 (own cache). Everything but the cells is atomic.
unsafe impl Sync for Cache {}

impl Cache {
    pub(super) fn older(&self) -> Option<&'static Self> {
        // SAFETY: a pointer is null or a cache, and caches last as long as their heap.
        unsafe { self.older.load(Acquire).as_ref() }
    }
}

/// A cache in the hands of its own thread.
#[derive(Clone, Copy)]
pub(super) struct OwnCache(&'static Cache, PhantomData<*const ()>);

impl OwnCache {
    /// # Safety
    /// `address` is that of a cache which the calling thread owns, and the value is not used after the cache is retired.
    #[inline(always)]
    pub(super) unsafe fn at(address: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { &*core::ptr::with_exposed_provenance(address) }, PhantomData)
    }

    pub(super) fn address(self) -> usize {
        core::ptr::from_ref(self.0).expose_provenance()
    }

    #[inline(always)]
    pub(super) fn shared(self) -> &'static Cache {
        self.0
    }

    #[inline(always)]
    pub(super) fn bins(self) -> &'static Bins {
        &self.0.bins
    }

    #[inline]
    pub(super) fn arena_choice(self) -> &'static Cell<ArenaChoice> {
        &self.0.arena_choice
    }

    /// A small block, if its bin has one.
    #[inline(always)]
    pub(super) fn pop(self, size: usize, align: usize) -> Option<usize> {
        // SAFETY: rule 4 (own cache), and the index is a class's.
        unsafe { self.0.bins.pop(classes::index_for(size, align)?) }
    }

    /// # Safety
    /// `class` is 0, or the index of the class of `block`, which the caller gives up if the answer is true.
    #[inline(always)]
    pub(super) unsafe fn push(self, class: u8, block: usize) -> bool {
        // SAFETY: rule 4 (own cache), and the caller's promise.
        unsafe { self.0.bins.push(class, block) }
    }
}

pub(super) struct Caches {
    newest: AtomicPtr<Cache>,
    count: AtomicUsize,
    /// The next cache whose owner is checked for having ended.
    to_check: AtomicPtr<Cache>,
    threads_by_shard: [AtomicU32; SHARDS],
    /// The address of the first cache without an owner, or 0.
    pub(super) spare: Lock<usize>,
}

impl Caches {
    const_fn! {
        pub(super) fn new() -> Self {
            Self {
                newest: AtomicPtr::new(core::ptr::null_mut()),
                count: AtomicUsize::new(0),
                to_check: AtomicPtr::new(core::ptr::null_mut()),
                threads_by_shard: [const { AtomicU32::new(0) }; _],
                spare: Lock::new(0),
            }
        }
    }

    pub(super) fn newest(&self) -> Option<&'static Cache> {
        // SAFETY: a pointer is null or a cache, and caches last as long as their heap.
        unsafe { self.newest.load(Acquire).as_ref() }
    }

    /// With those that have no owner.
    pub(super) fn iter(&self) -> impl Iterator<Item = &'static Cache> + use<> {
        core::iter::successors(self.newest(), |cache| cache.older())
    }

    pub(super) fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    pub(super) fn footprint(&self) -> usize {
        self.count() * FOOTPRINT
    }

    fn take_spare(&self) -> Option<&'static Cache> {
        let mut spare = self.spare.lock();
        // SAFETY: the address is 0 or a cache's, and caches last as long as their heap.
        let cache = unsafe { core::ptr::with_exposed_provenance::<Cache>(*spare).as_ref() }?;
        *spare = cache.next_spare.load(Relaxed).expose_provenance();
        Some(cache)
    }

    fn create(&self) -> Option<&'static Cache> {
        let cache = Mapping::new(size_of::<Cache>())?.leak().as_ptr::<Cache>();
        // SAFETY: the mapping is new, zeroed and long enough, and is initialised before it is shared.
        let created = unsafe {
            (&raw mut (*cache).arena_choice).write(Cell::default());
            LargeCache::init(&raw mut (*cache).large, &raw mut (*cache).large_slots);
            Bins::init(&raw mut (*cache).bins);
            &*cache
        };
        // Under the lock, so that `fork` finds the list whole.
        let _spare = self.spare.lock();
        created.older.store(self.newest.load(Relaxed), Release);
        self.newest.store(cache, Release);
        self.count.fetch_add(1, Relaxed);
        Some(created)
    }

    /// Unmaps every cache but `kept`.
    ///
    /// # Safety
    /// No other thread exists, and nobody uses those caches again.
    unsafe fn destroy_others(&self, kept: Option<&Cache>) {
        let kept = kept.map_or(core::ptr::null_mut(), |kept| core::ptr::from_ref(kept).cast_mut());
        let mut next = self.newest.swap(kept, Relaxed);
        while !next.is_null() {
            // SAFETY: it is a cache that has not been unmapped yet.
            let older = unsafe { &*next }.older.swap(core::ptr::null_mut(), Relaxed);
            if next != kept {
                // SAFETY: the caller's promise.
                unsafe { memory::unmap(Span::at(next.addr(), size_of::<Cache>())) };
            }
            next = older;
        }
        self.count.store((!kept.is_null()).into(), Relaxed);
        self.to_check.store(core::ptr::null_mut(), Relaxed);
    }
}

impl Drop for Caches {
    fn drop(&mut self) {
        // SAFETY: the heap is going, and its caches with it.
        unsafe { self.destroy_others(None) };
    }
}

impl Heap {
    /// Gives the calling thread a cache, which is valid until it calls [`Self::retire_cache`] or ends.
    pub(super) fn new_cache(&self) -> Option<OwnCache> {
        let caches = &self.caches;
        let cache = caches.take_spare().or_else(|| {
            self.retire_orphans();
            caches.take_spare().or_else(|| caches.create())
        })?;
        let shard = (0..SHARDS).min_by_key(|&shard| caches.threads_by_shard[shard].load(Relaxed)).unwrap_or(0);
        caches.threads_by_shard[shard].fetch_add(1, Relaxed);
        cache.bins.shard.store(shard as u8, Relaxed);
        cache.owner.store(ThreadId::current().0, Release);
        Some(OwnCache(cache, PhantomData))
    }

    /// A thread that gets its cache after its exit hooks have run never retires it. Two checks before each new cache is
    /// made outpace those.
    fn retire_orphans(&self) {
        for _ in 0..self.caches.count().min(2) {
            // SAFETY: a pointer is null or a cache, and caches last as long as their heap.
            let Some(cache) = unsafe { self.caches.to_check.load(Acquire).as_ref() }.or(self.caches.newest()) else {
                return;
            };
            self.caches.to_check.store(cache.older.load(Acquire), Release);
            let owner = cache.owner.load(Acquire);
            if owner != 0
                && ThreadId(owner).is_alive() == Some(false)
                && cache.owner.compare_exchange(owner, 0, AcqRel, Relaxed).is_ok()
            {
                // SAFETY: its thread has ended, and the exchange has made it ours.
                unsafe { self.retire_cache(OwnCache(cache, PhantomData)) };
            }
        }
    }

    /// # Safety
    /// The thread does not use `cache` again.
    pub(super) unsafe fn retire_cache(&self, cache: OwnCache) {
        cache.0.owner.store(0, Relaxed);
        self.empty_cache(cache);
        self.arenas.settle(&mut cache.arena_choice().take(), None);
        self.caches.threads_by_shard[cache.bins().shard.load(Relaxed) as usize].fetch_sub(1, Relaxed);
        let mut spare = self.caches.spare.lock();
        cache.0.next_spare.store(core::ptr::with_exposed_provenance_mut(*spare), Relaxed);
        *spare = cache.address();
    }

    pub(super) fn empty_cache(&self, cache: OwnCache) {
        // SAFETY: rule 4 (own cache).
        unsafe { self.empty_own_bins(cache.bins()) };
        self.drain_large_cache(cache.0, true);
    }

    /// In a forked child: writes off every cached small block, and drops the caches of the threads that are gone.
    ///
    /// # Safety
    /// The caller is the only thread, and no other `OwnCache` is used again.
    pub(super) unsafe fn forget_other_threads(&self, own: Option<OwnCache>) {
        for class in classes::all() {
            let in_bins = self.caches.iter().map(|cache| cache.bins.bin(class).len()).sum();
            // SAFETY: rule 4 (own cache).
            unsafe { self.abandon_inherited_blocks(class, in_bins, own.map(OwnCache::bins)) };
        }
        self.caches.iter().for_each(|cache| self.drain_large_cache(cache, true));
        // SAFETY: the caller's promise.
        unsafe { self.caches.destroy_others(own.map(OwnCache::shared)) };
        *self.caches.spare.lock() = 0;
        let own_shard = own.map(|own| own.bins().shard.load(Relaxed) as usize);
        for (shard, threads) in self.caches.threads_by_shard.iter().enumerate() {
            threads.store((own_shard == Some(shard)).into(), Relaxed);
        }
        own.inspect(|own| own.0.owner.store(ThreadId::current().0, Relaxed));
    }
}
