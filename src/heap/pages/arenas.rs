//! The heap's arenas, and which of them a thread allocates from.
//!
//! Threads start in the first arena of their NUMA node, since one arena wastes the least. A thread that keeps finding
//! its arena locked moves to an unused or new one. A block always goes back to the arena that it came from.

use crate::heap::arena::{Arena, ZoneKind};
use crate::heap::policy::{self, Contention};
use crate::heap::{Heap, OwnCache};
use crate::os::{Mapping, schedule};
use crate::space::State;
use crate::sync::plain::{AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};
use crate::sync::{Acquire, Guard, Lock, Relaxed, Release, array_of, const_fn, current_thread};

const MAX_ARENAS: usize = 64;

pub(in crate::heap) struct SharedArena {
    pub(in crate::heap) lock: Lock<Arena>,
    /// The idle bytes of each zone, for threads that look for pages to purge or move without taking every lock.
    idle: [AtomicUsize; 2],
    pub(super) node: AtomicU8,
    /// How many threads have moved here.
    threads: AtomicU32,
}

impl SharedArena {
    const_fn! {
        fn new() -> Self {
            let idle = [AtomicUsize::new(0), AtomicUsize::new(0)];
            Self { lock: Lock::new(Arena::new()), idle, node: AtomicU8::new(0), threads: AtomicU32::new(0) }
        }
    }

    pub(in crate::heap) fn idle(&self, kind: ZoneKind) -> usize {
        self.idle[kind as usize].load(Relaxed)
    }
}

pub(in crate::heap) struct Arenas {
    count: AtomicUsize,
    /// For each NUMA node, its first arena plus 1, or 0.
    homes: [AtomicU8; 256],
    /// Each but the first is in a mapping of its own, which lasts as long as the heap.
    others: [AtomicPtr<SharedArena>; MAX_ARENAS - 1],
    /// Held while an arena is listed.
    pub(in crate::heap) listing: Lock<()>,
    first: SharedArena,
}

impl Arenas {
    const_fn! {
        pub(in crate::heap) fn new() -> Self {
            Self {
                count: AtomicUsize::new(0),
                homes: [const { AtomicU8::new(0) }; _],
                others: [const { AtomicPtr::new(core::ptr::null_mut()) }; _],
                listing: Lock::new(()),
                first: SharedArena::new(),
            }
        }
    }

    #[inline]
    pub(in crate::heap) fn count(&self) -> u8 {
        self.count.load(Acquire) as u8 + 1
    }

    #[inline]
    pub(in crate::heap) fn get(&self, index: u8) -> &SharedArena {
        let other = index.checked_sub(1).and_then(|index| self.others.get(index as usize));
        // SAFETY: a pointer is null, or an arena that lasts as long as `self`.
        other.and_then(|other| unsafe { other.load(Acquire).as_ref() }).unwrap_or(&self.first)
    }

    pub(in crate::heap) fn iter(&self) -> impl Iterator<Item = &SharedArena> {
        (0..self.count()).map(|index| self.get(index))
    }

    /// All their indices, from `first` on and round to the one before it.
    pub(super) fn starting_with(&self, first: u8) -> impl Iterator<Item = u8> {
        (first..self.count()).chain(0..first)
    }

    #[cold]
    fn add(&self, node: u8) -> Option<u8> {
        // `fork` has frozen the arenas that it knows of, and would thaw this one too.
        (usize::from(self.count()) < MAX_ARENAS && !self.listing.is_frozen_here()).then_some(())?;
        let mapping = Mapping::new(size_of::<SharedArena>())?;
        let arena = mapping.span().as_ptr::<SharedArena>();
        // SAFETY: the mapping is new, aligned and long enough. As a constant, the value does not pass through the stack.
        unsafe { arena.cast::<[SharedArena; 1]>().write(array_of![SharedArena::new(); 1]) };
        // SAFETY: it was just initialised.
        unsafe { &*arena }.node.store(node, Relaxed);
        let listing = self.listing.lock();
        let index = self.count();
        self.others.get(index as usize - 1)?.store(arena, Release);
        self.count.store(index.into(), Release);
        drop(listing);
        mapping.leak();
        Some(index)
    }

    /// The first arena of a node.
    #[inline]
    pub(in crate::heap) fn home(&self, node: u8) -> u8 {
        self.homes[node as usize].load(Relaxed).checked_sub(1).unwrap_or_else(|| self.add_home(node))
    }

    #[cold]
    fn add_home(&self, node: u8) -> u8 {
        let is_first = self.homes.iter().all(|home| home.load(Relaxed) == 0);
        if is_first {
            self.first.node.store(node, Relaxed);
        }
        let index = if is_first { 0 } else { self.add(node).unwrap_or(0) };
        self.homes[node as usize].store(index + 1, Relaxed);
        index
    }

