//! Large blocks on spill files.

use super::Large;
use super::contents::copy;
use crate::heap::map::{MAP, MAX_LARGE};
use crate::heap::misuse::bad_free;
use crate::heap::pages::{Growth, looks_filled};
use crate::heap::spill::Home;
use crate::os::Span;
use crate::space::{BadFree, GRANULE, Shape, State};

fn register(block: Span) {
    MAP.set_large(block, block.end, [0; 2]);
}

/// With room for the next steps of a block that grows, which takes disk space but no memory.
fn roomy(old: Span, shape: Shape) -> Shape {
    Shape { len: (old.len() + old.len() / 4).clamp(shape.len, MAX_LARGE).next_multiple_of(GRANULE), ..shape }
}

impl Large<'_> {
    #[inline(never)]
    pub(super) fn alloc_spilled(&self, shape: Shape, zeroed: bool) -> Option<usize> {
        let (block, pieces) = self.store.files().place_spilled(shape, zeroed, &|space, block| {
            register(block);
            space.resize_large(0, block.len());
        })?;
        for used in pieces.spans(State::Idle).filter(|_| zeroed) {
            // SAFETY: rule 1 (one owner). The block is ours until we return it.
            unsafe { used.as_ptr::<u8>().write_bytes(0, used.len()) };
        }
        Some(block.start)
    }

    /// Shortens a spilled block to `len` bytes, or with 0 frees it.
    ///
    /// # Safety
    /// The caller owns the block, and gives up the rest of it.
    pub(super) unsafe fn cut_back_spilled(&self, block: Span, len: usize) {
        let rest = Span { start: block.start + len, ..block };
        // SAFETY: the caller's promise.
        unsafe {
            self.store.files().free_spilled(rest, len == 0, &|space| {
                if MAP.large(block.start) != Some(block) {
                    bad_free(BadFree::AlreadyFree, block.start);
                }
                if len == 0 {
                    MAP.clear_large(block.start)
                } else {
                    register(Span::at(block.start, len))
                }
                space.resize_large(block.len(), len);
            });
        }
    }

    /// As [`Self::resize`], for a spilled block. One that grows returns to RAM if there is room for all of it.
    ///
    /// # Safety
    /// The caller owns the block.
    #[inline(never)]
    pub(super) unsafe fn resize_spilled(&self, block: Span, shape: Shape, size: usize) -> Option<(usize, Growth)> {
        if shape.len <= block.len() {
            if shape.len < block.len() / 4 * 3 {
                self.reset(Span { start: block.start + shape.len, ..block }, usize::MAX);
                // SAFETY: the caller's promise.
                unsafe { self.cut_back_spilled(block, shape.len) };
            }
            return Some((block.start, Growth::NONE));
        }
        let home = self.store.files().choose_home(shape.len, shape.len, shape.len);
        if let Home::File = home {
            let grown = Span::at(block.start, roomy(block, shape).len);
            let enter = |space: &mut crate::heap::spill::Space| {
                register(grown);
                space.resize_large(block.len(), grown.len());
            };
            if self.store.files().extend_spilled(Span { start: block.end, ..grown }, &enter) {
                return Some((block.start, Growth::SPILLED));
            }
            // SAFETY: the caller's promise.
            if let moved @ Some(_) = unsafe { self.relocate_to_file(block, shape) } {
                return moved;
            }
        }
        let (new, growth) = self.alloc_in_ram(None, shape, size, false)?;
        // SAFETY: the caller's promise, and the new block is ours and longer.
        Some((unsafe { self.copy_whole_and_free(block, new) }, growth))
    }

    /// Returns the start of the block in its new place, which is longer.
    ///
    /// # Safety
    /// The caller owns the block.
    #[inline(never)]
    pub(super) unsafe fn relocate_to_file(&self, block: Span, shape: Shape) -> Option<(usize, Growth)> {
        let new = self.alloc_spilled(roomy(block, shape), false)?;
        // SAFETY: the caller's promise, and the new block is ours and longer.
        Some((unsafe { self.copy_whole_and_free(block, new) }, Growth::SPILLED))
    }

    /// # Safety
    /// The caller owns `block` and a longer one at `new`, and gives up the first.
    unsafe fn copy_whole_and_free(&self, block: Span, new: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe {
            copy(block, block, Span::at(new, block.len()), !looks_filled(block));
            self.free(block);
        }
        new
    }
}
