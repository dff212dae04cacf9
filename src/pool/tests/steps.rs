//! Calls on one engine, with its budget and its accounts checked after each.

use super::Fixture;
use crate::error::ErrorKind;
use crate::os::Span;
use crate::pool::block::Block;
use crate::pool::request::Request;
use crate::pool::source::{Style, Traits};
use std::collections::BTreeSet;

#[derive(Clone, Debug)]
pub(super) enum Step {
    Take(usize),
    Drop(usize),
    Shorten(usize, usize),
    Lengthen(usize, usize),
    Tick,
    Trim,
    /// The source fails from this many calls on, during the next step.
    Fail(u32),
}

fn held_bytes(live: &[Block], page: usize) -> usize {
    let pages = live.iter().flat_map(|block| block.span().outer(page).pieces(page)).map(|page| page.start);
    pages.collect::<BTreeSet<_>>().len() * page
}

pub(super) fn run(traits: Traits, budget: usize, steps: Vec<Step>) {
    let (fixture, mut live, mut failure) = (Fixture::new(traits, budget), Vec::<Block>::new(), None);
    let limit = budget.next_multiple_of(traits.page);
    for step in steps {
        let may_fail = failure.is_some();
        fixture.log.lock().unwrap().calls_to_failure = failure.take();
        let (held, count) = (held_bytes(&live, traits.page), live.len());
        match step {
            Step::Take(len) => match Request::new(&fixture.supplier, len).now().map_err(|error| error.kind()) {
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
            Step::Tick => fixture.engine.tick(),
            Step::Trim => {
                fixture.engine.trim();
                let committed = fixture.engine.stats().memory.current.committed;
                assert!(committed == held || traits.style == Style::Segmented);
            }
            Step::Fail(calls) => failure = Some(calls),
            _ => {}
        }
        assert!(held_bytes(&live, traits.page) <= limit);
        // Not always, since the scanner empties this thread's cache.
        if live.len() % 3 == 0 {
            fixture.scan(&live);
        }
    }
    let log = fixture.log.lock().unwrap();
    if traits.style == Style::Segmented {
        let is_inside = |Span { start, end }| log.segments.iter().any(|&(low, high)| low <= start && end <= high);
        assert!(live.iter().all(|block| is_inside(block.span())));
    } else {
        assert!(log.most_pages * traits.page <= limit);
    }
    drop(log);
    fixture.close_and_check(live);
}
