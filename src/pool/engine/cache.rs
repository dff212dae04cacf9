//! Each thread's small free blocks of each pool, which it takes and drops with no read-modify-write.
//!
//! Rule 4 (own cache): a thread finds only its own caches in its list, and opens one under the engine's lock. An open
//! cache is listed by that engine. A closed one is empty, so it does not matter which engine it was made for.

use super::Engine;
use super::state::State;
use crate::os::Span;
use crate::pool::stock::{Stock, classes};
use crate::sync::{Biased, per_thread};
use core::cell::RefCell;
use std::sync::Arc;

/// The most that one cache holds, and the most blocks of one class.
const MAX_BYTES: usize = 1 << 20;
const MAX_BLOCKS: usize = if cfg!(all(test, loom)) { 2 } else { 128 };
/// With more open caches than this, those of threads that have ended do not wait for the next tick.
const CROWD: usize = 16;

pub(super) type Cache = Biased<Bins>;

pub(super) struct Bins {
    /// None grows on the fast path.
    stacks: [Vec<usize>; classes::COUNT],
    bytes: usize,
    hits: u64,
}

per_thread! {
    static CACHES: RefCell<Vec<(*const Engine, Arc<Cache>)>> = RefCell::new(Vec::new());
}

#[inline(always)]
fn visit<T>(engine: *const Engine, work: impl FnOnce(&mut Bins) -> Option<T>) -> Option<T> {
    let visit = |caches: &RefCell<Vec<(*const Engine, Arc<Cache>)>>| {
        // SAFETY: the list changes only in `own`, which `work` does not call.
        let caches = unsafe { caches.try_borrow_unguarded() }.ok()?;
        let (_, cache) = caches.iter().find(|(owner, _)| *owner == engine)?;
        // SAFETY: rule 4 (own cache), and `work` is one of the two below.
        unsafe { cache.visit(work) }
    };
    CACHES.try_with(visit).ok()?
}

#[inline(always)]
pub(super) fn pop(engine: *const Engine, class: usize) -> Option<usize> {
    visit(engine, |bins| {
        let start = bins.stacks.get_mut(class)?.pop()?;
        bins.bytes -= classes::size_of(class);
        bins.hits += 1;
        Some(start)
    })
}

#[inline(always)]
pub(super) fn push(engine: *const Engine, class: usize, block: Span) -> bool {
    visit(engine, |bins| bins.push(class, block).then_some(())).is_some()
}

/// This thread's cache for `engine`, unless the thread is ending.
pub(super) fn own(engine: *const Engine) -> Option<Arc<Cache>> {
    let find = |caches: &RefCell<Vec<(*const Engine, Arc<Cache>)>>| {
        let mut caches = caches.try_borrow_mut().ok()?;
        if let Some((_, cache)) = caches.iter().find(|(owner, _)| *owner == engine) {
            return Some(cache.clone());
        }
        caches.retain(|(_, cache)| cache.is_open());
        let cache = Arc::new(Biased::new(Bins { stacks: [const { Vec::new() }; _], bytes: 0, hits: 0 }));
        caches.push((engine, cache.clone()));
        Some(cache)
    };
    CACHES.try_with(find).ok()?
}

impl Bins {
    #[inline(always)]
    fn push(&mut self, class: usize, block: Span) -> bool {
        let Some(stack) = self.stacks.get_mut(class) else { return false };
        let has_room = stack.len() < stack.capacity() && self.bytes + block.len() <= MAX_BYTES;
        if has_room {
            stack.push(block.start);
            self.bytes += block.len();
        }
        has_room
    }

    /// Readies a class's stack, and returns how many blocks move to or from the store at a time.
    fn batch(&mut self, class: usize) -> usize {
        let capacity = (MAX_BYTES / classes::size_of(class)).min(MAX_BLOCKS);
        let stack = &mut self.stacks[class];
        stack.reserve_exact(capacity.saturating_sub(stack.len()));
        capacity / 2
    }

    /// Moves up to `count` of a class's oldest blocks to the store, and returns how many.
    fn unload(&mut self, class: usize, count: usize, stock: &mut Stock) -> usize {
        let count = count.min(self.stacks[class].len());
        self.stacks[class].drain(..count).for_each(|start| stock.store(class, start));
        self.bytes -= count * classes::size_of(class);
        count
    }

    fn unload_all(&mut self, stock: &mut Stock) -> usize {
        (0..classes::COUNT).map(|class| self.unload(class, usize::MAX, stock)).sum()
    }
}

impl State {
    /// A block in a cache is out of a waiter's reach, and keeps a closed engine from ending.
    pub(super) fn may_cache(&self) -> bool {
        self.can_close_caches && !self.is_closed && self.queue.is_empty()
    }

    fn with_own_cache(&mut self, cache: &Arc<Cache>, work: impl FnOnce(&mut Self, &mut Bins)) {
        self.note_activity();
        if !cache.is_open() {
            if self.caches.len() >= CROWD {
                self.drop_orphans();
            }
            self.caches.push(cache.clone());
        }
        // SAFETY: rule 4 (own cache). `&mut self` shows that the lock is held.
        unsafe { cache.open(|bins| work(self, bins)) }
    }

    /// Adds a batch from the store to the calling thread's cache.
    pub(super) fn refill(&mut self, cache: &Arc<Cache>, class: usize) {
        if !self.may_cache() {
            return;
        }
        self.with_own_cache(cache, |state, bins| {
            for _ in 0..bins.batch(class) {
                let Some(start) = state.stock.take_stored(class) else { return };
                if !bins.push(class, Span::at(start, classes::size_of(class))) {
                    return state.stock.store(class, start);
                }
                state.blocks_out += 1;
            }
        });
    }

    /// Puts `block` in the calling thread's cache, after making room.
    pub(super) fn spill(&mut self, cache: &Arc<Cache>, class: usize, block: Span) {
        self.with_own_cache(cache, |state, bins| {
            let batch = bins.batch(class);
            if bins.push(class, block) {
                return;
            }
            // Where the class has less than a batch, it is the others that fill the cache.
            let is_own_fault = bins.stacks[class].len() >= batch;
            let stock = &mut state.stock;
            state.blocks_out -= if is_own_fault { bins.unload(class, batch, stock) } else { bins.unload_all(stock) };
            assert!(bins.push(class, block));
        });
    }

    fn take_over(&mut self, bins: &mut Bins) {
        self.blocks_out -= bins.unload_all(&mut self.stock);
        self.hits += core::mem::take(&mut bins.hits);
    }

    fn drop_orphans(&mut self) {
        let mut caches = core::mem::take(&mut self.caches);
        caches.retain_mut(|cache| Arc::get_mut(cache).map(|orphan| self.take_over(orphan.get_mut())).is_none());
        self.caches = caches;
    }

    /// Moves the blocks of every thread's cache to the store. Returns whether any cache was open.
    pub(super) fn close_caches(&mut self) -> bool {
        let caches = core::mem::take(&mut self.caches);
        // SAFETY: rule 4 (own cache). `&mut self` shows that the lock is held.
        unsafe { Biased::close(&caches, |bins| self.take_over(bins)) };
        !caches.is_empty()
    }

    /// Returns every free block to its slab or to the pages. False if nothing has changed.
    pub(super) fn empty_caches(&mut self) -> bool {
        self.close_caches() | self.stock.empty_store()
    }
}
