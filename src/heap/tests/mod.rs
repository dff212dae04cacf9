//! Tests on private heaps, with a scanner of every invariant.

#[cfg(fuzzing)]
pub(crate) mod fuzz;
#[cfg(loom)]
mod models;
#[cfg(all(test, not(loom)))]
mod sequences;
#[cfg(not(loom))]
mod twin;
#[cfg(not(loom))]
mod world;

use super::pages::ZoneId;
use super::{Block, Heap, MAP, OwnCache, Reclaimer};
use crate::os::{Span, schedule};
use crate::space::classes;
use crate::sync::Relaxed;
use std::collections::HashSet;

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
    fn new(heap: &Heap, cache: Option<OwnCache>, size: usize, align: usize, zeroed: bool) -> Option<Self> {
        let cached = cache
            .filter(|_| !zeroed)
            .and_then(|cache| cache.pop(size, align).or_else(|| cache.large().pop(size, align)));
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
        self.paint();
        self
    }

    fn paint(&self) {
        // SAFETY: the block is ours, and the offsets are inside it.
        offsets(self.size).for_each(|offset| unsafe { self.word(offset).write(self.tag ^ offset as u64) });
    }

    fn check(&self) {
        assert!(offsets(self.size).all(|offset| self.read(offset) == self.tag ^ offset as u64), "{self:?} changed");
    }

    fn free(self, heap: &Heap, cache: Option<OwnCache>) {
        self.check();
        // SAFETY: the block is ours, and `self` is gone.
        unsafe {
            if !cache.is_some_and(|cache| cache.push(MAP.class(self.address), self.address)) {
                heap.free(cache, self.address);
            }
        }
    }
}

impl Heap {
    /// A heap that acts as if its helper thread were running. The tests do the helper's work.
    fn for_test() -> Box<Self> {
        let heap = Box::new(Self::new());
        heap.upkeep().set_reclaimer(Reclaimer::Helper);
        heap
    }

    fn tick(&self, ticks: u32) {
        self.pages().work_ahead();
        self.reclaim().finish_pass(self.reclaim().pass_time(ticks));
    }

    /// Sends the calling thread to the arena of another processor, as contention would.
    fn change_arena(&self) {
        self.pages().spread_threads();
        self.pages().is_short_of(0);
        schedule::simulate_cpu(schedule::cpu() + 1);
    }

    /// Checks every invariant of a heap at rest. Returns the spans that it holds to be not resident.
    fn scan(&self, live: &[Held]) -> Vec<Span> {
        self.scan_and_count(live).0
    }

    /// Also returns the bytes that are mapped.
    fn scan_and_count(&self, live: &[Held]) -> (Vec<Span>, usize) {
        let (mut small, mut large) = (Vec::new(), Vec::new());
        let mut cached: Vec<_> = self.large.stacks.lock().iter().collect();
        for cache in self.caches.iter() {
            cached.extend(cache.large.blocks().map(|block| block.start));
            cached.extend(
                classes::all().iter().flat_map(|class| cache.bins.bin(class).blocks()).map(|slot| slot.load(Relaxed)),
            );
        }
        let mut seen = HashSet::new();
        for address in live.iter().map(|held| held.address).chain(cached) {
            assert!(seen.insert(address), "block {address:#x} has two owners");
            match Block::at(address) {
                Block::Small(_) => small.push(address),
                Block::Large(span) => large.push(span),
            }
        }
        let abandoned = classes::all().iter().map(|class| self.classes.abandoned(class) * class.size).sum::<usize>();
        let in_use = small.iter().map(|&block| Block::at(block).size()).sum::<usize>();
        assert_eq!(self.classes.owners().totals().0.out, in_use + abandoned, "a block has no owner");
        let (slabs, holes) = self.classes.owners().scan(&small);
        let split = |spans: Vec<Span>| spans.into_iter().partition::<Vec<_>, _>(|span| MAP.is_spilled(span.start));
        let ((spilled_large, large), (spilled_slabs, slabs)) = (split(large), split(slabs));
        self.store.files().spill.with_space(|space| space.scan(&spilled_large, &spilled_slabs));
        let (released, mapped) = self.pages().scan(&large, &slabs);

        let stats = self.stats();
        let usage = stats.current;
        assert_eq!(usage.live, live.iter().map(|held| Block::at(held.address).size()).sum());
        assert_eq!(stats.classes().iter().map(|row| row.stranded).sum::<usize>(), usage.stranded);
        let padding = |&block: &Span| ZoneId::at(block.start).unwrap().kind.padded(block).len() - block.len();
        assert_eq!(
            usage.committed - usage.metadata - usage.spilled + large.iter().map(padding).sum::<usize>(),
            self.pages().admission().committed()
        );
        ([released, holes].concat(), mapped)
    }

    /// Frees the last blocks and gives back all that can go. Returns the bytes that are still mapped or on disk.
    fn wind_up(&self, live: Vec<Held>) -> usize {
        self.scan(&live);
        self.pages().work_ahead();
        live.into_iter().for_each(|held| held.free(self, None));
        self.make_room(None);
        self.scan_and_count(&[]).1 + self.store.files().spill.with_space(|space| space.held())
    }
}
