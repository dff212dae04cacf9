//! Carrying out a plan for a block that needs new pages.

use super::state::State;
use super::{Engine, dropped};
use crate::error::{Error, ErrorKind};
use crate::os::Span;
use crate::pool::source::{CHUNK, Refusal, Source};
use crate::pool::stock::{Growth, Release};

/// # Safety
/// Rule 3 (free pages).
pub(super) unsafe fn release_all(source: &mut dyn Source, releases: &mut [Release]) {
    for release in releases {
        // SAFETY: the caller's promise.
        release.is_done = source.may_release() && unsafe { source.try_release(release.span) };
    }
}

impl State {
    /// Adds the pool's terms to an error that says that there is no memory.
    pub(super) fn explain(&mut self, error: Error, size: usize) -> Error {
        if error.kind() != ErrorKind::OutOfMemory {
            return error;
        }
        let usage = self.stats().memory.current;
        let terms = format!(
            "committed {} = live {} + cached {} + stranded {} + idle {}",
            usage.committed, usage.live, usage.cached, usage.stranded, usage.idle
        );
        Error::new(error.kind(), format_args!("no memory for {size} bytes ({error}); the pool has {terms}"))
    }
}

impl Engine {
    /// Turns a promise into a block of `size` bytes.
    pub(super) fn grow(&self, size: usize) -> Result<Span, Error> {
        let attempt = || self.place(self.source.lock().as_deref_mut().ok_or_else(dropped)?, size);
        let result = attempt().or_else(|_| {
            self.trim();
            attempt()
        });
        self.update(|state| {
            result.map_err(|error| {
                state.cancel_promise(state.stock.pages.cost(size));
                state.explain(error, size)
            })
        })
    }

    /// Finds pages for a block whose cost is promised. After a failure the promise still stands.
    pub(super) fn place(&self, source: &mut dyn Source, size: usize) -> Result<Span, Error> {
        let may_evict = source.may_release();
        let (cost, growth) = loop {
            let mut state = self.state.lock();
            let cost = state.stock.pages.cost(size);
            state.stock.pages.promised -= cost;
            if let Some(block) = state.stock.take_warm(size) {
                state.hits += 1;
                return Ok(block);
            }
            if let Some(growth) = state.stock.pages.plan(size, may_evict) {
                break (cost, growth);
            }
            state.stock.pages.promised += cost;
            drop(state);
            self.add_region(source, size)?;
        };
        self.carry_out(source, growth, cost, |state, span| {
            state.misses += 1;
            state.stock.cut(span, size)
        })
    }

    /// Has the source follow a plan, and gives its span to `finish`. A failure makes the promise of `cost` again.
    pub(super) fn carry_out(
        &self,
        source: &mut dyn Source,
        mut growth: Growth,
        cost: usize,
        finish: impl FnOnce(&mut State, Span) -> Span,
    ) -> Result<Span, Error> {
        // SAFETY: rule 3 (free pages). A plan's spans are out of the extents, and nobody has its block yet.
        unsafe { release_all(source, &mut growth.evicted) };
        let outcome = growth.fresh.iter().enumerate().try_for_each(|(index, (span, donors))| {
            // SAFETY: as above.
            unsafe { source.commit(*span, donors) }.map_err(|refusal| (index, refusal))
        });
        let mut state = self.state.lock();
        state.note_activity();
        for (span, donors) in &growth.fresh {
            self.note_commit(&mut state, *span, donors, outcome.is_ok() && source.commits_zeros());
        }
        if let Err((failed, Refusal { error, is_lost })) = outcome {
            state.stock.pages.undo(growth, failed, is_lost);
            state.stock.pages.promised += cost;
            return Err(error);
        }
        let span = growth.span;
        state.stock.pages.finish_growth(growth);
        Ok(finish(&mut state, span))
    }

    /// Records what `span` holds after a commit. With `is_zeroed`, that is zeros wherever the donors did not go.
    pub(super) fn note_commit(&self, state: &mut State, span: Span, donors: &[Span], is_zeroed: bool) {
        state.stock.zeros.remove(span);
        if is_zeroed && self.config.is_zeroing {
            let moved = Span::at(span.inner(CHUNK).start, donors.iter().map(|donor| donor.len()).sum());
            span.around(moved).into_iter().for_each(|zeros| state.stock.zeros.add(zeros));
        }
    }

    /// Reserves addresses for at least `size` bytes. A limit on addresses may allow less than the best length.
    pub(super) fn add_region(&self, source: &mut dyn Source, size: usize) -> Result<(), Error> {
        let (least, mut len) = self.state.lock().stock.pages.region_len(size);
        let region = loop {
            match source.reserve(len) {
                Err(_) if len > least => len = (len / 4).next_multiple_of(self.traits.chunk()).max(least),
                result => break result?,
            }
        };
        self.state.lock().stock.pages.add_region(region);
        Ok(())
    }
}
