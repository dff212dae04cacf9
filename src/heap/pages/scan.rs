//! Checks the rules of the pages, for tests.

use super::{Pages, chunks};
use crate::heap::map::{CHUNK, LARGE, MAP};
use crate::os::Span;
use crate::space::{GRANULE, State};

impl Pages {
    /// Checks the accounts against the given large blocks and slabs. Returns the released extents.
    pub(in crate::heap) fn scan(&self, large: &[Span], slabs: &[Span], holes: usize) -> Vec<Span> {
        let total = |spans: &[Span]| spans.iter().map(|span| span.len()).sum::<usize>();
        assert_eq!((self.large, self.slabs, self.holes), (total(large), total(slabs), holes));
        assert_eq!((self.spans_out, self.in_flight), (large.len() + slabs.len(), 0));
        for block in large {
            assert_eq!((MAP.kind(block.start), MAP.word(block.start) as usize * GRANULE), (LARGE, block.len()));
        }

        let extents = self.extents.scan();
        let mut all: Vec<_> = extents.iter().map(|extent| extent.span).chain([large, slabs].concat()).collect();
        all.sort_by_key(|span| span.start);
        assert!(all.windows(2).all(|pair| pair[0].end <= pair[1].start), "a byte has two owners");
        assert_eq!(total(&all), self.mapped, "a byte has no owner");
        assert!(all.iter().flat_map(|span| span.pieces(CHUNK)).all(|piece| chunks::is_ours(piece.start)));
        assert!(extents.iter().all(|extent| MAP.kind(extent.span.start) == 0));

        let released: Vec<_> =
            extents.iter().filter(|extent| extent.state == State::Released).map(|extent| extent.span).collect();
        let mut edges = released.iter().flat_map(|span| span.around(span.inner(CHUNK))).filter(|edge| !edge.is_empty());
        assert!(!edges.any(|edge| chunks::is_huge(edge.start)), "a huge chunk has a hole");
        released
    }

    pub(in crate::heap) fn mapped(&self) -> usize {
        self.mapped
    }
}
