//! The heap's calls for blocks that a sampler picks.
//!
//! A picked block is cut to size, however small. Freeing it then takes the slow path, and no other `free` has to look for it.

use super::Slot;
use crate::heap::map::MAP;
use crate::sampling::{Pick, Resource, Sampler};
use crate::space::GRANULE;
use crate::space::classes::MAX_SMALL;

/// Keeps the samples that are live.
pub trait Samples {
    /// Enters the block at an address under the caller's stack. It ignores 0.
    fn record(&self, block: usize, pick: Pick);
    /// Removes the block at an address, if it was entered.
    fn forget(&self, block: usize);
}

impl Samples for Sampler {
    fn record(&self, block: usize, pick: Pick) {
        (self.record)(block, pick, Resource::Private);
    }

    fn forget(&self, block: usize) {
        (self.forget)(block);
    }
}

/// A block that is entered as a sample, or null.
#[inline]
pub fn alloc_picked<S: Slot>(samples: &impl Samples, pick: Pick, size: usize, align: usize, zeroed: bool) -> *mut u8 {
    // No size class has such an alignment.
    let block = super::alloc_slow::<S>(size, if size > MAX_SMALL { align } else { align.max(2 * GRANULE) }, zeroed);
    samples.record(block.addr(), pick);
    block
}

/// Comes before a block of this heap is freed in the slow path.
#[inline(always)]
pub fn forget_sample(samples: &impl Samples, block: *mut u8) {
    if MAP.class(block.addr()) == 0 {
        samples.forget(block.addr());
    }
}

/// [`realloc`](super::realloc), as a free and an allocation. `pick` is for the new size.
///
/// # Safety
/// As for that.
#[inline(always)]
pub unsafe fn realloc_sampled<S: Slot>(
    samples: &impl Samples,
    pick: Option<Pick>,
    block: *mut u8,
    size: usize,
    align: usize,
) -> *mut u8 {
    // First, because another thread may be given the address as soon as the block has moved.
    forget_sample(samples, block);
    let Some(pick) = pick.filter(|_| size <= MAX_SMALL) else {
        // SAFETY: the caller's promise.
        let new = unsafe { super::realloc::<S>(block, size, align) };
        if let Some(pick) = pick {
            samples.record(new.addr(), pick);
        }
        return new;
    };
    let new = alloc_picked::<S>(samples, pick, size, align, false);
    if !new.is_null() {
        // SAFETY: rule 1 (one owner). Both blocks are ours, and both hold the bytes that are copied.
        unsafe { new.copy_from_nonoverlapping(block, size.min(super::usable_size(block))) };
        // SAFETY: the caller's promise.
        unsafe { super::free_slow::<S>(block) };
    }
    new
}
