//! Tests on private heaps, with a scanner of every invariant.

#[cfg(fuzzing)]
pub(crate) mod fuzz;
#[cfg(loom)]
mod models;
#[cfg(all(test, not(loom)))]
mod sequences;
#[cfg(not(loom))]
mod world;

use super::{Block, Cache, Heap};
use crate::os::Span;
use crate::space::classes::{self, ROWS};

/// A block with a pattern that depends on its tag and on the offset, so that a page in the wrong place shows.
#[derive(Debug)]
struct Held {
    address: usize,
    size: usize,
    align: usize,
    tag: u64,
}

/// The offsets of the words that are written and checked: all of them, or in a very large block one in a few pages.
fn offsets(size: usize) -> impl Iterator<Item = usize> {
    let (dense, words) = (size.min(12 << 20) / 8, size / 8);
    (0..dense).chain((dense..words).step_by(33_331)).map(|word| word * 8)
}

impl Held {
    fn new(heap: &Heap, cache: Option<&Cache>, size: usize, align: usize, zeroed: bool) -> Option<Self> {
        let cached =
            cache.zip(classes::index_for(size, align)).filter(|_| !zeroed).and_then(|(cache, class)| cache.pop(class));
        let address = cached.or_else(|| heap.alloc(cache, size, align, zeroed))?;
        let held = Self { address, size, align, tag: fastrand::u64(..) };
        assert!(!zeroed || offsets(size).all(|offset| held.read(offset) == 0), "{held:?} is not zero");
        Some(held.painted())
    }

    fn word(&self, offset: usize) -> *mut u64 {
        Span::at(self.address + offset, 8).as_ptr()
    }

    fn read(&self, offset: usize) -> u64 {
        // SAFETY: the block is ours, and the offset is inside it.
        unsafe { self.word(offset).read() }
    }

    fn painted(self) -> Self {
        assert!(self.address.is_multiple_of(self.align.max(16)) && Block::at(self.address).size() >= self.size);
        // SAFETY: the block is ours, and the offsets are inside it.
        offsets(self.size).for_each(|offset| unsafe { self.word(offset).write(self.tag ^ offset as u64) });
        self
    }

    fn check(&self) {
        assert!(offsets(self.size).all(|offset| self.read(offset) == self.tag ^ offset as u64), "{self:?} changed");
    }

    fn free(self, heap: &Heap, cache: Option<&Cache>) {
        self.check();
        if !cache.is_some_and(|cache| cache.push(super::MAP.kind(self.address), self.address)) {
            // SAFETY: the block is ours, and `self` is gone.
            unsafe { heap.free(cache, self.address) };
        }
    }
}

impl Heap {
    /// Checks every invariant of a heap at rest. Returns the spans that it holds to be not resident.
    fn scan(&self, live: &[Held]) -> Vec<Span> {
        let (mut small, mut large) = (vec![Vec::new(); ROWS], Vec::new());
        for held in live {
            match Block::at(held.address) {
                Block::Small(class) => small[class.index].push(held.address),
                Block::Large(span) => large.push(span),
            }
        }
        let classes = classes::all().iter().map(|class| self.scan_class(class, &small[class.index]));
        let (slabs, holes): (Vec<_>, Vec<_>) = classes.unzip();
        let holes = holes.concat();
        let released = self.pages.lock().scan(&large, &slabs.concat(), holes.iter().map(|hole| hole.len()).sum());
        let usage = self.stats().current;
        assert_eq!(usage.live, live.iter().map(|held| Block::at(held.address).size()).sum());
        assert_eq!(usage.committed - usage.metadata, self.pages.lock().committed());
        [released, holes].concat()
    }

    /// Frees the last blocks and gives back all that can go. Returns the bytes that are still mapped.
    fn wind_up(&self, live: Vec<Held>) -> usize {
        self.scan(&live);
        live.into_iter().for_each(|held| held.free(self, None));
        self.with_room(None, || None::<()>);
        self.scan(&[]);
        self.pages.lock().mapped()
    }
}
