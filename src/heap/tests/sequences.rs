//! Random sequences of calls, with every block's contents checked and the scanner run after each.

use super::Held;
use crate::heap::map::CHUNK;
use crate::heap::reclaim::AGE;
use crate::heap::{Block, Cache, Heap};
use crate::os::{faults, memory};
use crate::space::classes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Clone, Debug)]
enum Call {
    Alloc {
        size: usize,
        align: usize,
        zeroed: bool,
    },
    /// Makes many blocks of one size, and keeps one in `keep`.
    Burst {
        size: usize,
        count: usize,
        keep: usize,
    },
    /// Frees and allocates one size in turns, as with a scratch buffer, and keeps the last.
    Churn(usize),
    Free(usize),
    Resize(usize, usize),
    Wait(u32),
    WorkAhead,
    Trim,
    ThreadExit,
    ForkAsParent,
    ForkAsChild,
}

/// Up to 2^`bits`, with each doubling as likely as the next.
fn magnitude(bits: core::ops::RangeInclusive<u32>) -> impl Strategy<Value = usize> {
    bits.prop_flat_map(|bits| (1usize << bits) / 2..=1 << bits)
}

fn call(with_children: bool) -> impl Strategy<Value = Call> {
    let size = || prop_oneof![4 => magnitude(0..=20), 4 => magnitude(20..=25), 1 => magnitude(26..=30)];
    let align = prop_oneof![3 => Just(4u32), 1 => 0..=30u32];
    prop_oneof![
        10 => (size(), align, any::<bool>()).prop_map(|(size, shift, zeroed)| Call::Alloc { size, align: 1 << shift, zeroed }),
        3 => (magnitude(4..=18), magnitude(1..=12), magnitude(3..=8)).prop_map(|(size, count, keep)| Call::Burst { size, count: count.min((16 << 20) / size), keep }),
        2 => magnitude(14..=18).prop_map(Call::Churn),
        8 => any::<usize>().prop_map(Call::Free),
        6 => (any::<usize>(), size()).prop_map(|(which, size)| Call::Resize(which, size)),
        4 => (1..=u32::from(AGE)).prop_map(Call::Wait),
        2 => Just(Call::WorkAhead),
        1 => Just(Call::Trim),
        1 => Just(Call::ThreadExit),
        1 => Just(if with_children { Call::ForkAsChild } else { Call::ForkAsParent }),
    ]
}

/// A heap, and three threads that take turns. One that has no cache uses the shared paths.
struct World {
    heap: Box<Heap>,
    caches: [Option<&'static Cache>; 3],
    live: Vec<Held>,
    refusals: usize,
}

impl World {
    fn new() -> Self {
        let heap = Box::new(Heap::new());
        heap.set_has_helper(true);
        Self { caches: [heap.new_cache(), heap.new_cache(), None], heap, live: Vec::new(), refusals: 0 }
    }

    fn alloc(&mut self, thread: usize, size: usize, align: usize, zeroed: bool) -> Option<Held> {
        let held = Held::new(&self.heap, self.caches[thread], size, align, zeroed);
        self.refusals += usize::from(held.is_none());
        held
    }

    fn resize(&mut self, thread: usize, which: usize, size: usize) {
        let is_large = |held: &&mut Held| matches!(Block::at(held.address), Block::Large(_));
        let mut large: Vec<_> = self.live.iter_mut().filter(is_large).collect();
        let Some(index) = which.checked_rem(large.len()) else { return };
        let (held, size) = (&mut *large[index], size.max(classes::MAX_SMALL + 1));
        let Block::Large(span) = Block::at(held.address) else { unreachable!() };
        // SAFETY: the block is ours.
        match unsafe { self.heap.resize_large(self.caches[thread], span, size, held.align) } {
            Some(address) => {
                Held { address, size: size.min(held.size), ..*held }.check();
                *held = Held { address, size, ..*held }.painted();
            }
            None => self.refusals += 1,
        }
    }

