//! The heap's arenas, and which of them a thread allocates from.
//!
//! All threads of a NUMA node use its first arena, since one arena wastes the least. When they keep finding it locked, each
//! processor gets its own for a while. A block always goes back to the arena that it came from.

use super::Pages;
use super::arena::{Arena, Zone, ZoneId, ZoneKind};
use crate::heap::policy::Contention;
use crate::heap::registry::{Registry, Zeroed};
use crate::os::schedule;
use crate::sync::plain::{AtomicU8, AtomicU32, AtomicUsize};
use crate::sync::{Guard, Lock, Relaxed, const_fn, current_thread};

const MAX_ARENAS: usize = 64;

struct SharedArena {
    lock: Lock<Arena>,
    /// The idle bytes of each zone, for threads that look for pages to purge or move without taking every lock.
    idle: [AtomicUsize; ZoneKind::ALL.len()],
    node: AtomicU8,
}

impl SharedArena {
    const_fn! {
        fn new() -> Self {
            let idle = [AtomicUsize::new(0), AtomicUsize::new(0), AtomicUsize::new(0)];
            Self { lock: Lock::new(Arena::new()), idle, node: AtomicU8::new(0) }
        }
    }
}

// SAFETY: it is all integers and flags that start as zero.
unsafe impl Zeroed for SharedArena {
    fn empty() -> Self {
        Self::new()
    }
}

pub(super) struct Arenas {
    /// For each NUMA node, its first arena plus 1, or 0.
    homes: [AtomicU8; 256],
    /// The same for each processor, and the tick until which those are used.
    by_processor: [AtomicU8; MAX_ARENAS],
    spread_until: AtomicU32,
    all: Registry<SharedArena, MAX_ARENAS>,
}

impl Arenas {
    const_fn! {
        pub(super) fn new() -> Self {
            Self { homes: [const { AtomicU8::new(0) }; _], by_processor: [const { AtomicU8::new(0) }; _], spread_until: AtomicU32::new(0), all: Registry::new(SharedArena::new()) }
        }
    }

    #[inline]
    pub(super) fn count(&self) -> u8 {
        self.all.count() as u8
    }

    #[inline]
    fn get(&self, index: u8) -> &SharedArena {
        self.all.get(index.into())
    }

    #[inline]
    pub(super) fn idle(&self, id: ZoneId) -> usize {
        self.get(id.arena).idle[id.kind as usize].load(Relaxed)
    }

    fn node(&self, index: u8) -> u8 {
        self.get(index).node.load(Relaxed)
    }

    /// The arenas of one node, from `first` on and round to the one before it.
    pub(super) fn near(&self, first: u8) -> impl Iterator<Item = u8> {
        (first..self.count()).chain(0..first).filter(move |&index| self.node(index) == self.node(first))
    }

    fn add(&self, node: u8) -> Option<u8> {
        self.all.add(|arena| arena.node.store(node, Relaxed)).map(|index| index as u8)
    }

    /// The arena that `slot` names, which is made if it names none.
    #[inline]
    fn named(&self, slot: &AtomicU8, node: u8, add: impl FnOnce() -> Option<u8>) -> u8 {
        slot.load(Relaxed).checked_sub(1).unwrap_or_else(|| {
            let index = add().or_else(|| (0..self.count()).rev().find(|&index| self.node(index) == node)).unwrap_or(0);
            slot.store(index + 1, Relaxed);
            index
        })
    }

    /// The first arena of a node.
    #[inline]
    fn home(&self, node: u8) -> u8 {
        self.named(&self.homes[node as usize], node, || {
            let is_first = self.homes.iter().all(|home| home.load(Relaxed) == 0);
            is_first.then(|| self.get(0).node.store(node, Relaxed)).map(|()| 0).or_else(|| self.add(node))
        })
    }

    /// A processor's arena. The first one to ask in each node keeps the node's first.
    #[inline]
    fn of_processor(&self, cpu: usize, node: u8) -> u8 {
        let index = self.named(&self.by_processor[cpu % MAX_ARENAS], node, || {
            let is_taken = self.by_processor.iter().any(|other| other.load(Relaxed) == self.home(node) + 1);
            if is_taken { self.add(node) } else { Some(self.home(node)) }
        });
        if self.node(index) == node { index } else { self.home(node) }
    }
}

impl Pages {
    /// The only place where an arena's changes reach the count of committed bytes.
    #[inline]
    fn work_on<T>(&self, shared: &SharedArena, mut arena: Guard<'_, Arena>, work: impl FnOnce(&mut Arena) -> T) -> T {
        let (result, [before, after]) = arena.visit(self.upkeep.now(), work);
        self.admission.update(before, after);
        shared.idle.iter().zip(ZoneKind::ALL).for_each(|(hint, kind)| hint.store(arena.zone(kind).idle(), Relaxed));
        result
    }

    /// Runs `work` under an arena's lock.
    #[inline]
    pub(super) fn with_arena<T>(&self, index: u8, work: impl FnOnce(&mut Arena) -> T) -> T {
        let shared = self.arenas.get(index);
        self.work_on(shared, shared.lock.lock(), work)
    }

    #[inline]
    pub(super) fn with_zone<T>(&self, id: ZoneId, work: impl FnOnce(&mut Zone) -> T) -> T {
        self.with_arena(id.arena, |arena| work(arena.zone(id.kind)))
    }

    /// The same for a thread that allocates, which counts how often it has to wait for another that does. Growing
    /// a block in place counts as waiting, since threads that take turns at it keep placing blocks in each other's way.
    #[inline]
    pub(super) fn with_own_arena<T>(&self, index: u8, is_growing: bool, work: impl FnOnce(&mut Arena) -> T) -> T {
        let shared = self.arenas.get(index);
        let (arena, has_waited) =
            shared.lock.try_lock().map_or_else(|| (shared.lock.lock(), true), |at_once| (at_once, false));
        self.work_on(shared, arena, |arena| {
            if arena.contention.note(current_thread(), has_waited || is_growing) {
                self.spread_threads();
            }
            work(arena)
        })
    }

    #[cold]
    pub(in crate::heap) fn spread_threads(&self) {
        self.arenas.spread_until.store(self.upkeep.now().wrapping_add(Contention::TICKS), Relaxed);
    }

    /// The arena that the calling thread allocates from.
    #[inline]
    pub(super) fn own_arena(&self) -> u8 {
        let ticks_left = self.arenas.spread_until.load(Relaxed).wrapping_sub(self.upkeep.now());
        match ticks_left {
            1..=Contention::TICKS => self.arenas.of_processor(schedule::cpu(), schedule::node()),
            _ => self.arenas.home(schedule::node()),
        }
    }

    /// Whether the calling thread's arena may well have no dense idle pages for `len` bytes.
    #[inline]
    pub(in crate::heap) fn is_short_of(&self, len: usize) -> bool {
        self.arenas.idle(ZoneId { arena: self.own_arena(), kind: ZoneKind::Dense }) / 2 < len
    }

    pub(in crate::heap) fn freeze(&self) {
        self.arenas.all.freeze(|arena| &arena.lock);
    }

    /// # Safety
    /// This thread has frozen the pages, and is in none of their calls.
    pub(in crate::heap) unsafe fn thaw(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.arenas.all.thaw(|arena| &arena.lock) };
    }

    pub(in crate::heap) fn is_frozen_here(&self) -> bool {
        self.arenas.all.is_frozen_here()
    }
}
