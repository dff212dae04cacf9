//! Size classes: steps of 16 bytes up to 256, then eight to each doubling, so rounding adds at most an eighth.

use super::GRANULE;

/// The largest small block.
pub const MAX_SMALL: usize = 32 << 10;
/// The alignment of every block.
pub const MIN_ALIGN: usize = 16;
/// Classes count from 1, so that a zero byte can mean "no slab". Tables have a row 0 that is never used.
pub(crate) const CLASS_ROWS: usize = 73;
/// The same for `Stats`, which also has to hold a pool's classes.
pub(crate) const ROWS: usize = 97;
pub(super) const MAX_BLOCKS: usize = 1024;
const MIN_BLOCKS: usize = 4;
const SLAB_BYTES: usize = 64 << 10;

/// A class's number and the geometry of its slabs.
#[derive(Clone, Copy)]
pub(crate) struct Class {
    pub(crate) index: usize,
    pub(crate) size: usize,
    pub(crate) blocks: usize,
    pub(crate) slab_bytes: usize,
    /// 2^40 / size, rounded up, which divides any offset in a slab exactly.
    reciprocal: u64,
}

impl Class {
    const fn new(index: usize, size: usize) -> Self {
        let mut blocks = SLAB_BYTES / size;
        if blocks > MAX_BLOCKS {
            blocks = MAX_BLOCKS;
        } else if blocks < MIN_BLOCKS {
            blocks = MIN_BLOCKS;
        }
        let mut slab_bytes = (blocks * size).next_multiple_of(GRANULE);
        while slab_bytes % size > slab_bytes / 128 {
            slab_bytes += GRANULE;
        }
        Self::with_slabs(index, size, slab_bytes)
    }

    pub(crate) const fn with_slabs(index: usize, size: usize, slab_bytes: usize) -> Self {
        let class =
            Self { index, size, blocks: slab_bytes / size, slab_bytes, reciprocal: (1u64 << 40).div_ceil(size as u64) };
        assert!(class.blocks <= MAX_BLOCKS && slab_bytes / GRANULE <= u64::BITS as usize);
        assert!(slab_bytes as u64 * size as u64 <= 1 << 40);
        class
    }

    /// The block that holds the byte at `offset` of a slab.
    pub(super) fn block_at(&self, offset: usize) -> usize {
        ((offset as u64 * self.reciprocal) >> 40) as usize
    }
}

pub(crate) static CLASSES: [Class; CLASS_ROWS] = {
    let mut classes = [Class { index: 0, size: 0, blocks: 0, slab_bytes: 0, reciprocal: 0 }; CLASS_ROWS];
    let (mut index, mut size) = (1, MIN_ALIGN);
    while index < CLASS_ROWS {
        classes[index] = Class::new(index, size);
        size += if size < 256 { MIN_ALIGN } else { 1 << (size.ilog2() - 3) };
        index += 1;
    }
    assert!(classes[CLASS_ROWS - 1].size == MAX_SMALL);
    classes
};

static BY_SIZE: [u8; MAX_SMALL / MIN_ALIGN + 1] = {
    let mut table = [0; MAX_SMALL / MIN_ALIGN + 1];
    let (mut step, mut index) = (0, 1);
    while step < table.len() {
        if CLASSES[index].size < step * MIN_ALIGN {
            index += 1;
        }
        table[step] = index as u8;
        step += 1;
    }
    table
};

/// The size of a class's blocks, and of its slabs.
pub fn slab_geometry(index: u8) -> Option<(usize, usize)> {
    all().get(usize::from(index).checked_sub(1)?).map(|class| (class.size, class.slab_bytes))
}

/// The classes in use.
pub(crate) fn all() -> &'static [Class] {
    &CLASSES[1..]
}

/// The index of the smallest class that holds `size` bytes at a multiple of `align`, a power of two.
#[inline(always)]
pub fn index_for(size: usize, align: usize) -> Option<u8> {
    if size > MAX_SMALL || align > GRANULE {
        super::cold_path();
        return None;
    }
    // Slabs start on a granule, and the class of a multiple of `align` is itself such a multiple.
    let size = if align <= MIN_ALIGN { size } else { (size.max(1) + align - 1) & !(align - 1) };
    BY_SIZE.get((size + MIN_ALIGN - 1) >> MIN_ALIGN.ilog2()).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_gets_the_smallest_class_that_fits() {
        for align in (0..=GRANULE.ilog2()).map(|shift| 1 << shift) {
            for size in 0..=MAX_SMALL {
                let best = all().iter().find(|class| class.size >= size && class.size % align == 0).unwrap();
                assert_eq!(index_for(size, align), Some(best.index as u8), "{size} bytes aligned to {align}");
            }
        }
        assert_eq!(index_for(MAX_SMALL + 1, 1), None);
        assert_eq!(index_for(1, 2 * GRANULE), None);
    }

    #[test]
    fn the_reciprocal_divides_exactly() {
        for class in all() {
            assert!((0..=class.slab_bytes).all(|offset| class.block_at(offset) == offset / class.size));
        }
    }
}