    fn apply(&mut self, thread: usize, call: &Call) {
        match *call {
            Call::Alloc { size, align, zeroed } => {
                let held = self.alloc(thread, size, align, zeroed);
                self.live.extend(held);
            }
            Call::Burst { size, count, keep } => {
                let blocks: Vec<_> = (0..count).filter_map(|_| self.alloc(thread, size, 16, false)).collect();
                for (index, held) in blocks.into_iter().enumerate() {
                    if index % keep == 1 { self.live.push(held) } else { held.free(&self.heap, self.caches[count % 3]) }
                }
            }
            Call::Churn(size) => {
                let (heap, cache) = (&self.heap, self.caches[thread]);
                for block in (0..150).filter_map(|_| heap.alloc(cache, size, 16, false)) {
                    // SAFETY: the block is ours.
                    unsafe { heap.free(cache, block) };
                }
                self.apply(thread, &Call::Alloc { size, align: 16, zeroed: false });
            }
            Call::Free(which) => {
                // One of the newest, or the survivors of bursts would crowd out the large blocks.
                if let Some(back) = which.checked_rem(self.live.len().min(8)) {
                    self.live.remove(self.live.len() - 1 - back).free(&self.heap, self.caches[thread]);
                }
            }
            Call::Resize(which, size) => self.resize(thread, which, size),
            Call::Wait(ticks) => self.heap.pass_time(ticks),
            Call::WorkAhead => self.heap.work_ahead(),
            Call::Trim => _ = self.heap.trim(self.caches[thread]),
            Call::ThreadExit => match self.caches[thread].take() {
                // SAFETY: the cache was just forgotten.
                Some(cache) => unsafe { self.heap.retire_cache(cache) },
                None => self.caches[thread] = self.heap.new_cache(),
            },
            Call::ForkAsParent | Call::ForkAsChild => {
                self.heap.freeze();
                self.apply(thread, &Call::Burst { size: 100, count: 10, keep: 4 });
                self.heap.thaw();
                if matches!(call, Call::ForkAsChild) {
                    self.heap.become_child(self.caches[thread]);
                    self.caches = [self.caches[thread], None, None];
                }
            }
        }
    }

    fn scan_with_residency(&self) {
        for span in self.heap.scan(&self.live) {
            let mut pieces = span.inner(memory::page_size()).pieces(CHUNK).take(64);
            assert!(pieces.all(|piece| memory::resident_bytes(piece) == Ok(0)), "{span:x?} is resident");
        }
    }
}

fn calls(with_children: bool) -> impl Strategy<Value = Vec<(usize, Call)>> {
    prop::collection::vec((0..3usize, call(with_children)), 1..80)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 200, ..ProptestConfig::default() })]

    #[test]
    fn any_sequence_keeps_contents_and_gives_everything_back(calls in calls(false)) {
        let mut world = World::new();
        for (thread, call) in &calls {
            world.apply(*thread, call);
            world.scan_with_residency();
        }
        prop_assert_eq!(world.refusals, 0);
        prop_assert_eq!(world.heap.wind_up(world.live), 0);
    }

    #[test]
    fn any_system_call_may_fail(calls in calls(true), seed: u64, percent in 1..60u32) {
        let mut world = World::new();
        for (step, (thread, call)) in (0..).zip(&calls) {
            faults::with(seed ^ step, percent, || world.apply(*thread, call));
            world.heap.scan(&world.live);
        }
        let later = [100, 100_000, 10_000_000].map(|size| world.alloc(0, size, 16, true).expect("later calls succeed"));
        world.live.extend(later);
        world.heap.wind_up(world.live);
    }
}

#[test]
fn pages_are_kept_for_their_age_and_no_longer() {
    let mut world = World::new();
    for size in [48, 3000, 100 << 10, 5 << 20] {
        world.apply(0, &Call::Burst { size, count: (10 << 20) / size, keep: 1 });
    }
    let idle = world.heap.stats().current.idle;
    assert!(idle >= 8 << 20);
    (1..AGE).for_each(|_| world.heap.pass_time(1));
    assert!(world.heap.stats().current.idle >= idle);
    (0..2).for_each(|_| world.heap.pass_time(1));
    let usage = world.heap.stats().current;
    assert_eq!((usage.cached, usage.stranded, usage.idle), (0, 0, 0));
    assert_eq!(world.heap.wind_up(world.live), 0);
}

#[test]
fn light_use_does_not_keep_a_large_extent_resident() {
    let mut world = World::new();
    world.apply(0, &Call::Burst { size: 8 << 20, count: 8, keep: 1 });
    for _ in 0..=AGE {
        world.apply(0, &Call::Burst { size: 100 << 10, count: 1, keep: 1 });
        world.heap.pass_time(1);
    }
    assert!(world.heap.stats().current.idle <= 2 * CHUNK);
    assert_eq!(world.heap.wind_up(world.live), 0);
}

#[test]
fn only_a_thread_that_churns_gets_rounded_medium_blocks() {
    let mut world = World::new();
    let size = 129 << 10;
    world.apply(0, &Call::Burst { size, count: 300, keep: 2 });
    assert!(world.live.iter().all(|held| Block::at(held.address).size() == 132 << 10));
    // More than once, since earning needs speed and the machine may stall.
    (0..20).for_each(|_| world.apply(0, &Call::Churn(size)));
    assert_eq!(Block::at(world.live.last().unwrap().address).size(), 144 << 10);
    assert_eq!(world.heap.wind_up(world.live), 0);
}

#[test]
fn the_scanner_notices_a_lost_block() {
    let mut world = World::new();
    world.alloc(0, 100, 16, false).unwrap();
    let scan = std::panic::AssertUnwindSafe(|| world.heap.scan(&[]));
    assert!(std::panic::catch_unwind(scan).is_err());
}
