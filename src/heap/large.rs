//! Blocks above the size classes, each cut to size from the pages.

use super::map::{CHUNK, LARGE, MAP};
use super::pages::{Followup, Placed, Purpose, chunks};
use super::{Heap, bad_free};
use crate::os::{Span, memory};
use crate::settings;
use crate::space::{BadFree, GRANULE, Shape, State};
use crate::sync::Relaxed;

/// A block's length in granules has to fit the page map's word.
pub(super) const MAX_LEN: usize = u32::MAX as usize * GRANULE;
/// A freed block of this size has its protection and advice reset. The calls cost little beside filling it.
pub(super) const RESET_FROM: usize = 2 << 20;
/// A shorter span is not worth a system call of its own on the path of `free` or `fork`.
pub(super) const WORTH_RELEASING: usize = 256 << 10;
/// `calloc` clears shorter spans without asking whether they are resident.
const ALWAYS_CLEAR: usize = 256 << 10;

/// `None` for a request that can never be met.
pub(super) fn shape(size: usize, align: usize) -> Option<Shape> {
    // Where every free releases, a chunk that two blocks share is never empty, and so never gets a huge page.
    let align = if settings::idle_ms() == 0 && size >= CHUNK { align.max(CHUNK) } else { align };
    (size <= MAX_LEN && align <= MAX_LEN).then(|| Shape::new(size.max(1).next_multiple_of(GRANULE), align))
}

/// Writes a block into the page map.
pub(super) fn enter(block: Span, forks: u8) {
    let first = Span::at(block.start, GRANULE);
    MAP.set(first, LARGE, (block.len() / GRANULE) as u32);
    MAP.set_stamps(first, forks);
}

/// Takes a block out of the page map. Under the `pages` lock, so that of two racing frees one is caught.
pub(super) fn strike(block: Span) {
    if MAP.kind(block.start) != LARGE {
        bad_free(BadFree::AlreadyFree, block.start);
    }
    MAP.set(Span::at(block.start, GRANULE), 0, 0);
}

/// Undoes what the user may have done to the pages of `span`, a part of a block that is being given up.
pub(super) fn reset(span: Span) {
    let span = span.inner(memory::page_size());
    if !span.is_empty() {
        memory::make_ordinary(span);
        chunks::restore_advice(span);
    }
}

/// Zeroes a used part of a new block, without making resident what its last user left untouched.
fn clear(used: Span) {
    let write_zeros = |span: Span| {
        // SAFETY: rule 1 (one owner). The block is ours until we return it.
        unsafe { span.as_ptr::<u8>().write_bytes(0, span.len()) }
    };
    if used.len() < ALWAYS_CLEAR {
        return write_zeros(used);
    }
    let pages = used.inner(memory::page_size());
    used.around(pages).into_iter().for_each(write_zeros);
    for piece in pages.pieces(CHUNK) {
        // A page that is not resident may be in swap, so it still has to be released to read as zero.
        // SAFETY: rule 1 (one owner), and the piece is whole pages.
        if memory::resident_bytes(piece) == Ok(piece.len()) || !unsafe { memory::release(piece) } {
            write_zeros(piece);
        }
    }
}

impl Heap {
    pub(super) fn alloc_large(&self, shape: Shape, zeroed: bool) -> Option<usize> {
        let mut pages = self.pages.lock();
        let purpose = if zeroed { Purpose::Zeroed } else { Purpose::Block };
        let Placed { span, pieces } = pages.place(shape, purpose, Span::EMPTY)?;
        enter(span, self.forks.load(Relaxed));
        self.unlock_and_follow_up(pages, Followup::NONE);
        if zeroed {
            pieces.spans(State::Idle).for_each(clear);
        }
        Some(span.start)
    }

    pub(super) fn free_large(&self, block: Span) {
        if block.len() >= RESET_FROM {
            reset(block);
        }
        self.give_up(block, block.start);
    }

    /// Takes back a block from `start` on: all of it, or its tail.
    pub(super) fn give_up(&self, block: Span, start: usize) {
        let (part, forks) = (Span { start, ..block }, MAP.stamp(block.start));
        // Pages that a fork shared are copied at the next write, which costs more than new ones.
        let is_shared = forks != self.forks.load(Relaxed);
        let keeps_nothing = settings::idle_ms() == 0;
        let gate = (part.len() >= WORTH_RELEASING && (is_shared || keeps_nothing)).then(|| self.flight.lock());
        let mut pages = self.pages.lock();
        if part == block {
            strike(block);
            pages.end_block();
        } else {
            enter(Span { end: start, ..block }, forks);
        }
        let (Some(idle), Some(gate)) = (pages.put_part(part), gate) else { return };
        let span = if keeps_nothing { idle.span } else { part };
        self.fly(&gate, pages, |pages, flight| _ = pages.detach(idle, span, flight));
    }
}
