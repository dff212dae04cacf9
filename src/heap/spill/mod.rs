//! Blocks and slabs on unnamed files, for a job that is near its memory limit. They are born there: nothing is moved.
//!
//! At a `fork`, all of the files that has been handed out is *sealed*. It is then a snapshot that both sides map privately,
//! so it is never handed out again, and its disk space goes back only when no child is left. New blocks go above it in the
//! same file, so that the sealed parts join into one mapping.

mod choose;
mod files;
mod fork;
mod paging;
mod place;
mod release;
mod space;

pub(super) use choose::Home;
pub(super) use space::Space;

use crate::heap::policy::HELPED_FROM_SPILLED;
use crate::heap::pressure::Limit;
use crate::heap::upkeep::Upkeep;
use crate::os::spill::Folder;
use crate::sync::plain::{AtomicBool, AtomicU64, AtomicUsize, Published};
use crate::sync::{Lock, Relaxed, const_fn};
use core::ffi::c_char;
use paging::Pager;

pub(super) struct Spill {
    /// Null while spilling is off.
    folder: Published<c_char>,
    /// Whether frees are counted for the trends.
    is_learning: AtomicBool,
    /// After a refusal, no more disk space is asked for until then.
    retry_at_ns: AtomicU64,
    /// How many files there are, for threads that would rather not lock.
    file_count: AtomicUsize,
    needs_helper: AtomicBool,
    pager: Pager,
    pub(super) space: Lock<Space>,
}

/// The spill files, with the limit that they serve.
#[derive(Clone, Copy)]
pub(super) struct Spiller<'a> {
    pub(super) spill: &'a Spill,
    pub(super) limit: Limit<'a>,
}

impl Spiller<'_> {
    fn upkeep(&self) -> &Upkeep {
        self.limit.pages.upkeep()
    }
}

impl Spill {
    const_fn! {
        pub(super) fn new() -> Self {
            Self {
                folder: Published::new(),
                is_learning: AtomicBool::new(false),
                retry_at_ns: AtomicU64::new(0),
                file_count: AtomicUsize::new(0),
                needs_helper: AtomicBool::new(false),
                pager: Pager::new(),
                space: Lock::new(Space::new()),
            }
        }
    }

    /// Later files are made there.
    pub(super) fn set_folder(&self, folder: Folder) {
        self.folder.set(folder.as_ptr());
    }

    fn folder(&self) -> Option<Folder> {
        // SAFETY: it is null, or came from a folder.
        unsafe { Folder::from_ptr(self.folder.get()) }
    }

    #[inline]
    pub(super) fn is_on(&self) -> bool {
        !self.folder.get().is_null()
    }

    #[inline]
    pub(super) fn has_files(&self) -> bool {
        self.file_count.load(Relaxed) > 0
    }

    pub(super) fn needs_helper(&self) -> bool {
        self.needs_helper.load(Relaxed)
    }

    /// Runs `work` under the lock.
    pub(super) fn with_space<T>(&self, work: impl FnOnce(&mut Space) -> T) -> T {
        let mut space = self.space.lock();
        let result = work(&mut space);
        self.file_count.store(space.files.all().len(), Relaxed);
        self.needs_helper.store(space.held() >= HELPED_FROM_SPILLED, Relaxed);
        result
    }
}
