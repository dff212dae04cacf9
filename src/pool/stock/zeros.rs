//! Which committed bytes are still zero, so that a new buffer need not clear them.

use crate::os::Span;
use std::collections::BTreeMap;

/// Beyond this many parts, the last one covers the rest. They have to fit in a message to a worker.
const MAX_PARTS: usize = 64;

/// The ends of the spans that arrived zeroed and that no block has held since, by their starts.
///
/// A span that is released stays here, so whoever commits pages [removes](Self::remove) them first.
#[derive(Default)]
pub(in crate::pool) struct Zeros(BTreeMap<usize, usize>);

/// The parts of a block that may hold an earlier buffer's bytes, as offsets, in order.
#[derive(Default)]
pub(in crate::pool) struct Stale(pub(in crate::pool) Vec<Span>);

impl Zeros {
    /// No part of `span` is here already.
    pub(in crate::pool) fn add(&mut self, span: Span) {
        if !span.is_empty() {
            self.0.insert(span.start, span.end);
        }
    }

    /// Forgets the zeros in `span`, and returns its other parts.
    pub(in crate::pool) fn remove(&mut self, span: Span) -> Stale {
        let (mut rest, mut stale) = (span, Vec::new());
        while let Some((&start, &end)) = self.0.range(..rest.end).next_back()
            && !(Span { start, end }).overlap(rest).is_empty()
        {
            let zeros = Span { start, end };
            self.0.remove(&start);
            zeros.around(rest).into_iter().for_each(|outside| self.add(outside));
            let [below, above] = rest.around(zeros);
            stale.push(above);
            rest = below;
        }
        stale.push(rest);
        stale.retain(|part| !part.is_empty());
        stale.reverse();
        stale.iter_mut().for_each(|part| *part = Span::at(part.start - span.start, part.len()));
        if stale.len() > MAX_PARTS {
            stale[MAX_PARTS - 1].end = span.len();
            stale.truncate(MAX_PARTS);
        }
        Stale(stale)
    }
}

impl Stale {
    /// The offset from which the block is all zeros.
    pub(in crate::pool) fn end(&self) -> usize {
        self.0.last().map_or(0, |part| part.end)
    }

    /// Zeroes the parts that lie in `start`, which begins where their block does.
    ///
    /// # Safety
    /// The caller holds `start`, which the processor can reach.
    pub(in crate::pool) unsafe fn clear(&self, start: Span) {
        for part in self.0.iter().map(|part| part.overlap(Span::at(0, start.len()))).filter(|part| !part.is_empty()) {
            // SAFETY: the caller's promise.
            unsafe { start.as_ptr::<u8>().add(part.start).write_bytes(0, part.len()) };
        }
    }
}
