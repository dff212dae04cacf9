//! The allocator.
//!
//! Rule 1 (one owner): every byte of the heap belongs to one of a block that is out, a cache, a slab's free blocks, a free
//! extent, or a span that a thread has taken out of the extents to work on. Only its owner reads, writes or releases it.
//!
//! Rule 2 (one lock): a thread holds one of the heap's locks at a time, so they have no order. Only `fork` takes them all, and
//! spilling has one that comes before the others.
//!
//! Rule 3 (no system call under a lock): what needs one is planned under the lock, done outside it, and entered afterwards.

// The layers, bottom up. Each has its own types, and calls only those before it.
mod policy;

mod activity;
mod clock;
pub(crate) mod map;
mod misuse;
mod registry;
mod upkeep;

mod pages;
mod pressure;
mod spill;
mod store;

mod large;
mod small;

mod caches;
mod reclaim;
mod stats;
mod watched;

#[cfg(not(all(test, loom)))]
pub(crate) mod process;
#[cfg(any(test, fuzzing))]
pub(crate) mod tests;

use crate::metrics::{Stats, Usage};
use crate::os::Span;
use crate::os::backing::CHUNK;
use crate::space::classes::{self, CLASSES, Class};
use crate::space::{GRANULE, Shape, Sweep};
use crate::sync::const_fn;
use caches::{Caches, OwnCache};
use large::{Large, SharedLarge};
use map::MAP;
use pages::{Growth, Pages, Request};
use policy::Call;
use policy::small::ZEROED_ON_PAGES_ABOVE;
use reclaim::Reclaim;
use small::Classes;
use stats::{Accounts, Effort, Peaks};
use store::Store;
use upkeep::{Reclaimer, Upkeep};
use watched::Watched;

/// Puts the layers together, and passes on the growth that one of them reports. `cache` is always the calling thread's.
pub(crate) struct Heap {
    caches: Caches,
    peaks: Peaks,
    classes: Classes,
    store: Store,
    large: SharedLarge,
    watched: Watched,
}

/// What an address is the start of.
enum Block {
    Small(&'static Class),
    Large(Span),
}

impl Block {
    /// Ends the process if the page map shows that `address` is no block. It cannot tell for a small one.
    #[inline]
    fn at(address: usize) -> Self {
        match MAP.class(address) {
            0 => Self::Large(MAP.large(address).unwrap_or_else(|| misuse::no_block(address))),
            class => Self::Small(&CLASSES[class as usize]),
        }
    }

    fn size(&self) -> usize {
        match self {
            Self::Small(class) => class.size,
            Self::Large(span) => span.len(),
        }
    }
}

impl Heap {
    const_fn! {
        fn new() -> Self {
            Self {
                caches: Caches::new(),
                peaks: Peaks::new(),
                classes: Classes::new(),
                store: Store::new(),
                large: SharedLarge::new(),
                watched: Watched::new(),
            }
        }
    }

    #[inline]
    fn pages(&self) -> &Pages {
        self.store.pages()
    }

    #[inline]
    fn upkeep(&self) -> &Upkeep {
        self.pages().upkeep()
    }

    #[inline]
    fn large(&self, cache: Option<OwnCache>) -> Large<'_> {
        Large { store: &self.store, shared: &self.large, cache: cache.map(OwnCache::large) }
    }

