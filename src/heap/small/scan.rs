//! Checks the rules of the slabs and caches, for tests.

use super::addresses;
use super::central::TOUCHED;
use crate::heap::Heap;
use crate::heap::map::MAP;
use crate::os::{Span, backing};
use crate::space::classes::Class;
use crate::space::{GRANULE, Linked, Slab, granule_runs};
use std::collections::HashSet;

impl Heap {
    /// Checks a class against its live blocks. Returns its slabs and their holes.
    pub(in crate::heap) fn scan_class(&self, class: &Class, live: &[usize]) -> (Vec<Span>, Vec<Span>) {
        let mut central = self.classes[class.index].central.lock();
        let in_bins: Vec<_> = self.caches.iter().flat_map(|cache| addresses(cache.bins.bin(class).blocks())).collect();
        let in_transfer = central.shards.iter().flat_map(|shard| shard.transfer.blocks().iter());
        let mut out = HashSet::new();
        for &block in live.iter().chain(&in_bins).chain(in_transfer) {
            assert!(out.insert(block), "block {block:#x} has two owners");
            assert_eq!(MAP.class(block) as usize, class.index);
            let slab = &central.slabs[MAP.slab(block / GRANULE * GRANULE)];
            slab.check(class, block).expect("an owned block is out of its slab");
            assert_eq!(slab.holes & slab.mask(Span::at(block, class.size)), 0, "a block lies on a hole");
        }
        assert_eq!(central.stats(class, Some(in_bins.len())).live, live.len() * class.size, "a block has no owner");

        let mut partial = HashSet::new();
        for (index, shard) in central.shards.iter().enumerate() {
            assert!(
                shard
                    .partial
                    .iter(&central.slabs)
                    .all(|id| central.slabs[id].shard as usize == index && partial.insert(id))
            );
        }
        // A record that was removed looks like an unused slab, but is on no list.
        let is_kept = |slab: &Slab| !slab.is_unused(class) || slab.link(TOUCHED).is_listed();
        let (mut slabs, mut holes) = (Vec::new(), Vec::new());
        for (id, slab) in central.slabs.records().filter(|(_, slab)| is_kept(slab)) {
            let span = slab.span(class);
            let blocks = (0..class.blocks).map(|index| span.start + index * class.size);
            assert_eq!(blocks.filter(|&block| slab.check(class, block).is_err()).count(), slab.free_blocks as usize);
            assert!(span.pieces(GRANULE).all(|granule| MAP.slab(granule.start) == id) && !slab.is_releasing);
            assert_eq!(partial.remove(&id), central.belongs_in_partial(id));
            slabs.push(span);
            holes.extend(granule_runs(span.start, slab.holes));
        }
        assert!(partial.is_empty() && slabs.len() == central.slabs.count(), "a slab is on no list");
        assert_eq!(holes.iter().map(|hole| hole.len()).sum::<usize>(), central.holes);
        assert!(!holes.iter().any(|hole| backing::is_huge(hole.start)), "a huge chunk has a hole");
        (slabs, holes)
    }
}
