//! loom models of the heap's protocols, on the heap that ships and on real pages.
//!
//! Each ends with the scanner, which finds a block with two owners or none. A page that is released under a live
//! block shows in the block's contents.

use super::Held;
use crate::heap::activity::Activity;
use crate::heap::pages::ZoneId;
use crate::heap::policy::{AHEAD, ChurnMeter};
use crate::heap::{Block, Heap, OwnCache};
use crate::os::Span;
use crate::space::Sweep;
use crate::sync::{AtomicU32, Lock, Relaxed, heavy_fence, light_fence};
use loom::thread::{Builder, JoinHandle};
use std::sync::Arc;

const TINY: usize = 64;
/// A slab holds four of these.
const BULKY: usize = 32 << 10;
const CACHED: usize = 64 << 10;
const LARGE: usize = 512 << 10;
/// Too long to be predicted from the others, and for the addresses that are mapped beforehand.
const SPARSE: usize = 2200 << 10;

fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().stack_size(1 << 17).spawn(body).unwrap()
}

/// A thread's view of the heap.
#[derive(Clone)]
struct User {
    heap: Arc<Heap>,
    cache: Option<OwnCache>,
}

// SAFETY: each model uses a cache on one thread at a time, and hands it over by starting or joining a thread.
unsafe impl Send for User {}

impl User {
    fn with_cache(&self) -> Self {
        Self { heap: self.heap.clone(), cache: self.heap.new_cache() }
    }

    fn alloc(&self, size: usize, count: usize) -> Vec<Held> {
        (0..count).map(|_| Held::new(&self.heap, self.cache, size, 16, false).unwrap()).collect()
    }

    fn free(&self, blocks: Vec<Held>) {
        blocks.into_iter().for_each(|held| held.free(&self.heap, self.cache));
    }

    fn resize(&self, held: Held, size: usize) -> Vec<Held> {
        let Block::Large(span) = Block::at(held.address) else { unreachable!() };
        // SAFETY: the block is ours.
        let address = unsafe { self.heap.resize_large(self.cache, span, size, 16) }.unwrap();
        vec![Held { address, size: size.min(held.size), ..held }]
    }

    /// Closes and empties every bin, with the fence between.
    fn drain_bins(&self) {
        let heap = &self.heap;
        heap.caches.iter().for_each(|cache| _ = heap.classes.close_bins(&cache.bins, 0, true));
        let fenced = heap.classes.fence_closed_bins().unwrap();
        heap.caches.iter().for_each(|cache| heap.classes.empty_closed_bins(&heap.store, &cache.bins, fenced, true));
    }

    fn release_idle_pages(&self) {
        for zone in [0, 1, 2].map(ZoneId::from_index) {
            self.heap.pages().sweep_once(zone, &mut Sweep::new(0, 0));
        }
    }

    fn retire(self) {
        // SAFETY: the thread makes no further call.
        unsafe { self.heap.retire_cache(self.cache.unwrap()) }
    }
}

/// Explores `scenario`, which gets a thread without a cache and returns the blocks that are still live.
fn model(scenario: fn(User) -> Vec<Held>) {
    model_with_preemptions(2, scenario);
}

/// Growth makes too many steps for two preemptions.
fn model_with_growth(scenario: fn(User) -> Vec<Held>) {
    model_with_preemptions(1, scenario);
}

fn model_with_preemptions(count: usize, scenario: fn(User) -> Vec<Held>) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(count);
    builder.max_branches = 100_000;
    builder.check(move || {
        let run = move || {
            let user = User { heap: Heap::for_test().into(), cache: None };
            // Grows the heap beforehand, so that the scenario's steps are its own.
            user.free(user.alloc(LARGE, 3));
            let live = scenario(user.clone());
            assert_eq!(user.heap.wind_up(live), 0);
        };
        spawn(run).join().unwrap();
    });
}

/// Runs `other` on a new thread beside `own`, and returns the blocks of both.
fn race(other: impl FnOnce() -> Vec<Held> + Send + 'static, own: impl FnOnce() -> Vec<Held>) -> Vec<Held> {
    let other = spawn(other);
    own().into_iter().chain(other.join().unwrap()).collect()
}

