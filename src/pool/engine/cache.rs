//! Each thread's small free blocks of each pool, which it takes and drops with no read-modify-write.
//!
//! Rule 4 (own cache): a thread finds only its own caches in its list, and opens one under the engine's lock. An open
//! cache is listed by that engine. A closed one is empty, or that engine lists it as unreachable and cannot end. So
//! it does not matter which engine a closed one was made for.
//! `LAST` is an entry of the list, or none.

use super::Engine;
use super::state::State;
use crate::os::Span;
use crate::pool::stock::{Stock, classes};
use crate::sync::{Biased, per_thread};
use core::cell::{Cell, RefCell};
use core::ptr::null;
use std::sync::Arc;

/// The most that one cache holds, and the most blocks of one class.
const MAX_BYTES: usize = 2 << 20;
const MAX_BLOCKS: usize = if cfg!(all(test, loom)) { 2 } else { 128 };
/// After this many refills in a row, or this many spills, a thread only produces or only consumes. It then moves twice
/// as many blocks each time.
const STREAK: i8 = 8;
/// With more open caches than this, those of threads that have ended do not wait for the next tick.
const MAX_OPEN_CACHES: usize = 16;

pub(super) type Cache = Biased<Bins>;

/// The counters lie apart. Side by side they are updated as one vector, whose load stalls on the last push's store.
#[repr(C)]
pub(super) struct Bins {
    hits: u64,
    /// None grows on the fast path.
    stacks: [Vec<usize>; classes::COUNT],
    bytes: usize,
    /// A bit for each class that has had a slow path since the cache was opened. The others have no room.
    classes: u128,
    /// Refills in a row if positive, and spills if negative.
    streak: i8,
}

struct List(RefCell<Vec<(*const Engine, Arc<Cache>)>>);

const NONE: (*const Engine, *const Cache) = (null(), null());

per_thread! {
    static CACHES: List = List(RefCell::new(Vec::new()));
}

per_thread! {
    static LAST: Cell<(*const Engine, *const Cache)> = Cell::new(NONE);
}

impl Drop for List {
    fn drop(&mut self) {
        let _ = LAST.try_with(|last| last.set(NONE));
    }
}

/// Makes the cache for `engine` the last one used, if this thread has one.
#[cold]
fn switch_to(engine: *const Engine) -> Option<*const Cache> {
    let find = |caches: &List| {
        caches.0.try_borrow().ok()?.iter().find(|(owner, _)| *owner == engine).map(|(_, cache)| Arc::as_ptr(cache))
    };
    CACHES.try_with(find).ok()?.inspect(|&cache| LAST.with(|last| last.set((engine, cache))))
}

#[inline(always)]
fn visit<T>(engine: *const Engine, work: impl FnOnce(&mut Bins) -> Option<T>) -> Option<T> {
    let (owner, cache) = LAST.try_with(Cell::get).ok()?;
    let cache = if owner == engine { cache } else { switch_to(engine)? };
    // SAFETY: rule 4 (own cache), and `work` is one of the two below.
    unsafe { (*cache).visit(work) }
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
    let find = |caches: &List| {
        let mut caches = caches.0.try_borrow_mut().ok()?;
        if let Some((_, cache)) = caches.iter().find(|(owner, _)| *owner == engine) {
            return Some(cache.clone());
        }
        LAST.with(|last| last.set(NONE));
        caches.retain(|(_, cache)| cache.is_open());
        let cache = Arc::new(Biased::new(Bins::new()));
        caches.push((engine, cache.clone()));
        Some(cache)
    };
    CACHES.try_with(find).ok()?
}

fn is_own(cache: &Arc<Cache>) -> bool {
    let is_listed =
        |caches: &List| caches.0.try_borrow().is_ok_and(|all| all.iter().any(|(_, own)| Arc::ptr_eq(own, cache)));
    CACHES.try_with(is_listed).unwrap_or(false)
}

impl Bins {
    fn new() -> Self {
        Self { hits: 0, stacks: [const { Vec::new() }; _], bytes: 0, classes: 0, streak: 0 }
    }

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

    /// Gives a class's stack its capacity.
    fn adopt(&mut self, class: usize) {
        self.classes |= 1 << class;
        let stack = &mut self.stacks[class];
        stack.reserve_exact((MAX_BYTES / classes::size_of(class)).min(MAX_BLOCKS).saturating_sub(stack.len()));
    }

    /// How many blocks a class has after a refill or a spill: half of its share of the cache.
    fn target(&self, class: usize) -> usize {
        (MAX_BYTES / self.classes.count_ones() as usize / classes::size_of(class)).min(MAX_BLOCKS) / 2
    }

