//! The allocator.
//!
//! Rule 1 (one owner): every byte of the heap belongs to one of a block that is out, a cache, a slab's free blocks, a free
//! extent, or a span that a thread has taken out of the extents to work on. Only its owner reads, writes or releases it.
//!
//! Rule 2 (one lock): a thread holds one of the heap's locks at a time, so they have no order. Only `fork` takes them all.
//!
//! Rule 3 (no system call under a lock): what needs one is planned under the lock, done outside it, and entered afterwards.

// The layers, bottom up. The later ones are methods of `Heap`, and each calls only those before it.
mod policy;

mod activity;
mod admission;
mod clock;
mod map;

mod arena;

mod caches;
mod pressure;

mod pages;
mod spill;

mod large;
mod small;

mod fork;
mod reclaim;
mod stats;
mod watched;

#[cfg(not(all(test, loom)))]
pub(crate) mod process;
#[cfg(any(test, fuzzing))]
pub(crate) mod tests;

use crate::metrics::Usage;
use crate::os::backing::Backing;
use crate::os::{Span, fatal};
use crate::space::BadFree;
use crate::space::classes::{self, CLASS_ROWS, CLASSES, Class};
use crate::sync::{AtomicU32, Lock, Relaxed, array_of, const_fn, plain};
use activity::Activity;
use admission::Admission;
use caches::{Caches, OwnCache};
use clock::Clock;
use crossbeam_utils::CachePadded;
use large::SharedStacks;
use map::MAP;
use pages::Arenas;
use pressure::Pressure;
use small::SharedClass;
use spill::Spill;
use watched::Watched;

/// Who gives back the pages that stay unused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reclaimer {
    /// No helper thread runs, but one may be started. Until then `free` keeps the idle pages few.
    Nobody,
    Helper,
    /// No helper thread can be had, so the slow paths do its work.
    Callers,
}

pub(crate) struct Heap {
    /// Counts reclaim's rounds. Ages are measured in it, so that `free` reads no clock.
    tick: plain::AtomicU32,
    /// Counts the forks, on either side of them.
    forks: plain::AtomicU8,
    reclaimer: plain::AtomicU8,
    /// Set when the heap has grown enough to be worth a helper thread.
    wants_helper: plain::AtomicBool,
    /// Set by the preloaded library, which reports the program's calls to `mprotect` and `madvise`.
    sees_changes: plain::AtomicBool,
    /// Whether a thread's own small blocks skip the transfer cache, which hands them out in the order of their frees.
    keeps_address_order: plain::AtomicBool,
    clock: Clock,
    backing: Backing,
    admission: CachePadded<Admission>,
    pressure: CachePadded<Pressure>,
    /// Wakes the helper between two ticks, to work ahead of growth.
    work_waiting: Activity,
    /// Counts the bins that have been closed.
    closings: CachePadded<AtomicU32>,
    caches: Caches,
    peak: Lock<Usage>,
    watched: Watched,
    classes: [SharedClass; CLASS_ROWS],
    arenas: Arenas,
    large_stacks: Lock<SharedStacks>,
    spill: Spill,
}

/// What an address is the start of.
enum Block {
    Small(&'static Class),
    Large(Span),
}

impl Block {
    /// Ends the process if the page map shows that `address` is no block. It cannot tell for a small one.
    #[inline]
    fn at(address: usize) -> Self {
        match MAP.class(address) {
            0 => Self::Large(MAP.large(address).unwrap_or_else(|| no_block(address))),
            class => Self::Small(&CLASSES[class as usize]),
        }
    }

    fn size(&self) -> usize {
        match self {
            Self::Small(class) => class.size,
            Self::Large(span) => span.len(),
        }
    }
}

#[cold]
fn no_block(address: usize) -> ! {
    fatal(format_args!("double free, or a pointer into the middle of a block: {address:#x}"))
}

#[cold]
fn bad_free(why: BadFree, address: usize) -> ! {
    match why {
        BadFree::AlreadyFree => fatal(format_args!("double free of {address:#x}")),
        BadFree::NotABlock => fatal(format_args!("invalid pointer into the middle of a block: {address:#x}")),
    }
}

impl Heap {
    const_fn! {
        fn new() -> Self {
            Self {
                tick: plain::AtomicU32::new(0),
                forks: plain::AtomicU8::new(0),
                reclaimer: plain::AtomicU8::new(Reclaimer::Nobody as u8),
                wants_helper: plain::AtomicBool::new(false),
                sees_changes: plain::AtomicBool::new(false),
                keeps_address_order: plain::AtomicBool::new(false),
                clock: Clock::new(),
                backing: Backing::new(),
                admission: CachePadded::new(Admission::new()),
                pressure: CachePadded::new(Pressure::new()),
                work_waiting: Activity::new(),
                closings: CachePadded::new(AtomicU32::new(0)),
                caches: Caches::new(),
                peak: Lock::new(Usage::ZERO),
                watched: Watched::new(),
                classes: array_of![SharedClass::new(); CLASS_ROWS],
                arenas: Arenas::new(),
                large_stacks: Lock::new(SharedStacks::new()),
                spill: Spill::new(),
            }
        }
    }

    #[inline]
    fn now(&self) -> u32 {
        self.tick.load(Relaxed)
    }

    #[inline]
    fn reclaimer(&self) -> Reclaimer {
        [Reclaimer::Nobody, Reclaimer::Helper, Reclaimer::Callers][self.reclaimer.load(Relaxed) as usize % 3]
    }

    /// The slow path of every allocation. `cache` is the calling thread's, here and below.
    #[inline]
    fn alloc(&self, cache: Option<OwnCache>, size: usize, align: usize, zeroed: bool) -> Option<usize> {
        let Some(class) = classes::index_for(size, align) else { return self.alloc_large(cache, size, align, zeroed) };
        let block = self.with_room(cache, |_| self.alloc_small(cache, &CLASSES[class as usize]))?;
        if zeroed {
            // SAFETY: rule 1 (one owner). The block is ours until we return it.
            unsafe { Span::at(block, size).as_ptr::<u8>().write_bytes(0, size) };
        }
        Some(block)
    }

    /// The slow path of every free.
    ///
    /// # Safety
    /// `address` is a block of this heap that is out, and the caller gives it up.
    #[inline]
    unsafe fn free(&self, cache: Option<OwnCache>, address: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match Block::at(address) {
                Block::Small(class) => self.free_small(cache, class, address),
                Block::Large(span) => self.free_large(cache, span),
            }
        }
    }
}
