//! Which blocks of one slab are free, and which of its granules are not resident.

use super::classes::{Class, MAX_BLOCKS};
use super::{GRANULE, Link, Linked};
use crate::os::Span;

#[derive(Clone, Copy)]
pub(crate) struct Slab {
    pub(crate) start: usize,
    /// A bit for each granule that is not resident. No block that is out overlaps one.
    pub(crate) holes: u64,
    links: [Link; 2],
    /// The tick of its last use.
    pub(crate) used_at: u32,
    /// The generation of the process that made it.
    pub(crate) generation: u32,
    pub(crate) free_blocks: u16,
    /// For a slab of an earlier generation: how many of its blocks the process `freed_in` has freed.
    pub(crate) frees: u16,
    pub(crate) freed_in: u32,
    pub(crate) class: u8,
    /// For the heap: the size range that it is measured with.
    pub(crate) range: u8,
    /// Whether it is kept for later, with no block out.
    pub(crate) is_spare: bool,
    /// Set while some of its pages are being released. No block may be taken meanwhile.
    pub(crate) is_releasing: bool,
    free: [u64; MAX_BLOCKS / 64],
}

/// Why an address cannot be freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BadFree {
    AlreadyFree,
    NotABlock,
}

impl Linked for Slab {
    fn link(&self, kind: usize) -> Link {
        self.links[kind]
    }

    fn link_mut(&mut self, kind: usize) -> &mut Link {
        &mut self.links[kind]
    }
}

/// The bits from `start` up to `end`, which is at most 64.
fn bits(start: usize, end: usize) -> u64 {
    u64::MAX.unbounded_shl(start as u32) & !u64::MAX.unbounded_shl(end as u32)
}

/// The spans for the runs of set bits in `mask`, where bit 0 is the granule at `start`.
pub(crate) fn granule_runs(start: usize, mut mask: u64) -> impl Iterator<Item = Span> {
    core::iter::from_fn(move || {
        let first = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        let count = (mask >> first).trailing_ones() as usize;
        mask &= !bits(first, first + count);
        Some(Span::at(start + first * GRANULE, count * GRANULE))
    })
}

impl Slab {
    pub(crate) fn new(class: &Class, start: usize, generation: u32) -> Self {
        Self {
            start,
            holes: 0,
            links: Default::default(),
            used_at: 0,
            generation,
            free_blocks: class.blocks as u16,
            frees: 0,
            freed_in: generation,
            class: class.index as u8,
            range: 0,
            is_spare: false,
            is_releasing: false,
            free: core::array::from_fn(|word| bits(0, class.blocks.saturating_sub(word * 64).min(64))),
        }
    }

    pub(crate) fn span(&self, class: &Class) -> Span {
        Span::at(self.start, class.slab_bytes)
    }

    pub(crate) fn is_unused(&self, class: &Class) -> bool {
        self.free_blocks as usize == class.blocks
    }

    /// The bits of the granules that `span`, a part of the slab, touches.
    pub(crate) fn mask(&self, span: Span) -> u64 {
        bits((span.start - self.start) / GRANULE, (span.end - self.start).div_ceil(GRANULE))
    }

    /// Hands up to `count` blocks to `receive`, lowest first, and returns how many.
    #[inline]
    pub(crate) fn take(&mut self, class: &Class, count: usize, mut receive: impl FnMut(usize)) -> usize {
        let count = count.min(self.free_blocks as usize);
        let (mut left, mut word, start, size, has_holes) = (count, 0, self.start, class.size, self.holes != 0);
        while left > 0 {
            let mut free = self.free[word];
            while free != 0 && left > 0 {
                let block = start + (word * 64 + free.trailing_zeros() as usize) * size;
                if has_holes {
                    self.holes &= !self.mask(Span::at(block, class.size));
                }
                receive(block);
                free &= free - 1;
                left -= 1;
            }
            self.free[word] = free;
            word += 1;
        }
        self.free_blocks -= count as u16;
        count
    }

    #[inline]
    fn index_of(&self, class: &Class, address: usize) -> Option<usize> {
        let offset = address.wrapping_sub(self.start);
        Some(class.block_at(offset.min(class.slab_bytes)))
            .filter(|&block| block < class.blocks && block * class.size == offset)
    }

