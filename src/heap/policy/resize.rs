//! What `realloc` does with a block.

use super::{GLIBC_UNMAPS_ABOVE, Supply};
use crate::os::backing::CHUNK;
use crate::space::GRANULE;

/// With fewer bytes in whole chunks, copying a filled block is no slower than moving its pages. A copy gives up its old
/// pages in steps of this size.
pub(in crate::heap) const MOVE_FILLED_FROM: usize = 2 * CHUNK;
/// The same for a block that is mostly unwritten, where a copy has to read every page.
pub(in crate::heap) const MOVE_SPARSE_FROM: usize = 256 << 10;

/// The multiples of its length for which a growing block looks among idle pages, in turn.
pub(in crate::heap) const ROOM_TO_GROW: [usize; 3] = [4, 2, 1];
/// From this size, a copy of a short block leaves out the pages that were never written.
pub(in crate::heap) const BY_PAGES_FROM: usize = 2 * GRANULE;

/// Whether a small block, or the shortest large one, stays as it is for `size` bytes. Two sizes on either side of a class's
/// edge would otherwise be copied to and fro.
#[inline]
pub(in crate::heap) fn is_roomy_enough(usable: usize, size: usize) -> bool {
    size <= usable && size >= usable - usable / 4
}

/// What a block that grows in small steps takes ahead, so that most steps need no lock.
pub(in crate::heap) fn spare(len: usize) -> usize {
    (len / 32).min(CHUNK / 4) / GRANULE * GRANULE
}

/// Whether a block that shrinks should move out. The rest of a worst-case buffer is then free for the next one, and the copy is
/// short. A short block that is cut by half would leave a gap that none like it fits, but a copy only pays if it is written.
pub(in crate::heap) fn shrinks_by_copying(old: usize, new: usize, is_sparse: impl FnOnce() -> bool) -> bool {
    let is_halved = new <= old / 8 * 5 && new < CHUNK / 2;
    (new <= old / 8 && new <= CHUNK) || (is_halved && !is_sparse())
}

/// One way to make a block longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::heap) enum Step {
    InPlace,
    CopyToIdlePages,
    MovePages,
    Copy,
}

/// A large block that is to grow.
#[derive(Clone, Copy)]
pub(in crate::heap) struct Growing {
    pub(in crate::heap) old: usize,
    pub(in crate::heap) new: usize,
    pub(in crate::heap) is_dense: bool,
    pub(in crate::heap) is_filled: bool,
    /// For what is added.
    pub(in crate::heap) supply: Supply,
    pub(in crate::heap) stays_unwritten: bool,
}

impl Growing {
    /// Whether it grows in steps so short that it would be copied many times over. If it cannot grow in place, it goes to
    /// the sparse zone, where its pages can be moved one by one. A longer block is moved by whole chunks anyway.
    pub(in crate::heap) fn grows_in_short_steps(&self) -> bool {
        (MOVE_SPARSE_FROM..4 * CHUNK).contains(&self.old) && self.new <= self.old + self.old / 4
    }

    /// Whether it looks like a vector that has run out of room. Its last addition is seldom filled, but at most one huge page
    /// of it is written in part, and that is a small share of the block.
    pub(in crate::heap) fn is_appended(&self) -> bool {
        let is_a_vectors_step = (self.old + self.old / 3..=2 * self.old + GRANULE).contains(&self.new);
        self.is_filled && !self.stays_unwritten && self.old >= 4 * CHUNK && is_a_vectors_step
    }

    /// Whether a new place for it should have dense pages.
    pub(in crate::heap) fn wants_dense_pages(&self) -> bool {
        self.is_appended() || (self.is_filled && self.supply == Supply::Dense && !self.grows_in_short_steps())
    }

    /// The free addresses beside a block that has had to be moved. Blocks that grow side by side in short steps would
    /// otherwise be moved at every step. Limits on address space count them, so they are bounded.
    pub(in crate::heap) fn margin(&self) -> usize {
        if self.new <= self.old + self.old / 2 + GRANULE { (2 * self.new).min(16 * CHUNK) } else { 0 }
    }

    /// The steps to try, in order.
    pub(in crate::heap) fn plan(&self) -> impl Iterator<Item = Step> + use<> {
        let changes_zone = !self.is_dense && self.wants_dense_pages() && self.new >= CHUNK;
        // Where idle pages take a sparse block, copying it is faster than moving it and faulting in its old place again.
        // One that stays unwritten is moved from a shorter length, since a copy would read all its pages.
        let is_mostly_empty = self.stays_unwritten && self.old >= MOVE_SPARSE_FROM / 2;
        let may_be_sparse = !self.wants_dense_pages() || self.new < MOVE_FILLED_FROM;
        let is_short =
            self.old <= GLIBC_UNMAPS_ABOVE && may_be_sparse && self.supply != Supply::Fresh && !is_mostly_empty;
        let steps = [
            (Step::InPlace, !changes_zone),
            (Step::CopyToIdlePages, is_short),
            (Step::MovePages, true),
            (Step::Copy, true),
            (Step::InPlace, changes_zone),
        ];
        steps.into_iter().filter_map(|(step, is_worth_it)| is_worth_it.then_some(step))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_filled_block_leaves_the_sparse_zone_when_it_could_stay() {
        let filled = Growing {
            old: CHUNK,
            new: 2 * CHUNK,
            is_dense: false,
            is_filled: true,
            supply: Supply::Dense,
            stays_unwritten: false,
        };
        let others = [
            Growing { is_dense: true, ..filled },
            Growing { is_filled: false, ..filled },
            Growing { new: CHUNK + GRANULE, ..filled },
            Growing { supply: Supply::Fresh, ..filled },
        ];
        assert_eq!(filled.plan().next(), Some(Step::MovePages));
        assert_eq!(others.map(|other| other.plan().next()), [Some(Step::InPlace); 4]);
    }

    #[test]
    fn a_long_vector_keeps_huge_pages_though_its_last_doubling_is_not_filled() {
        let (old, supply) = (8 * CHUNK, Supply::Fresh);
        let vector = Growing { old, new: 2 * old, is_dense: true, is_filled: true, supply, stays_unwritten: false };
        let others = [
            Growing { is_filled: false, ..vector },
            Growing { stays_unwritten: true, ..vector },
            Growing { new: 4 * old, ..vector },
            Growing { old: CHUNK, new: 2 * CHUNK, ..vector },
        ];
        assert!(vector.wants_dense_pages() && !others.iter().any(Growing::wants_dense_pages));
    }
}
