//! Blocks and slabs on unnamed files, for a job that is near its memory limit. They are born there: nothing is moved.
//!
//! At a `fork`, all of the files that has been handed out is *sealed*. It is then a snapshot that both sides map privately,
//! so it is never handed out again, and its disk space goes back only when no child has it. New blocks go above it in the
//! same file, so that the sealed parts join into one mapping.
//!
//! Rule 1 (exclusive changes): a thread changes or relies on the mapping of a file's main view only inside
//! [`Spill::exclusively`], and `fork` is such a change. That lock comes before all others, and is held across system calls.

mod calls;
mod choose;
mod failure;
mod files;
mod fork;
mod paging;
mod place;
mod release;
mod runs;
mod space;

pub(super) use choose::Home;
pub(super) use space::Space;
#[cfg(not(all(test, loom)))]
pub(super) use {calls::Change, failure::CHECK_PERIOD_MS};

use crate::heap::policy::HELPED_FROM_SPILLED;
use crate::heap::pressure::Limit;
use crate::heap::upkeep::Upkeep;
use crate::os::spill::{Children, Folder};
use crate::os::thread::without_signals;
use crate::sync::plain::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Published};
use crate::sync::{Lock, Relaxed, const_fn};
use core::ffi::c_char;
use files::File;
use paging::Pager;

pub(super) struct Spill {
    /// Null while spilling is off.
    folder: Published<c_char>,
    /// Whether frees are counted for the trends.
    is_learning: AtomicBool,
    /// Whether the job has come so near its limit that it had to spill, since it last was far from it.
    has_overflowed: AtomicBool,
    locks_new_memory: AtomicBool,
    is_folder_tried: AtomicBool,
    looks_for_waiters: AtomicU8,
    /// The KiB that devices had pinned before there was a file.
    earlier_pins: AtomicUsize,
    /// After a refusal of so many bytes, no more than that is asked of the disk until then.
    refused: AtomicUsize,
    retry_at_ns: AtomicU64,
    check_at_ns: AtomicU64,
    /// How many files there are, for threads that would rather not lock.
    file_count: AtomicUsize,
    needs_helper: AtomicBool,
    pager: Pager,
    children: Children,
    pub(super) changes: Lock<()>,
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

    fn file_at(&self, address: usize) -> File {
        *self.spill.space.lock().files.at(address)
    }

    /// Copies, with no lock held in between.
    fn each_file(&self) -> impl Iterator<Item = File> {
        (0..).map_while(|index| self.spill.space.lock().files.all().get(index).copied())
    }
}

impl Spill {
    const_fn! {
        pub(super) fn new() -> Self {
            Self {
                folder: Published::new(),
                is_learning: AtomicBool::new(false),
                has_overflowed: AtomicBool::new(false),
                locks_new_memory: AtomicBool::new(false),
                is_folder_tried: AtomicBool::new(false),
                looks_for_waiters: AtomicU8::new(0),
                earlier_pins: AtomicUsize::new(0),
                refused: AtomicUsize::new(0),
                retry_at_ns: AtomicU64::new(0),
                check_at_ns: AtomicU64::new(0),
                file_count: AtomicUsize::new(0),
                needs_helper: AtomicBool::new(false),
                pager: Pager::new(),
                children: Children::new(),
                changes: Lock::new(()),
                space: Lock::new(Space::new()),
            }
        }
    }

    /// Later files are made there.
    pub(super) fn set_folder(&self, folder: Folder, is_tried: bool) {
        self.is_folder_tried.store(is_tried, Relaxed);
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

    /// Rule 1 (exclusive changes). Programs protect pages from their signals' handlers too.
    fn exclusively<T>(&self, work: impl FnOnce() -> T) -> T {
        if self.changes.is_frozen_here() {
            return work();
        }
        without_signals(|| {
            self.changes.freeze();
            // SAFETY: this thread has just frozen it.
            (work(), unsafe { self.changes.thaw() }).0
        })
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
