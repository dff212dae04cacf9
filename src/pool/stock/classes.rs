//! The sizes that a pool's blocks come in.
//!
//! A slab is one granule, so a surviving small buffer holds no more than its own page. Larger blocks are whole
//! granules, and up to a point each such size is a class too, for the threads' caches.

use crate::pool::source::Traits;
use crate::space::GRANULE;
use crate::space::classes::Class;

const STEP: usize = Traits::HOST_ALIGN;
/// The class of a multiple of 256 or 512 bytes is itself such a multiple, for devices and for `O_DIRECT`.
const SLAB_SIZES: [usize; 14] = [64, 128, 192, 256, 320, 384, 448, 512, 576, 640, 768, 1024, 1280, 2048];
const MAX_IN_SLAB: usize = SLAB_SIZES[SLAB_SIZES.len() - 1];
const MAX_IN_CLASS: usize = 256 << 10;
pub(in crate::pool) const COUNT: usize = SLAB_SIZES.len() + MAX_IN_CLASS / GRANULE;

pub(super) static SLAB_CLASSES: [Class; SLAB_SIZES.len()] = {
    let mut classes = [Class::with_slabs(0, STEP, GRANULE); SLAB_SIZES.len()];
    let mut index = 0;
    while index < classes.len() {
        classes[index] = Class::with_slabs(index, SLAB_SIZES[index], GRANULE);
        index += 1;
    }
    classes
};

const BY_STEPS: [u8; MAX_IN_SLAB / STEP + 1] = {
    let mut table = [0; MAX_IN_SLAB / STEP + 1];
    let (mut steps, mut index) = (0, 0);
    while steps < table.len() {
        if SLAB_SIZES[index] < steps * STEP {
            index += 1;
        }
        table[steps] = index as u8;
        steps += 1;
    }
    table
};

/// The smallest class that holds `len` bytes.
#[inline(always)]
pub(in crate::pool) fn class_of(len: usize) -> Option<usize> {
    if len <= MAX_IN_SLAB {
        Some(BY_STEPS[len.div_ceil(STEP)].into())
    } else {
        (len <= MAX_IN_CLASS).then(|| SLAB_SIZES.len() + (len - 1) / GRANULE)
    }
}

#[inline(always)]
pub(in crate::pool) fn size_of(class: usize) -> usize {
    SLAB_SIZES.get(class).copied().unwrap_or_else(|| (class + 1 - SLAB_SIZES.len()) * GRANULE)
}

/// The size of the block for `len` bytes.
pub(in crate::pool) fn round_up(len: usize) -> usize {
    class_of(len).map_or_else(|| len.next_multiple_of(GRANULE), size_of)
}
