//! Checks the rules of an arena, for tests.

use super::{Arena, Zone, ZoneId, ZoneKind};
use crate::heap::map::MAP;
use crate::os::Span;
use crate::os::backing::{self, CHUNK};
use crate::space::State;

impl Arena {
    /// Checks its accounts against those of the heap's large blocks and slabs that lie in it. Returns its released extents.
    pub(in crate::heap::pages) fn scan(&self, arena: u8, large: &[Span], slabs: &[Span]) -> Vec<Span> {
        let total = |spans: &[Span]| spans.iter().map(|span| span.len()).sum::<usize>();
        let (mut released, mut usable) = (Vec::new(), 0);
        for (kind, zone) in ZoneKind::ALL.into_iter().zip(&self.zones) {
            let is_here = |span: &Span| ZoneId::at(span.start) == Some(ZoneId { arena, kind });
            let large: Vec<_> = large.iter().copied().filter(is_here).collect();
            usable += total(&large);
            let padded = large.iter().map(|&block| kind.padded(block));
            let mut all: Vec<_> = padded.chain(slabs.iter().copied().filter(is_here)).collect();
            assert_eq!((zone.used(), zone.spans_out(), zone.leaving()), (total(&all), all.len(), 0));

            let extents = zone.extents.scan();
            assert!(extents.iter().all(|free| MAP.class(free.span.start) == 0 && MAP.large(free.span.start).is_none()));
            all.extend(extents.iter().map(|extent| extent.span));
            all.sort_by_key(|span| span.start);
            assert!(all.windows(2).all(|pair| pair[0].end <= pair[1].start), "a byte has two owners");
            assert_eq!(total(&all), zone.mapped(), "a byte has no owner");
            assert!(all.iter().flat_map(|span| span.pieces(CHUNK)).all(|piece| is_here(&piece)));
            released.extend(extents.iter().filter(|extent| extent.state == State::Released).map(|extent| extent.span));
        }
        assert_eq!(self.sum(Zone::usable), usable);
        let mut edges = released.iter().flat_map(|span| span.around(span.inner(CHUNK))).filter(|edge| !edge.is_empty());
        assert!(!edges.any(|edge| backing::is_huge(edge.start)), "a huge chunk has a hole");
        released
    }
}
