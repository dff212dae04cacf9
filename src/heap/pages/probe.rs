//! Finding out whether the program has written to a block, without touching one that is in its use.
//!
//! A probe is sampled at four places. A place that had no page is written once `mincore` shows one. Any other gets a
//! marker before the block is handed out, or is zero for `calloc`, and the kernel later compares it for us. That covers only
//! the place's first word, so when the block comes back we compare the rest ourselves.

use super::Placed;
use crate::heap::Heap;
use crate::heap::arena::Request;
use crate::heap::policy::{Expect, Fill, PROBES, Probe, SizeRange};
use crate::os::{Span, memory};
use crate::space::{GRANULE, State};

/// Any value that data seldom has.
const MARKER: u32 = 0x9d4c_a3b7;
const WORD: usize = size_of::<u32>();
/// The places, in eighths of the block. A block that is written as far as the first counts as filled.
const EIGHTHS: [usize; 4] = [7, 5, 3, 1];
/// A shorter block may share its pages with others.
const OWN_PAGES_FROM: usize = 128 << 10;
/// Real data has zeros too, so in a zeroed block the kernel compares this many words.
const ZEROED_WORDS: usize = 4;

/// What a block has of one page, which is not its first. The block is longer than a page.
fn place(block: Span, index: usize) -> Span {
    let page = (block.len() / 8 * EIGHTHS[index] / GRANULE).max(1);
    // Places lie an even number of pages apart, so a program that touches every other page could hit them all.
    let page = if block.len() >= OWN_PAGES_FROM / 2 { (page - 1) | 1 } else { page };
    Span::at(block.start + page * GRANULE, GRANULE).overlap(Span { end: block.end.next_multiple_of(WORD), ..block })
}

/// # Safety
/// Rule 1 (one owner): the place is the caller's.
unsafe fn mark(place: Span) {
    for word in 0..place.len() / WORD {
        // SAFETY: the caller's promise. A place is aligned.
        unsafe { place.as_ptr::<u32>().add(word).write(MARKER) };
    }
}

fn is_resident(place: Span) -> bool {
    memory::resident_bytes(Span::at(place.start, 1).outer(memory::page_size())).is_ok_and(|bytes| bytes > 0)
}

/// Whether a block that the caller owns has a page near its end.
pub(in crate::heap) fn looks_filled(block: Span) -> bool {
    is_resident(place(block, 0))
}

/// Whether a place that held `value` in every word has been written to.
///
/// # Safety
/// Rule 1 (one owner): `owned` is the caller's.
unsafe fn has_changed(place: Span, value: u32, owned: Span) -> bool {
    match memory::word_equals(place.start, value) {
        // SAFETY: the caller's promise. The place lies in one page, which the kernel has just been able to read. Its bytes may
        // be uninitialised, which matters to no function of C's.
        Some(true) if place.len() > WORD && place.overlap(owned) == place => unsafe {
            libc::memcmp(place.as_ptr(), place.as_ptr::<u32>().add(1).cast(), place.len() - WORD) != 0
        },
        Some(true) if value == 0 => {
            (1..ZEROED_WORDS).any(|word| memory::word_equals(place.start + word * WORD, 0) == Some(false))
        }
        is_equal => is_equal == Some(false),
    }
}

/// # Safety
/// Rule 1 (one owner): `owned` is the caller's. It is empty while the program still has the block.
pub(super) unsafe fn inspect(block: Span, fresh_places: u8, range: SizeRange, owned: Span) -> Fill {
    let is_written = |index: usize| {
        let place = place(block, index);
        if fresh_places >> index & 1 == 1 {
            is_resident(place)
        } else {
            // SAFETY: the caller's promise.
            unsafe { has_changed(place, if range.is_zeroed() { 0 } else { MARKER }, owned) }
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
            let place = place(block, index);
            let has_no_page = || placed.pieces.spans(State::Released).any(|fresh| fresh.contains(place.start));
            if placed.expect != Expect::Filled && block.len() >= OWN_PAGES_FROM && has_no_page() {
                fresh_places |= 1 << index;
            } else {
                // SAFETY: the caller's promise. The place is inside the block.
                unsafe { mark(place) };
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
        // SAFETY: nothing is claimed to be ours.
        let look = |probe: &Probe| unsafe { inspect(probe.block, probe.fresh_places, range, Span::EMPTY) };
        let fills: [_; PROBES] =
            core::array::from_fn(|slot| (!probes[slot].block.is_empty()).then(|| look(&probes[slot])));
        let found = probes.iter().zip(fills).filter_map(|(&probe, fill)| Some((probe, fill?)));
        self.with_arena(index, |arena| arena.predictor.record(range, found, arena.now));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::os::Mapping;

    const LEN: usize = 1 << 20;

    /// What the last look finds in a used block, after the program has written one byte at each of `offsets`.
    fn found(is_zeroed: bool, offsets: impl Iterator<Item = usize>, protection: libc::c_int) -> Fill {
        let mapping = Mapping::new(LEN).unwrap();
        let block = mapping.span();
        // SAFETY: the mapping is ours, and the offsets are inside it.
        unsafe {
            (0..EIGHTHS.len()).filter(|_| !is_zeroed).for_each(|index| mark(place(block, index)));
            offsets.for_each(|offset| block.as_ptr::<u8>().add(offset).write(1));
            assert_eq!(libc::mprotect(block.as_ptr(), LEN, protection), 0);
            inspect(block, 0, SizeRange::of(LEN, is_zeroed).unwrap(), block)
        }
    }

    #[test]
    fn a_write_anywhere_in_each_page_fills_a_block() {
        for (is_zeroed, first) in [false, true].into_iter().flat_map(|kind| [0, 100, GRANULE - 1].map(|at| (kind, at)))
        {
            let found = |end, step| found(is_zeroed, (first..end).step_by(step), libc::PROT_READ);
            let fills = [found(LEN, GRANULE), found(LEN / 2, GRANULE), found(LEN, 2 * GRANULE)];
            assert_eq!(fills, [Fill::Full, Fill::Partial, Fill::Untouched]);
        }
    }

    #[test]
    fn a_block_that_comes_back_unreadable_is_not_read() {
        assert_eq!(found(false, 0..LEN, libc::PROT_NONE), Fill::Untouched);
    }
}
