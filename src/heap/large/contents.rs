//! Clearing and copying large blocks without making resident what the program has left untouched.

use crate::heap::pages::{Placed, ZoneKind};
use crate::heap::policy::{ALWAYS_CLEAR, GLIBC_UNMAPS_ABOVE, Supply, WRITE_FROM_ONE_IN};
use crate::os::backing::{self, CHUNK};
use crate::os::{Span, memory};
use crate::space::{GRANULE, Pieces, State};

static ZEROS: [u8; GRANULE] = [0; _];

/// # Safety
/// The caller owns the span, which is at most a granule long.
unsafe fn is_zero(page: Span) -> bool {
    // SAFETY: the caller's promise. The bytes may be uninitialised, which matters to no function of C's.
    unsafe { libc::memcmp(page.as_ptr(), ZEROS.as_ptr().cast(), page.len()) == 0 }
}

/// Zeroes what a new block has of `used`, which was idle.
///
/// # Safety
/// Rule 1 (one owner): the block is the caller's.
#[inline(never)]
pub(super) unsafe fn clear(used: Span, placed: &Placed) {
    let (used, block_len) = (used.overlap(placed.span), placed.span.len());
    let write_zeros = |span: Span| {
        // SAFETY: the caller's promise.
        unsafe { span.as_ptr::<u8>().write_bytes(0, span.len()) }
    };
    if used.len() < ALWAYS_CLEAR && placed.supply != Supply::Dense {
        // SAFETY: the caller's promise. A page that is only read does not become resident.
        return used.pieces(GRANULE).filter(|&page| !unsafe { is_zero(page) }).for_each(write_zeros);
    }
    if used.len() < ALWAYS_CLEAR || placed.supply == Supply::Dense {
        return write_zeros(used);
    }
    let pages = used.inner(memory::page_size());
    used.around(pages).into_iter().for_each(write_zeros);
    // Clearing by writing keeps a table resident, which would then argue for clearing it so again. glibc has the same
    // cost for the blocks that it reuses, and none for longer ones.
    let unit = if block_len > GLIBC_UNMAPS_ABOVE { 1 << (usize::BITS - 1) } else { CHUNK };
    for piece in pages.pieces(unit) {
        let is_resident =
            unit == CHUNK && memory::resident_bytes(piece).is_ok_and(|bytes| bytes * WRITE_FROM_ONE_IN >= piece.len());
        let breaks_a_huge_page =
            piece.around(piece.inner(CHUNK)).iter().any(|edge| !edge.is_empty() && backing::is_huge(edge.start));
        // A page that is not resident may be in swap, so it still has to be released to read as zero.
        // SAFETY: the caller's promise, and the piece is whole pages.
        if is_resident || (breaks_a_huge_page && unit == CHUNK) || !unsafe { memory::release(piece) } {
            write_zeros(piece);
        }
    }
}

/// Copies `part` of the block `from` to the same offset of the block `to`. For a block that `is_sparse` it skips the pages
/// that are zero in both, so that one which is untouched stays so. Others are written even if they are equal, or the kernel
/// might drop them.
///
/// # Safety
/// Rule 1 (one owner): the caller owns both blocks, and both reach as far as the part.
#[inline]
pub(in crate::heap) unsafe fn copy(part: Span, from: Span, to: Span, is_sparse: bool) {
    let target = Span::at(part.start - from.start + to.start, part.len());
    // SAFETY: the caller's promise. Two blocks never overlap.
    unsafe {
        if is_sparse {
            copy_written(part, target, &Pieces::NONE);
        } else {
            target.as_ptr::<u8>().copy_from_nonoverlapping(part.as_ptr(), part.len());
        }
    }
}

/// Copies all of a block to the span that was just placed. Outside the dense zone even a block that looked filled may have
/// been read only, and its pages of zeros would become real ones.
///
/// # Safety
/// Rule 1 (one owner): the caller owns both, and the new span is longer. Nothing has been written to it below the block's length.
pub(super) unsafe fn copy_to_new(block: Span, placed: &Placed, is_filled: bool) {
    // SAFETY: the caller's promise. Used pages are only moved under a span of the dense zone.
    unsafe {
        if placed.zone.kind == ZoneKind::Dense {
            copy(block, block, placed.span, !is_filled);
        } else {
            copy_written(block, Span::at(placed.span.start, block.len()), &placed.pieces);
        }
    }
}

/// What `known` calls released is not read, which would take a fault for each page.
///
/// # Safety
/// Rule 1 (one owner): both spans are the caller's. They have one length, and do not overlap. The released pieces are zero.
#[inline(never)]
unsafe fn copy_written(from: Span, to: Span, known: &Pieces) {
    let source = |part: Span| Span::at(part.start - to.start + from.start, part.len());
    let is_released = |page: Span| known.spans(State::Released).any(|piece| piece.contains(page.start));
    // SAFETY: the caller's promise.
    let is_zero = |page: Span| unsafe { is_zero(page) };
    let mut rest = to;
    let skipped = to.pieces(GRANULE).filter(|&page| is_zero(source(page)) && (is_released(page) || is_zero(page)));
    for gap in skipped.chain([Span::at(to.end, 0)]) {
        let run = Span { end: gap.start, ..rest };
        // SAFETY: as above.
        unsafe { libc::memcpy(run.as_ptr(), source(run).as_ptr(), run.len()) };
        rest.start = gap.end;
    }
}
