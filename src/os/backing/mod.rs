//! Anonymous memory for the heap and the host pool: mapping it, choosing its page size, moving and releasing it.
//!
//! Everything here makes system calls, so callers hold no lock that others need. They decide, and this carries it out.
//!
//! Rule 1 (own pages): a span given to an `unsafe` method is page-aligned, came from [`Backing::map`], is in no other
//! thread's use, and holds nothing that anyone still needs.
//!
//! Rule 2 (no holes in huge chunks): huge pages are forbidden in a chunk before a part of it is released, or
//! `khugepaged` would fill the hole again.

mod chunks;

pub(crate) use chunks::{holds_moved_pages, is_huge, mapping_count};

use super::Span;
use super::memory::{self, Replaced};
use crate::sync::Relaxed;
use crate::sync::plain::{AtomicU8, AtomicU32};

/// Addresses are mapped, and given huge pages, in aligned units of this size.
pub(crate) const CHUNK: usize = memory::HUGE_PAGE;
/// No mapping is added beyond about this many, since the program needs its share of the kernel's limit.
const MAX_MAPPINGS: usize = 3000;
/// The same, for a program that holds thousands of blocks which `realloc` has moved.
const MAX_MAPPINGS_OF_BLOCKS: usize = 20_000;
/// Each failed replacement of a mapping may cost its addresses, so this many failures end the attempts.
const MAX_FAILURES: u32 = 8;
/// How far beyond a hole huge pages are forbidden, when that saves adding a mapping.
const MAX_DEMOTED: usize = 512 * CHUNK;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PageSize {
    Small,
    Huge,
}

/// Why pages are moved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Move {
    /// To reuse idle pages, which saves time only.
    Reuse,
    /// To keep the contents of a block, which is one of this many. glibc would have a mapping for each.
    Resize { blocks: usize },
}

/// How an attempt to release pages ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// The pages may still be resident, with any contents.
    #[default]
    Kept,
    /// They are gone, and read as zero.
    Released,
    /// The span may have been unmapped, and must never be touched again.
    Lost,
}

pub(crate) struct Backing {
    failures: AtomicU32,
    /// 0 until the kernel has been asked, then 1 for no and 2 for yes.
    has_huge_pages: AtomicU8,
}

impl Backing {
    pub(crate) const fn new() -> Self {
        Self { failures: AtomicU32::new(0), has_huge_pages: AtomicU8::new(0) }
    }

    pub(crate) fn has_huge_pages(&self) -> bool {
        if self.has_huge_pages.load(Relaxed) == 0 {
            self.has_huge_pages.store(1 + u8::from(memory::has_huge_pages()), Relaxed);
        }
        self.has_huge_pages.load(Relaxed) == 2
    }

    fn may_replace(&self) -> bool {
        self.failures.load(Relaxed) < MAX_FAILURES
    }

    /// Moves for reuse stop sooner, which leaves mappings for the moves that save a copy.
    pub(crate) fn may_move(&self, reason: Move) -> bool {
        let limit = match reason {
            Move::Reuse => MAX_MAPPINGS * 2 / 3,
            Move::Resize { blocks } => (MAX_MAPPINGS + 2 * blocks).min(MAX_MAPPINGS_OF_BLOCKS),
        };
        self.may_replace() && mapping_count() < limit
    }

    /// Maps `len` bytes of whole chunks, at `hint` if that is vacant.
    pub(crate) fn map(&self, hint: usize, len: usize, page_size: PageSize) -> Option<Span> {
        let mut region = memory::map(hint, len)?;
        if !region.start.is_multiple_of(CHUNK) {
            // SAFETY: nobody has seen the region.
            unsafe { memory::unmap(region) };
            let padded = memory::map(0, len + CHUNK)?;
            region = Span::at(padded.start.next_multiple_of(CHUNK), len);
            // SAFETY: nobody has seen the padding.
            padded.around(region).into_iter().for_each(|padding| _ = unsafe { memory::unmap(padding) });
        }
        if chunks::cover(region).is_none() {
            // SAFETY: nobody has seen the region.
            unsafe { memory::unmap(region) };
            return None;
        }
        Self::adopt(region, page_size);
        Some(region)
    }

    /// Records chunks that were just mapped. Small pages take advice too, for systems that give huge ones unasked.
    fn adopt(span: Span, page_size: PageSize) {
        chunks::note_mapped(span, page_size == PageSize::Huge);
        if !memory::advise_huge(span, page_size == PageSize::Huge) {
            chunks::note_advice(span, false);
        }
    }

    /// # Safety
    /// Rule 1 (own pages), for whole chunks.
    pub(crate) unsafe fn unmap(&self, span: Span) -> bool {
        // First, because another thread may map these addresses as soon as they are vacant.
        chunks::note_unmapped(span);
        // SAFETY: the caller's promise.
        let is_unmapped = unsafe { memory::unmap(span) };
        if !is_unmapped {
            Self::adopt(span, PageSize::Small);
        }
        is_unmapped
    }

