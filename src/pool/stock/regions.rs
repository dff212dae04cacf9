//! A pool's ranges of addresses, and when each chunk of them was last used.

use crate::os::Span;
use crate::pool::source::CHUNK;

#[derive(Default)]
pub(super) struct Regions(Vec<(Span, Vec<u32>)>);

impl Regions {
    /// `region` is whole chunks.
    pub(super) fn add(&mut self, region: Span) {
        self.0.push((region, vec![0; region.len() / CHUNK]));
    }

    pub(super) fn total_len(&self) -> usize {
        self.0.iter().map(|(region, _)| region.len()).sum()
    }

    #[cfg(feature = "allocator-api2")]
    pub(super) fn contains(&self, address: usize) -> bool {
        self.0.iter().any(|(region, _)| region.contains(address))
    }

    /// The tick of last use of each chunk that `span` touches.
    pub(super) fn stamps(&mut self, span: Span) -> &mut [u32] {
        let found = self.0.iter_mut().find(|(region, _)| region.contains(span.start));
        let (region, stamps) = found.expect("the span is in a region");
        &mut stamps[(span.start - region.start) / CHUNK..(span.end - region.start).div_ceil(CHUNK)]
    }
}
