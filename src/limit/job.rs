//! The job's board: shared words on which `millpond run` shows the limit and its use, and each heap its growth.
//!
//! The command samples the job only every few milliseconds. So each process adds its growth to a slot at once, and
//! a reader adds up the slots: ranks that allocate at the same moment then see each other. The layout is private to one
//! release. Anything may have written there, so the words only steer, and no address or index is taken from them unchecked.

use super::level::Level;
use crate::os::board::Board;
use crate::os::process::Resident;
use crate::os::{now_ms, thread};
use crate::settings;
use crate::sync::Relaxed;
use crate::sync::plain::{AtomicBool, AtomicU64, AtomicUsize, Published};
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

const SLOTS: usize = 1024;
const WORDS: usize = size_of::<JobBoard>() / size_of::<u64>();
/// Any larger value is damage.
const MAX_BYTES: u64 = 1 << 56;
/// The longest that a heap waits for the command's warning.
pub const MAX_PAUSE: Duration = Duration::from_secs(10);

/// The board. It is valid with any contents, and starts as zeros.
#[repr(C)]
pub struct JobBoard {
    /// The watcher's key, by which a process knows the board.
    pub key: AtomicU64,
    /// 0 once the command has left.
    pub limit: AtomicU64,
    /// The limit that the command was given, or 0.
    pub stated: AtomicU64,
    /// What the kernel cannot reclaim of the limit.
    pub resident: AtomicU64,
    /// The promised bytes, less the sum of the slots' growth. It wraps.
    pub base: AtomicU64,
    /// Heaps do not grow while this many bytes are promised, since the command has yet to say why and would be killed with
    /// them. 0 for never.
    pub pause_from: AtomicU64,
    /// A bit for each [`Notice`] that has been given.
    pub notices: AtomicU64,
    slots_used: AtomicU64,
    slots: [JobSlot; SLOTS],
}

/// One process's part of the board.
#[repr(C)]
pub struct JobSlot {
    /// Its id, or 0 for a free slot.
    pub process: AtomicU64,
    /// The anonymous bytes that its heaps have committed, less those that it inherited. It wraps.
    pub growth: AtomicU64,
    /// Its resident anonymous bytes before that growth.
    pub first_anonymous: AtomicU64,
    /// The resident pages of its spill files.
    pub mapped: AtomicU64,
    /// What its own spill files hold, and the part of that which has no disk space yet.
    pub on_disk: [AtomicU64; 2],
}

impl JobBoard {
    /// # Safety
    /// The board has [`WORDS`] words, and is never unmapped while the result is used.
    unsafe fn of<'a>(board: &Board) -> &'a Self {
        // SAFETY: the caller's promise. The layout is that many atomic words.
        unsafe { &*board.words().as_ptr().cast() }
    }

    /// Those that have ever been in use.
    pub fn slots(&self) -> &[JobSlot] {
        &self.slots[..(self.slots_used.load(SeqCst) as usize).min(SLOTS)]
    }

    /// The resident bytes, and those that heaps have committed and not yet written.
    fn promised(&self) -> u64 {
        let growth = self.slots().iter().map(|slot| slot.growth.load(SeqCst));
        growth.fold(self.base.load(Relaxed), u64::wrapping_add).cast_signed().clamp(0, MAX_BYTES.cast_signed()) as u64
    }

    /// True the first time for the whole job.
    pub(crate) fn is_first(&self, notice: Notice) -> bool {
        self.notices.fetch_or(notice as u64, Relaxed) & notice as u64 == 0
    }

    /// Whether a process has found that its spill files lost data.
    pub fn has_lost_data(&self) -> bool {
        self.notices.load(Relaxed) & Notice::LostData as u64 != 0
    }

    fn sum(&self, word: impl Fn(&JobSlot) -> &AtomicU64) -> usize {
        self.slots().iter().map(|slot| word(slot).load(SeqCst).min(MAX_BYTES / SLOTS as u64) as usize).sum()
    }

