//! loom models of the engine that ships. A lost wake-up shows as a deadlock.

use super::Bench;
use crate::pool::block::Block;
use crate::pool::request::Request;
use crate::pool::source::{Style, Traits};
use core::task::{Context, Poll, Waker};
use loom::thread::JoinHandle;

const PAGE: usize = 4096;
/// Too long for a thread's cache.
const LARGE: usize = 128 * PAGE;

fn spawn<T: Send + 'static>(bench: &Bench, body: impl FnOnce(&Bench) -> T + Send + 'static) -> JoinHandle<T> {
    let bench = bench.clone();
    loom::thread::Builder::new().stack_size(1 << 17).spawn(move || body(&bench)).unwrap()
}

fn model(budget: usize, scenario: impl Fn(Bench) + Copy + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 100_000;
    let traits = Traits { style: Style::Movable, page: PAGE, align: 64, slack_percent: 0, slack_bytes: 0 };
    let run = move || scenario(Bench::new(traits, budget));
    builder.check(move || loom::thread::Builder::new().stack_size(1 << 17).spawn(run).unwrap().join().unwrap());
}

impl Bench {
    fn take(&self, len: usize) -> Block {
        // SAFETY: the engine has just handed the span to us.
        let cached = self.engine.take_cached(len).map(|span| unsafe { Block::local(&self.engine, span) });
        cached.unwrap_or_else(|| Request::new(&self.supplier, len).wait(None).unwrap())
    }

    /// A block whose drop finds this thread's cache open.
    fn take_through_cache(&self, len: usize) -> Block {
        drop(self.take(len));
        self.take(len)
    }
}

#[test]
fn a_drop_reaches_a_waiting_take() {
    for len in [PAGE, LARGE] {
        model(len, move |bench| {
            let held = bench.take_through_cache(len);
            let taker = spawn(&bench, move |bench| bench.take(len));
            drop(held);
            let taken = taker.join().unwrap();
            bench.wind_up(vec![taken]);
        });
    }
}

#[test]
fn a_cached_block_goes_to_one_of_two_takers() {
    model(PAGE, |bench| {
        drop(bench.take_through_cache(PAGE));
        let other = spawn(&bench, |bench| Request::new(&bench.supplier, PAGE).now().ok());
        // SAFETY: the engine has just handed the span to us.
        let own = bench.engine.take_cached(PAGE).map(|span| unsafe { Block::local(&bench.engine, span) });
        let live: Vec<_> = own.into_iter().chain(other.join().unwrap()).collect();
        assert_eq!(live.len(), 1);
        bench.wind_up(live);
    });
}

#[test]
fn a_cancelled_waiter_passes_its_share_on() {
    // The first waiter is granted the block itself, or a promise of new pages.
    for held_len in [LARGE, PAGE] {
        model(LARGE, move |bench| {
            let held = bench.take(held_len);
            let supplier = bench.supplier.clone();
            let mut first = Request::new(&supplier, LARGE);
            assert!(matches!(first.poll(&mut Context::from_waker(Waker::noop())), Poll::Pending));
            let second = spawn(&bench, |bench| bench.take(LARGE));
            let dropper = spawn(&bench, |_| drop(held));
            drop(first);
            drop(supplier);
            dropper.join().unwrap();
            let taken = second.join().unwrap();
            bench.wind_up(vec![taken]);
        });
    }
}

#[test]
fn the_last_handle_and_the_last_buffer_end_the_pool_once() {
    for len in [64, LARGE] {
        model(LARGE, move |bench| {
            let last = bench.take_through_cache(len);
            let closer = spawn(&bench, |bench| bench.engine.close());
            drop(last);
            closer.join().unwrap();
            bench.check_ended();
        });
    }
}

#[test]
fn a_trim_releases_nothing_under_a_take() {
    model(2 * LARGE, |bench| {
        drop(bench.take(LARGE));
        let trimmer = spawn(&bench, |bench| bench.engine.trim());
        let live = vec![bench.take(LARGE + PAGE), bench.take(64)];
        trimmer.join().unwrap();
        assert!(bench.ledger.lock().unwrap().most_pages * PAGE <= 2 * LARGE);
        bench.wind_up(live);
    });
}
