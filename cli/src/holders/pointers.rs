//! Words of native memory that look like pointers to blocks, and are none.

use super::blocks::{Block, Blocks};
use super::memory::PAGE;
use millpond::__private::heap::MAX_SMALL;

/// How many places of a long block are looked at.
const MAX_PROBES: u64 = 8;

impl Blocks<'_> {
    /// Whether a pointer to a block's start is really the end of the block before, as in a `std::vector`'s begin, end and
    /// capacity. A table of pointers to neighbouring blocks never has two words for one of them.
    pub fn is_end_of_range(&self, block: Block, slot: u64, value: u64) -> bool {
        let [second_last, last] = [16, 8].map(|distance| self.memory.word(slot.wrapping_sub(distance)));
        let is_near = |word: u64| word < value && (!block.is_in_slab || value - word <= MAX_SMALL as u64);
        if value != block.start || !(is_near(second_last) || is_near(last)) {
            return false;
        }
        let Some(before) = self.find(value - 1) else { return false };
        let is_inside = |word: u64| (before.start..value).contains(&word);
        (is_inside(last) && self.memory.field(slot, 8) == value)
            || (is_inside(second_last) && (is_inside(last) || last == value))
    }

    /// Whether a long block is more than numbers or text. One that is nearly all zeros may be a table.
    pub fn may_have_pointers(&self, start: u64, len: u64) -> bool {
        let probes = (len / (64 << 10)).clamp(2, MAX_PROBES);
        let places = (0..probes).map(|probe| start + len / probes * probe / PAGE * PAGE);
        let words = places.flat_map(|place| (0..128).map(move |index| self.memory.field(place, 8 * index)));
        let mut filled = 0;
        words.filter(|&word| word != 0).inspect(|_| filled += 1).any(|word| self.find(word).is_some()) || filled < 64
    }
}
