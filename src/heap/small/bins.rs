//! One thread's free small blocks: a stack of addresses for each class, called a bin.
//!
//! Rule 1 (owner's top): only the owning thread writes a bin's top and slots. It pushes and pops with no lock and
//! no read-modify-write. Everything else in a bin is written under the bins' lock.
//!
//! Rule 2 (closing): another thread empties a bin in three steps. It closes the bin, raising the floor to the top.
//! It runs a heavy fence. Then it takes what is still below both. A pop lowers the top before it reads the floor,
//! with a light fence between, so either the pop sees the floor or the other thread sees the top.
//!
//! Rule 3 (in range): a class's top stays between the base and the end of one of its areas, but for one step lower
//! during a pop that fails. The slot under a base is always 0.

use crate::heap::misuse::bad_free;
use crate::heap::policy::QUIET_TICKS;
use crate::heap::policy::small::{BATCH, BIN_BLOCKS, BIN_BYTES, EARN_MISSES, EARN_MS};
use crate::space::BadFree;
use crate::space::classes::{CLASS_ROWS, CLASSES, Class};
use crate::space::cold_path;
use crate::sync::{self, Acquire, AtomicU32, AtomicUsize, Lock, Relaxed, Release, array_of, light_fence, plain};
use core::mem::MaybeUninit;

/// How many of a bin's newest blocks a slow `free` compares with its own.
const RECENT: usize = 16;

/// A run of slots.
#[derive(Clone, Copy)]
struct Area {
    base: u16,
    capacity: u16,
}

/// Each bin has two areas. The first ones lie close together, so that a thread whose bins never grow touches one page.
const AREAS: [[Area; 2]; CLASS_ROWS] = {
    const fn at_most(value: usize, limit: usize) -> u16 {
        (if value < limit { value } else { limit }) as u16
    }
    let mut areas = [[Area { base: 1, capacity: 0 }; 2]; CLASS_ROWS];
    let (mut next, mut step) = (2, 2);
    while step < 2 * CLASS_ROWS {
        let (is_grown, row) = (step > CLASS_ROWS, (step - 2) % (CLASS_ROWS - 1) + 1);
        let size = CLASSES[row].size;
        let fitting = BIN_BYTES[is_grown as usize] / size;
        let capacity = at_most(if is_grown && fitting < 4 { 4 } else { fitting }, BIN_BLOCKS[is_grown as usize]);
        areas[row][is_grown as usize] = Area { base: next, capacity };
        next += capacity + 1;
        step += 1;
    }
    areas
};
static AREAS_BY_ROW: [[Area; 2]; CLASS_ROWS] = AREAS;
const SLOTS: usize = (AREAS[CLASS_ROWS - 1][1].base + AREAS[CLASS_ROWS - 1][1].capacity) as usize;

/// What only slow paths need to know about a bin.
#[derive(Default)]
struct BinState {
    /// The first slot that another thread has not taken.
    bottom: plain::AtomicU32,
    /// When it was closed: the heap's count of closings, and its tick.
    closing: plain::AtomicU32,
    closed_at: plain::AtomicU32,
    /// These two are the owner's alone, and need no lock.
    misses_since_ms: plain::AtomicU32,
    misses: plain::AtomicU8,
    /// How often its capacity has grown.
    growths: plain::AtomicU8,
    is_in_second_area: plain::AtomicBool,
    is_closed: plain::AtomicBool,
}

/// In row 0, which is no class, nothing can be pushed or popped.
#[repr(C)]
pub(in crate::heap) struct Bins {
    tops: [AtomicU32; CLASS_ROWS],
    /// A pop that would go below the floor takes the slow path, and so does a push at the limit.
    floors: [AtomicU32; CLASS_ROWS],
    limits: [AtomicU32; CLASS_ROWS],
    /// The thread's shard, and its own slabs or 0. Only the thread itself writes them.
    pub(super) shard: plain::AtomicU8,
    pub(super) owner: plain::AtomicU32,
    pub(in crate::heap) lock: Lock<()>,
    states: [BinState; CLASS_ROWS],
    slots: [AtomicUsize; SLOTS],
}

impl Bins {
    /// Makes empty bins, and leaves the pages of their slots untouched.
    ///
    /// # Safety
    /// `bins` points to zeroed memory that nobody else uses yet.
    pub(in crate::heap) unsafe fn init(bins: *mut Self) {
        let bases = || core::array::from_fn(|row| AtomicU32::new(AREAS_BY_ROW[row][0].base.into()));
        // SAFETY: the caller's promise. The other fields are valid when zeroed.
        let bins = unsafe {
            (&raw mut (*bins).tops).write(bases());
            (&raw mut (*bins).floors).write(bases());
            (&raw mut (*bins).limits).write(array_of![AtomicU32::new(0); CLASS_ROWS]);
            sync::adopt_zeroed(&raw mut (*bins).lock, 1, || Lock::new(()));
            sync::adopt_zeroed((&raw mut (*bins).slots).cast(), SLOTS, AtomicUsize::default);
            &*bins
        };
        bins.states
            .iter()
            .zip(&AREAS_BY_ROW)
            .for_each(|(state, areas)| state.bottom.store(areas[0].base.into(), Relaxed));
    }

