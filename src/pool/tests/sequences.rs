//! Seeded sequences of calls, on each style of source and at each page size.

use super::Bench;
use crate::error::ErrorKind;
use crate::os::{Span, faults};
use crate::pool::block::Block;
use crate::pool::request::Request;
use crate::pool::source::{Style, Traits};
use crate::pool::{Buffer, Pool};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use std::collections::BTreeSet;

#[derive(Clone, Debug)]
enum Step {
    Take(usize),
    Drop(usize),
    Shorten(usize, usize),
    Lengthen(usize, usize),
    Tick,
    Trim,
    /// The source fails from this many calls on, during the next step.
    Fail(u32),
}

fn any_len() -> impl Strategy<Value = usize> {
    (0..=24u32, any::<usize>()).prop_map(|(bits, value)| value % (1 << bits))
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => any_len().prop_map(Step::Take),
        8 => any::<usize>().prop_map(Step::Drop),
        1 => (any::<usize>(), any_len()).prop_map(|(which, len)| Step::Shorten(which, len)),
        2 => (any::<usize>(), any_len()).prop_map(|(which, more)| Step::Lengthen(which, more)),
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

fn held_bytes(live: &[Block], page: usize) -> usize {
    let pages = live.iter().flat_map(|block| block.span().outer(page).pieces(page)).map(|page| page.start);
    pages.collect::<BTreeSet<_>>().len() * page
}

fn run(traits: Traits, budget: usize, steps: Vec<Step>) {
    let (bench, mut live, mut failure) = (Bench::new(traits, budget), Vec::<Block>::new(), None);
    let limit = budget.next_multiple_of(traits.page);
    for step in steps {
        let may_fail = failure.is_some();
        bench.ledger.lock().unwrap().calls_to_failure = failure.take();
        let (held, count) = (held_bytes(&live, traits.page), live.len());
        match step {
            Step::Take(len) => match Request::new(&bench.supplier, len).now().map_err(|error| error.kind()) {
                Ok(block) => live.extend(Some(block).inspect(|block| assert!(block.span().len() >= len))),
                Err(ErrorKind::Full) => assert!(held + len.max(1) > budget, "{len} bytes fit beside {held}"),
                Err(kind) if len > budget => assert_eq!(kind, ErrorKind::OverBudget),
                Err(kind) => assert!(kind == ErrorKind::OutOfMemory && may_fail),
            },
            Step::Drop(which) if count > 0 => drop(live.swap_remove(which % count)),
            Step::Shorten(which, len) if count > 0 => live[which % count].shorten(len),
            Step::Lengthen(which, more) if count > 0 => {
                let block = &mut live[which % count];
                let (old, len) = (block.span(), block.span().len() + more + 1);
                let is_done = block.lengthen(len);
                assert!(if is_done {
                    block.span().start == old.start && block.span().len() >= len
                } else {
                    block.span() == old
                });
            }
            Step::Tick => bench.engine.tick(),
            Step::Trim => {
                bench.engine.trim();
                let committed = bench.engine.stats().memory.current.committed;
                assert!(committed == held || traits.style == Style::Segmented);
            }
            Step::Fail(calls) => failure = Some(calls),
            _ => {}
        }
        assert!(held_bytes(&live, traits.page) <= limit);
        // Not always, since the scanner empties this thread's cache.
        if live.len() % 3 == 0 {
            bench.scan(&live);
        }
    }
    let ledger = bench.ledger.lock().unwrap();
    if traits.style == Style::Segmented {
        let is_inside = |Span { start, end }| ledger.segments.iter().any(|&(low, high)| low <= start && end <= high);
        assert!(live.iter().all(|block| is_inside(block.span())));
    } else {
        assert!(ledger.most_pages * traits.page <= limit);
    }
    drop(ledger);
    bench.wind_up(live);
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
        let bench = Bench::new(traits, 1 << 40);
        let take = |len| Request::new(&bench.supplier, len).now().unwrap();
        drop(take(64 << 20));
        let has_gone = |_: &u32| {
            drop(is_busy.then(|| take(2 << 20)));
            bench.engine.tick();
            bench.engine.stats().memory.current.committed <= 2 << 20
        };
        assert_eq!((1..100).find(has_gone), Some(expected));
        bench.wind_up(Vec::new());
    }
}

#[test]
fn live_buffers_survive_failing_system_calls() {
    for (seed, pool) in (0..).zip([Pool::builder().host(), Pool::builder().budget(64 << 20).shared()]) {
        let (pool, mut random, mut live) = (pool.unwrap(), fastrand::Rng::with_seed(seed), Vec::<Buffer>::new());
        // The tables get their first pages now. Like the standard collections, they cannot fail to grow.
        drop([100, 1 << 20].map(|len| pool.take(len).unwrap()));
        let is_intact = |buffer: &Buffer| buffer.iter().step_by(509).all(|&byte| byte == buffer.len() as u8);
        for round in 0..600 {
            faults::with(round, 15, || {
                let len = random.usize(1..9 << 20);
                live.extend(pool.try_take(len).map(|mut buffer| (buffer.fill(len as u8), buffer).1));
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
