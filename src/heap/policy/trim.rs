//! Notices that many barely written blocks were freed together, and says how much of their space to release.
//!
//! If their lengths differ, the heads of the next such blocks land on other pages, and in time every page is resident. `calloc`
//! has the same effect at once, since it clears used pages. Releasing the space costs about one fault for each block. Blocks
//! that only replace each other release nothing. It is done as the next blocks are placed, when the gaps have merged.

use super::KEPT_WITHOUT_HELPER;

/// Besides a fixed amount, the space of this many blocks is kept, for a loop that has a few scratch buffers.
const KEPT_BLOCKS: usize = 4;

pub(in crate::heap) struct Trim {
    /// The bytes of such blocks that were freed, and since then neither taken again nor released.
    freed: usize,
    last_len: usize,
    /// Whether the next blocks are likely to write to other pages than these did.
    will_spread: bool,
    is_due: bool,
}

impl Trim {
    pub(in crate::heap) const fn new() -> Self {
        Self { freed: 0, last_len: 0, will_spread: false, is_due: false }
    }

    /// Counts bytes that are no longer idle.
    #[inline]
    pub(in crate::heap) fn note_gone(&mut self, bytes: usize) {
        self.freed = self.freed.saturating_sub(bytes);
    }

    /// Counts the `bytes` of a block, or of a slab of blocks, of length `len`.
    #[inline]
    pub(in crate::heap) fn note_freed(&mut self, bytes: usize, len: usize, is_zeroed: bool) {
        self.will_spread = is_zeroed || (self.freed > 0 && (self.will_spread || len != self.last_len));
        (self.freed, self.last_len) = (self.freed + bytes, len);
        self.is_due = self.will_spread && self.freed > KEPT_WITHOUT_HELPER + KEPT_BLOCKS * len;
    }

    /// How many bytes to release.
    #[inline]
    pub(in crate::heap) fn wanted(&self) -> usize {
        if self.is_due { self.freed } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn released(lens: impl Iterator<Item = usize>, is_zeroed: bool, is_replaced: bool) -> usize {
        let mut trim = Trim::new();
        for len in lens {
            trim.note_freed(len, len, is_zeroed);
            trim.note_gone(if is_replaced { len } else { 0 });
        }
        trim.wanted()
    }

    #[test]
    fn only_a_batch_that_would_spread_is_released() {
        let (equal, mixed) = ([2 * MIB; 100].into_iter(), [MIB, 3 * MIB].into_iter().cycle().take(100));
        assert_eq!(released(mixed.clone(), false, false), 200 * MIB);
        assert_eq!(released(equal.clone(), true, false), 200 * MIB);
        assert_eq!((released(equal, false, false), released(mixed, true, true)), (0, 0));
    }
}