    /// # Safety
    /// `index` is a top, or up to two less than a top above 1.
    #[inline(always)]
    unsafe fn slot(&self, index: u32) -> &AtomicUsize {
        debug_assert!((index as usize) < SLOTS);
        // SAFETY: rule 3 (in range), with the caller's promise.
        unsafe { self.slots.get_unchecked(index as usize) }
    }

    /// # Safety
    /// The caller is the owning thread, and `class` is 0 or a class's index.
    #[inline(always)]
    pub(in crate::heap) unsafe fn pop(&self, class: u8) -> Option<usize> {
        // SAFETY: the caller's promise.
        unsafe { core::hint::assert_unchecked((class as usize) < CLASS_ROWS) };
        let top = &self.tops[class as usize];
        let index = top.load(Relaxed) - 1;
        top.store(index, Release);
        light_fence();
        if index < self.floors[class as usize].load(Relaxed) {
            cold_path();
            top.store(index + 1, Release);
            return None;
        }
        // SAFETY: `index` is the new top, and at or above a base.
        let (block, next) = unsafe { (self.slot(index), self.slot(index - 1)) };
        prefetch_for_writing(next.load(Relaxed));
        Some(block.load(Relaxed))
    }

    /// Also refuses the block that it holds on top, for the slow path to judge.
    ///
    /// # Safety
    /// The caller is the owning thread. `class` is 0, or the index of the class of `block`, which the caller gives up.
    #[inline(always)]
    pub(in crate::heap) unsafe fn push(&self, class: u8, block: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { core::hint::assert_unchecked((class as usize) < CLASS_ROWS) };
        let top = &self.tops[class as usize];
        let index = top.load(Relaxed);
        if index >= self.limits[class as usize].load(Relaxed) {
            cold_path();
            return false;
        }
        // SAFETY: `index` is the top, and below a limit.
        let (slot, last) = unsafe { (self.slot(index), self.slot(index - 1)) };
        if last.load(Relaxed) == block {
            cold_path();
            return false;
        }
        slot.store(block, Relaxed);
        top.store(index + 1, Release);
        true
    }

    #[inline]
    pub(super) fn owner(&self) -> Option<u16> {
        Some(self.owner.load(Relaxed) as u16).filter(|&id| id != 0)
    }

    #[inline]
    pub(in crate::heap) fn bin(&self, class: &Class) -> Bin<'_> {
        Bin { bins: self, row: class.index, state: &self.states[class.index] }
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

/// One class of a cache. Methods that change it need the bins' lock; the others are hints without it.
#[derive(Clone, Copy)]
pub(in crate::heap) struct Bin<'a> {
    bins: &'a Bins,
    row: usize,
    state: &'a BinState,
}

/// When a bin was closed.
#[derive(Clone, Copy)]
pub(super) struct Closing {
    /// The heap's count of closings before this one.
    pub(super) number: u32,
    pub(super) tick: u32,
}

impl Closing {
    pub(super) fn is_old(self, now: u32) -> bool {
        now.wrapping_sub(self.tick) >= QUIET_TICKS
    }
}

impl<'a> Bin<'a> {
    fn top(self) -> u32 {
        self.bins.tops[self.row].load(Acquire)
    }

    fn bottom(self) -> u32 {
        self.state.bottom.load(Relaxed)
    }

    fn area(self) -> Area {
        AREAS_BY_ROW[self.row][usize::from(self.state.is_in_second_area.load(Relaxed))]
    }