    /// Moves the oldest blocks to the transfer cache until each class has at most what `kept` says. Returns how many went.
    fn unload(&mut self, stock: &mut Stock, kept: impl Fn(&Self, usize) -> usize) -> usize {
        let (mut classes, mut total) = (self.classes, 0);
        while classes != 0 {
            let class = classes.trailing_zeros() as usize;
            classes &= classes - 1;
            let count = self.stacks[class].len().saturating_sub(kept(self, class));
            self.stacks[class].drain(..count).for_each(|start| stock.put_in_transfer(class, start));
            self.bytes -= count * classes::size_of(class);
            total += count;
        }
        total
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
            if self.caches.len() >= MAX_OPEN_CACHES {
                self.drop_ended_threads_caches();
            }
            self.caches.push(cache.clone());
        }
        // SAFETY: rule 4 (own cache). `&mut self` shows that the lock is held.
        unsafe { cache.open(|bins| work(self, bins)) }
    }

    /// Adds a batch from the transfer cache to the calling thread's cache.
    pub(super) fn refill(&mut self, cache: &Arc<Cache>, class: usize) {
        if !self.may_cache() {
            return;
        }
        self.with_own_cache(cache, |state, bins| {
            bins.adopt(class);
            bins.streak = bins.streak.max(0).saturating_add(1);
            for _ in 0..bins.target(class) * if bins.streak > STREAK { 2 } else { 1 } {
                let Some(start) = state.stock.take_from_transfer(class) else { return };
                if !bins.push(class, Span::at(start, classes::size_of(class))) {
                    return state.stock.put_in_transfer(class, start);
                }
                state.blocks_out += 1;
            }
        });
    }

    /// Puts `block` in the calling thread's cache, after making room.
    pub(super) fn spill(&mut self, cache: &Arc<Cache>, class: usize, block: Span) {
        self.with_own_cache(cache, |state, bins| {
            bins.adopt(class);
            if !bins.push(class, block) {
                bins.streak = bins.streak.min(0).saturating_sub(1);
                let kept = |bins: &Bins, class| if bins.streak < -STREAK { 0 } else { bins.target(class) };
                state.blocks_out -= bins.unload(&mut state.stock, kept);
                assert!(bins.push(class, block));
            }
        });
    }

    fn take_over(&mut self, bins: &mut Bins) {
        self.blocks_out -= bins.unload(&mut self.stock, |_, _| 0);
        self.hits += core::mem::replace(bins, Bins::new()).hits;
    }

    fn drop_ended_threads_caches(&mut self) {
        let mut caches = core::mem::take(&mut self.caches);
        caches.retain_mut(|cache| Arc::get_mut(cache).map(|cache| self.take_over(cache.get_mut())).is_none());
        self.caches = caches;
    }

    /// Moves the blocks of every thread's cache to the transfer cache. Returns whether any cache was open.
    pub(super) fn close_caches(&mut self) -> bool {
        let caches = core::mem::take(&mut self.caches);
        // SAFETY: rule 4 (own cache). `&mut self` shows that the lock is held.
        if !unsafe { Biased::close(&caches, |bins| self.take_over(bins)) } {
            // A seccomp filter has come since they were opened. What they hold is out of reach until their threads
            // call again or end, and the budget is that much larger meanwhile, so that nobody waits for it.
            self.can_close_caches = false;
            self.stock.pages.limit += caches.len() * self.stock.pages.cost(MAX_BYTES);
            self.unreachable_caches.extend_from_slice(&caches);
        }
        let had_any = !caches.is_empty();
        drop(caches);
        had_any | self.recover_caches()
    }

    /// Takes the blocks of the unreachable caches whose thread is this one or has ended. False if there was none.
    pub(super) fn recover_caches(&mut self) -> bool {
        let mut caches = core::mem::take(&mut self.unreachable_caches);
        let count = caches.len();
        caches.retain_mut(|cache| {
            if let Some(cache) = Arc::get_mut(cache) {
                self.take_over(cache.get_mut());
            } else if is_own(cache) {
                // SAFETY: rule 4 (own cache). `&mut self` shows that the lock is held.
                unsafe { cache.close_own(|bins| self.take_over(bins)) };
            } else {
                return true;
            }
            false
        });
        self.stock.pages.limit -= (count - caches.len()) * self.stock.pages.cost(MAX_BYTES);
        self.unreachable_caches = caches;
        self.unreachable_caches.len() < count
    }

    /// Returns every free block to its slab or to the pages. False if nothing has changed.
    pub(super) fn empty_caches(&mut self) -> bool {
        self.close_caches() | self.stock.empty_transfer()
    }
}
