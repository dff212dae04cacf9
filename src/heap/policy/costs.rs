//! Which is cheaper on this machine, now: a huge page, or as many small ones brought in by one call.
//!
//! Usually the huge page, by far. But its fault may stall in compaction, and a virtual machine's host takes back free
//! huge pages first, so that each has to be faulted in there too. So what is brought in is timed.

use crate::os::backing::PageSize;

/// A huge page is worth this many times the cost of small ones, for the address translations that it saves later.
const HUGE_PAGE_WORTH: u64 = 2;
/// Stands for the cost of small pages until it has been measured, and is the least that counts afterwards.
const MIN_SMALL_NS: u64 = 500_000;
/// While huge pages are slow, one choice in this many goes to the slower kind, to see whether it still is.
const RETRY_EVERY: u32 = 32;

/// Moving averages, in nanoseconds for a chunk.
pub(in crate::heap) struct FaultCosts {
    huge: u64,
    small: u64,
    choices: u32,
    cannot_prefault: bool,
}

impl FaultCosts {
    pub(in crate::heap) const fn new() -> Self {
        Self { huge: 0, small: 0, choices: 0, cannot_prefault: false }
    }

    pub(in crate::heap) fn can_prefault(&self) -> bool {
        !self.cannot_prefault
    }

    fn is_huge_fast(&self) -> bool {
        self.cannot_prefault || self.huge <= HUGE_PAGE_WORTH * MIN_SMALL_NS
    }

    pub(in crate::heap) fn cheaper(&self) -> PageSize {
        if self.is_huge_fast() || self.huge <= HUGE_PAGE_WORTH * self.small { PageSize::Huge } else { PageSize::Small }
    }

    /// The page size for the next empty chunks.
    pub(in crate::heap) fn choose(&mut self) -> PageSize {
        if self.is_huge_fast() {
            return PageSize::Huge;
        }
        self.choices = (self.choices + 1) % RETRY_EVERY;
        if (self.cheaper() == PageSize::Huge) != (self.choices == 0) { PageSize::Huge } else { PageSize::Small }
    }

    /// Takes what a chunk of such pages cost, or `None` if the kernel refused to bring them in.
    pub(in crate::heap) fn record(&mut self, page_size: PageSize, nanoseconds: Option<u64>) {
        let cost = if page_size == PageSize::Huge { &mut self.huge } else { &mut self.small };
        match nanoseconds {
            // Quick to fall, so that one good retry takes effect.
            Some(paid) if paid < *cost => *cost = cost.midpoint(paid).min(4 * paid),
            Some(paid) => *cost += (paid - *cost) / 4,
            None => self.cannot_prefault = true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 240 chunks are huge at these costs, in microseconds.
    fn huge_chunks(costs: &mut FaultCosts, huge: u64, small: u64) -> usize {
        let is_huge = |_: &u32| {
            let page_size = costs.choose();
            costs.record(page_size, Some(1000 * if page_size == PageSize::Huge { huge } else { small }));
            page_size == PageSize::Huge
        };
        (0..240).filter(is_huge).count()
    }

    #[test]
    fn the_choice_follows_the_costs() {
        let mut costs = FaultCosts::new();
        assert_eq!(huge_chunks(&mut costs, 100, 400), 240);
        assert!(huge_chunks(&mut costs, 4000, 1000) < 20);
        assert!(huge_chunks(&mut costs, 4000, 5000) > 210);
        assert!(huge_chunks(&mut costs, 4000, 1000) < 60);
        assert!(huge_chunks(&mut costs, 200, 1000) > 200);
    }
}