    fn reclaim(&self) -> Reclaim<'_> {
        Reclaim::new(&self.classes, self.large(None), &self.caches)
    }

    fn accounts(&self) -> Accounts<'_> {
        let Self { store, classes, large, caches, peaks, .. } = self;
        Accounts { store, classes, large, caches, peaks }
    }

    fn stats(&self) -> Stats {
        let mut stats = Stats::EMPTY;
        self.accounts().fill_stats(Effort::Exact, &mut stats);
        stats
    }

    /// The slow path of every allocation.
    #[inline]
    fn alloc(&self, cache: Option<OwnCache>, size: usize, align: usize, zeroed: bool) -> Option<usize> {
        let call = if zeroed { Call::Zeroed } else { Call::Plain };
        let class = classes::index_for(size, align).map(|class| &CLASSES[class as usize]);
        let Some(class) = class.filter(|_| !(zeroed && size > ZEROED_ON_PAGES_ABOVE && self.needs_fresh_pages(size)))
        else {
            self.take_back_spare_slabs(size);
            return self.with_room(cache, |is_first_try| self.large(cache).alloc(size, align, zeroed, is_first_try));
        };
        let block = self.with_room(cache, |_| self.alloc_small(cache, class, call))?;
        if zeroed {
            // SAFETY: rule 1 (one owner). The block is ours until we return it.
            unsafe { Span::at(block, size).as_ptr::<u8>().write_bytes(0, size) };
        }
        Some(block)
    }

    #[inline(never)]
    fn alloc_small(&self, cache: Option<OwnCache>, class: &Class, call: Call) -> Option<(usize, Growth)> {
        let refill = match self.classes.alloc(&self.store, cache.map(OwnCache::bins), class) {
            Ok(found) => return Some(found),
            Err(refill) => refill,
        };
        self.take_back_spare_slabs(class.slab_bytes);
        let slab = self.store.alloc_slab(class, call)?;
        self.classes.alloc_from(&self.store, &refill, slab)
    }

    /// Whether `calloc` should cut a small block to size, so that it can leave its pages untouched.
    #[inline(never)]
    fn needs_fresh_pages(&self, size: usize) -> bool {
        let request = Request::block(Shape::new(size.next_multiple_of(GRANULE), 1), Span::at(0, size), Call::Zeroed);
        self.pages().expects_waste(&request)
    }

    /// Reuse comes before growth, also of the unused slabs that threads keep.
    #[inline]
    fn take_back_spare_slabs(&self, len: usize) {
        if self.classes.owners().has_much_spare() && self.pages().is_short_of(len) {
            self.classes.owners().take_back_spare(&self.store);
        }
    }

    /// After `None` the block is as it was.
    ///
    /// # Safety
    /// `block` is a large block of this heap that the caller owns, and it is aligned to `align`.
    unsafe fn resize_large(&self, cache: Option<OwnCache>, block: Span, size: usize, align: usize) -> Option<usize> {
        // SAFETY: the caller's promise.
        self.with_room(cache, |is_first_try| unsafe { self.large(cache).resize(block, size, align, is_first_try) })
    }

    /// Runs `attempt`, and passes on its growth. If it fails, gives back all free memory and addresses, and runs it again.
    /// Its argument says whether this is the first try.
    #[inline]
    fn with_room(&self, cache: Option<OwnCache>, attempt: impl Fn(bool) -> Option<(usize, Growth)>) -> Option<usize> {
        let (block, mut growth) = [true, false].into_iter().find_map(|is_first_try| {
            if !is_first_try {
                self.make_room(cache);
            }
            attempt(is_first_try)
        })?;
        if growth.needs_work() {
            self.finish_growth(&mut growth);
        }
        Some(block)
    }

    #[inline(never)]
    fn finish_growth(&self, growth: &mut Growth) {
        if self.reclaim().admit(growth) {
            self.watched.note_growth(self.accounts());
        }
        self.pages().bring_in(growth);
    }

    #[cold]
    #[inline(never)]
    fn make_room(&self, cache: Option<OwnCache>) {
        self.trim(cache, CHUNK);
        self.reclaim().wait_for_other_threads();
    }

    /// The slow path of every free.
    ///
    /// # Safety
    /// `address` is a block of this heap that is out, and the caller gives it up.
    #[inline]
    unsafe fn free(&self, cache: Option<OwnCache>, address: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match Block::at(address) {
                Block::Small(class) if cache.is_some_and(|cache| cache.push(class.index as u8, address)) => {}
                Block::Small(class) => self.classes.free(&self.store, cache.map(OwnCache::bins), class, address),
                Block::Large(span) => self.large(cache).free(span),
            }
        }
    }

    /// Gives back everything that is free, and unmaps runs of `unmap_from` addresses. Returns the bytes.
    fn trim(&self, cache: Option<OwnCache>, unmap_from: usize) -> usize {
        cache.inspect(|cache| self.classes.empty_own_bins(&self.store, cache.bins()));
        self.reclaim().trim(unmap_from)
    }

    /// Gives the calling thread a cache, which is valid until it calls [`Self::retire_cache`] or ends.
    fn new_cache(&self) -> Option<OwnCache> {
        // SAFETY: an orphan's thread has ended.
        let cache = self.caches.take(|orphan| unsafe { self.retire_cache(orphan) });
        cache.inspect(|cache| self.classes.join(cache.bins()))
    }

    /// # Safety
    /// The thread does not use `cache` again.
    unsafe fn retire_cache(&self, cache: OwnCache) {
        self.classes.leave(&self.store, cache.bins());
        self.large(None).drain_cache(&cache.shared().large, true);
        // SAFETY: the caller's promise.
        unsafe { self.caches.give_up(cache) };
    }

    /// Takes every lock that a forked child will use, so that it finds every table whole. It does not wait for system calls that
    /// other threads are making. The spans that those were working on stay out in the child, like the blocks that they held.
    fn freeze(&self, cache: Option<OwnCache>) {
        self.store.files().spill.changes.freeze();
        cache.inspect(|cache| cache.shared().bins.lock.freeze());
        self.caches.spare.freeze();
        self.large.stacks.freeze();
        self.classes.owners().freeze();
        self.peaks.0.freeze();
        self.store.freeze();
    }

    /// Ends the freeze, in the parent or the child.
    ///
    /// # Safety
    /// This thread froze the heap with the same cache, and is in none of its calls.
    unsafe fn thaw(&self, cache: Option<OwnCache>) {
        // SAFETY: the caller's promise.
        unsafe {
            self.store.thaw();
            self.peaks.0.thaw();
            self.classes.owners().thaw();
            self.large.stacks.thaw();
            self.caches.spare.thaw();
            cache.inspect(|cache| cache.shared().bins.lock.thaw());
            self.store.files().spill.changes.thaw();
        }
    }

    /// Stops a child from reusing the free memory that it inherited: each write there would copy a page, on whichever
    /// side of the fork it happened.
    ///
    /// # Safety
    /// The caller is the only thread, and no other `OwnCache` is used again.
    unsafe fn become_child(&self, cache: Option<OwnCache>) {
        let (pages, large, reclaimer) = (self.pages(), self.large(None), self.upkeep().reclaimer());
        // SAFETY: the caller's promise.
        unsafe {
            self.store.files().inherit_spill_files();
            self.store.limit().restart();
        }
        // So that what is freed on the way waits for the sweep.
        self.upkeep().set_reclaimer(Reclaimer::Callers);
        pages.restart();
        self.classes.restart(&self.store, self.caches.iter().map(|cache| &cache.bins), cache.map(OwnCache::bins));
        self.caches.iter().for_each(|cache| large.drain_cache(&cache.large, true));
        large.drain_stacks(true);
        // SAFETY: the caller's promise.
        unsafe { self.caches.restart(cache) };
        for zone in pages.zones() {
            let mut sweep = Sweep::new(0, policy::WORTH_RELEASING);
            while !sweep.is_done() {
                pages.sweep_once(zone, &mut sweep);
            }
        }
        pages.restart();
        self.store.limit().report_size();
        *self.peaks.0.lock() = (Usage::ZERO, 0);
        // SAFETY: the caller's promise.
        unsafe { self.watched.restart(self.accounts()) };
        self.upkeep().set_reclaimer(if reclaimer == Reclaimer::Helper { Reclaimer::Nobody } else { reclaimer });
        self.upkeep().take_request();
    }
}
