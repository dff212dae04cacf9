//! loom models of the concurrent free paths, on the heap that ships and on real pages.
//!
//! Each ends with the scanner, which finds a block with two owners or none. A page that is released under a live
//! block shows in the block's contents.

use super::Held;
use crate::heap::activity::Activity;
use crate::heap::pages::Sweep;
use crate::heap::{Cache, Heap};
use crate::space::classes::{self, CLASSES};
use crate::sync::Lock;
use loom::thread::{Builder, JoinHandle};
use std::sync::Arc;

const TINY: usize = 64;
/// A slab holds four of these.
const BULKY: usize = 32 << 10;
const LARGE: usize = 512 << 10;

fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().stack_size(1 << 17).spawn(body).unwrap()
}

/// A thread's view of the heap.
#[derive(Clone)]
struct User {
    heap: Arc<Heap>,
    cache: Option<&'static Cache>,
}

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
}

/// Explores `scenario`, which gets a thread without a cache and returns the blocks that are still live.
fn model(scenario: fn(User) -> Vec<Held>) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 100_000;
    builder.check(move || {
        let run = move || {
            let user = User { heap: Arc::new(Heap::new()), cache: None };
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
        race(just(move || user.heap.drain_quiet_bins(true)), work)
    });
}

#[test]
fn thread_exit_against_reclaim() {
    model(|user| {
        let leaver = user.with_cache();
        let mut blocks = leaver.alloc(TINY, 3);
        leaver.free(blocks.split_off(1));
        // SAFETY: the thread makes no further call.
        let exit = move || unsafe { leaver.heap.retire_cache(leaver.cache.unwrap()) };
        blocks.extend(race(just(exit), || {
            user.heap.drain_quiet_bins(true);
            user.alloc(TINY, 1)
        }));
        blocks
    });
}

#[test]
fn releasing_idle_pages_against_large_blocks() {
    model(|user| {
        let (blocks, heap) = (user.alloc(LARGE, 1), user.heap.clone());
        race(just(move || heap.sweep(Sweep::new(0, 0))), || {
            user.free(blocks);
            user.alloc(LARGE, 2)
        })
    });
}

fn release_holes(user: &User) -> impl FnOnce() -> Vec<Held> + use<> {
    let heap = user.heap.clone();
    just(move || heap.release_holes(&CLASSES[classes::index_for(BULKY, 16).unwrap() as usize], 0))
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
