//! The allocator.
//!
//! Rule 1 (one owner): every byte of the heap belongs to one of a block that is out, a thread's bin, a class's
//! store, a slab's free blocks, a free extent or a range in flight. Only its owner reads, writes or releases it.
//!
//! Rule 2 (lock order): `watched`, `working_ahead`, `flight`, `caches`, one class, and then `pages`.
//! `peak` is held with none of these but by `fork`.
//!
//! Rule 3 (flight): whoever takes pages away to release them holds `flight` until they are back. So `fork` and the
//! out-of-memory path, which take it too, never find a range missing.

mod activity;
mod fork;
mod large;
mod map;
mod pages;
#[cfg(not(all(test, loom)))]
pub(crate) mod process;
mod reclaim;
mod resize;
mod small;
mod stats;
#[cfg(any(test, fuzzing))]
pub(crate) mod tests;
mod watched;

use crate::metrics::Usage;
use crate::os::{Span, fatal};
use crate::space::classes::{self, CLASSES, Class, ROWS};
use crate::space::{BadFree, GRANULE};
use crate::sync::{Lock, Relaxed, array_of, const_fn, plain};
use activity::Activity;
use map::{LARGE, MAP};
use pages::Pages;
use small::{Cache, Caches, SharedClass};
use watched::Watched;

pub(crate) struct Heap {
    /// Held by the helper while it brings in pages ahead of growth.
    working_ahead: Lock<()>,
    flight: Lock<()>,
    caches: Lock<Caches>,
    classes: [SharedClass; ROWS],
    pages: Lock<Pages>,
    peak: Lock<Usage>,
    watched: Lock<Watched>,
    next_post_ms: plain::AtomicU64,
    /// Counts reclaim's rounds. Ages are measured in it, so that `free` reads no clock.
    tick: plain::AtomicU32,
    /// Counts the forks, on either side of them.
    forks: plain::AtomicU8,
    /// Set when the heap has grown enough to be worth a helper thread.
    wants_helper: plain::AtomicBool,
    /// Wakes the helper between two ticks, to work ahead of growth.
    bell: Activity,
}

/// What an address is the start of.
enum Block {
    Small(&'static Class),
    Large(Span),
}

impl Block {
    /// Ends the process if the page map shows that `address` is no block. It cannot tell for a small one.
    fn at(address: usize) -> Self {
        match MAP.kind(address) {
            LARGE if address.is_multiple_of(GRANULE) => {
                Self::Large(Span::at(address, MAP.word(address) as usize * GRANULE))
            }
            LARGE => bad_free(BadFree::NotABlock, address),
            0 => fatal(format_args!("double free, or a pointer into the middle of a block: {address:#x}")),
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
                working_ahead: Lock::new(()), flight: Lock::new(()),
                caches: Lock::new(Caches::new()),
                classes: array_of![SharedClass::new(); ROWS],
                pages: Lock::new(Pages::new()),
                peak: Lock::new(Usage::ZERO),
                watched: Lock::new(Watched::NEW),
                next_post_ms: plain::AtomicU64::new(0),
                tick: plain::AtomicU32::new(0),
                forks: plain::AtomicU8::new(0),
                wants_helper: plain::AtomicBool::new(false), bell: Activity::new(),
            }
        }
    }

    fn now(&self) -> u32 {
        self.tick.load(Relaxed)
    }

    /// The slow path of every allocation. `cache` is the calling thread's, here and below.
    fn alloc(&self, cache: Option<&Cache>, size: usize, align: usize, zeroed: bool) -> Option<usize> {
        // A zeroed block is never medium, since only the path of large blocks can leave its pages untouched.
        let medium = || self.earned_class(cache.filter(|_| !zeroed)?, size, align);
        let Some(class) = classes::index_for(size, align).map(|index| &CLASSES[index as usize]).or_else(medium) else {
            let shape = large::shape(size, align)?;
            return self.with_room(cache, || self.alloc_large(shape, zeroed));
        };
        let block = self.with_room(cache, || self.alloc_small(cache, class))?;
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
    unsafe fn free(&self, cache: Option<&Cache>, address: usize) {
        match Block::at(address) {
            Block::Small(class) => self.free_small(cache, class, address),
            Block::Large(span) => {
                cache.inspect(|cache| cache.note_large_free(span.len()));
                self.free_large(span);
            }
        }
    }
}
