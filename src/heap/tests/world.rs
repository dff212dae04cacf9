//! Calls on a private heap, with every block's contents checked and the scanner run after each. A system call under a
//! lock fails the test.

use super::Held;
use super::twin::{Act, Twin};
use crate::heap::policy::UNMAP_FROM;
use crate::heap::{Block, Heap, OwnCache, Reclaimer};
use crate::limit::{Level, Notice};
use crate::os::backing::CHUNK;
use crate::os::spill::Folder;
use crate::os::{Span, faults, memory, schedule};
use crate::space::classes;
use crate::sync::Relaxed;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

/// The folder of the test's program, since the temporary one may be in memory.
static FOLDER: LazyLock<Folder> =
    LazyLock::new(|| Folder::new(std::env::current_exe().unwrap().parent().unwrap().as_os_str().as_bytes()).unwrap());

#[derive(Clone, Debug)]
pub(super) enum Call {
    Alloc {
        size: usize,
        align: usize,
        zeroed: bool,
    },
    /// Makes many blocks of one size, and keeps one in `keep`.
    Burst {
        size: usize,
        count: usize,
        keep: usize,
    },
    /// Frees and allocates one size in turns, as with a scratch buffer, and keeps the last.
    Churn(usize),
    Free(usize),
    Resize(usize, usize),
    Wait(u32),
    /// Takes a block that stays unwritten, grows it by this factor and frees it.
    Reserve(usize, usize),
    ChangeArena,
    /// Sets how long everything takes from now on, in nanoseconds.
    Pace(u64),
    /// Ends the helper thread, or starts it again.
    SwitchHelper,
    /// States a limit of this many bytes, or with 0 none, and lets the heap spill.
    Limit(usize),
    /// Makes a call of the program's own on some units of a spilled block, and the same call on anonymous memory.
    Change {
        first: usize,
        units: usize,
        act: Act,
    },
    /// Frees that block, with whatever those calls have left on it.
    FreeChanged,
    WorkAhead,
    Trim,
    ThreadExit,
    ForkAsParent,
    ForkAsChild,
}

/// A heap, and three threads that take turns. One that has no cache uses the shared paths.
pub(super) struct World {
    pub(super) heap: Box<Heap>,
    caches: [Option<OwnCache>; 3],
    pub(super) live: Vec<Held>,
    /// Its block is in no list.
    twin: Option<Twin>,
    refusals: usize,
}

impl World {
    pub(super) fn new() -> Self {
        LazyLock::force(&FOLDER);
        faults::forbid_calls_under_locks();
        schedule::simulate_cpu(0);
        let heap = Heap::for_test();
        Self { caches: [heap.new_cache(), heap.new_cache(), None], heap, live: Vec::new(), twin: None, refusals: 0 }
    }

    pub(super) fn alloc(&mut self, thread: usize, size: usize, align: usize, zeroed: bool) -> Option<Held> {
        let held = Held::new(&self.heap, self.caches[thread], size, align, zeroed);
        self.refusals += usize::from(held.is_none());
        held
    }

    pub(super) fn resize(&mut self, thread: usize, which: usize, size: usize) {
        let is_large = |held: &&mut Held| matches!(Block::at(held.address), Block::Large(_));
        let mut large: Vec<_> = self.live.iter_mut().filter(is_large).collect();
        let Some(index) = which.checked_rem(large.len()) else { return };
        let (held, size) = (&mut *large[index], size.max(classes::MAX_SMALL + 1));
        let Block::Large(span) = Block::at(held.address) else { unreachable!() };
        // SAFETY: the block is ours.
        match unsafe { self.heap.resize_large(self.caches[thread], span, size, held.align) } {
            Some(address) => {
                Held { address, size: size.min(held.size), ..*held }.check();
                *held = Held { address, size, ..*held }.painted();
            }
            None => self.refusals += 1,
        }
    }

    /// Writes only the ends of a zeroed block, which have to survive its growth with the zeros between them.
    fn reserve(&mut self, thread: usize, size: usize, factor: usize) {
        let cache = self.caches[thread];
        let Some(address) = self.heap.alloc(cache, size, 16, true) else { return self.refusals += 1 };
        let Block::Large(span) = Block::at(address) else { unreachable!() };
        let ends =
            [0, size / 16 * 16 - 16].map(|offset| Held { address: address + offset, size: 16, align: 16, tag: 1 });
        ends.iter().for_each(Held::paint);
        // SAFETY: the block is ours.
        let grown = unsafe { self.heap.resize_large(cache, span, size * factor, 16) };
        self.refusals += usize::from(grown.is_none());
        let grown = grown.unwrap_or(address);
        ends.iter().for_each(|end| Held { address: end.address - address + grown, ..*end }.check());
        let middle = Held { address: grown, size, align: 16, tag: 0 };
        assert!((16..size - 32).step_by(size / 64 * 8).all(|offset| middle.read(offset) == 0));
        // SAFETY: the block is ours.
        unsafe { self.heap.free(cache, grown) };
    }

