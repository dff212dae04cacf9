//! The sizes and calls that are measured together.

use crate::space::GRANULE;

/// A range for each doubling above a page. The last takes all longer blocks too.
const DOUBLINGS: usize = 18;
/// Those of each call come first. Then `malloc` and `calloc` have one more for each doubling, which is for one exact size.
const GENERAL: usize = 3 * DOUBLINGS;
pub(super) const EXACT: usize = 2 * DOUBLINGS;
pub(super) const RANGES: usize = GENERAL + EXACT;

/// The call that a block comes from. Sparse tables come from `calloc`, and what `realloc` adds is often a reservation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::heap) enum Call {
    Plain,
    Zeroed,
    Grown,
}

/// Blocks that are measured together. A general range also tells the quarter of its doubling that a block is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::heap) struct SizeRange(u8);

impl SizeRange {
    /// `None` up to a page, where the head of each block makes the whole resident.
    pub(in crate::heap) fn of(len: usize, call: Call) -> Option<Self> {
        let doubling = (len.checked_sub(1)? / GRANULE).checked_ilog2()? as usize;
        let quarter = (((len - 1) / (GRANULE / 4)) >> doubling) % 4;
        Some(Self((4 * (doubling.min(DOUBLINGS - 1) + call as usize * DOUBLINGS) + quarter) as u8))
    }

    fn from_index(index: usize) -> Self {
        Self((index + 3 * index.min(GENERAL)) as u8)
    }

    pub(super) fn index(self) -> usize {
        usize::from(self.0).checked_sub(4 * GENERAL).map_or(usize::from(self.0) / 4, |exact| GENERAL + exact)
    }

    pub(super) fn quarter(self) -> usize {
        if self.index() < GENERAL { usize::from(self.0) % 4 } else { 0 }
    }

    /// The range for one exact size out of this one, if it has any.
    pub(super) fn exact(self) -> Option<Self> {
        (self.index() < EXACT).then(|| Self::from_index(GENERAL + self.index()))
    }

    pub(in crate::heap) fn call(self) -> Call {
        [Call::Plain, Call::Zeroed, Call::Grown][self.index() / DOUBLINGS % 3]
    }

    /// The ranges of blocks that are longer than `len`.
    pub(in crate::heap) fn above(len: usize) -> impl Iterator<Item = Self> {
        let first = (len / GRANULE).ilog2() as usize;
        (0..RANGES).filter(move |index| index % DOUBLINGS >= first).map(Self::from_index)
    }

    /// A byte that is 0 for `None`.
    pub(in crate::heap) fn pack(range: Option<Self>) -> u8 {
        range.map_or(0, |range| range.0 + 1)
    }

    pub(in crate::heap) fn unpack(byte: u8) -> Option<Self> {
        byte.checked_sub(1).map(Self).filter(|range| range.index() < RANGES)
    }
}