    /// Maps new pages over whole chunks, which joins those that pages were moved into to their neighbours.
    ///
    /// # Safety
    /// Rule 1 (own pages).
    pub(crate) unsafe fn remap(&self, span: Span, page_size: PageSize) -> Outcome {
        // SAFETY: the caller's promise.
        let replaced = if self.may_replace() { unsafe { memory::renew(span) } } else { Replaced::Refused };
        if replaced == Replaced::Done {
            let [below, above] = span.around(span.inner(CHUNK));
            for edge in [below, above].into_iter().filter(|edge| !edge.is_empty()) {
                memory::advise_huge(edge, false);
            }
            chunks::note_cuts(span);
            Some(span.inner(CHUNK)).filter(|whole| !whole.is_empty()).inspect(|&whole| Self::adopt(whole, page_size));
            return Outcome::Released;
        }
        self.failures.fetch_add(u32::from(self.may_replace()), Relaxed);
        if replaced == Replaced::Lost { Outcome::Lost } else { Outcome::Kept }
    }

    /// Asks for huge pages on whole chunks that have no resident page. That may not succeed: see [`is_huge`].
    pub(crate) fn allow_huge_pages(&self, span: Span) {
        let has_room = mapping_count() < MAX_MAPPINGS || is_huge(span.start.wrapping_sub(CHUNK));
        if has_room && span.pieces(CHUNK).any(|chunk| !is_huge(chunk.start)) {
            chunks::note_advice(span, true);
            if !memory::advise_huge(span, true) {
                chunks::note_advice(span, false);
            }
        }
    }

    /// Forbids new huge pages in the chunks that `span` touches. Returns whether any of them had been allowed one.
    pub(crate) fn forbid_huge_pages(&self, span: Span) -> bool {
        let mut run = span.outer(CHUNK);
        if span.is_empty() || !run.pieces(CHUNK).any(|chunk| is_huge(chunk.start)) {
            return false;
        }
        if mapping_count() >= MAX_MAPPINGS {
            while span.start - run.start < MAX_DEMOTED && is_huge(run.start.wrapping_sub(CHUNK)) {
                run.start -= CHUNK;
            }
            while run.end - span.end < MAX_DEMOTED && is_huge(run.end) {
                run.end += CHUNK;
            }
        }
        chunks::note_advice(run, false);
        memory::advise_huge(run, false);
        true
    }

    /// Gives `span` the advice that its chunks are meant to have, whatever its user asked for.
    pub(crate) fn restore_advice(&self, mut span: Span) {
        while !span.is_empty() {
            let huge = is_huge(span.start);
            let end =
                span.pieces(CHUNK).find(|piece| is_huge(piece.start) != huge).map_or(span.end, |piece| piece.start);
            memory::advise_huge(Span { end, ..span }, huge);
            span.start = end;
        }
    }

    /// Gives pages back if `madvise` can. `needs_split` gets each chunk whose huge page now has a hole, for
    /// [`memory::split_huge_page`].
    ///
    /// # Safety
    /// Rule 1 (own pages).
    pub(crate) unsafe fn clear(&self, span: Span, needs_split: impl FnMut(Span)) -> bool {
        let edges = span.around(span.inner(CHUNK)).map(|edge| self.forbid_huge_pages(edge).then(|| edge.outer(CHUNK)));
        // SAFETY: the caller's promise.
        let is_released = unsafe { memory::release(span) };
        edges.into_iter().flatten().for_each(needs_split);
        is_released
    }

    /// The same, or else by mapping the span anew.
    ///
    /// # Safety
    /// Rule 1 (own pages).
    pub(crate) unsafe fn release(&self, span: Span, needs_split: impl FnMut(Span)) -> Outcome {
        // SAFETY: the caller's promise.
        if unsafe { self.clear(span, needs_split) } {
            Outcome::Released
        } else if span.len() >= CHUNK / 2 {
            // The pages are locked, or `madvise` is refused. Shorter spans would leave too many mappings.
            // SAFETY: the caller's promise.
            unsafe { self.remap(span, PageSize::Small) }
        } else {
            Outcome::Kept
        }
    }

    /// Moves pages to the address `to`, and leaves zeroed ones behind. Returns how many bytes moved, from the start, and
    /// the part of the destination that a failure has cost, which must never be touched again.
    ///
    /// # Safety
    /// Rule 1 (own pages) for the destination. The same for `from`, whose contents are needed at `to` only.
    pub(crate) unsafe fn move_pages(&self, from: Span, to: usize) -> (usize, Option<Span>) {
        let (mut rest, mut is_by_chunks) = (from, false);
        while !rest.is_empty() {
            let end =
                if is_by_chunks { rest.end.min((rest.start | (CHUNK - 1)) + 1) } else { chunks::end_of_mapping(rest) };
            let source = Span { end, ..rest };
            let target = Span::at(to + (source.start - from.start), source.len());
            // SAFETY: the caller's promise.
            match unsafe { memory::move_pages(source, target.start) } {
                Replaced::Done => chunks::note_move(source, target),
                outcome => {
                    if outcome == Replaced::Refused {
                        // It may have been mapped anew, without advice.
                        self.restore_advice(target);
                    }
                    // The kernel may have more mappings here than we know of.
                    if outcome == Replaced::Refused && source.len() > CHUNK {
                        is_by_chunks = true;
                        continue;
                    }
                    // A chunk that is known to hold several mappings says nothing about other moves.
                    let is_excused = outcome == Replaced::Refused && chunks::is_cut(source.start);
                    self.failures.fetch_add(u32::from(!is_excused), Relaxed);
                    return (source.start - from.start, (outcome == Replaced::Lost).then_some(target));
                }
            }
            rest.start = end;
        }
        (from.len(), None)
    }
}
