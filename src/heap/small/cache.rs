//! One thread's free small blocks: a stack of addresses for each class, called a bin.
//!
//! Rule 1 (owner's top): only the owning thread writes a bin's top and slots. It pushes and pops with no lock and
//! no read-modify-write. Everything else in a bin is written under its class's lock.
//!
//! Rule 2 (closing): another thread empties a bin in three steps. It closes the bin, raising the floor to the top.
//! It runs a heavy fence. Then it takes what is still below both. A pop lowers the top before it reads the floor,
//! with a light fence between, so either the pop sees the floor or the other thread sees the top.
//!
//! Rule 3 (in range): a class's top stays between its base and its base plus its greatest capacity, but for one
//! step lower during a pop that fails. The slot under the base is always 0.

use super::lane::lane_of;
use super::{addresses, fill};
use crate::os::{self, Span, memory};
use crate::space::classes::{CLASSES, Class, ROWS};
use crate::sync::{self, Acquire, AtomicU32, AtomicUsize, Relaxed, Release, array_of, light_fence, plain};

/// Small under loom, so that a model reaches every limit in a few steps.
const MAX_BLOCKS: usize = if cfg!(all(test, loom)) { 2 } else { 256 };
const MAX_BYTES: usize = 64 << 10;
/// A bin starts this small, so that a thread that seldom allocates holds almost nothing.
const FIRST_BYTES: usize = 2 << 10;
/// A bin grows when it sends its thread down the slow path this often within `EARN_MS`.
const EARN_MISSES: u32 = if cfg!(all(test, loom)) { 1 } else { 64 };
const EARN_MS: u32 = if cfg!(all(test, loom)) { u32::MAX } else { 50 };

#[derive(Clone, Copy)]
struct Layout {
    base: u32,
    first_capacity: u32,
    max_capacity: u32,
}

const fn at_most(value: usize, limit: usize) -> u32 {
    (if value < limit { value } else { limit }) as u32
}

const LAYOUTS: [Layout; ROWS] = {
    let mut layouts = [Layout { base: 1, first_capacity: 0, max_capacity: 0 }; ROWS];
    let mut index = 1;
    while index < ROWS {
        let (size, below) = (CLASSES[index].size, layouts[index - 1]);
        layouts[index] = Layout {
            base: below.base + below.max_capacity + 1,
            first_capacity: at_most(FIRST_BYTES / size, MAX_BLOCKS.div_ceil(4)),
            max_capacity: at_most(if size > MAX_BYTES / 4 { 4 } else { MAX_BYTES / size }, MAX_BLOCKS),
        };
        index += 1;
    }
    layouts
};
static LAYOUT: [Layout; ROWS] = LAYOUTS;
const SLOTS: usize = (LAYOUTS[ROWS - 1].base + LAYOUTS[ROWS - 1].max_capacity) as usize;

/// What only slow paths need to know about a bin.
#[derive(Default)]
struct Ledger {
    /// How many slots from the base up were taken by another thread.
    taken: plain::AtomicU32,
    /// 0 until the bin has earned more than its first capacity.
    earned: plain::AtomicU32,
    misses: plain::AtomicU32,
    misses_since_ms: plain::AtomicU32,
    /// For a medium class: whether the owner's last call in its range of sizes was a free. Needs no lock.
    freed_last: plain::AtomicBool,
    is_closed: plain::AtomicBool,
    closed_at: plain::AtomicU32,
}

/// The arrays have a row for every byte, so that a kind from the page map needs no check. In rows that are no
/// class, nothing can be pushed or popped.
#[repr(C)]
pub(in crate::heap) struct Cache {
    tops: [AtomicU32; 256],
    /// A pop that would go below the floor takes the slow path, and so does a push at the limit.
    floors: [AtomicU32; 256],
    limits: [AtomicU32; 256],
    pub(super) lane: plain::AtomicU8,
    ledgers: [Ledger; ROWS],
    slots: [AtomicUsize; SLOTS],
}

