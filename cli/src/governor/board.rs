//! The command's side of the job's board, on which heaps are told how near the limit is.

use crate::kernel::tree;
use crate::recording::{Limit, Limiter};
use memmap2::MmapRaw;
use millpond::__private::limit::{JobBoard, Notice, Unwritten};
use millpond::__private::settings::JOB_BOARD;
use millpond::__private::watch::create_board_file;
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// No process has more unwritten, so the sum cannot overflow whatever the slots hold.
const MAX_UNWRITTEN: usize = 1 << 46;

pub struct Board {
    /// The watcher's.
    pub key: u64,
    file: OwnedFd,
    mapping: MmapRaw,
    unwritten: HashMap<u64, Unwritten>,
}

/// The slots as they were just before the job's size was read.
#[derive(Default)]
pub struct Growth {
    committed: u64,
    unwritten: u64,
}

impl Board {
    /// A `quiet` job does not say that it spills.
    pub fn new(key: u64, stated: Option<u64>, is_quiet: bool) -> io::Result<Self> {
        let file = create_board_file(size_of::<JobBoard>() / size_of::<u64>())?;
        let board = Self { key, mapping: MmapRaw::map_raw(&file)?, file, unwritten: HashMap::new() };
        board.words().key.store(key, Relaxed);
        board.words().stated.store(stated.unwrap_or(0), Relaxed);
        board.words().notices.store(if is_quiet { Notice::Spilling as u64 } else { 0 }, Relaxed);
        Ok(board)
    }

    fn words(&self) -> &JobBoard {
        // SAFETY: the mapping is long enough and cannot shrink, and a board is valid with any contents.
        unsafe { &*self.mapping.as_ptr().cast() }
    }

    /// The variable by which the job's processes find it.
    pub fn variable(&self) -> (&'static str, String) {
        (JOB_BOARD, format!("{},{}", std::process::id(), self.file.as_raw_fd()))
    }

    /// The ids that have claimed slots. Anything may have written them.
    pub fn claimants(&self) -> impl Iterator<Item = i32> {
        self.unwritten.keys().filter_map(|&id| id.try_into().ok())
    }

    /// Reads the slots, and frees those of processes that have ended.
    pub fn growth(&mut self) -> Growth {
        let (mut growth, mut earlier, mut current) =
            (Growth::default(), std::mem::take(&mut self.unwritten), HashMap::new());
        let words = self.words();
        for slot in words.slots().iter().filter(|slot| slot.process.load(SeqCst) != 0) {
            let (process, committed) = (slot.process.load(Relaxed), slot.growth.load(SeqCst));
            let Some(bytes) = tree::anonymous_bytes(process as i32) else {
                words.base.fetch_add(slot.growth.swap(0, SeqCst), Relaxed);
                slot.on_disk.iter().chain([&slot.mapped]).for_each(|word| word.store(0, Relaxed));
                slot.process.store(0, SeqCst);
                continue;
            };
            let first = Unwritten::new(slot.first_anonymous.load(SeqCst) as usize);
            let mut unwritten = earlier.remove(&process).unwrap_or(first);
            growth.unwritten += unwritten.update(committed as usize, bytes as usize).min(MAX_UNWRITTEN) as u64;
            growth.committed = growth.committed.wrapping_add(committed);
            current.insert(process, unwritten);
        }
        self.unwritten = current;
        growth
    }

    /// Shows the nearest limit, of which the job has `charged` bytes. Returns the bytes that count as promised.
    pub fn publish(&self, growth: &Growth, limit: Limit, charged: u64) -> u64 {
        let (bytes, resident) = match limit.of {
            // What others have of the machine is no part of the job's limit.
            Limiter::Machine => (charged + limit.free_bytes, charged),
            Limiter::Stated => (limit.bytes, charged),
            _ => (limit.bytes, limit.bytes.saturating_sub(limit.free_bytes)),
        };
        let (words, promised) = (self.words(), resident + growth.unwritten);
        words.base.store(promised.wrapping_sub(growth.committed), Relaxed);
        words.resident.store(resident, Relaxed);
        words.limit.store(bytes, Relaxed);
        promised
    }

    /// Makes heaps wait before they grow past this many promised bytes.
    pub fn pause_from(&self, bytes: Option<u64>) {
        self.words().pause_from.store(bytes.unwrap_or(0), Relaxed);
    }

    pub fn has_lost_data(&self) -> bool {
        self.words().has_lost_data()
    }

    pub fn is_paused(&self) -> bool {
        self.words().is_paused()
    }
}

impl Drop for Board {
    /// Processes that outlive the command go on with their own measurements.
    fn drop(&mut self) {
        self.pause_from(None);
        self.words().limit.store(0, Relaxed);
    }
}
