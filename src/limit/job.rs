//! The job's board: shared words on which `millpond run` shows the limit and its use, and each heap its growth.
//!
//! The command samples the job only every few milliseconds. So each process adds its growth to a slot at once, and
//! a reader adds up the slots: ranks that allocate at the same moment then see each other. The layout is private to one
//! release. Anything may have written there, so the words only steer, and no address or index is taken from them unchecked.

use super::level::{Level, Unwritten};
use crate::os::board::Board;
use crate::os::process::Resident;
use crate::settings;
use crate::sync::plain::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use crate::sync::{Acquire, Relaxed, Release};
use core::sync::atomic::Ordering::SeqCst;
use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};

const SLOTS: usize = 1024;
const WORDS: usize = size_of::<Layout>() / size_of::<u64>();
/// Any larger value is damage.
const MAX_BYTES: u64 = 1 << 56;

#[repr(C)]
struct Layout {
    /// The watcher's key, by which a process knows the board.
    key: AtomicU64,
    /// 0 once the command has left.
    limit: AtomicU64,
    /// The limit that the command was given, or 0.
    stated: AtomicU64,
    resident: AtomicU64,
    /// The promised bytes, less the sum of the slots' growth. It wraps.
    base: AtomicU64,
    notices: AtomicU64,
    slots_used: AtomicU64,
    slots: [Slot; SLOTS],
}

#[repr(C)]
struct Slot {
    process: AtomicU64,
    /// The anonymous bytes that its heaps have committed, less those that it inherited. It wraps.
    growth: AtomicU64,
    /// Its resident anonymous bytes before that growth.
    first_anonymous: AtomicU64,
    /// The resident pages of its spill files.
    mapped: AtomicU64,
}

impl Layout {
    /// # Safety
    /// The board has [`WORDS`] words, and is never unmapped while the result is used.
    unsafe fn of<'a>(board: &Board) -> &'a Self {
        // SAFETY: the caller's promise. The layout is that many atomic words.
        unsafe { &*board.words().as_ptr().cast() }
    }

    fn slots(&self) -> &[Slot] {
        &self.slots[..(self.slots_used.load(SeqCst) as usize).min(SLOTS)]
    }

    /// The slot of `process`, which its heaps share.
    fn claim(&self, process: u64) -> Option<usize> {
        let is_claimed = |slot: &Slot| slot.process.compare_exchange(0, process, SeqCst, Relaxed).is_ok();
        let own = self.slots().iter().position(|slot| slot.process.load(Relaxed) == process);
        let index = own.or_else(|| {
            let anonymous = Resident::read().map_or(0, |own| own.anonymous as u64);
            let index = self.slots.iter().position(is_claimed)?;
            self.slots[index].first_anonymous.store(anonymous, SeqCst);
            Some(index)
        })?;
        self.slots_used.fetch_max(index as u64 + 1, SeqCst);
        Some(index)
    }
}

/// A line that is printed once for a whole job.
#[derive(Clone, Copy)]
pub(crate) enum Notice {
    Spilling = 1,
    CannotSpill = 2,
}

/// A heap's side of the board.
pub(crate) struct Member {
    has_tried: AtomicBool,
    layout: AtomicPtr<Layout>,
    /// Its slot plus 1, or 0.
    slot: AtomicUsize,
    /// The committed bytes that the slot accounts for.
    reported: AtomicUsize,
}

impl Member {
    pub(super) const fn new() -> Self {
        let (slot, reported) = (AtomicUsize::new(0), AtomicUsize::new(0));
        Self { has_tried: AtomicBool::new(false), layout: AtomicPtr::new(core::ptr::null_mut()), slot, reported }
    }

