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

fn held_bytes(live: impl Iterator<Item = Span>, page: usize) -> usize {
    let pages = live.flat_map(|span| span.outer(page).pieces(page)).map(|page| page.start);
    pages.collect::<BTreeSet<_>>().len() * page
}

pub(super) fn run(traits: Traits, budget: usize, steps: Vec<Step>) {
    let (fixture, mut live, mut failure) = (Fixture::new(traits, budget), Vec::<Block>::new(), None);
    let (limit, mut has_grown) = (budget.next_multiple_of(traits.page), false);
    for step in steps {
        let may_fail = failure.is_some();
        fixture.log.lock().unwrap().calls_to_failure = failure.take();
        fixture.log.lock().unwrap().fails_once = matches!(step, Step::Lengthen(..));
        let (held, count) = (held_bytes(live.iter().map(Block::span), traits.page), live.len());
        match step {
            Step::Take(len) => match Request::new(&fixture.supplier, len, 0).now().map_err(|error| error.kind()) {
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
                let result = Request::lengthen(&fixture.supplier, block, len, 0).now().map_err(|error| error.kind());
                assert!(if result.is_ok() { block.span().len() >= len } else { block.span() == old });
                let others = live.iter().map(Block::span).filter(|&span| span != old);
                match result {
                    Ok(_) => has_grown = true,
                    Err(ErrorKind::Full) => assert!(held_bytes(others, traits.page) + len > budget, "{len} bytes fit"),
                    Err(kind) if len > budget => assert_eq!(kind, ErrorKind::OverBudget),
                    Err(kind) => assert!(kind == ErrorKind::OutOfMemory && may_fail),
                }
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
        assert!(held_bytes(live.iter().map(Block::span), traits.page) <= limit);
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
        // The pages that a moving block shares with others, or with its slab, are left only after the move.
        assert!(log.most_pages <= limit / traits.page + if has_grown { 3 } else { 0 });
    }
    drop(log);
    fixture.close_and_check(live);
}
