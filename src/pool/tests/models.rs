//! loom models of the engine that ships. A lost wake-up shows as a deadlock.

use super::Fixture;
use crate::pool::block::Block;
use crate::pool::request::Request;
use crate::pool::source::{Style, Traits};
use core::task::{Context, Poll, Waker};
use loom::thread::JoinHandle;

const PAGE: usize = 4096;
/// Too long for a thread's cache.
const LARGE: usize = 128 * PAGE;

fn spawn<T: Send + 'static>(fixture: &Fixture, body: impl FnOnce(&Fixture) -> T + Send + 'static) -> JoinHandle<T> {
    let fixture = fixture.clone();
    loom::thread::Builder::new().stack_size(1 << 17).spawn(move || body(&fixture)).unwrap()
}

fn model(budget: usize, scenario: impl Fn(Fixture) + Copy + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 100_000;
    let traits = Traits { style: Style::Movable, page: PAGE, align: 64, slack_percent: 0, slack_bytes: 0 };
    let run = move || scenario(Fixture::new(traits, budget));
    builder.check(move || loom::thread::Builder::new().stack_size(1 << 17).spawn(run).unwrap().join().unwrap());
}

impl Fixture {
    fn take(&self, len: usize) -> Block {
        // SAFETY: the engine has just handed the span to us.
        let cached = self.engine.take_cached(len).map(|span| unsafe { Block::local(&self.engine, span) });
        cached.unwrap_or_else(|| Request::new(&self.supplier, len, 0).wait(None).unwrap())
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
        model(len, move |fixture| {
            let held = fixture.take_through_cache(len);
            let taker = spawn(&fixture, move |fixture| fixture.take(len));
            drop(held);
            let taken = taker.join().unwrap();
            fixture.close_and_check(vec![taken]);
        });
    }
}

#[test]
fn a_cached_block_goes_to_one_of_two_takers() {
    model(PAGE, |fixture| {
        drop(fixture.take_through_cache(PAGE));
        let other = spawn(&fixture, |fixture| Request::new(&fixture.supplier, PAGE, 0).now().ok());
        // SAFETY: the engine has just handed the span to us.
        let own = fixture.engine.take_cached(PAGE).map(|span| unsafe { Block::local(&fixture.engine, span) });
        let live: Vec<_> = own.into_iter().chain(other.join().unwrap()).collect();
        assert_eq!(live.len(), 1);
        fixture.close_and_check(live);
    });
}

#[test]
fn a_cancelled_waiter_passes_its_share_on() {
    // The first waiter is granted the block itself, or a promise of new pages.
    for held_len in [LARGE, PAGE] {
        model(LARGE, move |fixture| {
            let held = fixture.take(held_len);
            let supplier = fixture.supplier.clone();
            let mut first = Request::new(&supplier, LARGE, 0);
            assert!(matches!(first.poll(&mut Context::from_waker(Waker::noop())), Poll::Pending));
            let second = spawn(&fixture, |fixture| fixture.take(LARGE));
            let dropper = spawn(&fixture, |_| drop(held));
            drop(first);
            drop(supplier);
            dropper.join().unwrap();
            let taken = second.join().unwrap();
            fixture.close_and_check(vec![taken]);
        });
    }
}

#[test]
fn a_drop_reaches_a_block_that_waits_to_grow() {
    model(3 * LARGE, |fixture| {
        let (mut block, neighbour) = (fixture.take(LARGE), fixture.take(LARGE));
        let dropper = spawn(&fixture, |_| drop(neighbour));
        Request::lengthen(&fixture.supplier, &mut block, 3 * LARGE, 0).wait(None).unwrap();
        dropper.join().unwrap();
        fixture.close_and_check(vec![block]);
    });
}

#[test]
fn of_two_blocks_that_wait_for_each_other_one_is_refused() {
    model(2 * LARGE, |fixture| {
        let grow = |fixture: &Fixture, mut block: Block| {
            let has_grown = Request::lengthen(&fixture.supplier, &mut block, 2 * LARGE, 0).wait(None).is_ok();
            has_grown.then_some(block)
        };
        let (first, second) = (fixture.take(LARGE), fixture.take(LARGE));
        let other = spawn(&fixture, move |fixture| grow(fixture, second));
        let live: Vec<_> = grow(&fixture, first).into_iter().chain(other.join().unwrap()).collect();
        assert_eq!(live.len(), 1);
        fixture.close_and_check(live);
    });
}

#[test]
fn the_last_handle_and_the_last_buffer_end_the_pool_once() {
    for len in [64, LARGE] {
        model(LARGE, move |fixture| {
            let last = fixture.take_through_cache(len);
            let closer = spawn(&fixture, |fixture| fixture.engine.close());
            drop(last);
            closer.join().unwrap();
            fixture.check_ended();
        });
    }
}

#[test]
fn a_trim_releases_nothing_under_a_take() {
    model(2 * LARGE, |fixture| {
        drop(fixture.take(LARGE));
        let trimmer = spawn(&fixture, |fixture| fixture.engine.trim());
        let live = vec![fixture.take(LARGE + PAGE), fixture.take(64)];
        trimmer.join().unwrap();
        assert!(fixture.log.lock().unwrap().most_pages * PAGE <= 2 * LARGE);
        fixture.close_and_check(live);
    });
}
