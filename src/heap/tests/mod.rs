//! Tests on private heaps, with a scanner of every invariant.

#[cfg(fuzzing)]
pub(crate) mod fuzz;
#[cfg(loom)]
mod models;
#[cfg(all(test, not(loom)))]
mod sequences;
#[cfg(not(loom))]
mod world;

use super::arena::{Arena, ZoneId};
use super::{Block, Heap, MAP, OwnCache, Reclaimer};
use crate::os::Span;
use crate::space::classes::{self, CLASS_ROWS};
use crate::sync::Relaxed;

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
        let cached =
            cache.filter(|_| !zeroed).and_then(|cache| cache.pop(size, align).or_else(|| cache.pop_large(size, align)));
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
        heap.reclaimer.store(Reclaimer::Helper as u8, Relaxed);
        heap
    }

    fn tick(&self, ticks: u32) {
        self.work_ahead();
        self.finish_pass(self.pass_time(ticks));
    }

    /// Sends the cache's thread to another arena, as contention would.
    fn change_arena(&self, cache: OwnCache) {
        let mut choice = cache.arena_choice().get();
        self.move_thread(&mut choice, self.own_arena(Some(cache)));
        cache.arena_choice().set(choice);
    }

    /// Checks every invariant of a heap at rest. Returns the spans that it holds to be not resident.
    fn scan(&self, live: &[Held]) -> Vec<Span> {
        let (mut small, mut large) = (vec![Vec::new(); CLASS_ROWS], Vec::new());
        let mut cached: Vec<_> = self.large_stacks.lock().iter().collect();
        cached.extend(self.caches.iter().flat_map(|cache| cache.cached_large_blocks()));
        for address in live.iter().map(|held| held.address).chain(cached) {
            match Block::at(address) {
                Block::Small(class) => small[class.index].push(address),
                Block::Large(span) => large.push(span),
            }
        }
        let classes = classes::all().iter().map(|class| self.scan_class(class, &small[class.index]));
        let (slabs, holes): (Vec<_>, Vec<_>) = classes.unzip();
        let (slabs, holes) = (slabs.concat(), holes.concat());
        let split = |spans: Vec<Span>| spans.into_iter().partition::<Vec<_>, _>(|span| MAP.is_spilled(span.start));
        let ((spilled_large, large), (spilled_slabs, slabs)) = (split(large), split(slabs));
        self.spill.with_space(|space| space.scan(&spilled_large, &spilled_slabs));
        let arenas = 0..self.arenas.count();
        let released = arenas.flat_map(|index| self.with_arena(index, |arena| arena.scan(index, &large, &slabs)));

        let usage = self.stats().current;
        assert_eq!(usage.live, live.iter().map(|held| Block::at(held.address).size()).sum());
        let padding = |&block: &Span| ZoneId::at(block.start).unwrap().kind.padded(block).len() - block.len();
        assert_eq!(
            usage.committed - usage.metadata - usage.spilled + large.iter().map(padding).sum::<usize>(),
            self.admission.committed()
        );
        released.chain(holes).collect()
    }

    /// Frees the last blocks and gives back all that can go. Returns the bytes that are still mapped or on disk.
    fn wind_up(&self, live: Vec<Held>) -> usize {
        self.scan(&live);
        self.work_ahead();
        live.into_iter().for_each(|held| held.free(self, None));
        self.with_room(None, |_| None::<()>);
        self.scan(&[]);
        let mapped = |arena: &mut Arena| arena.zones().iter().map(|zone| zone.mapped).sum::<usize>();
        let on_disk = self.spill.with_space(|space| space.held());
        (0..self.arenas.count()).map(|index| self.with_arena(index, mapped)).sum::<usize>() + on_disk
    }
}
