//! What is known about the mapping under each chunk, and from that an estimate of how many mappings there are.
//!
//! Linux allows a process 65,530 mappings by default. Neighbouring chunks count as one mapping if they have the same
//! advice and the same origin. Entries are atomic and no lock guards them: a race can make the estimate a little wrong,
//! but never for longer than until the chunk next changes.

use super::CHUNK;
use crate::os::{Mapping, Span};
use crate::sync::Relaxed;
use crate::sync::plain::{AtomicU32, AtomicUsize, Published};

const MAPPED: u32 = 1;
/// Huge pages have been asked for.
const HUGE: u32 = 2;
/// A mapping starts or ends at the chunk's first byte.
const BOUNDARY: u32 = 4;
/// A count of the boundaries inside the chunk, which moves of a part of it have made.
const CUT: u32 = 8;
const CUTS: u32 = 0x3ff * CUT;
/// The bits from here up tell apart the moves that brought pages here. They are 0 for pages that never moved.
const ORIGIN: u32 = 0x400 * CUT;

const LEAF_SPAN: usize = 1 << 39;
type Leaf = [AtomicU32; LEAF_SPAN / CHUNK];

static LEAVES: [Published<Leaf>; (1 << 48) / LEAF_SPAN] = [const { Published::new() }; _];
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

fn entry(address: usize) -> Option<&'static AtomicU32> {
    // SAFETY: a pointer is null or a leaf, which is valid when zeroed and is never unmapped.
    let leaf = unsafe { LEAVES.get(address / LEAF_SPAN)?.get().as_ref() }?;
    Some(&leaf[address % LEAF_SPAN / CHUNK])
}

fn state(address: usize) -> u32 {
    entry(address).map_or(0, |entry| entry.load(Relaxed))
}

/// Makes the entries for `span`.
pub(super) fn cover(span: Span) -> Option<()> {
    for piece in span.pieces(LEAF_SPAN).filter(|piece| entry(piece.start).is_none()) {
        let (root, leaf) = (LEAVES.get(piece.start / LEAF_SPAN)?, Mapping::new(size_of::<Leaf>())?);
        if root.replace(core::ptr::null_mut(), leaf.span().as_ptr()) {
            leaf.leak();
        }
    }
    Some(())
}

/// The estimate, for all heaps and host pools of this copy of the crate.
pub(crate) fn mapping_count() -> usize {
    // A change may be subtracted before the one that it undoes has been added.
    MAPPINGS.load(Relaxed).cast_signed().max(0).cast_unsigned()
}

/// Whether huge pages have been asked for at `address`.
pub(crate) fn is_huge(address: usize) -> bool {
    state(address) & HUGE != 0
}

/// Whether pages have been moved into the chunk at `address` since it was mapped.
pub(crate) fn holds_moved_pages(address: usize) -> bool {
    state(address) >= CUT
}

pub(super) fn is_cut(address: usize) -> bool {
    state(address) & CUTS != 0
}

/// Where the mapping at the start of `span` ends, as far as is known: at a chunk's edge, or at the end of the span.
pub(super) fn end_of_mapping(span: Span) -> usize {
    let ends_before = |chunk: usize| state(chunk) & BOUNDARY != 0 || is_cut(chunk) || is_cut(chunk - CHUNK);
    span.pieces(CHUNK).skip(1).map(|piece| piece.start).find(|&chunk| ends_before(chunk)).unwrap_or(span.end)
}

fn change(chunk: usize, new: impl Fn(u32) -> u32) {
    let mappings = |state: u32| ((state & CUTS) / CUT) as usize + usize::from(state & BOUNDARY != 0);
    let changed = |old| Some(new(old)).filter(|&new| new != old);
    if let Some(Ok(old)) = entry(chunk).map(|entry| entry.fetch_update(Relaxed, Relaxed, changed)) {
        let added = mappings(new(old)).wrapping_sub(mappings(old));
        if added != 0 {
            MAPPINGS.fetch_add(added, Relaxed);
        }
    }
}

/// Changes the chunks that `span` touches, and then marks the boundaries among and beside them.
fn update(span: Span, new: impl Fn(usize, u32) -> u32) {
    let chunks = span.outer(CHUNK);
    let mut below = state(chunks.start.wrapping_sub(CHUNK));
    for chunk in Span::at(chunks.start, chunks.len() + CHUNK).pieces(CHUNK).map(|chunk| chunk.start) {
        change(chunk, |old| {
            let own = if chunk < chunks.end { new(chunk, old) } else { old } & !BOUNDARY;
            own | if (own ^ below) & !(BOUNDARY | CUTS) == 0 { 0 } else { BOUNDARY }
        });
        below = state(chunk);
    }
}

pub(super) fn note_mapped(chunks: Span, is_huge: bool) {
    update(chunks, |_, _| MAPPED | if is_huge { HUGE } else { 0 });
}

pub(super) fn note_unmapped(chunks: Span) {
    update(chunks, |_, _| 0);
}

pub(super) fn note_advice(chunks: Span, is_huge: bool) {
    update(chunks, |_, old| if is_huge { old | HUGE } else { old & !HUGE });
}

/// Records that a new mapping covers `span`, and with that cuts the chunks which it covers in part.
pub(super) fn note_cuts(span: Span) {
    for edge in [span.start, span.end].into_iter().filter(|edge| edge % CHUNK != 0) {
        change(edge, |old| if old & CUTS == CUTS { old } else { old + CUT });
    }
}

/// Records a move out of one mapping. Advice travels with the pages.
pub(super) fn note_move(from: Span, to: Span) {
    let (source, whole) = (state(from.start), to.inner(CHUNK));
    // Pages that moved the same distance out of one mapping join into one again.
    let distance = (to.start.wrapping_sub(from.start) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let origin = (source ^ (distance >> 32) as u32 | ORIGIN) & !(ORIGIN - 1);
    if !whole.is_empty() {
        update(whole, |_, _| origin | source & (MAPPED | HUGE | CUTS));
    }
    note_cuts(to);
}