impl Cache {
    /// Maps an empty cache, which lives until [`Self::destroy`].
    pub(super) fn create() -> Option<&'static Self> {
        let cache: *mut Self = memory::map(0, size_of::<Self>())?.as_ptr();
        let bases = || core::array::from_fn(|row| AtomicU32::new(LAYOUT.get(row).map_or(1, |layout| layout.base)));
        // SAFETY: the mapping is new, zeroed and long enough, and each field is initialised before it is shared.
        unsafe {
            (&raw mut (*cache).tops).write(bases());
            (&raw mut (*cache).floors).write(bases());
            (&raw mut (*cache).limits).write(array_of![AtomicU32::new(0); 256]);
            (&raw mut (*cache).ledgers).write(core::array::from_fn(|_| Ledger::default()));
            sync::adopt_zeroed((&raw mut (*cache).slots).cast(), SLOTS);
            Some(&*cache)
        }
    }

    /// # Safety
    /// `cache` came from [`Self::create`], and nobody uses it again.
    pub(super) unsafe fn destroy(cache: *const Self) {
        // SAFETY: the caller's promise.
        unsafe { memory::unmap(Span::at(cache.addr(), size_of::<Self>())) };
    }

    /// # Safety
    /// `index` is a top, or up to two less than a top above 1.
    #[inline(always)]
    unsafe fn slot(&self, index: u32) -> &AtomicUsize {
        debug_assert!((index as usize) < SLOTS);
        // SAFETY: rule 3 (in range), with the caller's promise.
        unsafe { self.slots.get_unchecked(index as usize) }
    }

    /// For the owning thread only.
    #[inline(always)]
    pub(in crate::heap) fn pop(&self, class: u8) -> Option<usize> {
        let top = &self.tops[class as usize];
        let index = top.load(Relaxed) - 1;
        top.store(index, Release);
        light_fence();
        if index < self.floors[class as usize].load(Relaxed) {
            top.store(index + 1, Release);
            return None;
        }
        // SAFETY: `index` is the new top, and at or above a base.
        let (block, next) = unsafe { (self.slot(index), self.slot(index - 1)) };
        prefetch_for_writing(next.load(Relaxed));
        Some(block.load(Relaxed))
    }

    /// For the owning thread only. Also refuses the block that it holds on top, for the slow path to judge.
    #[inline(always)]
    pub(in crate::heap) fn push(&self, class: u8, block: usize) -> bool {
        let top = &self.tops[class as usize];
        let index = top.load(Relaxed);
        if index >= self.limits[class as usize].load(Relaxed) {
            return false;
        }
        // SAFETY: `index` is the top, and below a limit.
        let (slot, last) = unsafe { (self.slot(index), self.slot(index - 1)) };
        if last.load(Relaxed) == block {
            return false;
        }
        slot.store(block, Relaxed);
        top.store(index + 1, Release);
        true
    }

    pub(super) fn bin(&self, class: &Class) -> Bin<'_> {
        Bin { cache: self, row: class.index, layout: LAYOUT[class.index], ledger: &self.ledgers[class.index] }
    }
}

/// A block that another thread freed is in that thread's processor cache. Fetching it one call early hides the wait.
#[inline(always)]
fn prefetch_for_writing(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect on any address, mapped or not.
    unsafe {
        core::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch has no effect on any address, mapped or not.
    unsafe {
        core::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
    }
}

/// One class of a cache. Methods that change it need the class's lock; the others are hints without it.
#[derive(Clone, Copy)]
pub(super) struct Bin<'a> {
    cache: &'a Cache,
    row: usize,
    layout: Layout,
    ledger: &'a Ledger,
}

impl<'a> Bin<'a> {
    fn top(self) -> u32 {
        self.cache.tops[self.row].load(Acquire)
    }

    fn bottom(self) -> u32 {
        self.layout.base + self.ledger.taken.load(Relaxed)
    }

