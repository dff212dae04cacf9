//! A spilled block beside anonymous memory. Both get the same calls of the program's, and have to behave alike.

use super::Held;
use crate::heap::spill::Change;
use crate::heap::{Heap, MAP};
use crate::os::{Errno, Span};
use core::ffi::{c_int, c_void};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;

/// Whole pages on any system.
const UNIT: usize = 64 << 10;
pub(super) const UNITS: usize = 6;
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

#[derive(Clone, Copy, Debug)]
pub(super) enum Act {
    Write,
    Protect(c_int),
    Advise(c_int),
    Lock,
    Unlock,
    MapOver,
}

pub(super) const ACTS: [Act; 18] = [
    Act::Write,
    Act::Write,
    Act::Write,
    Act::Protect(libc::PROT_NONE),
    Act::Protect(libc::PROT_READ),
    Act::Protect(READ_WRITE),
    Act::Protect(READ_WRITE),
    Act::Advise(libc::MADV_DONTNEED),
    Act::Advise(libc::MADV_DONTNEED),
    Act::Advise(libc::MADV_DONTFORK),
    Act::Advise(libc::MADV_DOFORK),
    Act::Advise(libc::MADV_WIPEONFORK),
    Act::Advise(libc::MADV_DONTDUMP),
    Act::Advise(libc::MADV_REMOVE),
    Act::Advise(libc::MADV_RANDOM),
    Act::Lock,
    Act::Unlock,
    Act::MapOver,
];

fn last_error() -> Errno {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

/// Has the kernel write a word, so that a protection gives an error and no signal.
fn store(address: usize, word: u64) -> bool {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(&word.to_ne_bytes()).unwrap();
    // SAFETY: the word is a twin's.
    unsafe { libc::read(reader.as_raw_fd(), Span::at(address, 8).as_ptr(), 8) == 8 }
}

/// A word and whether it may be written. `None` if it may not be read.
fn look(address: usize) -> Option<(u64, bool)> {
    let ((mut reader, writer), mut word) = (std::io::pipe().unwrap(), [0; 8]);
    // SAFETY: the kernel checks the address.
    if unsafe { libc::write(writer.as_raw_fd(), Span::at(address, 8).as_ptr(), 8) } != 8 {
        return None;
    }
    reader.read_exact(&mut word).unwrap();
    Some((u64::from_ne_bytes(word), store(address, u64::from_ne_bytes(word))))
}

/// The first and the last word of each unit.
fn words(span: Span) -> impl Iterator<Item = usize> {
    (span.start..span.end).step_by(UNIT).flat_map(|unit| [unit, unit + UNIT - 8])
}

impl Act {
    /// The call as the kernel gets it. A write stores `word`.
    fn on(self, span: Span, word: u64) -> Result<usize, Errno> {
        let (start, len) = (span.as_ptr::<c_void>(), span.len());
        // SAFETY: the pages are a twin's, which only the kernel reads and writes.
        let succeeded = unsafe {
            match self {
                Self::Write => words(span).all(|address| store(address, word)),
                Self::Protect(protection) => libc::mprotect(start, len, protection) == 0,
                Self::Advise(advice) => libc::madvise(start, len, advice) == 0,
                Self::Lock => libc::mlock(start, len) == 0,
                Self::Unlock => libc::munlock(start, len) == 0,
                Self::MapOver => libc::mmap(start, len, READ_WRITE, ANONYMOUS | libc::MAP_FIXED, -1, 0) == start,
            }
        };
        if succeeded { Ok(0) } else { Err(last_error()) }
    }

    /// What the heap hears of it.
    fn change(self) -> Option<Change> {
        match self {
            Self::Write | Self::Unlock => None,
            Self::Protect(protection) => Some(Change::Protect(protection)),
            Self::Advise(advice) => Some(Change::Advise(advice)),
            Self::Lock => Some(Change::Lock(true)),
            Self::MapOver => Some(Change::Replace),
        }
    }
}

pub(super) struct Twin {
    block: Span,
    anonymous: Span,
}

impl Twin {
    /// `None` unless the heap spills the block.
    pub(super) fn new(heap: &Heap) -> Option<Self> {
        let block = Span::at(heap.alloc(None, UNITS * UNIT, UNIT, false)?, UNITS * UNIT);
        if !MAP.is_spilled(block.start) {
            // SAFETY: the block is ours.
            unsafe { heap.free(None, block.start) };
            return None;
        }
        // SAFETY: without `MAP_FIXED` nothing is replaced.
        let start = unsafe { libc::mmap(core::ptr::null_mut(), block.len(), READ_WRITE, ANONYMOUS, -1, 0) };
        let twin = Self { block, anonymous: Span::at(start.expose_provenance(), block.len()) };
        assert!([twin.block, twin.anonymous].iter().all(|&span| Act::Write.on(span, 1).is_ok()));
        Some(twin)
    }

    pub(super) fn change(&self, heap: &Heap, first: usize, units: usize, act: Act) {
        // A call that fails part of the way leaves the pages before that in no defined state.
        let may_fail = matches!(act, Act::Lock | Act::Advise(libc::MADV_DONTNEED | libc::MADV_REMOVE));
        let len = UNIT * if may_fail { 1 } else { units.min(UNITS - first) };
        let [ours, anonymous] = [self.block, self.anonymous].map(|span| Span::at(span.start + first * UNIT, len));
        let word = fastrand::u64(..);
        let result = match act.change() {
            // SAFETY: the pages are the block's.
            Some(change) => unsafe { heap.store.files().follow(ours, change, &|part| act.on(part, word)) },
            None => act.on(ours, word),
        };
        assert_eq!(result, act.on(anonymous, word), "{act:?}");
    }

    /// For the scanner. It has no pattern to check.
    pub(super) fn checked_block(&self) -> Held {
        let [ours, anonymous] = [self.block, self.anonymous].map(|span| words(span).map(look).collect::<Vec<_>>());
        assert_eq!(ours, anonymous);
        Held { address: self.block.start, size: 0, align: UNIT, tag: 0 }
    }

    pub(super) fn free(self, heap: &Heap) {
        // SAFETY: both are ours, and `self` is gone.
        unsafe {
            libc::munmap(self.anonymous.as_ptr(), self.anonymous.len());
            heap.free(None, self.block.start);
        }
    }
}
