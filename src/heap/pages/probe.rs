//! Finding out whether the program has written to a block, without touching one that is in its use.
//!
//! A probe is sampled at four places. A place that had no page is written once `mincore` shows one. Any other gets a
//! marker before the block is handed out, or is zero for `calloc`, and the kernel later compares it for us.

use super::Placed;
use crate::heap::Heap;
use crate::heap::arena::Request;
use crate::heap::policy::{Expect, Fill, PROBES, Probe, SizeRange};
use crate::os::{Span, memory};
use crate::space::{GRANULE, State};

/// Any value that data seldom has.
const MARKER: u32 = 0x9d4c_a3b7;
/// The places, in eighths of the block. A block that is written as far as the first counts as filled.
const EIGHTHS: [usize; 4] = [7, 5, 3, 1];
/// A shorter block may share its pages with others.
const OWN_PAGES_FROM: usize = 128 << 10;
/// Real data has zeros too, so in a zeroed block a place is this many words.
const ZEROED_WORDS: usize = 4;

fn place(block: Span, index: usize) -> usize {
    let offset = block.len() / 8 * EIGHTHS[index];
    // The start of an odd page: a program that touches every page hits it, and one with a longer stride does not.
    block.start
        + if block.len() >= OWN_PAGES_FROM / 2 { ((offset / GRANULE - 1) | 1) * GRANULE } else { offset / 16 * 16 }
}

fn is_resident(address: usize) -> bool {
    memory::resident_bytes(Span::at(address, 1).outer(memory::page_size())).is_ok_and(|bytes| bytes > 0)
}

/// Whether a block that the caller owns has a page near its end.
pub(in crate::heap) fn looks_filled(block: Span) -> bool {
    is_resident(place(block, 0))
}

pub(super) fn inspect(probe: &Probe, range: SizeRange) -> Fill {
    let is_written = |index: usize| {
        let address = place(probe.block, index);
        if range.is_zeroed() {
            (0..ZEROED_WORDS).any(|word| memory::word_equals(address + word * size_of::<u32>(), 0) == Some(false))
        } else if probe.fresh_places >> index & 1 == 1 {
            is_resident(address)
        } else {
            memory::word_equals(address, MARKER) == Some(false)
        }
    };
    match (0..EIGHTHS.len()).find(|&index| !is_written(index)) {
        None => Fill::Full,
        Some(0) if !is_written(EIGHTHS.len() - 1) => Fill::Untouched,
        Some(_) => Fill::Partial,
    }
}

impl Heap {
    /// Makes a probe of the first `request.size` bytes of a span that was just placed.
    ///
    /// # Safety
    /// Rule 1 (one owner): those bytes are the caller's, and have not been handed out.
    #[cold]
    pub(in crate::heap) unsafe fn start_probe(&self, placed: &Placed, request: &Request) {
        let Some(range) = request.range else { return };
        let (block, mut fresh_places) = (Span::at(placed.span.start, request.size), 0);
        for index in (0..EIGHTHS.len()).filter(|_| !range.is_zeroed()) {
            let address = place(block, index);
            let has_no_page = || placed.pieces.spans(State::Released).any(|fresh| fresh.contains(address));
            if placed.expect != Expect::Filled && block.len() >= OWN_PAGES_FROM && has_no_page() {
                fresh_places |= 1 << index;
            } else {
                // SAFETY: the caller's promise. The place is aligned, and inside the block.
                unsafe { Span::at(address, 0).as_ptr::<u32>().write(MARKER) };
            }
        }
        self.with_arena(placed.zone.arena, |arena| arena.predictor.add_probe(range, block, fresh_places, arena.now));
    }

    /// Looks at the probes that a request's prediction waits for.
    #[cold]
    pub(super) fn look_at_probes(&self, index: u8, request: &Request) {
        let Some(range) = request.range else { return };
        let due = self.with_arena(index, |arena| arena.predictor.due(range, arena.expect(request), arena.now).copied());
        let Some(probes) = due else { return };
        let fills: [_; PROBES] =
            core::array::from_fn(|slot| (!probes[slot].block.is_empty()).then(|| inspect(&probes[slot], range)));
        let found = probes.iter().zip(fills).filter_map(|(&probe, fill)| Some((probe, fill?)));
        self.with_arena(index, |arena| arena.predictor.record(range, found, arena.now));
    }
}
