//! The granules that are cut into small blocks.

use super::classes::{SLAB_CLASSES, class_of};
use super::index::{ByAddress, require_room};
use crate::metrics::ClassStats;
use crate::os::Span;
use crate::space::classes::Class;
use crate::space::{GRANULE, Id, List, Records, Slab};

#[derive(Clone, Copy)]
struct Row {
    with_room: List<0>,
    slabs: usize,
    blocks_out: usize,
}

pub(super) struct Slabs {
    records: Records<Slab>,
    by_start: ByAddress<Id>,
    rows: [Row; SLAB_CLASSES.len()],
    bytes_out: usize,
}

fn class_for(size: usize) -> Option<&'static Class> {
    SLAB_CLASSES.get(class_of(size)?)
}

impl Slabs {
    pub(super) fn new() -> Self {
        let rows = [Row { with_room: List::EMPTY, slabs: 0, blocks_out: 0 }; _];
        Self { records: Records::new(), by_start: ByAddress::default(), rows, bytes_out: 0 }
    }

    /// A block from a slab that has room. `None` for any size that slabs do not serve.
    pub(super) fn take(&mut self, size: usize) -> Option<usize> {
        let class = class_for(size)?;
        let row = &mut self.rows[class.index];
        let (id, mut block) = (row.with_room.front()?, None);
        self.records[id].take(class, 1, |start| block = Some(start));
        if self.records[id].free_blocks == 0 {
            row.with_room.remove(&mut self.records, id);
        }
        row.blocks_out += 1;
        self.bytes_out += size;
        block
    }

    /// Makes a slab of the granule at `start`, and takes its first block.
    pub(super) fn add(&mut self, start: usize, size: usize) -> usize {
        let class = class_for(size).expect("a slab's size");
        require_room(self.records.reserve(1));
        let id = self.records.insert(Slab::new(class, start, 0));
        self.by_start.insert(start, id);
        self.rows[class.index].with_room.push_front(&mut self.records, id);
        self.rows[class.index].slabs += 1;
        self.take(size).expect("a new slab has room")
    }

    /// Takes back a block. Returns its slab's granule if that is unused now.
    pub(super) fn put(&mut self, block: Span) -> Option<Span> {
        let (class, granule) = (class_for(block.len()).expect("a slab's size"), block.outer(GRANULE));
        let (id, row) = (self.by_start[&granule.start], &mut self.rows[class.index]);
        self.records[id].put(class, block.start).expect("the block is out");
        row.blocks_out -= 1;
        self.bytes_out -= block.len();
        if self.records[id].free_blocks == 1 {
            row.with_room.push_back(&mut self.records, id);
        }
        self.records[id].is_unused(class).then(|| {
            row.with_room.remove(&mut self.records, id);
            row.slabs -= 1;
            self.records.remove(id);
            self.by_start.remove(&granule.start);
            granule
        })
    }

    /// Whether `block` is the only one of its slab that is out.
    pub(super) fn is_alone(&self, block: Span) -> bool {
        let slab = self.by_start.get(&block.outer(GRANULE).start).map(|&id| &self.records[id]);
        slab.is_some_and(|slab| slab.free_blocks as usize + 1 == GRANULE / block.len())
    }

    pub(super) fn stranded(&self) -> usize {
        self.records.count() * GRANULE - self.bytes_out
    }

    /// `stored` of the class's blocks are out, but free.
    pub(super) fn stats(&self, class: &Class, stored: usize) -> ClassStats {
        let (Row { slabs, blocks_out, .. }, size) = (self.rows[class.index], class.size);
        let (live, cached) = ((blocks_out - stored) * size, stored * size);
        ClassStats { size, slabs, live, cached, stranded: slabs * GRANULE - live - cached }
    }
}
