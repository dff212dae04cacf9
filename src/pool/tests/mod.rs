//! Tests on engines without a helper, with a scanner of the stock's invariants. `tests/pools` has the rest.

#[cfg(fuzzing)]
pub(crate) mod fuzz;
#[cfg(loom)]
mod models;
#[cfg(all(test, not(loom)))]
mod sequences;
#[cfg(not(loom))]
mod steps;

use super::block::{Block, Supplier};
use super::engine::{Config, Engine};
use super::source::{Refusal, Source, Traits};
use crate::error::{Error, ErrorKind};
use crate::os::Span;
use crate::space::GRANULE;
use core::time::Duration;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

/// What a source has been told.
#[derive(Default)]
struct SourceLog {
    /// The starts of the committed pages.
    pages: BTreeSet<usize>,
    segments: BTreeSet<(usize, usize)>,
    most_pages: usize,
    reserved: usize,
    /// How many more calls succeed before one fails.
    calls_to_failure: Option<u32>,
    /// Whether the calls after that one succeed again.
    fails_once: bool,
    is_dropped: bool,
}

/// A source of addresses without memory, which checks rule 3 (free pages) as far as it can see.
struct FakeSource(Traits, Arc<Mutex<SourceLog>>);

impl SourceLog {
    fn may_fail(&mut self) -> Result<(), Error> {
        let fails = self.calls_to_failure == Some(0);
        self.calls_to_failure =
            self.calls_to_failure.filter(|_| !(fails && self.fails_once)).map(|calls| calls.saturating_sub(1));
        if fails { Err(Error::new(ErrorKind::OutOfMemory, "on purpose")) } else { Ok(()) }
    }

    fn covers(&self, span: Span, page: usize) -> bool {
        span.outer(page).pieces(page).all(|page| self.pages.contains(&page.start))
    }
}

impl Source for FakeSource {
    fn traits(&self) -> Traits {
        self.0
    }

    fn reserve(&mut self, len: usize) -> Result<Span, Error> {
        let mut log = self.1.lock().unwrap();
        log.may_fail()?;
        log.reserved += len;
        Ok(Span::at((1 << 40) + log.reserved - len, len))
    }

    unsafe fn commit(&mut self, span: Span, donors: &[Span]) -> Result<(), Refusal> {
        assert!(donors.iter().map(|donor| donor.len()).sum::<usize>() <= span.inner(self.0.chunk()).len());
        for &donor in donors {
            assert_eq!(donor.inner(self.0.chunk()), donor);
            // SAFETY: there is no memory.
            assert!(unsafe { self.try_release(donor) });
        }
        let mut log = self.1.lock().unwrap();
        log.may_fail()?;
        assert_eq!(span.inner(self.0.page), span);
        assert!(span.pieces(self.0.page).all(|page| log.pages.insert(page.start)), "committed twice");
        log.segments.insert((span.start, span.end));
        log.most_pages = log.most_pages.max(log.pages.len());
        Ok(())
    }

    unsafe fn try_release(&mut self, span: Span) -> bool {
        let mut log = self.1.lock().unwrap();
        assert_eq!(span.inner(self.0.page), span);
        assert!(span.pieces(self.0.page).all(|page| log.pages.remove(&page.start)), "released twice");
        let was_segment = log.segments.remove(&(span.start, span.end));
        assert!(was_segment || self.0.style != super::source::Style::Segmented, "not a whole segment");
        true
    }
}

impl Drop for FakeSource {
    fn drop(&mut self) {
        self.1.lock().unwrap().is_dropped = true;
    }
}

#[derive(Clone)]
struct Fixture {
    engine: Arc<Engine>,
    supplier: Supplier,
    log: Arc<Mutex<SourceLog>>,
    page: usize,
}

impl Fixture {
    fn new(traits: Traits, budget: usize) -> Self {
        let log = Arc::<Mutex<SourceLog>>::default();
        let config = Config::new(budget, Duration::ZERO, false);
        let engine = Engine::new(Box::new(FakeSource(traits, log.clone())), config);
        engine.allow_caches();
        Self { supplier: Supplier::Local(engine.clone()), engine, log, page: traits.page }
    }

    /// Checks an engine at rest, whose only blocks are `live`.
    fn scan(&self, live: &[Block]) {
        let mut spans: Vec<_> = live.iter().map(|block| block.span()).collect();
        // This empties the caches.
        assert_eq!(self.engine.budget().unwrap().waiting, 0);
        let usage = self.engine.stats().memory.current;
        let log = self.log.lock().unwrap();
        assert_eq!(usage.live, spans.iter().map(|span| span.len()).sum());
        assert_eq!(usage.committed, log.pages.len() * self.page);
        assert!(spans.iter().all(|&span| log.covers(span, self.page)), "a live block is not committed");

        let (idle, released) = self.engine.scan(live.len());
        assert_eq!(usage.idle, idle.iter().map(|span| span.len()).sum());
        assert!(idle.iter().all(|&span| log.covers(span, self.page)));
        assert!(released.iter().all(|&span| span.inner(self.page.max(GRANULE)) == span));
        assert!(released.iter().all(|span| log.pages.range(span.start..span.end).next().is_none()));
        spans.extend(idle.into_iter().chain(released));
        spans.sort_by_key(|span| span.start);
        assert!(spans.is_sorted_by(|low, high| low.end <= high.start), "two owners of one byte");
    }

    /// Closes it, and checks that the last block takes everything with it.
    fn close_and_check(self, live: Vec<Block>) {
        self.scan(&live);
        self.engine.close();
        assert_eq!(self.log.lock().unwrap().is_dropped, live.is_empty());
        drop(live);
        self.check_ended();
    }

    fn check_ended(self) {
        let (weak, log) = (Arc::downgrade(&self.engine), self.log.clone());
        drop(self);
        let log = log.lock().unwrap();
        assert!(log.is_dropped && log.pages.is_empty() && weak.upgrade().is_none());
    }
}
