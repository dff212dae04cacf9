//! A limit and its use, and what follows from them. It is pure.

/// The job's memory that the kernel cannot reclaim, against one limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Level {
    /// 0 for none.
    pub(crate) limit: usize,
    pub(crate) resident: usize,
    /// With the blocks that are allocated and not yet written, which can never be moved to a file later.
    pub(crate) promised: usize,
    /// Whether the user has stated the limit, so that the kernel does nothing to keep it.
    pub(crate) is_stated: bool,
}

impl Level {
    pub(crate) const UNLIMITED: Self = Self::new(0, 0, 0);

    pub(super) const fn new(limit: usize, resident: usize, unwritten: usize) -> Self {
        Self { limit, resident, promised: resident + unwritten, is_stated: false }
    }

    pub(crate) fn room(&self) -> isize {
        if self.limit == 0 { isize::MAX } else { self.limit.cast_signed() - self.promised.cast_signed() }
    }

    /// What is left beside `used` bytes and a margin of a twentieth.
    pub(crate) fn spare(&self, used: usize) -> isize {
        (self.limit - self.limit / 20).cast_signed() - used.cast_signed()
    }

    /// How many of its `idle` bytes an owner should release. It may keep as many as the job then has to spare.
    pub(crate) fn idle_excess(&self, idle: usize) -> usize {
        let excess = (idle.cast_signed() - self.spare(self.resident)) / 2;
        if self.limit == 0 { 0 } else { excess.clamp(0, idle.cast_signed()).cast_unsigned() }
    }

    /// Whether a tenth of the limit or less is left.
    pub(crate) fn is_tight(&self) -> bool {
        self.limit > 0 && self.resident >= self.limit - self.limit / 10
    }
}

/// An estimate of the bytes that a process has committed and not yet written, from how the two have changed.
#[derive(Clone, Copy)]
pub struct Unwritten {
    pub(super) bytes: usize,
    committed: usize,
    anonymous: usize,
}

impl Unwritten {
    /// For a process that has committed nothing yet.
    pub const fn new(anonymous: usize) -> Self {
        Self { bytes: 0, committed: 0, anonymous }
    }

    /// `committed` may be counted from any base, and wrap.
    pub fn update(&mut self, committed: usize, anonymous: usize) -> usize {
        let grown = committed.wrapping_sub(self.committed).cast_signed();
        // A fall beyond the heap's own is of other memory.
        let written = anonymous.wrapping_sub(self.anonymous).cast_signed().max(grown.min(0));
        let bytes = self.bytes.saturating_add_signed(grown.saturating_sub(written));
        *self = Self { bytes, committed, anonymous };
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fewer_pages_stay_idle_as_the_limit_nears_down_to_none() {
        let kept = |in_use: usize| 200 - Level::new(1000, in_use + 200, 5000).idle_excess(200);
        assert_eq!([100, 550, 750, 850, 950, 2000].map(kept), [200, 200, 100, 50, 0, 0]);
        assert_eq!(Level::UNLIMITED.idle_excess(200), 0);
    }

    #[test]
    fn a_block_counts_as_unwritten_until_it_is_filled_or_freed() {
        let mut unwritten = Unwritten::new(0);
        let samples = [(10, 50), (110, 50), (110, 90), (110, 70), (70, 30), (10, 30), (10, 500)];
        assert_eq!(samples.map(|(heap, all)| unwritten.update(heap, all)), [0, 100, 60, 60, 60, 0, 0]);
    }
}