    #[inline]
    fn layout(&self) -> Option<&'static Layout> {
        // SAFETY: it is null, or a board that is never unmapped.
        unsafe { self.layout.load(Acquire).as_ref() }
    }

    /// Maps the board if there is one, and this is the first call.
    pub(crate) fn join(&self) {
        let Some((key, [process, descriptor])) = settings::watcher().zip(settings::job_board()) else { return };
        let board = (!self.has_tried.swap(true, Relaxed)).then(|| Board::attach(process, descriptor, key, WORDS));
        if let Some(Ok(board)) = board {
            // SAFETY: it has that many words, and is never dropped.
            let layout = unsafe { Layout::of(&core::mem::ManuallyDrop::new(board)) };
            self.layout.store(core::ptr::from_ref(layout).cast_mut(), Release);
        }
    }

    fn slot(&self) -> Option<&'static Slot> {
        let layout = self.layout()?;
        if self.slot.load(Relaxed) == 0 {
            self.slot.store(layout.claim(std::process::id().into()).unwrap_or(SLOTS) + 1, Relaxed);
        }
        layout.slots.get(self.slot.load(Relaxed) - 1)
    }

    /// Tells the job of a change by `step` bytes or more.
    #[inline]
    pub(crate) fn report(&self, committed: usize, step: usize) {
        if self.layout().is_some() && self.reported.load(Relaxed).abs_diff(committed) >= step {
            let change = committed.wrapping_sub(self.reported.swap(committed, Relaxed));
            self.slot().inspect(|slot| _ = slot.growth.fetch_add(change as u64, SeqCst));
        }
    }

    /// Tells the job how much of its spill files this process has resident, and returns the sum for the job.
    pub(crate) fn report_mapped(&self, bytes: usize) -> usize {
        let Some((layout, own)) = self.layout().zip(self.slot()) else { return bytes };
        own.mapped.store(bytes as u64, Relaxed);
        layout.slots().iter().map(|slot| slot.mapped.load(Relaxed).min(MAX_BYTES / SLOTS as u64) as usize).sum()
    }

    /// The job's level, and the limit that the command was given.
    pub(super) fn level(&self) -> Option<(Level, usize)> {
        let layout = self.layout()?;
        let [limit, stated, resident] =
            [&layout.limit, &layout.stated, &layout.resident].map(|word| word.load(Relaxed).min(MAX_BYTES) as usize);
        let growth = layout.slots().iter().map(|slot| slot.growth.load(SeqCst));
        let promised = growth.fold(layout.base.load(Relaxed), u64::wrapping_add).cast_signed();
        let promised = promised.clamp(0, MAX_BYTES.cast_signed()) as usize;
        // What was released since the sample is no longer resident.
        let level = Level { limit, resident: resident.min(promised), promised, is_stated: limit == stated };
        (limit > 0).then_some((level, stated))
    }

    pub(super) fn is_first(&self, notice: Notice) -> bool {
        self.layout().is_none_or(|layout| layout.notices.fetch_or(notice as u64, Relaxed) & notice as u64 == 0)
    }

    pub(super) fn restart_in_child(&self, committed: usize) {
        self.slot.store(0, Relaxed);
        self.reported.store(committed, Relaxed);
    }
}

/// The command's side of the board.
pub struct JobBoard {
    board: Board,
    file: OwnedFd,
    unwritten: HashMap<u64, Unwritten>,
}

/// The slots as they were just before the job's size was read.
pub struct JobSample {
    growth: u64,
    unwritten: usize,
}

impl JobBoard {
    /// Returns an error number on failure. `stated` is 0 for no stated limit. A `quiet` job does not say that it spills.
    pub fn new(key: u64, stated: u64, quiet: bool) -> Result<Self, i32> {
        let (board, file) = Board::create(WORDS)?;
        let job = Self { board, file, unwritten: HashMap::new() };
        job.layout().key.store(key, Relaxed);
        job.layout().stated.store(stated, Relaxed);
        job.layout().notices.store(if quiet { Notice::Spilling as u64 } else { 0 }, Relaxed);
        Ok(job)
    }

    fn layout(&self) -> &Layout {
        // SAFETY: it has that many words, and lives as long as `self`.
        unsafe { Layout::of(&self.board) }
    }

    /// The variable by which the job's processes find it.
    pub fn variable(&self) -> (&'static str, String) {
        (settings::JOB_BOARD, format!("{},{}", std::process::id(), self.file.as_raw_fd()))
    }

    /// Reads the slots. `anonymous` gives a process's resident anonymous bytes, or `None` if it has ended.
    pub fn sample(&mut self, anonymous: impl Fn(i32) -> Option<u64>) -> JobSample {
        let (mut sample, mut earlier) = (JobSample { growth: 0, unwritten: 0 }, core::mem::take(&mut self.unwritten));
        // SAFETY: as in `layout`. This only spares the borrow of `self`.
        let layout = unsafe { Layout::of(&self.board) };
        for slot in layout.slots().iter().filter(|slot| slot.process.load(SeqCst) != 0) {
            let (process, growth) = (slot.process.load(Relaxed), slot.growth.load(SeqCst));
            let Some(bytes) = anonymous(process as i32) else {
                layout.base.fetch_add(slot.growth.swap(0, SeqCst), Relaxed);
                slot.mapped.store(0, Relaxed);
                slot.process.store(0, SeqCst);
                continue;
            };
            let first = Unwritten::new(slot.first_anonymous.load(SeqCst) as usize);
            let mut unwritten = earlier.remove(&process).unwrap_or(first);
            sample.unwritten += unwritten.update(growth as usize, bytes as usize).min(MAX_BYTES as usize / SLOTS);
            sample.growth = sample.growth.wrapping_add(growth);
            self.unwritten.insert(process, unwritten);
        }
        sample
    }

    /// Shows the nearest limit, and how much of it the job has `resident` that the kernel cannot reclaim.
    pub fn publish(&self, sample: &JobSample, limit: u64, resident: u64) {
        let layout = self.layout();
        layout.base.store((resident + sample.unwritten as u64).wrapping_sub(sample.growth), Relaxed);
        layout.resident.store(resident, Relaxed);
        layout.limit.store(limit, Relaxed);
    }
}

impl Drop for JobBoard {
    /// Processes that outlive the command go on with their own measurements.
    fn drop(&mut self) {
        self.layout().limit.store(0, Relaxed);
    }
}
