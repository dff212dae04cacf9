//! What the preloaded library tells the heap about the program's own calls to `mprotect` and `madvise`.
//!
//! glibc unmaps a large block when it is freed, so programs get away with not undoing those. We keep the pages, and reset
//! the blocks that were changed.

use super::HEAP;
use crate::heap::arena::ZoneId;
use crate::heap::map::{ADDRESS_LIMIT, MAP};
use crate::os::Span;
use crate::os::backing::{self, CHUNK};
use crate::sync::Relaxed;
use core::ffi::c_int;

/// Promises that the two functions below hear of every such call through libc.
pub fn promise_to_report_changes() {
    HEAP.sees_changes.store(true, Relaxed);
}

fn in_heap(start: usize, len: usize) -> Option<Span> {
    ZoneId::at(start).and(start.checked_add(len)).map(|end| Span { start, end: end.min(ADDRESS_LIMIT) })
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

fn ours(span: Span) -> impl Iterator<Item = Span> {
    span.pieces(CHUNK).take_while(|piece| ZoneId::at(piece.start).is_some())
}

fn mark(span: Span) {
    ours(span).for_each(|piece| MAP.mark_changed(piece));
}
