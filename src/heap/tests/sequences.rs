//! Seeded random sequences of calls, and some chosen ones.

use super::Held;
use super::twin::{ACTS, Act, UNITS};
use super::world::{self, Call, World};
use crate::heap::pages::{ZoneId, ZoneKind};
use crate::heap::policy::{AGE, HELPER_FROM};
use crate::heap::{Block, Heap};
use crate::os::backing::CHUNK;
use crate::os::{faults, memory};
use crate::space::classes;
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
        2 => magnitude(14..=22).prop_map(Call::Churn),
        2 => (magnitude(15..=26), 1..6usize).prop_map(|(size, factor)| Call::Reserve(size, factor)),
        1 => prop_oneof![Just(Call::ChangeArena), Just(Call::SwitchHelper), (0..24u32).prop_map(|shift| Call::Pace(1u64 << shift))],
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

/// The same with a limit from the start, which changes now and then, and with the program's own calls on a spilled block.
fn calls_near_a_limit(with_children: bool) -> impl Strategy<Value = Vec<(usize, Call)>> {
    let limit = || prop_oneof![2 => Just(1), 3 => magnitude(22..=27), 1 => Just(0)].prop_map(Call::Limit);
    let change = (0..UNITS, 1..=UNITS, prop::sample::select(&ACTS[..]));
    let call = prop_oneof![
        20 => call(with_children),
        2 => limit(),
        2 => Just(Call::ForkAsParent),
        20 => change.prop_map(|(first, units, act)| Call::Change { first, units, act }),
        2 => Just(Call::FreeChanged),
    ];
    let rest = prop::collection::vec((0..3usize, call), 1..120);
    (limit(), rest).prop_map(|(first, rest)| [vec![(0, first)], rest].concat())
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

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 200, ..ProptestConfig::default() })]

    #[test]
    fn any_sequence_that_spills_keeps_contents_and_gives_the_disk_back(calls in calls_near_a_limit(false)) {
        world::run(&calls);
    }

    #[test]
    fn any_system_call_may_fail_while_spilling(calls in calls_near_a_limit(true), seed: u64, percent in 1..30u32) {
        world::run_with_faults(&calls, seed, percent);
    }
}

#[test]
fn spilled_pages_that_keep_a_protection_are_not_handed_out_again() {
    let mut world = World::new();
    world.apply(0, &Call::Limit(1));
    world.apply(0, &Call::Change { first: 0, units: UNITS, act: Act::Protect(libc::PROT_NONE) });
    faults::with(0, 100, || world.apply(0, &Call::FreeChanged));
    world.apply(0, &Call::Burst { size: 100 << 10, count: 30, keep: 2 });
    assert!(world.heap.wind_up(world.live) > 0, "the block was not spilled, or its pages were reused");
}

#[test]
fn a_lock_does_not_spread_when_spilled_pages_are_copied_to_ram() {
    let change = |first, units, act| Call::Change { first, units, act };
    let [wipe, drop] = [libc::MADV_WIPEONFORK, libc::MADV_DONTNEED].map(Act::Advise);
    let calls = [
        Call::Limit(1),
        change(2, 1, Act::Lock),
        Call::ForkAsParent,
        change(1, 1, Act::Lock),
        change(1, 1, Act::Unlock),
    ];
    let later = [change(0, UNITS, wipe)].into_iter().chain((0..UNITS).map(|unit| change(unit, 1, drop)));
    world::run(&calls.into_iter().chain(later).map(|call| (0, call)).collect::<Vec<_>>());
}

#[test]
fn fewer_pages_stay_idle_near_a_limit() {
    let idle_under = |limit: usize| {
        let mut world = World::new();
        world
            .heap
            .store
            .limit()
            .set_level(crate::limit::Level { limit, resident: 0, promised: 0, is_stated: false }, 0);
        world.apply(0, &Call::Burst { size: 4 << 20, count: 16, keep: 1 });
        let idle = world.heap.stats().current.idle;
        assert_eq!(world.heap.wind_up(world.live), 0);
        idle >> 20
    };
    let [far, near] = [1 << 30, 70 << 20].map(idle_under);
    assert!(far >= 60 && near <= 36, "{far} MiB, and {near} near the limit");
}

#[test]
fn pages_are_kept_for_their_age_and_no_longer() {
    let mut world = World::new();
    for size in [48, 3000, 100 << 10, 5 << 20] {
        world.apply(0, &Call::Burst { size, count: (10 << 20) / size, keep: 1 });
    }
    let idle = world.heap.stats().current.idle;
    assert!(idle >= 8 << 20);
    (1..AGE).for_each(|_| world.heap.tick(1));
    assert!(world.heap.stats().current.idle >= idle);
    (0..2).for_each(|_| world.heap.tick(1));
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
        world.heap.tick(1);
    }
    assert!(world.heap.stats().current.idle <= 2 * CHUNK);
    assert_eq!(world.heap.wind_up(world.live), 0);
}