    pub(super) fn apply(&mut self, thread: usize, call: &Call) {
        match *call {
            Call::Alloc { size, align, zeroed } => {
                let held = self.alloc(thread, size, align, zeroed);
                self.live.extend(held);
            }
            Call::Burst { size, count, keep } => {
                let blocks: Vec<_> = (0..count).filter_map(|_| self.alloc(thread, size, 16, false)).collect();
                for (index, held) in blocks.into_iter().enumerate() {
                    if index % keep == 1 { self.live.push(held) } else { held.free(&self.heap, self.caches[count % 3]) }
                }
            }
            Call::Churn(size) => {
                let (heap, cache) = (&self.heap, self.caches[thread]);
                // Enough at a time, in the later turns, to overflow a cache.
                for count in (0..150).map(|turn| if turn > 140 && size < 1 << 20 { 40 } else { 1 }) {
                    let blocks: Vec<_> = (0..count)
                        .filter_map(|_| {
                            cache
                                .and_then(|cache| cache.large().pop(size, 16))
                                .or_else(|| heap.alloc(cache, size, 16, false))
                        })
                        .collect();
                    // SAFETY: the blocks are ours.
                    blocks.into_iter().for_each(|block| unsafe { heap.free(cache, block) });
                }
                self.apply(thread, &Call::Alloc { size, align: 16, zeroed: false });
            }
            Call::Free(which) => {
                // One of the newest, or the survivors of bursts would crowd out the large blocks.
                if let Some(back) = which.checked_rem(self.live.len().min(8)) {
                    self.live.remove(self.live.len() - 1 - back).free(&self.heap, self.caches[thread]);
                }
            }
            Call::Resize(which, size) => self.resize(thread, which, size),
            Call::Reserve(size, factor) => self.reserve(thread, size.max(classes::MAX_SMALL + 1), factor),
            Call::ChangeArena => self.heap.change_arena(),
            Call::Pace(step_ns) => self.heap.upkeep().clock.step_ns.store(step_ns, Relaxed),
            Call::SwitchHelper => {
                self.heap.pages().work_ahead();
                let reclaimer = if self.heap.upkeep().reclaimer() == Reclaimer::Helper {
                    Reclaimer::Nobody
                } else {
                    Reclaimer::Helper
                };
                self.heap.upkeep().set_reclaimer(reclaimer);
            }
            Call::Limit(limit) => {
                self.heap.store.spill_to(*FOLDER, true);
                // Keeps the lines off the tests' output.
                _ = [Notice::Spilling, Notice::CannotSpill, Notice::CannotSpillBlock]
                    .map(|notice| self.heap.store.limit().gauge().is_first(notice));
                let size = self.heap.pages().admission().committed();
                self.heap
                    .store
                    .limit()
                    .set_level(Level { limit, resident: size, promised: size, is_stated: true }, size);
            }
            // A call that cannot be carried out ends the process.
            Call::Change { first, units, act } => faults::with(0, 0, || {
                self.twin = self.twin.take().or_else(|| Twin::new(&self.heap));
                self.twin.as_ref().inspect(|twin| twin.change(&self.heap, first, units, act));
            }),
            Call::FreeChanged => self.twin.take().into_iter().for_each(|twin| twin.free(&self.heap)),
            Call::Wait(ticks) => self.heap.tick(ticks),
            Call::WorkAhead => self.heap.pages().work_ahead(),
            Call::Trim => _ = self.heap.trim(self.caches[thread], UNMAP_FROM),
            Call::ThreadExit => match self.caches[thread].take() {
                // SAFETY: the cache was just forgotten.
                Some(cache) => unsafe { self.heap.retire_cache(cache) },
                None => self.caches[thread] = self.heap.new_cache(),
            },
            Call::ForkAsParent | Call::ForkAsChild => {
                // A child whose files could not be sealed ends the process.
                if self.heap.store.files().spill.has_files() {
                    faults::with(0, 0, || self.heap.freeze(self.caches[thread]))
                } else {
                    self.heap.freeze(self.caches[thread])
                }
                self.apply(thread, &Call::Burst { size: 100, count: 10, keep: 4 });
                // SAFETY: this thread froze it.
                unsafe { self.heap.thaw(self.caches[thread]) };
                if matches!(call, Call::ForkAsChild) {
                    // SAFETY: no other thread uses this heap, and the other caches are forgotten.
                    unsafe { self.heap.become_child(self.caches[thread]) };
                    self.caches = [self.caches[thread], None, None];
                }
            }
        }
    }

    /// Returns the spans that the heap holds to be not resident.
    fn scan(&mut self) -> Vec<Span> {
        let count = self.live.len();
        self.live.extend(self.twin.as_ref().map(Twin::checked_block));
        let released = self.heap.scan(&self.live);
        self.live.truncate(count);
        released
    }

    fn scan_with_residency(&mut self) {
        for span in self.scan() {
            let mut pieces = span.inner(memory::page_size()).pieces(CHUNK).take(64);
            assert!(pieces.all(|piece| memory::resident_bytes(piece) == Ok(0)), "{span:x?} is resident");
        }
    }
}

/// Each call comes with the number of its thread. None is refused, and in the end nothing stays mapped.
pub(super) fn run(calls: &[(usize, Call)]) {
    let mut world = World::new();
    for (thread, call) in calls {
        world.apply(*thread, call);
        world.scan_with_residency();
    }
    world.apply(0, &Call::FreeChanged);
    assert_eq!(world.refusals, 0);
    assert_eq!(world.heap.wind_up(world.live), 0);
}

/// The same with `percent` of the system calls failing, after which the heap still works.
pub(super) fn run_with_faults(calls: &[(usize, Call)], seed: u64, percent: u32) {
    let mut world = World::new();
    for (step, (thread, call)) in (0..).zip(calls) {
        faults::with(seed ^ step, percent, || world.apply(*thread, call));
        world.scan();
    }
    world.apply(0, &Call::FreeChanged);
    let later = [100, 100_000, 10_000_000].map(|size| world.alloc(0, size, 16, true).expect("later calls succeed"));
    world.live.extend(later);
    world.heap.wind_up(world.live);
}