    fn slots_until(self, end: u32) -> &'a [AtomicUsize] {
        self.cache.slots.get(self.bottom() as usize..end as usize).unwrap_or_default()
    }

    /// The oldest comes first.
    pub(super) fn blocks(self) -> &'a [AtomicUsize] {
        self.slots_until(self.top())
    }

    pub(super) fn lane(self) -> usize {
        lane_of(&CLASSES[self.row], self.cache.lane.load(Relaxed))
    }

    pub(super) fn has_earned(self) -> bool {
        self.ledger.earned.load(Relaxed) > 0
    }

    pub(super) fn capacity(self) -> usize {
        self.ledger.earned.load(Relaxed).max(self.layout.first_capacity) as usize
    }

    /// The owner's first step on a slow path: undoes a closing, and moves what is left down to the base.
    pub(super) fn open(self) {
        if self.ledger.taken.load(Relaxed) > 0 {
            let blocks = self.blocks();
            fill(self.room(), addresses(blocks));
            self.ledger.taken.store(0, Relaxed);
            self.set_len(blocks.len());
        }
        self.ledger.is_closed.store(false, Relaxed);
        self.cache.floors[self.row].store(self.layout.base, Relaxed);
        self.cache.limits[self.row].store(self.layout.base + self.capacity() as u32, Relaxed);
    }

    /// All the slots of an open bin, for its owner.
    pub(super) fn room(self) -> &'a [AtomicUsize] {
        &self.cache.slots[self.layout.base as usize..][..self.layout.max_capacity as usize]
    }

    /// For the owner of an open bin.
    pub(super) fn set_len(self, len: usize) {
        debug_assert!(len <= self.layout.max_capacity as usize);
        self.cache.tops[self.row].store(self.layout.base + len as u32, Release);
    }

    /// For the owner of an open bin that was empty or full.
    pub(super) fn note_miss(self) {
        let Ledger { earned, misses, misses_since_ms, .. } = self.ledger;
        if earned.load(Relaxed) == self.layout.max_capacity {
            return;
        }
        let count = misses.load(Relaxed) + 1;
        misses.store(if count == EARN_MISSES { 0 } else { count }, Relaxed);
        if count == 1 {
            misses_since_ms.store(os::now_ms() as u32, Relaxed);
        }
        if count == EARN_MISSES && (os::now_ms() as u32).wrapping_sub(misses_since_ms.load(Relaxed)) < EARN_MS {
            earned.store((4 * self.capacity() as u32).clamp(2, self.layout.max_capacity), Relaxed);
            self.open();
        }
    }

    /// Notes the owner's latest call, and returns whether the one before was a free.
    pub(super) fn note_call(self, is_free: bool) -> bool {
        let freed_last = self.ledger.freed_last.load(Relaxed);
        self.ledger.freed_last.store(is_free, Relaxed);
        freed_last
    }

    /// Whether it holds blocks, or could come to hold some without a slow path.
    pub(super) fn is_in_use(self) -> bool {
        self.cache.limits[self.row].load(Relaxed) != 0 || !self.blocks().is_empty()
    }

    pub(super) fn closed_at(self) -> Option<u32> {
        self.ledger.is_closed.load(Relaxed).then(|| self.ledger.closed_at.load(Relaxed))
    }

    /// Sends the owner's next call down the slow path: the first step of rule 2 (closing).
    pub(super) fn close(self, now: u32) {
        self.cache.floors[self.row].store(self.top().max(self.bottom()), Relaxed);
        self.cache.limits[self.row].store(0, Relaxed);
        self.ledger.closed_at.store(now, Relaxed);
        self.ledger.is_closed.store(true, Relaxed);
    }

    /// The last step of rule 2 (closing). The owner, or anyone once the owner has ended, may skip the fence.
    pub(super) fn take_closed(self) -> &'a [AtomicUsize] {
        let blocks = self.slots_until(self.top().min(self.cache.floors[self.row].load(Relaxed)));
        self.ledger.taken.store(self.ledger.taken.load(Relaxed) + blocks.len() as u32, Relaxed);
        self.ledger.earned.store(0, Relaxed);
        self.ledger.is_closed.store(false, Relaxed);
        blocks
    }
}
