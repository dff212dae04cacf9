//! A pool's ranges of addresses, and when each chunk of them was last used.

use crate::os::Span;
use crate::pool::source::CHUNK;
use crate::space::Stamp;

#[derive(Default)]
pub(super) struct Regions(Vec<(Span, Vec<Stamp>)>);

impl Regions {
    /// `region` is whole chunks.
    pub(super) fn add(&mut self, region: Span) {
        self.0.push((region, vec![Stamp::default(); region.len() / CHUNK]));
    }

    pub(super) fn total_len(&self) -> usize {
        self.0.iter().map(|(region, _)| region.len()).sum()
    }

    #[cfg(feature = "allocator-api2")]
    pub(super) fn contains(&self, address: usize) -> bool {
        self.0.iter().any(|(region, _)| region.contains(address))
    }

    /// The region that holds `address`, and the number of its chunk there.
    fn find(&self, address: usize) -> (usize, usize) {
        let index = self.0.iter().position(|(region, _)| region.contains(address)).expect("an address in a region");
        (index, (address - self.0[index].0.start) / CHUNK)
    }

    pub(super) fn used_at(&self, address: usize) -> Stamp {
        let (region, chunk) = self.find(address);
        self.0[region].1[chunk]
    }

    pub(super) fn note_used(&mut self, span: Span, now: u32) {
        let (region, first) = self.find(span.start);
        let (region, stamps) = &mut self.0[region];
        stamps[first..(span.end - region.start).div_ceil(CHUNK)].fill(Stamp::of(now));
    }
}