    /// The index of the block at `address`, which has to be out.
    #[inline]
    pub(crate) fn check(&self, class: &Class, address: usize) -> Result<usize, BadFree> {
        let block = self.index_of(class, address).ok_or(BadFree::NotABlock)?;
        if self.free[block / 64] >> (block % 64) & 1 == 1 { Err(BadFree::AlreadyFree) } else { Ok(block) }
    }

    /// Takes back the block at `address`.
    #[inline]
    pub(crate) fn put(&mut self, class: &Class, address: usize) -> Result<(), BadFree> {
        let block = self.check(class, address)?;
        self.free[block / 64] |= 1 << (block % 64);
        self.free_blocks += 1;
        Ok(())
    }

    /// The same for the first of `blocks`, which has to be this slab's, and for those after it that are too. Returns how many.
    /// Neighbours in a batch usually share a word of the bitmap, which then stays in a register. An error names the address.
    #[inline]
    pub(crate) fn put_run(&mut self, class: &Class, blocks: &[usize]) -> Result<usize, (BadFree, usize)> {
        let (start, class, mut count) = (self.start, *class, 0);
        let (mut word, mut bits) = (0, self.free[0]);
        for &address in blocks {
            let offset = address.wrapping_sub(start);
            if offset >= class.blocks * class.size {
                break;
            }
            let block = class.block_at(offset) % MAX_BLOCKS;
            if block / 64 != word {
                self.free[word] = bits;
                word = block / 64;
                bits = self.free[word];
            }
            if block * class.size != offset {
                return Err((BadFree::NotABlock, address));
            } else if bits >> (block % 64) & 1 == 1 {
                return Err((BadFree::AlreadyFree, address));
            }
            bits |= 1 << (block % 64);
            count += 1;
        }
        self.free[word] = bits;
        self.free_blocks += count as u16;
        if count == 0 { Err((BadFree::NotABlock, blocks[0])) } else { Ok(count) }
    }

    /// The bits of the granules in whole pages of `page` bytes that no block that is out touches.
    pub(crate) fn vacant(&self, class: &Class, page: usize) -> u64 {
        let is_vacant = |span: &Span| {
            let first = class.block_at(span.start - self.start);
            let end = (class.block_at(span.end - 1 - self.start) + 1).min(class.blocks);
            (first / 64..end.div_ceil(64)).all(|word| {
                let wanted = bits(first.saturating_sub(word * 64), (end - word * 64).min(64));
                self.free[word] & wanted == wanted
            })
        };
        self.span(class).inner(page).pieces(page).filter(is_vacant).fold(0, |mask, span| mask | self.mask(span))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::space::classes;

    #[test]
    fn vacant_pages_are_those_that_no_block_touches_at_any_page_size() {
        let mut random = fastrand::Rng::with_seed(1);
        for class in classes::all() {
            for page in [4 << 10, 16 << 10, 64 << 10] {
                let mut slab = Slab::new(class, random.usize(1..100) * GRANULE, 0);
                let mut out = Vec::new();
                assert_eq!(slab.take(class, usize::MAX, |block| out.push(block)), class.blocks);
                random.shuffle(&mut out);
                for block in out.split_off(random.usize(..4).min(class.blocks)) {
                    slab.put(class, block).unwrap();
                }
                let untouched = |span: &Span| out.iter().all(|&at| Span::at(at, class.size).overlap(*span).is_empty());
                let expected: Vec<_> = slab.span(class).inner(page).pieces(page).filter(untouched).collect();
                let found = granule_runs(slab.start, slab.vacant(class, page)).flat_map(|run| run.pieces(page));
                assert_eq!(found.collect::<Vec<_>>(), expected);
            }
        }
    }

    #[test]
    fn bad_frees_are_told_apart() {
        let class = &classes::CLASSES[3];
        let mut slab = Slab::new(class, GRANULE, 0);
        slab.take(class, 1, |block| assert_eq!(block, GRANULE));
        for stray in [GRANULE + 16, GRANULE - class.size, GRANULE + class.slab_bytes] {
            assert_eq!(slab.put(class, stray), Err(BadFree::NotABlock));
        }
        assert_eq!(slab.put(class, GRANULE), Ok(()));
        assert_eq!(slab.put(class, GRANULE), Err(BadFree::AlreadyFree));
    }
}
