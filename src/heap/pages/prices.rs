//! Which is cheaper on this machine, now: a huge page, or as many small ones brought in by one call.
//!
//! Usually the huge page, by far. But its fault may stall in compaction, and a virtual machine's host takes back free
//! huge pages first, so that each has to be faulted in there too. So the allocating thread times what it brings in.

use crate::heap::map::CHUNK;
use crate::os::{self, Span, memory};

/// A huge page is worth this many times the price of small ones, for the address translations that it saves later.
const HUGE_PAGE_WORTH: u64 = 2;
/// Stands for the price of small pages until it has been measured, and is the least that counts afterwards.
const MIN_SMALL_NS: u64 = 500_000;
/// While huge pages are dear, one choice in this many goes to the dearer kind, to see whether it still is.
const RETRY_EVERY: u32 = 32;

/// Pages that the thread which took them brings in, after it has left the locks.
#[derive(Clone, Copy)]
pub(in crate::heap) enum Prefault {
    /// One small page's worth, of a huge page.
    Huge(Span),
    Small(Span),
    /// Pages that share their chunks with other blocks. One call is cheaper than a fault for each page, and is not timed.
    Gap(Span),
}

impl Prefault {
    /// Returns the nanoseconds that a chunk took, or `None` if the kernel refused.
    pub(in crate::heap) fn run(self) -> Option<u64> {
        let span = match self {
            Self::Huge(span) | Self::Small(span) => span,
            Self::Gap(span) => return memory::populate(span).then_some(0),
        };
        let start = os::thread_time_ns();
        memory::populate(span).then(|| os::thread_time_ns().saturating_sub(start) / span.len().div_ceil(CHUNK) as u64)
    }
}

/// Moving averages, in nanoseconds for a chunk.
pub(super) struct Prices {
    huge: u64,
    small: u64,
    choices: u32,
    cannot_prefault: bool,
}

impl Prices {
    pub(super) const fn new() -> Self {
        Self { huge: 0, small: 0, choices: 0, cannot_prefault: false }
    }

    pub(super) fn can_prefault(&self) -> bool {
        !self.cannot_prefault
    }

    pub(super) fn choose_huge(&mut self) -> bool {
        if self.cannot_prefault || self.huge <= HUGE_PAGE_WORTH * MIN_SMALL_NS {
            return true;
        }
        self.choices += 1;
        self.choices %= RETRY_EVERY;
        (self.huge <= HUGE_PAGE_WORTH * self.small) != (self.choices == 0)
    }

    pub(super) fn record(&mut self, prefault: Prefault, nanoseconds: Option<u64>) {
        let price = if matches!(prefault, Prefault::Huge(_)) { &mut self.huge } else { &mut self.small };
        match nanoseconds {
            Some(_) if matches!(prefault, Prefault::Gap(_)) => {}
            // Quick to fall, so that a retry that finds a bargain takes effect.
            Some(paid) if paid < *price => *price = price.midpoint(paid).min(4 * paid),
            Some(paid) => *price += (paid - *price) / 4,
            None => self.cannot_prefault = true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 240 chunks are huge at these prices, in microseconds.
    fn huge_chunks(prices: &mut Prices, huge: u64, small: u64) -> usize {
        let is_huge = |_: &u32| {
            let is_huge = prices.choose_huge();
            let (kind, price) =
                if is_huge { (Prefault::Huge(Span::EMPTY), huge) } else { (Prefault::Small(Span::EMPTY), small) };
            prices.record(kind, Some(price * 1000));
            is_huge
        };
        (0..240).filter(is_huge).count()
    }

    #[test]
    fn the_choice_follows_the_prices() {
        let mut prices = Prices::new();
        assert_eq!(huge_chunks(&mut prices, 100, 400), 240);
        assert!(huge_chunks(&mut prices, 4000, 1000) < 20);
        assert!(huge_chunks(&mut prices, 4000, 5000) > 210);
        assert!(huge_chunks(&mut prices, 4000, 1000) < 60);
        assert!(huge_chunks(&mut prices, 200, 1000) > 200);
    }
}