/// Makes a step that keeps no block.
fn just<T>(step: impl FnOnce() -> T) -> impl FnOnce() -> Vec<Held> {
    move || {
        step();
        Vec::new()
    }
}

#[test]
fn cross_thread_free_against_allocation() {
    model(|user| {
        let (blocks, freer) = (user.alloc(BULKY, 2), user.clone());
        race(just(move || freer.free(blocks)), || user.alloc(BULKY, 2))
    });
}

#[test]
fn batch_exchange() {
    model(|user| {
        let (producer, consumer) = (user.with_cache(), user.with_cache());
        let blocks = producer.alloc(TINY, 5);
        race(just(move || consumer.free(blocks)), || producer.alloc(TINY, 3))
    });
}

#[test]
fn emptying_a_bin_against_its_owner() {
    model(|user| {
        let owner = user.with_cache();
        owner.free(owner.alloc(TINY, 2));
        let work = || {
            let mut blocks = owner.alloc(TINY, 2);
            owner.free(blocks.split_off(1));
            blocks
        };
        race(just(move || user.drain_bins()), work)
    });
}

#[test]
fn thread_exit_against_reclaim() {
    model(|user| {
        let leaver = user.with_cache();
        let mut blocks = leaver.alloc(TINY, 3);
        leaver.free(blocks.split_off(1));
        blocks.extend(race(just(move || leaver.retire()), || {
            user.drain_bins();
            user.alloc(TINY, 1)
        }));
        blocks
    });
}

#[test]
fn releasing_idle_pages_against_large_blocks() {
    model(|user| {
        let (blocks, helper) = (user.alloc(LARGE, 1), user.clone());
        race(just(move || helper.release_idle_pages()), || {
            user.free(blocks);
            user.alloc(LARGE, 2)
        })
    });
}

fn release_holes(user: &User) -> impl FnOnce() -> Vec<Held> + use<> {
    let heap = user.heap.clone();
    just(move || heap.classes.owners().release_holes(&heap.store, 0, 1, 0, true))
}

#[test]
fn releasing_holes_against_allocation() {
    model(|user| {
        let mut blocks = user.alloc(BULKY, 4);
        user.free(blocks.split_off(2));
        blocks.extend(race(release_holes(&user), || user.alloc(BULKY, 2)));
        blocks
    });
}

#[test]
fn releasing_holes_against_the_last_free() {
    model(|user| {
        let mut blocks = user.alloc(BULKY, 2);
        user.free(blocks.split_off(1));
        race(release_holes(&user), || {
            user.free(blocks);
            user.alloc(LARGE, 3)
        })
    });
}

#[test]
fn two_threads_empty_one_bin_against_its_owner() {
    model_with_preemptions(1, |user| {
        let (owner, closer) = (user.with_cache(), user.clone());
        owner.free(owner.alloc(TINY, 2));
        let second = spawn(move || closer.drain_bins());
        let blocks = race(just(move || user.drain_bins()), || owner.alloc(TINY, 1));
        second.join().unwrap();
        blocks
    });
}

#[test]
fn two_threads_map_addresses_and_purge_for_them() {
    model_with_growth(|user| {
        let other = user.clone();
        race(move || other.alloc(SPARSE, 1), || user.alloc(SPARSE, 1))
    });
}

#[test]
fn realloc_in_place_against_a_neighbour() {
    model(|user| {
        let (mut blocks, other) = (user.alloc(LARGE, 1), user.clone());
        race(move || other.alloc(LARGE, 1), || user.resize(blocks.remove(0), 2 * LARGE))
    });
}

#[test]
fn realloc_that_moves_against_a_release() {
    model_with_growth(|user| {
        // Written only at its head, so its pages are moved.
        let address = user.heap.alloc(None, SPARSE, 16, false).unwrap();
        let (held, helper) = (Held { address, size: TINY, align: 16, tag: 1 }.painted(), user.clone());
        let mut blocks = user.alloc(SPARSE, 1);
        blocks.extend(race(just(move || helper.release_idle_pages()), || user.resize(held, 4 * SPARSE)));
        blocks
    });
}

