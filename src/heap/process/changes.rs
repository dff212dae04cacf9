//! What the preloaded library tells the heap about the program's own calls to `mprotect` and `madvise`.
//!
//! glibc unmaps a large block when it is freed, so programs get away with not undoing those. We keep the pages, and reset
//! the blocks that were changed.

use super::HEAP;
use crate::heap::map::{ADDRESS_LIMIT, MAP};
use crate::heap::pages::ZoneId;
use crate::os::backing::{self, CHUNK};
use crate::os::{Span, memory};
use core::ffi::c_int;

/// Promises that the two functions below hear of every such call through libc.
pub fn promise_to_report_changes() {
    HEAP.large.note_that_changes_are_reported();
}

fn is_ours(address: usize) -> bool {
    ZoneId::at(address).is_some() || MAP.is_spilled(address)
}

fn in_heap(start: usize, len: usize) -> Option<Span> {
    start.checked_add(len).filter(|_| is_ours(start)).map(|end| Span { start, end: end.min(ADDRESS_LIMIT) })
}

/// For each `mprotect`.
pub fn report_protection(start: usize, len: usize, protection: c_int) {
    in_heap(start, len).filter(|_| protection != libc::PROT_READ | libc::PROT_WRITE).inspect(|&span| mark(span));
}

/// For each `madvise`. The heap's own calls come here too.
pub fn report_advice(start: usize, len: usize, advice: c_int) {
    let is_lasting = |span: &Span| match advice {
        libc::MADV_DONTFORK | libc::MADV_WIPEONFORK | libc::MADV_DONTDUMP => true,
        libc::MADV_HUGEPAGE | libc::MADV_NOHUGEPAGE => {
            ours(*span).any(|chunk| backing::is_huge(chunk.start) != (advice == libc::MADV_HUGEPAGE))
        }
        _ => false,
    };
    in_heap(start, len).filter(is_lasting).inspect(|&span| mark(span));
}

/// Carries out advice that means something else on a file's pages, if it is for spilled ones. Returns whether it did.
///
/// # Safety
/// The caller may make that call to `madvise`.
pub unsafe fn follow_advice(start: usize, len: usize, advice: c_int) -> bool {
    let is_spilled = |span: &Span| span.pieces(CHUNK).all(|piece| MAP.is_spilled(piece.start));
    let span = in_heap(start, len).filter(|_| MAP.is_spilled(start) && start.is_multiple_of(memory::page_size()));
    let Some(span) = span.map(|span| span.outer(memory::page_size())).filter(is_spilled) else { return false };
    // SAFETY: the caller gives up the contents, and the kernel has just shown the pages to be writable.
    let clear =
        |piece: Span| memory::populate(piece).then(|| unsafe { piece.as_ptr::<u8>().write_bytes(0, piece.len()) });
    match advice {
        libc::MADV_DONTNEED => span.pieces(CHUNK).try_for_each(clear).is_some(),
        // The first would be refused, and the second would only add mappings.
        libc::MADV_FREE | libc::MADV_HUGEPAGE => true,
        _ => false,
    }
}

fn ours(span: Span) -> impl Iterator<Item = Span> {
    span.pieces(CHUNK).take_while(|piece| is_ours(piece.start))
}

fn mark(span: Span) {
    ours(span).for_each(|piece| MAP.mark_changed(piece));
}
