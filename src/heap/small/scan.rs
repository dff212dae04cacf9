//! Checks the rules of the slabs and caches, for tests.

use super::addresses;
use crate::heap::Heap;
use crate::heap::map::MAP;
use crate::heap::pages::chunks;
use crate::os::Span;
use crate::space::classes::Class;
use crate::space::{GRANULE, granule_runs};
use std::collections::HashSet;

impl Heap {
    /// Checks a class against its live blocks. Returns its slabs and their holes.
    pub(in crate::heap) fn scan_class(&self, class: &Class, live: &[usize]) -> (Vec<Span>, Vec<Span>) {
        let caches = self.caches.lock();
        let central = self.classes[class.index].central.lock();
        let in_bins: Vec<_> = caches.iter().flat_map(|cache| addresses(cache.bin(class).blocks())).collect();
        let stored = central.lanes.iter().flat_map(|lane| lane.store.blocks.iter());
        let mut out = HashSet::new();
        for &block in live.iter().chain(&in_bins).chain(stored) {
            assert!(out.insert(block), "block {block:#x} has two owners");
            assert_eq!(MAP.kind(block) as usize, class.index);
            let slab = &central.slabs[MAP.word(block)];
            slab.check(class, block).expect("an owned block is out of its slab");
            assert_eq!(slab.holes & slab.mask(Span::at(block, class.size)), 0, "a block lies on a hole");
        }
        assert_eq!(central.stats(class, in_bins.len()).live, live.len() * class.size, "a block has no owner");

        let mut partial = HashSet::new();
        for (index, lane) in central.lanes.iter().enumerate() {
            assert!(
                lane.partial
                    .iter(&central.slabs)
                    .all(|id| central.slabs[id].lane as usize == index && partial.insert(id))
            );
        }
        let (mut slabs, mut holes) = (Vec::new(), Vec::new());
        for (id, slab) in central.slabs.records().filter(|(_, slab)| !slab.is_unused(class)) {
            let span = slab.span(class);
            let blocks = (0..class.blocks).map(|index| span.start + index * class.size);
            assert_eq!(blocks.filter(|&block| slab.check(class, block).is_err()).count(), slab.free_blocks as usize);
            assert!(span.pieces(GRANULE).all(|granule| MAP.word(granule.start) == id) && !slab.in_flight);
            assert_eq!(partial.remove(&id), central.belongs_in_partial(id));
            slabs.push(span);
            holes.extend(granule_runs(span.start, slab.holes));
        }
        assert!(partial.is_empty() && slabs.len() == central.slabs.count(), "an unused slab was kept");
        assert_eq!(holes.iter().map(|hole| hole.len()).sum::<usize>(), central.holes);
        assert!(!holes.iter().any(|hole| chunks::is_huge(hole.start)), "a huge chunk has a hole");
        (slabs, holes)
    }
}