#[test]
fn only_a_thread_that_churns_fast_gets_rounded_large_blocks() {
    let mut world = World::new();
    let size = 129 << 10;
    let last_size = |world: &World| Block::at(world.live.last().unwrap().address).size();
    world.apply(0, &Call::Burst { size, count: 300, keep: 2 });
    assert_eq!(last_size(&world), 132 << 10);
    for (step_ns, rounded) in [(1_000_000, 132 << 10), (1000, 144 << 10)] {
        [Call::Pace(step_ns), Call::Churn(size)].iter().for_each(|call| world.apply(0, call));
        assert_eq!(last_size(&world), rounded);
    }
    world.apply(0, &Call::Pace(1 << 30));
    (0..2).for_each(|_| world.heap.tick(1));
    world.heap.upkeep().clock.now_ns();
    world.apply(0, &Call::Alloc { size, align: 16, zeroed: false });
    assert_eq!((last_size(&world), world.heap.stats().current.cached), (132 << 10, 0));
    assert_eq!(world.heap.wind_up(world.live), 0);
}

#[test]
fn one_thread_does_not_excuse_anothers_growth_from_purging() {
    let heap = Heap::for_test();
    let admission = heap.pages().admission();
    admission.update(0, 3 * CHUNK);
    admission.raise_ceiling(0);
    assert_eq!(admission.excess(), 3 * CHUNK);
    admission.raise_ceiling(CHUNK);
    assert!((CHUNK..=2 * CHUNK).contains(&admission.excess()));
}

#[test]
fn idle_pages_cross_arenas_before_the_heap_grows() {
    let mut world = World::new();
    for size in [3 << 20, 2000, 100 << 10, 9 << 20] {
        world.apply(0, &Call::ChangeArena);
        world.apply(0, &Call::Burst { size, count: (90 << 20) / size, keep: 1 });
        world.apply(1, &Call::Burst { size, count: (90 << 20) / size, keep: 1 });
        world.heap.pages().work_ahead();
    }
    assert!(world.heap.pages().arena_count() > 2);
    assert!(world.heap.stats().peak.committed < 120 << 20, "{}", world.heap.stats());
    assert_eq!(world.heap.wind_up(world.live), 0);
}

#[test]
fn blocks_that_grow_side_by_side_seldom_move() {
    let mut world = World::new();
    let (mut size, mut moves) = (300 << 10, 0);
    for _ in 0..20 {
        let held = world.alloc(0, size, 16, false);
        world.live.extend(held);
    }
    for _ in 0..20 {
        size += size / 8;
        for which in 0..20 {
            let before = world.live[which].address;
            world.resize(0, which, size);
            moves += usize::from(world.live[which].address != before);
        }
    }
    assert!(moves < 100, "{moves} of 400");
    assert_eq!(world.heap.wind_up(world.live), 0);
}

#[test]
fn blocks_that_stay_unwritten_keep_off_resident_pages() {
    let mut world = World::new();
    world.apply(0, &Call::Burst { size: 1 << 20, count: 100, keep: 1 });
    let blocks: Vec<_> = (0..100).map(|_| world.heap.alloc(None, 1 << 20, 16, false).unwrap()).collect();
    let dense = blocks.iter().filter(|&&block| ZoneId::at(block).unwrap().kind == ZoneKind::Dense).count();
    assert!(dense < 20, "{dense} of 100");
    // SAFETY: the blocks are ours.
    blocks.into_iter().for_each(|block| unsafe { world.heap.free(None, block) });
    assert_eq!(world.heap.wind_up(world.live), 0);
}

#[test]
fn without_a_helper_few_pages_stay_idle() {
    let mut world = World::new();
    world.apply(0, &Call::SwitchHelper);
    for size in [48, 100 << 10, 40 << 20] {
        world.apply(0, &Call::Burst { size, count: (80 << 20) / size, keep: 1 });
        assert!(world.heap.stats().current.idle <= HELPER_FROM, "{}", world.heap.stats());
    }
    assert_eq!(world.heap.wind_up(world.live), 0);
}

#[test]
fn a_probe_leaves_no_marker_in_released_pages() {
    let mut world = World::new();
    for class in classes::all().iter().filter(|class| class.size > 4096) {
        world.apply(0, &Call::Burst { size: class.size, count: 1, keep: 1 });
        world.heap.tick(AGE.into());
        let zeros = world.heap.alloc(None, class.slab_bytes, 16, true).unwrap();
        let block = Held { address: zeros, size: class.slab_bytes, align: 16, tag: 0 };
        assert!((0..block.size).step_by(8).all(|offset| block.read(offset) == 0));
        world.live.push(block.painted());
    }
    assert_eq!(world.heap.wind_up(world.live), 0);
}