    /// Another arena of the same node: one that no thread has moved to, a new one, or else the least used.
    #[cold]
    fn less_used_than(&self, current: u8, node: u8) -> Option<u8> {
        let is_option =
            |&index: &u8| ![current, self.home(node)].contains(&index) && self.get(index).node.load(Relaxed) == node;
        let least = (0..self.count()).filter(is_option).min_by_key(|&index| self.get(index).threads.load(Relaxed));
        least.filter(|&index| self.get(index).threads.load(Relaxed) == 0).or_else(|| self.add(node)).or(least)
    }

    /// Notes where a thread now allocates, or with `None` that it is back in its node's first arena or has ended.
    pub(in crate::heap) fn settle(&self, choice: &mut ArenaChoice, arena: Option<u8>) {
        arena.inspect(|&new| _ = self.get(new).threads.fetch_add(1, Relaxed));
        core::mem::replace(&mut choice.moved_to, arena).inspect(|&old| _ = self.get(old).threads.fetch_sub(1, Relaxed));
    }
}

impl Drop for Arenas {
    fn drop(&mut self) {
        for arena in self.others.iter().map(|arena| arena.load(Acquire)).filter(|arena| !arena.is_null()) {
            // SAFETY: the heap is going, and each of these is an arena in a mapping of its own.
            unsafe {
                arena.drop_in_place();
                crate::os::memory::unmap(crate::os::Span::at(arena.addr(), size_of::<SharedArena>()));
            }
        }
    }
}

/// A thread's own part of the choice.
#[derive(Clone, Copy, Default)]
pub(in crate::heap) struct ArenaChoice {
    moved_to: Option<u8>,
    contention: Contention,
}

impl Heap {
    #[inline]
    fn work_on<T>(&self, shared: &SharedArena, mut arena: Guard<'_, Arena>, work: impl FnOnce(&mut Arena) -> T) -> T {
        arena.now = self.now();
        let result = work(&mut arena);
        for (hint, zone) in shared.idle.iter().zip(arena.zones()) {
            hint.store(zone.extents.bytes(State::Idle), Relaxed);
        }
        result
    }

    /// Runs `work` under an arena's lock.
    #[inline]
    pub(in crate::heap) fn with_arena<T>(&self, index: u8, work: impl FnOnce(&mut Arena) -> T) -> T {
        let shared = self.arenas.get(index);
        self.work_on(shared, shared.lock.lock(), work)
    }

    /// The same for a thread that allocates, which counts how often it has to wait for another that does.
    #[inline]
    pub(super) fn with_own_arena<T>(
        &self,
        cache: Option<OwnCache>,
        index: u8,
        work: impl FnOnce(&mut Arena) -> T,
    ) -> T {
        let shared = self.arenas.get(index);
        let (arena, has_waited) =
            shared.lock.try_lock().map_or_else(|| (shared.lock.lock(), true), |at_once| (at_once, false));
        // Waiting for a thread that only frees is no reason to move, since it would follow its blocks to any arena.
        let (is_contended, result) =
            self.work_on(shared, arena, |arena| (arena.note_taker(current_thread()) && has_waited, work(arena)));
        if let Some(cell) = cache.map(OwnCache::arena_choice) {
            let mut choice = cell.get();
            if choice.contention.note(is_contended) {
                self.move_thread(&mut choice, index);
            }
            cell.set(choice);
        }
        result
    }

    #[cold]
    pub(in crate::heap) fn move_thread(&self, choice: &mut ArenaChoice, from: u8) {
        if let Some(to) = self.arenas.less_used_than(from, self.arenas.get(from).node.load(Relaxed)) {
            self.arenas.settle(choice, Some(to));
        }
    }

    /// The arena that the calling thread allocates from.
    #[inline]
    pub(in crate::heap) fn own_arena(&self, cache: Option<OwnCache>) -> u8 {
        let node = schedule::node();
        let moved_to = cache.and_then(|cache| cache.arena_choice().get().moved_to);
        moved_to
            .filter(|&index| self.arenas.get(index).node.load(Relaxed) == node)
            .unwrap_or_else(|| self.arenas.home(node))
    }

    /// The idle bytes of one kind of zone, in all arenas.
    pub(in crate::heap) fn idle(&self, kind: ZoneKind) -> usize {
        self.arenas.iter().map(|arena| arena.idle(kind)).sum()
    }

    pub(in crate::heap) fn in_use(&self) -> usize {
        self.admission.committed().saturating_sub(self.all_idle())
    }

    pub(in crate::heap) fn slack(&self) -> usize {
        policy::slack(self.in_use(), self.arenas.count().into())
    }
}
