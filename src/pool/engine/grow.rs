//! Carrying out a plan for a block that needs new pages.

use super::{Engine, dropped};
use crate::error::{Error, ErrorKind};
use crate::os::Span;
use crate::pool::source::{Refusal, Source};
use crate::pool::stock::Growth;
use crate::space::GRANULE;

/// Returns the number of the commit that failed, with its refusal.
fn carry_out(source: &mut dyn Source, growth: &Growth) -> Result<(), (usize, Refusal)> {
    // SAFETY: rule 3 (free pages). A plan's spans are out of the extents, and nobody has its block yet.
    growth.evicted.iter().for_each(|&span| unsafe { source.release(span) });
    growth.fresh.iter().enumerate().try_for_each(|(index, (span, donors))| {
        // SAFETY: as above.
        unsafe { source.commit(*span, donors) }.map_err(|refusal| (index, refusal))
    })
}

impl Engine {
    /// Turns a promise into a block of `size` bytes.
    pub(super) fn grow(&self, size: usize) -> Result<Span, Error> {
        let result = self.try_grow(size).or_else(|_| {
            self.trim();
            self.try_grow(size)
        });
        self.update(|state| {
            result.map_err(|error| {
                state.cancel_promise(state.stock.pages.cost(size));
                if error.kind() != ErrorKind::OutOfMemory {
                    return error;
                }
                let usage = state.stats().memory.current;
                let terms = format!(
                    "committed {} = live {} + cached {} + stranded {} + idle {}",
                    usage.committed, usage.live, usage.cached, usage.stranded, usage.idle
                );
                Error::new(error.kind(), format_args!("no memory for {size} bytes ({error}); the pool has {terms}"))
            })
        })
    }

    /// After a failure the promise still stands.
    fn try_grow(&self, size: usize) -> Result<Span, Error> {
        let mut source = self.source.lock();
        let source = source.as_deref_mut().ok_or_else(dropped)?;
        let (cost, growth) = loop {
            let mut state = self.state.lock();
            let cost = state.stock.pages.cost(size);
            state.stock.pages.promised -= cost;
            if let Some(block) = state.stock.take_warm(size) {
                state.hits += 1;
                return Ok(block);
            }
            if let Some(growth) = state.stock.pages.plan(size) {
                break (cost, growth);
            }
            state.stock.pages.promised += cost;
            let (least, best) = state.stock.pages.region_len(size);
            drop(state);
            let region = self.reserve(source, least, best)?;
            self.state.lock().stock.pages.add_region(region);
        };
        let outcome = carry_out(source, &growth);
        let mut state = self.state.lock();
        state.note_activity();
        if let Err((failed, Refusal { error, is_lost })) = outcome {
            state.stock.pages.undo(growth, failed, is_lost);
            state.stock.pages.promised += cost;
            return Err(error);
        }
        let span = growth.span;
        state.stock.pages.finish_growth(growth);
        state.misses += 1;
        Ok(state.stock.cut(span, size))
    }

    /// A limit on addresses may allow less than the best.
    fn reserve(&self, source: &mut dyn Source, least: usize, mut len: usize) -> Result<Span, Error> {
        loop {
            match source.reserve(len) {
                Err(_) if len > least => len = (len / 4).next_multiple_of(self.traits.chunk()).max(least),
                result => return result,
            }
        }
    }

    /// Lengthens a block in place to hold `len` bytes, if the addresses after it and the budget allow.
    ///
    /// # Safety
    /// The caller holds `block`, which this engine has handed out, and uses what is returned in its place.
    pub(in crate::pool) unsafe fn lengthen(&self, block: Span, len: usize) -> Option<Span> {
        let whole = Span::at(block.start, self.size_for(len).ok().filter(|_| block.len() >= GRANULE)?);
        let tail = Span { start: block.end, ..whole };
        let mut source = self.source.lock();
        let mut state = self.state.lock();
        let growth = if state.queue.is_empty() { state.stock.pages.plan_tail(tail) } else { None };
        drop(state);
        let growth = growth?;
        let outcome = carry_out(source.as_deref_mut().expect("a block keeps the engine from ending"), &growth);
        let is_done = outcome.is_ok();
        let mut state = self.state.lock();
        state.note_activity();
        if let Err((failed, refusal)) = outcome {
            state.stock.pages.undo(growth, failed, refusal.is_lost);
        } else {
            state.stock.pages.finish_growth(growth);
            state.stock.pages.regroup(&[block, tail], &[whole]);
        }
        drop((state, source));
        self.update(|_| is_done.then_some(whole))
    }
}