    fn slots_until(self, end: u32) -> &'a [AtomicUsize] {
        self.bins.slots.get(self.bottom() as usize..end as usize).unwrap_or_default()
    }

    /// The oldest comes first.
    pub(in crate::heap) fn blocks(self) -> &'a [AtomicUsize] {
        self.slots_until(self.top())
    }

    /// Without the lock, the two ends may be read on either side of a change of area.
    pub(in crate::heap) fn len(self) -> usize {
        Some(self.blocks().len()).filter(|&len| len <= BIN_BLOCKS[1]).unwrap_or(0)
    }

    pub(super) fn has_grown(self) -> bool {
        self.state.growths.load(Relaxed) > 0
    }

    pub(super) fn capacity(self) -> usize {
        let [first, most] = AREAS_BY_ROW[self.row].map(|area| usize::from(area.capacity));
        match self.state.growths.load(Relaxed) {
            0 => first,
            growths => ((4 * first).max(2) << (2 * (growths - 1))).min(most),
        }
    }

    /// How many blocks an empty bin asks for: few at first, and then up to half of what it holds.
    pub(super) fn batch(self) -> usize {
        let most = if self.has_grown() { BATCH } else { self.state.misses.load(Relaxed).into() };
        (self.capacity() / 2).min(most).max(1)
    }

    /// The owner's first step on a slow path: undoes a closing, and moves what is left to the base of its area.
    pub(super) fn open(self) {
        let blocks = self.blocks();
        let needs_second_area = self.has_grown() || blocks.len() > AREAS_BY_ROW[self.row][0].capacity.into();
        self.state.is_in_second_area.store(needs_second_area, Relaxed);
        let base = u32::from(self.area().base);
        if self.bottom() != base {
            self.room().iter().zip(blocks).for_each(|(slot, block)| slot.store(block.load(Relaxed), Relaxed));
            self.state.bottom.store(base, Relaxed);
            self.set_len(blocks.len());
        }
        self.state.is_closed.store(false, Relaxed);
        self.bins.floors[self.row].store(base, Relaxed);
        self.bins.limits[self.row].store(base + self.capacity() as u32, Relaxed);
    }

    /// All the slots of an open bin, for its owner.
    pub(super) fn room(self) -> &'a [AtomicUsize] {
        &self.bins.slots[self.area().base.into()..][..self.area().capacity.into()]
    }

    /// For the owner of an open bin.
    pub(super) fn set_len(self, len: usize) {
        assert!(len <= self.area().capacity.into());
        self.bins.tops[self.row].store(u32::from(self.area().base) + len as u32, Release);
    }

    /// For the owner of an open bin, which is freeing `block`. If the bin is full, moves some to `batch` and returns how many.
    #[inline]
    pub(super) fn flush(self, block: usize, batch: &mut [MaybeUninit<usize>]) -> usize {
        let (blocks, capacity) = (self.blocks(), self.capacity());
        if blocks.iter().rev().take(RECENT).any(|held| held.load(Relaxed) == block) {
            bad_free(BadFree::AlreadyFree, block);
        }
        let count = if blocks.len() < capacity { 0 } else { (blocks.len() - capacity / 2).min(batch.len()) };
        batch
            .iter_mut()
            .zip(&blocks[blocks.len() - count..])
            .for_each(|(slot, held)| _ = slot.write(held.load(Relaxed)));
        self.set_len(blocks.len() - count);
        count
    }

    /// For the owner, on a slow path and before it takes the lock. Returns whether the bin should [`Self::grow`].
    #[inline]
    pub(super) fn note_miss(self, now_ns: impl FnOnce() -> u64) -> bool {
        let BinState { misses, misses_since_ms, .. } = self.state;
        if self.capacity() == AREAS_BY_ROW[self.row][1].capacity.into() || self.state.is_closed.load(Relaxed) {
            cold_path();
            return false;
        }
        let count = misses.load(Relaxed) + 1;
        misses.store(if count == EARN_MISSES { 0 } else { count }, Relaxed);
        if count != 1 && count != EARN_MISSES {
            return false;
        }
        let now = (now_ns() / 1_000_000) as u32;
        if count == 1 {
            misses_since_ms.store(now, Relaxed);
        }
        count == EARN_MISSES && now.wrapping_sub(misses_since_ms.load(Relaxed)) < EARN_MS
    }

    /// For the owner, before [`Self::open`].
    pub(super) fn grow(self) {
        self.state.growths.store(self.state.growths.load(Relaxed) + 1, Relaxed);
    }

    /// Whether it holds blocks, could come to hold some without a slow path, or has grown.
    pub(super) fn is_in_use(self) -> bool {
        self.bins.limits[self.row].load(Relaxed) != 0 || !self.blocks().is_empty() || self.has_grown()
    }

    pub(super) fn closing(self) -> Option<Closing> {
        let closing = || Closing { number: self.state.closing.load(Relaxed), tick: self.state.closed_at.load(Relaxed) };
        self.state.is_closed.load(Relaxed).then(closing)
    }

    /// Sends the owner's next call down the slow path: the first step of rule 2 (closing). `closing` is called after it.
    pub(super) fn close(self, closing: impl FnOnce() -> Closing) {
        self.bins.floors[self.row].store(self.top().max(self.bottom()), Relaxed);
        self.bins.limits[self.row].store(0, Relaxed);
        let Closing { number, tick } = closing();
        self.state.closing.store(number, Relaxed);
        self.state.closed_at.store(tick, Relaxed);
        self.state.is_closed.store(true, Relaxed);
    }

    /// The last step of rule 2 (closing). Fills as much of `batch` as it can, and returns how much. After the last block, the
    /// bin is as new.
    ///
    /// # Safety
    /// The bin is closed. The caller is its owner, or the owner has ended, or a heavy fence has run since it was closed.
    pub(super) unsafe fn take_closed(self, batch: &mut [usize]) -> usize {
        let blocks = self.slots_until(self.top().min(self.bins.floors[self.row].load(Relaxed)));
        let count = batch.iter_mut().zip(blocks).map(|(slot, block)| *slot = block.load(Relaxed)).count();
        self.state.bottom.store(self.bottom() + count as u32, Relaxed);
        if count == blocks.len() {
            self.state.growths.store(0, Relaxed);
            self.state.is_closed.store(false, Relaxed);
        }
        count
    }
}
