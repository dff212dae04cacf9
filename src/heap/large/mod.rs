//! Blocks above the size classes, each cut to size.

mod cache;
mod contents;
mod resize;
mod spilled;
mod stacks;

pub(super) use cache::{LargeCache, OwnLargeCache};
#[cfg(not(all(test, loom)))]
pub(super) use contents::copy;

use super::map::{MAP, MAX_LARGE};
use super::pages::{Block, Growth, Pages, Placed, Request};
use super::policy::{Call, GLIBC_UNMAPS_ABOVE, RESET_FROM};
use super::spill::Home;
use super::store::Store;
use crate::os::Span;
use crate::os::backing::CHUNK;
use crate::settings;
use crate::space::{GRANULE, Shape, State};
use crate::sync::plain::{AtomicBool, AtomicU32};
use crate::sync::{Lock, Relaxed, const_fn};
use stacks::{CachedSize, SharedStacks};

/// `None` for a request that can never be met.
fn shape(size: usize, align: usize) -> Option<Shape> {
    // Where every free releases, a chunk that two blocks share is never empty, and so never gets a huge page.
    let align = if settings::idle_ms() == 0 && size >= CHUNK { align.max(CHUNK) } else { align };
    (size <= MAX_LARGE && align <= MAX_LARGE).then(|| Shape::new(size.max(1).next_multiple_of(GRANULE), align))
}

/// What all threads share of the large blocks.
pub(super) struct SharedLarge {
    /// Set by the preloaded library, which reports the program's calls to `mprotect` and `madvise`.
    sees_changes: AtomicBool,
    open_caches: AtomicU32,
    pub(super) stacks: Lock<SharedStacks>,
}

impl SharedLarge {
    const_fn! {
        pub(super) fn new() -> Self {
            Self { sees_changes: AtomicBool::new(false), open_caches: AtomicU32::new(0), stacks: Lock::new(SharedStacks::new()) }
        }
    }

    #[cfg_attr(all(test, loom), expect(dead_code))]
    pub(super) fn note_that_changes_are_reported(&self) {
        self.sees_changes.store(true, Relaxed);
    }
}

/// The large blocks, as one thread uses them.
#[derive(Clone, Copy)]
pub(super) struct Large<'a> {
    pub(super) store: &'a Store,
    pub(super) shared: &'a SharedLarge,
    pub(super) cache: Option<OwnLargeCache<'a>>,
}

impl Large<'_> {
    #[inline]
    fn pages(&self) -> &Pages {
        self.store.pages()
    }

    /// For a request that the cache has turned down. A second try, after memory has run out, is not rounded for the cache.
    #[inline(never)]
    pub(super) fn alloc(&self, size: usize, align: usize, zeroed: bool, is_first_try: bool) -> Option<(usize, Growth)> {
        let exact = shape(size, align)?;
        let cached = self.cache.filter(|_| !zeroed && is_first_try).and_then(|cache| {
            self.note_alloc(cache);
            Some((cache, cache.cached_size(size, align)?))
        });
        if let Some(block) = cached.and_then(|(cache, rounded)| self.refill(cache, rounded, size)) {
            return Some((block, Growth::NONE));
        }
        let home = self.store.files().choose_home(exact.len, exact.len, exact.len);
        let spilled = if let Home::File = home { self.alloc_spilled(exact, zeroed) } else { None };
        spilled.map(|block| (block, Growth::SPILLED)).or_else(|| self.alloc_in_ram(cached, exact, size, zeroed))
    }

    /// `cached` is the size that the thread's cache would round it to.
    #[inline(always)]
    fn alloc_in_ram(
        &self,
        cached: Option<(OwnLargeCache, CachedSize)>,
        exact: Shape,
        size: usize,
        zeroed: bool,
    ) -> Option<(usize, Growth)> {
        let shape = Shape { len: cached.map_or(exact.len, |(_, size)| size.len()), ..exact };
        let request = Request::block(shape, Span::at(0, size), if zeroed { Call::Zeroed } else { Call::Plain });
        let mut placed = Placed::NONE;
        self.pages().alloc(&request, &mut placed)?;
        // SAFETY: rule 1 (one owner). The block is ours until we return it.
        unsafe {
            placed.pieces.spans(State::Idle).filter(|_| zeroed).for_each(|used| contents::clear(used, &placed));
            self.pages().watch(&mut placed);
        }
        cached.inspect(|&(cache, size)| cache.note_miss(size, placed.zone.kind));
        Some((placed.span.start, placed.growth))
    }

    /// Undoes what the program may have done to the pages of `part`, which a block of `block_len` bytes gives up.
    #[inline]
    fn reset(&self, part: Span, block_len: usize) {
        let frees_very_often = || self.cache.is_some_and(OwnLargeCache::frees_very_often);
        let is_unseen = || block_len >= RESET_FROM && !self.shared.sees_changes.load(Relaxed) && !frees_very_often();
        // A program may also change its pages by bare system calls, and rely on glibc's unmapping them.
        if MAP.take_changed(part) || block_len > GLIBC_UNMAPS_ABOVE || is_unseen() {
            self.pages().make_ordinary(part);
        }
    }

    /// # Safety
    /// `block` is a large block of this heap that the caller gives up.
    #[inline]
    pub(super) unsafe fn free(&self, block: Span) {
        self.reset(block, block.len());
        // SAFETY: the caller's promise.
        unsafe {
            if !self.cache.is_some_and(|cache| self.keep(cache, block)) {
                self.free_to_store(block);
            }
        }
    }

    /// # Safety
    /// `block` is a large block of this heap that the caller gives up.
    #[inline(never)]
    unsafe fn free_to_store(&self, block: Span) {
        self.store.files().note_freed_size(block.len(), block.len());
        // SAFETY: the caller's promise.
        unsafe { if MAP.is_spilled(block.start) { self.cut_back_spilled(block, 0) } else { self.cut_back(block, 0) } }
    }

    /// Shortens a block in RAM to `len` bytes, or with 0 frees it.
    ///
    /// # Safety
    /// The caller owns the block, and gives up the rest of it.
    #[inline]
    unsafe fn cut_back(&self, block: Span, len: usize) {
        // SAFETY: the caller's promise.
        self.store.limit().after_free(unsafe { self.pages().cut_back(Block::of(block), len) });
    }
}
