//! Free extents sorted by length: a bin for each length up to 64 granules, then 32 bins to each doubling.

use super::{GRANULE, Id, Linked, List, Records};

const STEPS_LOG: u32 = 5;
pub(super) const BINS: usize = 768;

pub(super) struct Bins {
    lists: [List<0>; BINS],
    filled: [u64; BINS / 64],
}

/// The last bin takes every greater length too.
pub(super) fn bin_of(len: usize) -> usize {
    let granules = len / GRANULE;
    let shift = (granules | 1).ilog2().saturating_sub(STEPS_LOG);
    (((shift as usize) << STEPS_LOG) + (granules >> shift)).min(BINS - 1)
}

impl Bins {
    pub(super) const fn new() -> Self {
        Self { lists: [List::EMPTY; BINS], filled: [0; BINS / 64] }
    }

    /// The newest extent comes first, since its pages are the likeliest to be in a processor's cache.
    pub(super) fn insert<T: Linked>(&mut self, records: &mut Records<T>, id: Id, len: usize) {
        let bin = bin_of(len);
        self.lists[bin].push_front(records, id);
        self.filled[bin / 64] |= 1 << (bin % 64);
    }

    pub(super) fn remove<T: Linked>(&mut self, records: &mut Records<T>, id: Id, len: usize) {
        let bin = bin_of(len);
        self.lists[bin].remove(records, id);
        if self.lists[bin].len() == 0 {
            self.filled[bin / 64] &= !(1 << (bin % 64));
        }
    }

    pub(super) fn list(&self, bin: usize) -> List<0> {
        self.lists[bin]
    }

    pub(super) fn rotate<T: Linked>(&mut self, records: &Records<T>, bin: usize) -> Option<Id> {
        self.lists[bin].rotate(records)
    }

    /// The lowest filled bin from `bin` up.
    pub(super) fn at_or_above(&self, bin: usize) -> Option<usize> {
        (bin / 64..BINS / 64).find_map(|word| {
            let filled = self.filled[word] & (u64::MAX << bin.saturating_sub(word * 64));
            (filled != 0).then(|| word * 64 + filled.trailing_zeros() as usize)
        })
    }

    /// The highest filled bin under `bin`.
    pub(super) fn below(&self, bin: usize) -> Option<usize> {
        (0..bin.div_ceil(64)).rev().find_map(|word| {
            let filled = self.filled[word] & !u64::MAX.unbounded_shl((bin - word * 64) as u32);
            filled.checked_ilog2().map(|bit| word * 64 + bit as usize)
        })
    }
}
