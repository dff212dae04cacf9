//! Checks the rules of one owner's slabs, for tests.

use super::{Slabs, TOUCHED, bytes_of, is_partial};
use crate::heap::map::MAP;
use crate::os::{Span, backing};
use crate::space::classes::CLASSES;
use crate::space::{GRANULE, Linked, Slab, granule_runs};
use std::collections::HashSet;

impl Slabs {
    /// Checks them against `out`, the blocks that are live or in a bin. Returns the slabs and their holes.
    pub(in crate::heap::small) fn scan(&self, owner: u16, out: &[usize]) -> (Vec<Span>, Vec<Span>) {
        assert!(self.inbox.blocks().all(|block| !out.contains(block)), "a block in the inbox has another owner");
        for &block in out.iter().filter(|&&block| MAP.slab_owner(block) == owner).chain(self.inbox.blocks()) {
            let (slab, class) = (&self.records[MAP.slab(block)], &CLASSES[MAP.class(block) as usize]);
            slab.check(class, block).expect("an owned block is out of its slab");
            assert_eq!(slab.holes & slab.mask(Span::at(block, class.size)), 0, "a block lies on a hole");
        }

        let mut listed = HashSet::new();
        for (class, row) in self.rows.iter().enumerate() {
            for (list, is_spare) in [(row.partial, false), (row.spare, true)] {
                let is_right = |slab: &Slab| (slab.class as usize, slab.is_spare) == (class, is_spare);
                assert!(list.iter(&self.records).all(|id| is_right(&self.records[id]) && listed.insert(id)));
            }
        }
        // A record that was removed looks like an unused slab, but is on no list.
        let is_kept = |slab: &Slab| !slab.is_unused(&CLASSES[slab.class as usize]) || slab.link(TOUCHED).is_listed();
        let mut spare: usize = self.inbox.blocks().map(|&block| CLASSES[MAP.class(block) as usize].size).sum();
        let (mut slabs, mut holes) = (Vec::new(), Vec::new());
        for (id, slab) in self.records.records().filter(|(_, slab)| is_kept(slab)) {
            let class = &CLASSES[slab.class as usize];
            let span = slab.span(class);
            let blocks = (0..class.blocks).map(|index| span.start + index * class.size);
            assert_eq!(blocks.filter(|&block| slab.check(class, block).is_err()).count(), slab.free_blocks as usize);
            assert!(span.pieces(GRANULE).all(|at| (MAP.slab_owner(at.start), MAP.slab(at.start)) == (owner, id)));
            assert!(!slab.is_releasing && slab.is_spare == slab.is_unused(class));
            assert_eq!(listed.remove(&id), is_partial(slab, self.generation));
            spare += if slab.is_spare { span.len() - bytes_of(slab.holes) } else { 0 };
            slabs.push(span);
            holes.extend(granule_runs(span.start, slab.holes));
        }
        assert!(listed.is_empty() && slabs.len() == self.records.count(), "a slab is on no list");
        assert_eq!((holes.iter().map(|hole| hole.len()).sum::<usize>(), spare), (self.totals.holes, self.totals.spare));
        assert!(!holes.iter().any(|hole| backing::is_huge(hole.start)), "a huge chunk has a hole");
        (slabs, holes)
    }
}