#[test]
fn idle_chunks_cross_arenas_against_their_own_arena() {
    model_with_growth(|user| {
        user.free(user.alloc(LARGE, 12));
        let mover = user.clone();
        let move_and_alloc = move || {
            mover.heap.change_arena();
            mover.alloc(LARGE, 1)
        };
        race(move_and_alloc, || user.alloc(LARGE, 1))
    });
}

#[test]
fn working_ahead_against_use_and_release() {
    model_with_growth(|user| {
        user.free(user.alloc(LARGE, 10));
        let mut blocks = user.alloc(LARGE, 1);
        // The idle pages after that block stand for the chunks that its growth would have planned.
        let ahead = Span::at(blocks[0].address + LARGE, AHEAD / 4);
        user.heap.pages().set_ahead(ahead);
        let helper = user.clone();
        blocks.extend(race(just(move || helper.heap.pages().work_ahead()), || {
            user.release_idle_pages();
            user.alloc(LARGE, 1)
        }));
        // The helper must not have brought in a page that counts as released.
        let mut released = user.heap.scan(&blocks).into_iter().map(|span| span.overlap(ahead));
        assert!(released.all(|span| span.is_empty() || crate::os::memory::resident_bytes(span) == Ok(0)));
        blocks
    });
}

#[test]
fn emptying_a_cache_of_large_blocks_against_its_owner() {
    model(|user| {
        let owner = user.with_cache();
        (0..4).for_each(|_| owner.free(owner.alloc(CACHED, 2)));
        assert!((CACHED..=ChurnMeter::BUDGET).contains(&user.heap.stats().current.cached));
        let drain =
            move || user.heap.caches.iter().for_each(|cache| user.heap.large(None).drain_cache(&cache.large, true));
        race(just(drain), || {
            owner.free(owner.alloc(CACHED, 1));
            owner.alloc(CACHED, 1)
        })
    });
}

#[test]
fn a_cache_passes_from_an_ending_thread_to_a_new_one() {
    model(|user| {
        let leaver = user.with_cache();
        let mut blocks = leaver.alloc(TINY, 2);
        leaver.free(blocks.split_off(1));
        blocks.extend(race(just(move || leaver.retire()), || user.with_cache().alloc(TINY, 1)));
        blocks
    });
}

/// Each thread stores, fences and reads the other's word. With a true pair of fences, one of them sees the store.
fn fences_pair_up(first: fn(), second: fn()) {
    loom::model(move || {
        // The first fence of a model sets them all up, which orders it before the others.
        heavy_fence();
        let words = Arc::new([AtomicU32::new(0), AtomicU32::new(0)]);
        let run = move |words: &[AtomicU32; 2], own: usize| {
            words[own].store(1, Relaxed);
            [first, second][own]();
            words[1 - own].load(Relaxed)
        };
        let theirs = words.clone();
        let other = spawn(move || run(&theirs, 1));
        assert!(run(&words, 0) + other.join().unwrap() > 0, "neither saw the other");
    });
}

#[test]
fn a_light_fence_pairs_with_a_heavy_one() {
    fences_pair_up(light_fence, || _ = heavy_fence());
}

#[test]
#[should_panic = "neither saw the other"]
fn two_light_fences_are_no_pair() {
    fences_pair_up(light_fence, light_fence);
}

#[test]
fn the_helper_never_sleeps_through_a_report() {
    loom::model(|| {
        let activity = Arc::new(Activity::new());
        let reporter = activity.clone();
        let reporter = spawn(move || reporter.report());
        // A lost report would leave this thread asleep, which loom calls a deadlock.
        while !activity.take() {
            activity.sleep(None);
        }
        reporter.join().unwrap();
    });
}

#[test]
fn the_lock_excludes_and_wakes() {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(|| {
        let count = Arc::new(Lock::new(0));
        let others = [count.clone(), count.clone()].map(|count| spawn(move || *count.lock() += 1));
        *count.lock() += 1;
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(*count.lock(), 3);
    });
}