    /// Whether heaps that grow have to wait now.
    pub fn is_paused(&self) -> bool {
        let from = self.pause_from.load(Relaxed);
        from != 0 && self.promised() >= from
    }

    /// The slot of `process`, which its heaps share.
    fn claim(&self, process: u64) -> Option<usize> {
        let is_claimed = |slot: &JobSlot| slot.process.compare_exchange(0, process, SeqCst, Relaxed).is_ok();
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
pub enum Notice {
    /// That the job has begun to spill.
    Spilling = 1,
    /// That it no longer can.
    CannotSpill = 2,
    /// That one very large block could not.
    CannotSpillBlock = 4,
    /// That a spill file has lost data.
    LostData = 8,
    /// That a device may miss writes after a `fork`.
    Pinned = 16,
}

/// A heap's side of the board.
pub(crate) struct Member {
    has_tried: AtomicBool,
    layout: Published<JobBoard>,
    /// Its slot plus 1, or 0.
    slot: AtomicUsize,
    /// The committed bytes that the slot accounts for.
    reported: AtomicUsize,
}

impl Member {
    pub(super) const fn new() -> Self {
        let (slot, reported) = (AtomicUsize::new(0), AtomicUsize::new(0));
        Self { has_tried: AtomicBool::new(false), layout: Published::new(), slot, reported }
    }

    #[inline]
    pub(crate) fn layout(&self) -> Option<&'static JobBoard> {
        // SAFETY: it is null, or a board that is never unmapped.
        unsafe { self.layout.get().as_ref() }
    }

    /// Maps the board if there is one, and this is the first call.
    pub(crate) fn join(&self) {
        let Some((key, [process, descriptor])) = settings::watcher().zip(settings::job_board()) else { return };
        let board = (!self.has_tried.swap(true, Relaxed)).then(|| Board::attach(process, descriptor, key, WORDS));
        if let Some(Ok(board)) = board {
            // SAFETY: it has that many words, and is never dropped.
            let layout = unsafe { JobBoard::of(&core::mem::ManuallyDrop::new(board)) };
            self.layout.set(core::ptr::from_ref(layout).cast_mut());
        }
    }

    fn slot(&self) -> Option<&'static JobSlot> {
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
        layout.sum(|slot| &slot.mapped)
    }

    /// The same for what its own files hold, and the part of that which has no disk space yet.
    pub(crate) fn report_on_disk(&self, bytes: [usize; 2]) -> [usize; 2] {
        let Some((layout, own)) = self.layout().zip(self.slot()) else { return bytes };
        own.on_disk.iter().zip(bytes).for_each(|(word, bytes)| word.store(bytes as u64, SeqCst));
        [0, 1].map(|index| layout.sum(|slot| &slot.on_disk[index]))
    }

    /// The job's level, and the limit that the command was given.
    pub(super) fn level(&self) -> Option<(Level, usize)> {
        let layout = self.layout()?;
        let [limit, stated, resident] =
            [&layout.limit, &layout.stated, &layout.resident].map(|word| word.load(Relaxed).min(MAX_BYTES) as usize);
        let promised = layout.promised() as usize;
        // What was released since the sample is no longer resident.
        let level = Level { limit, resident: resident.min(promised), promised, is_stated: limit == stated };
        (limit > 0).then_some((level, stated))
    }

    /// Waits while the command has paused the job's growth. If it never answers, nobody waits again.
    pub(crate) fn wait_if_paused(&self) {
        let Some(layout) = self.layout().filter(|layout| layout.is_paused()) else { return };
        let end = now_ms() + MAX_PAUSE.as_millis() as u64;
        while layout.is_paused() {
            if now_ms() >= end {
                layout.pause_from.store(0, Relaxed);
            }
            thread::nap(Duration::from_millis(2));
        }
    }

    pub(super) fn is_first(&self, notice: Notice) -> bool {
        self.layout().is_none_or(|layout| layout.is_first(notice))
    }

    pub(super) fn restart_in_child(&self, committed: usize) {
        self.slot.store(0, Relaxed);
        self.reported.store(committed, Relaxed);
    }
}
