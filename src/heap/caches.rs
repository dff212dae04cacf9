//! The threads' caches: making one, listing it, and taking it back when its thread ends.
//!
//! A cache is never unmapped while other threads exist, and the list only grows. So any thread can walk it with no lock,
//! and the cache of an ended thread waits for the next new one.
//!
//! Rule 4 (own cache): a cache's cells, and the methods that say so, are for the one thread that has its [`OwnCache`].

use super::large::{LargeCache, OwnLargeCache};
use super::small::{Bins, OwnBins};
use crate::os::thread::ThreadId;
use crate::os::{Mapping, Span, memory};
use crate::space::{GRANULE, classes};
use crate::sync::plain::{AtomicPtr, AtomicU64, AtomicUsize};
use crate::sync::{self, Lock, Published, Relaxed, const_fn};
use core::marker::PhantomData;

/// The part of a cache that a thread typically touches.
const FOOTPRINT: usize = 4 * GRANULE;

/// Valid when zeroed, but for what `Caches::create` writes.
#[repr(C)]
pub(super) struct Cache {
    /// The cache that was made before this one.
    older: Published<Cache>,
    next_spare: AtomicPtr<Cache>,
    /// Its thread's id, or 0.
    owner: AtomicU64,
    pub(super) bins: Bins,
    pub(super) large: LargeCache,
}

// SAFETY: rule 4 (own cache). Everything but the cells is atomic.
unsafe impl Sync for Cache {}

impl Cache {
    pub(super) fn older(&self) -> Option<&'static Self> {
        // SAFETY: a pointer is null or a cache, and caches last as long as their heap.
        unsafe { self.older.get().as_ref() }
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
    pub(super) fn bins(self) -> OwnBins<'static> {
        // SAFETY: rule 4 (own cache).
        unsafe { OwnBins::new(&self.0.bins) }
    }

    #[inline(always)]
    pub(super) fn large(self) -> OwnLargeCache<'static> {
        // SAFETY: rule 4 (own cache).
        unsafe { OwnLargeCache::new(&self.0.large) }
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
    newest: Published<Cache>,
    count: AtomicUsize,
    /// The next cache whose owner is checked for having ended.
    to_check: Published<Cache>,
    /// The address of the first cache without an owner, or 0.
    pub(super) spare: Lock<usize>,
}

impl Caches {
    const_fn! {
        pub(super) fn new() -> Self {
            Self {
                newest: Published::new(),
                count: AtomicUsize::new(0),
                to_check: Published::new(),
                spare: Lock::new(0),
            }
        }
    }

    pub(super) fn newest(&self) -> Option<&'static Cache> {
        // SAFETY: a pointer is null or a cache, and caches last as long as their heap.
        unsafe { self.newest.get().as_ref() }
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
            sync::adopt_zeroed(&raw mut (*cache).older, 1, Published::new);
            LargeCache::init(&raw mut (*cache).large);
            Bins::init(&raw mut (*cache).bins);
            &*cache
        };
        // Under the lock, so that `fork` finds the list whole.
        let _spare = self.spare.lock();
        created.older.set(self.newest.get());
        self.newest.set(cache);
        self.count.fetch_add(1, Relaxed);
        Some(created)
    }

    /// Unmaps every cache but `kept`.
    ///
    /// # Safety
    /// No other thread exists, and nobody uses those caches again.
    unsafe fn destroy_others(&self, kept: Option<&Cache>) {
        let kept = kept.map_or(core::ptr::null_mut(), |kept| core::ptr::from_ref(kept).cast_mut());
        let mut next = self.newest.get();
        self.newest.set(kept);
        while !next.is_null() {
            // SAFETY: it is a cache that has not been unmapped yet.
            let link = &unsafe { &*next }.older;
            let older = link.get();
            link.set(core::ptr::null_mut());
            if next != kept {
                // SAFETY: the caller's promise.
                unsafe { memory::unmap(Span::at(next.addr(), size_of::<Cache>())) };
            }
            next = older;
        }
        self.count.store((!kept.is_null()).into(), Relaxed);
        self.to_check.set(core::ptr::null_mut());
    }

    /// Gives the calling thread a cache, which is valid until it calls [`Self::give_up`] or ends. `retire` gets those of
    /// threads that have ended without that.
    pub(super) fn take(&self, retire: impl Fn(OwnCache)) -> Option<OwnCache> {
        let cache = self.take_spare().or_else(|| {
            // A thread that gets its cache after its exit hooks have run never retires it. Two checks outpace those.
            (0..self.count().min(2)).filter_map(|_| self.next_orphan()).for_each(retire);
            self.take_spare().or_else(|| self.create())
        })?;
        cache.owner.store(ThreadId::current().0, Relaxed);
        Some(OwnCache(cache, PhantomData))
    }

    /// The next cache, if its thread has ended. The kernel has then ordered all that the thread did before our look.
    fn next_orphan(&self) -> Option<OwnCache> {
        // SAFETY: a pointer is null or a cache, and caches last as long as their heap.
        let cache = unsafe { self.to_check.get().as_ref() }.or(self.newest())?;
        self.to_check.set(cache.older.get());
        let owner = cache.owner.load(Relaxed);
        (owner != 0 && ThreadId(owner).is_alive() == Some(false)).then_some(())?;
        cache.owner.compare_exchange(owner, 0, Relaxed, Relaxed).is_ok().then_some(OwnCache(cache, PhantomData))
    }

    /// # Safety
    /// The cache is empty, and the thread does not use it again.
    pub(super) unsafe fn give_up(&self, cache: OwnCache) {
        cache.0.owner.store(0, Relaxed);
        let mut spare = self.spare.lock();
        cache.0.next_spare.store(core::ptr::with_exposed_provenance_mut(*spare), Relaxed);
        *spare = cache.address();
    }

    /// In a forked child: drops the caches of the threads that are gone.
    ///
    /// # Safety
    /// The caller is the only thread, and no other `OwnCache` is used again.
    pub(super) unsafe fn restart(&self, own: Option<OwnCache>) {
        // SAFETY: the caller's promise.
        unsafe { self.destroy_others(own.map(OwnCache::shared)) };
        *self.spare.lock() = 0;
        own.inspect(|own| own.0.owner.store(ThreadId::current().0, Relaxed));
    }
}

impl Drop for Caches {
    fn drop(&mut self) {
        // SAFETY: the heap is going, and its caches with it.
        unsafe { self.destroy_others(None) };
    }
}
