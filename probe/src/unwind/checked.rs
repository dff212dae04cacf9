//! This process's memory, copied a window at a time, and a view of it for gimli.

use crate::memory;
use core::cell::{Cell, RefCell};
use core::fmt;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use gimli::{Error, NativeEndian, ReaderOffsetId};
use std::borrow::Cow;

/// One stack or one search gets this many windows, so that damaged lengths and lists end soon.
const MAX_LOADS: usize = 8192;

/// Set once a seccomp filter or an emulator has refused `process_vm_readv`.
static IS_COPY_REFUSED: AtomicBool = AtomicBool::new(false);

/// `COUNT` aligned windows of `LEN` bytes, which is a power of two and at most a page.
pub(super) struct Checked<const LEN: usize, const COUNT: usize> {
    thread: i32,
    loads: Cell<usize>,
    /// Each with its start, which is 1 while it is empty.
    windows: RefCell<[(usize, [u8; LEN]); COUNT]>,
}

/// For tables and lists, of which only a little is needed at each place.
pub(super) type Tables = Checked<512, 4>;

/// The kernel copies a signal set before it refuses an unknown operation, and no filter denies this call.
fn is_readable(address: usize) -> bool {
    // SAFETY: the operation is invalid, so nothing changes.
    let result = unsafe { libc::syscall(libc::SYS_rt_sigprocmask, -1, address, 0usize, size_of::<u64>()) };
    result == -1 && memory::errno() == libc::EINVAL
}

/// `room` lies within one page at `start`.
fn copy(thread: i32, start: usize, room: &mut [u8]) -> bool {
    if !IS_COPY_REFUSED.load(Relaxed) {
        match memory::read(thread, &[[start, room.len()]], room) {
            Ok(count) => return count == room.len(),
            Err(libc::EFAULT | libc::ENOMEM) => return false,
            Err(_) => IS_COPY_REFUSED.store(true, Relaxed),
        }
    }
    let is_readable = start != 0 && is_readable(start);
    if is_readable {
        // SAFETY: the kernel has just read the page. The copy is plain bytes, which are checked wherever they are used.
        unsafe { libc::memcpy(room.as_mut_ptr().cast(), core::ptr::with_exposed_provenance(start), room.len()) };
    }
    is_readable
}

impl<const LEN: usize, const COUNT: usize> Checked<LEN, COUNT> {
    /// `thread` is the caller's id.
    pub(super) fn new(thread: i32) -> Self {
        Self { thread, loads: Cell::new(0), windows: RefCell::new([(1, [0; LEN]); COUNT]) }
    }

    pub(super) fn read(&self, mut address: usize, mut room: &mut [u8]) -> Option<()> {
        let mut windows = self.windows.borrow_mut();
        while !room.is_empty() {
            let (offset, (start, bytes)) = (address % LEN, &mut windows[address / LEN % COUNT]);
            if *start != address - offset {
                *start = 1;
                if self.loads.replace(self.loads.get() + 1) >= MAX_LOADS || !copy(self.thread, address - offset, bytes)
                {
                    return None;
                }
                *start = address - offset;
            }
            let (part, rest) = room.split_at_mut(room.len().min(LEN - offset));
            part.copy_from_slice(&bytes[offset..][..part.len()]);
            (address, room) = (address.checked_add(part.len())?, rest);
        }
        Some(())
    }

    pub(super) fn words<const N: usize>(&self, address: usize) -> Option<[usize; N]> {
        let mut words = [[0; 8]; N];
        self.read(address, words.as_flattened_mut()).map(|()| words.map(usize::from_ne_bytes))
    }

    pub(super) fn word(&self, address: usize) -> Option<usize> {
        self.words(address).map(|[word]| word)
    }
}

/// A section whose bytes are copied as they are needed.
#[derive(Clone, Copy)]
pub(super) struct Section<'a> {
    memory: &'a Tables,
    start: usize,
    len: usize,
}

impl<'a> Section<'a> {
    /// Its length need not be known: the tables end themselves, and so does readable memory.
    pub(super) fn at(memory: &'a Tables, start: usize) -> Self {
        Self { memory, start, len: (usize::MAX - start).min(u32::MAX as usize) }
    }

    fn unreadable(&self) -> Error {
        Error::UnexpectedEof(ReaderOffsetId(self.start as u64))
    }
}

impl fmt::Debug for Section<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x}", self.len, self.start)
    }
}

impl gimli::Reader for Section<'_> {
    type Endian = NativeEndian;
    type Offset = usize;

    fn endian(&self) -> NativeEndian {
        NativeEndian::default()
    }

    fn len(&self) -> usize {
        self.len
    }

    fn empty(&mut self) {
        self.len = 0;
    }

    fn truncate(&mut self, len: usize) -> gimli::Result<()> {
        *self = self.split(len)?;
        Ok(())
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.start.wrapping_sub(base.start)
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.start as u64)
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        (id.0 as usize).checked_sub(self.start).filter(|&offset| offset <= self.len)
    }

    fn find(&self, byte: u8) -> gimli::Result<usize> {
        let mut rest = *self;
        while rest.read_u8()? != byte {}
        Ok(rest.start - self.start - 1)
    }

    fn skip(&mut self, len: usize) -> gimli::Result<()> {
        self.len = self.len.checked_sub(len).ok_or_else(|| self.unreadable())?;
        self.start += len;
        Ok(())
    }

    fn split(&mut self, len: usize) -> gimli::Result<Self> {
        let first = Self { len, ..*self };
        self.skip(len).map(|()| first)
    }

    fn read_slice(&mut self, room: &mut [u8]) -> gimli::Result<()> {
        let part = self.split(room.len())?;
        self.memory.read(part.start, room).ok_or_else(|| part.unreadable())
    }

    // These three would allocate. Unwind tables are read without them.

    fn to_slice(&self) -> gimli::Result<Cow<'_, [u8]>> {
        Err(self.unreadable())
    }

    fn to_string(&self) -> gimli::Result<Cow<'_, str>> {
        Err(self.unreadable())
    }

    fn to_string_lossy(&self) -> gimli::Result<Cow<'_, str>> {
        Err(self.unreadable())
    }
}