/// Each thread counts the locks that it takes, other than those of its own bins and slabs.
#[test]
fn threads_that_replace_their_own_blocks_take_no_shared_lock() {
    let (heap, all_ready) = (&*Heap::for_test(), &std::sync::Barrier::new(64));
    let work = |seed: u64| {
        let (cache, mut random) = (heap.new_cache().unwrap(), fastrand::Rng::with_seed(seed));
        let alloc = |size| cache.pop(size, 16).or_else(|| heap.alloc(Some(cache), size, 16, false)).unwrap();
        let mut blocks: Vec<_> = (0..100_000).map(|_| alloc(random.usize(1..=128))).collect();
        all_ready.wait();
        let own = [core::ptr::from_ref(&cache.shared().bins.lock).addr(), heap.classes.own_lock(cache.bins())];
        let locks = crate::sync::locks_taken_by(|| {
            // At random, and then thousands at a time, which no bin holds.
            for run in core::iter::repeat_n(1, 250_000).chain([5000; 50]) {
                let first = random.usize(..=blocks.len() - run);
                // SAFETY: the blocks are ours, and are replaced next.
                blocks[first..][..run].iter().for_each(|&block| unsafe { heap.free(Some(cache), block) });
                blocks[first..][..run].fill_with(|| alloc(random.usize(1..=128)));
            }
        });
        assert!(locks.len() > 200);
        locks.into_iter().filter(|lock| !own.contains(lock)).count()
    };
    let most = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..64).map(|seed| scope.spawn(move || work(seed))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).max()
    });
    assert!(most < Some(100), "{most:?}");
}

#[test]
fn threads_that_contend_spread_over_arenas_and_come_back() {
    let mut world = World::new();
    let arena_of_next = |world: &mut World| {
        world.apply(0, &Call::Alloc { size: 1 << 20, align: 16, zeroed: false });
        ZoneId::at(world.live.last().unwrap().address).unwrap().arena
    };
    let (heap, deadline) = (&*world.heap, std::time::Instant::now() + std::time::Duration::from_secs(60));
    let work = |cpu| {
        crate::os::schedule::simulate_cpu(cpu);
        // SAFETY: the block is ours.
        unsafe { heap.free(None, heap.alloc(None, 40 << 10, 16, false).unwrap()) };
    };
    // The arena is locked while they start, so that they wait however the machine schedules them.
    while heap.pages().arena_count() == 1 && std::time::Instant::now() < deadline {
        std::thread::scope(|scope| {
            heap.pages().freeze();
            (0..4).for_each(|cpu| _ = scope.spawn(move || work(cpu)));
            std::thread::sleep(std::time::Duration::from_millis(5));
            // SAFETY: this thread has frozen the pages, and has made no call since.
            unsafe { heap.pages().thaw() };
        });
    }
    assert!(heap.pages().arena_count() > 1);
    crate::os::schedule::simulate_cpu(9);
    assert_ne!(arena_of_next(&mut world), 0);
    world.heap.tick(100);
    assert_eq!(arena_of_next(&mut world), 0);
    assert_eq!(world.heap.wind_up(world.live), 0);
}

#[test]
fn free_blocks_in_another_threads_slabs_come_before_growth() {
    let mut world = World::new();
    let blocks: Vec<_> = (0..200_000).map(|_| world.alloc(0, 100, 16, false).unwrap()).collect();
    for (index, held) in blocks.into_iter().enumerate() {
        if index % 4 == 0 { world.live.push(held) } else { held.free(&world.heap, None) }
    }
    let before = world.heap.stats().current.committed;
    let more: Vec<_> = (0..120_000).map(|_| world.alloc(1, 100, 16, false).unwrap()).collect();
    world.live.extend(more);
    assert!(world.heap.stats().current.committed < before + CHUNK / 4, "{}", world.heap.stats());
    assert_eq!(world.heap.wind_up(world.live), 0);
}

#[test]
fn a_seeded_run_repeats_exactly() {
    let run = || {
        let (mut world, mut random) = (World::new(), fastrand::Rng::with_seed(1));
        let step = |_| {
            let size = random.usize(16..32) << random.u32(..19);
            let call = match random.u8(..10) {
                0..4 => Call::Alloc { size, align: 16, zeroed: random.bool() },
                4..6 => Call::Free(random.usize(..)),
                6 => Call::Resize(random.usize(..), size),
                7 => Call::Churn(size),
                8 => Call::Pace(size as u64),
                _ => Call::Wait(1),
            };
            // Not the thread without a cache, whose slabs depend on the processor that it is on.
            world.apply(random.usize(..2), &call);
            (world.heap.stats().current, world.live.last().map(|held| held.address % (16 << 20)))
        };
        let trace: Vec<_> = (0..300).map(step).collect();
        world.heap.wind_up(world.live);
        trace
    };
    assert!(run() == run());
}

#[test]
#[should_panic = "a system call under a lock"]
fn a_system_call_under_a_lock_is_noticed() {
    let world = World::new();
    let _guard = world.heap.peaks.0.lock();
    memory::map(0, 1);
}

#[test]
fn the_scanner_notices_a_lost_block() {
    let mut world = World::new();
    world.alloc(0, 100, 16, false).unwrap();
    let scan = std::panic::AssertUnwindSafe(|| world.heap.scan(&[]));
    assert!(std::panic::catch_unwind(scan).is_err());
}
