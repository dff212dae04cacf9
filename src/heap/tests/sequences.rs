//! Seeded random sequences of calls, and some chosen ones.

use super::world::{self, Call, World};
use crate::heap::Block;
use crate::heap::map::CHUNK;
use crate::heap::pages::Purpose;
use crate::heap::reclaim::AGE;
use crate::os::Span;
use crate::space::Shape;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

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

fn calls(with_children: bool) -> impl Strategy<Value = Vec<(usize, Call)>> {
    prop::collection::vec((0..3usize, call(with_children)), 1..80)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 200, ..ProptestConfig::default() })]

    #[test]
    fn any_sequence_keeps_contents_and_gives_everything_back(calls in calls(false)) {
        world::run(&calls);
    }

    #[test]
    fn any_system_call_may_fail(calls in calls(true), seed: u64, percent in 1..60u32) {
        world::run_with_faults(&calls, seed, percent);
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
fn one_thread_does_not_excuse_anothers_growth_from_trading() {
    let world = World::new();
    let mut pages = world.heap.pages.lock();
    pages.place(Shape::new(3 * CHUNK, 16), Purpose::Block, Span::EMPTY).unwrap();
    let excess = pages.excess();
    pages.settle(0);
    assert_eq!(pages.excess(), excess);
    pages.settle(CHUNK);
    assert!((CHUNK..=excess - CHUNK).contains(&pages.excess()));
}

#[test]
fn the_scanner_notices_a_lost_block() {
    let mut world = World::new();
    world.alloc(0, 100, 16, false).unwrap();
    let scan = std::panic::AssertUnwindSafe(|| world.heap.scan(&[]));
    assert!(std::panic::catch_unwind(scan).is_err());
}
