//! Seeded sequences of calls, on each style of source and at each page size.

use super::Fixture;
use super::steps::{Step, run};
use crate::os::faults;
use crate::pool::request::Request;
use crate::pool::source::{Style, Traits};
use crate::pool::{Buffer, Pool};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn any_len() -> impl Strategy<Value = usize> {
    (0..=24u32, any::<usize>()).prop_map(|(bits, value)| value % (1 << bits))
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => any_len().prop_map(Step::Take),
        8 => any::<usize>().prop_map(Step::Drop),
        1 => (any::<usize>(), any_len()).prop_map(|(which, len)| Step::Shorten(which, len)),
        5 => (any::<usize>(), any_len()).prop_map(|(which, more)| Step::Lengthen(which, more)),
        3 => Just(Step::Tick),
        1 => Just(Step::Trim),
        2 => (0..3u32).prop_map(Step::Fail),
    ]
}

fn any_traits() -> impl Strategy<Value = Traits> {
    let styles = prop::sample::select(&[Style::Movable, Style::Fixed, Style::Segmented]);
    (styles, prop::sample::select(&[12, 14, 16, 21, 22]), 0..40usize).prop_map(|(style, bits, slack_percent)| Traits {
        style,
        page: 1 << bits,
        align: Traits::HOST_ALIGN,
        slack_percent,
        slack_bytes: 1 << 20,
    })
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_budget_is_kept_and_is_all_there(
        traits in any_traits(),
        budget in prop_oneof![1..(1usize << 16), 1..(48usize << 20), Just(1 << 40)],
        steps in prop::collection::vec(any_step(), 0..150),
    ) {
        run(traits, budget, steps);
    }
}

#[test]
fn pages_go_after_a_quiet_time_or_ten_busy_ones() {
    let traits = Traits { style: Style::Fixed, page: 4096, align: 64, slack_percent: 0, slack_bytes: 0 };
    for (is_busy, expected) in [(false, 5), (true, 50)] {
        let fixture = Fixture::new(traits, 1 << 40);
        let take = |len| Request::new(&fixture.supplier, len, 0).now().unwrap();
        drop(take(64 << 20));
        let has_gone = |_: &u32| {
            drop(is_busy.then(|| take(2 << 20)));
            fixture.engine.tick();
            fixture.engine.stats().memory.current.committed <= 2 << 20
        };
        assert_eq!((1..100).find(has_gone), Some(expected));
        fixture.close_and_check(Vec::new());
    }
}

#[test]
fn failing_system_calls_spoil_no_live_buffer_and_no_new_one() {
    for (seed, pool) in (0..).zip([Pool::builder().host(), Pool::builder().budget(64 << 20).shared()]) {
        let (pool, mut random, mut live) = (pool.unwrap(), fastrand::Rng::with_seed(seed), Vec::<Buffer>::new());
        // The tables get their first pages now. Like the standard collections, they cannot fail to grow.
        drop([100, 1 << 20].map(|len| pool.take(len).unwrap()));
        let is_intact = |buffer: &Buffer| buffer.iter().step_by(509).all(|&byte| byte == buffer.len() as u8);
        for round in 0..600 {
            faults::with(round, 15, || {
                let len = random.usize(1..9 << 20);
                if let Ok(mut buffer) = pool.try_take(len) {
                    assert!(buffer.iter().step_by(509).all(|&byte| byte == 0));
                    buffer.fill(len as u8);
                    live.push(buffer);
                }
                while live.len() > random.usize(..12) {
                    assert!(is_intact(&live.swap_remove(random.usize(..live.len()))));
                }
                (round % 20 == 0).then(|| pool.trim());
            });
        }
        assert!(live.drain(..).all(|buffer| is_intact(&buffer)));
        pool.take(64 << 20).unwrap().fill(1);
    }
}

#[test]
fn a_move_in_steps_that_fails_half_way_loses_nothing() {
    let contents: Vec<_> = (0..6usize << 20).map(|at| (at / 4096 + at) as u8).collect();
    let mut outcomes = [0; 2];
    for seed in 0..40 {
        let pool = Pool::builder().budget(8 << 20).shared().unwrap();
        let (mut buffer, _neighbour) = (pool.take(contents.len()).unwrap(), pool.take(1 << 20).unwrap());
        buffer.copy_from_slice(&contents);
        let has_grown = faults::with(seed, 10, || buffer.try_reserve(4096)).is_ok();
        outcomes[usize::from(has_grown)] += 1;
        assert!(*buffer == *contents);
        drop(buffer);
        pool.try_take(7 << 20).unwrap().fill(1);
    }
    assert!(outcomes.iter().all(|&count| count > 3), "{outcomes:?}");
}
