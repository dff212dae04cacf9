//! Calls on spilled pages that need no file, and what a program may have done to such pages.

use crate::os::backing::CHUNK;
use crate::os::raw::{address_of, call, for_each_line, open_at};
use crate::os::{Errno, Span, memory};
use core::ffi::{c_int, c_long};
use std::io::Write;

pub(super) const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// How a page differs from an ordinary one of its file. 0 for not at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Traits(pub(crate) u8);

impl Traits {
    /// These bits hold how the protection differs from reading and writing.
    pub(crate) const PROTECTION: u8 = 7;
    pub(crate) const UNDUMPED: u8 = 8;
    pub(crate) const UNFORKED: u8 = 16;
    /// It is mapped privately, even if its chunk is not sealed.
    pub(crate) const PRIVATE: u8 = 32;
    /// It is no longer a mapping of the file.
    pub(crate) const REPLACED: u8 = 64;

    pub(crate) fn has(self, bits: u8) -> bool {
        self.0 & bits != 0
    }

    pub(crate) fn protection_bits(protection: c_int) -> u8 {
        (protection ^ READ_WRITE) as u8 & Self::PROTECTION
    }

    pub(super) fn with_protection(self, protection: c_int) -> Self {
        Self(self.0 & !Self::PROTECTION | Self::protection_bits(protection))
    }

    /// Gives them to a mapping that nobody uses yet.
    pub(super) fn apply(self, span: Span) -> Result<(), Errno> {
        let dumping = if self.has(Self::UNDUMPED) { libc::MADV_DONTDUMP } else { libc::MADV_DODUMP };
        // SAFETY: neither advice changes contents.
        unsafe {
            let _ = on_pages(libc::SYS_madvise, span, dumping);
            if self.has(Self::UNFORKED) {
                on_pages(libc::SYS_madvise, span, libc::MADV_DONTFORK)?;
            }
        }
        protect(span, c_int::from(self.0 & Self::PROTECTION) ^ READ_WRITE)
    }
}

/// # Safety
/// If the call drops or replaces contents, the pages are the caller's.
pub(super) unsafe fn on_pages(number: c_long, span: Span, value: c_int) -> Result<(), Errno> {
    // SAFETY: the caller's promise.
    unsafe { call(number, [span.start, span.len(), value as usize, 0, 0]) }.map(drop)
}

pub(super) fn protect(span: Span, protection: c_int) -> Result<(), Errno> {
    // SAFETY: it changes no contents.
    unsafe { on_pages(libc::SYS_mprotect, span, protection) }
}

/// Puts the mapping `from` in the place of `to`, in one step for every other thread. An empty `from` is a shared mapping that stays.
///
/// # Safety
/// `from` is the caller's, and shows what `to` has to.
pub(super) unsafe fn put_over(from: Span, to: Span) -> Result<(), Errno> {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: the caller's promise.
    unsafe { call(libc::SYS_mremap, [from.start, from.len(), to.len(), flags as _, to.start]) }.map(drop)
}

/// Takes pages out of this process, many times faster than paging them out. A shared view's stay in the file. The anonymous
/// copies that writes have made in a private one are lost.
///
/// # Safety
/// The span lies in a shared view throughout the call, or is the caller's and holds nothing.
pub(crate) unsafe fn unmap(span: Span) {
    // SAFETY: the caller's promise.
    let _ = unsafe { on_pages(libc::SYS_madvise, span.inner(memory::page_size()), libc::MADV_DONTNEED) };
}

/// Gives each page of a private view its anonymous copy, and returns whether all have one. Needs Linux 5.14.
pub(crate) fn copy_on_write(span: Span) -> bool {
    // SAFETY: this advice leaves contents alone.
    unsafe { on_pages(libc::SYS_madvise, span, libc::MADV_POPULATE_WRITE) }.is_ok()
}

pub(crate) fn unlock(span: Span) {
    // SAFETY: it changes no contents.
    let _ = unsafe { on_pages(libc::SYS_munlock, span, 0) };
}

/// Whether the kernel knows this advice.
pub(crate) fn is_advice(advice: c_int) -> bool {
    // SAFETY: it is for no page.
    unsafe { on_pages(libc::SYS_madvise, Span::EMPTY, advice) }.is_ok()
}

/// Puts anonymous pages in the place of `span`, with its traits and its lock. They are zero, unless it `keeps_contents`. The old
/// pages are then read-only while they are copied, so a write of another thread's faults and is never lost silently.
///
/// # Safety
/// The span is whole pages, whose contents the caller may give up or else may keep from being written.
pub(crate) unsafe fn make_anonymous(mut span: Span, traits: Traits, keeps_contents: bool) -> Result<(), Errno> {
    // The kernel tells only whether any page of a span is locked.
    while has_locked_page(span) {
        let mut pages = span.pieces(memory::page_size());
        let is_locked = pages.next().is_some_and(has_locked_page);
        let end = pages.find(|&page| has_locked_page(page) != is_locked).map_or(span.end, |page| page.start);
        // SAFETY: the caller's promise.
        unsafe { replace(Span { end, ..span }, traits, keeps_contents, is_locked) }?;
        span.start = end;
    }
    // SAFETY: the caller's promise.
    if span.is_empty() { Ok(()) } else { unsafe { replace(span, traits, keeps_contents, false) } }
}

fn has_locked_page(span: Span) -> bool {
    // SAFETY: this way to sync only asks that.
    !span.is_empty() && unsafe { on_pages(libc::SYS_msync, span, libc::MS_INVALIDATE) } == Err(libc::EBUSY)
}

/// # Safety
/// As for [`make_anonymous`].
unsafe fn replace(span: Span, traits: Traits, keeps_contents: bool, is_locked: bool) -> Result<(), Errno> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: without `MAP_FIXED` nothing is replaced.
    let start = unsafe { call(libc::SYS_mmap, [0, span.len(), READ_WRITE as _, flags as _, usize::MAX]) }?;
    let new = Span::at(start, span.len());
    let replace = || {
        if keeps_contents {
            protect(span, libc::PROT_READ)?;
            // SAFETY: both are mapped and this long, and nobody can write to the first.
            unsafe { libc::memcpy(new.as_ptr(), span.as_ptr(), span.len()) };
        }
        traits.apply(new)?;
        // SAFETY: the caller's promise.
        unsafe { put_over(new, span) }
    };
    // SAFETY: after a failure nobody has seen the new pages, and locking changes no contents.
    unsafe {
        replace().inspect_err(|_| _ = memory::unmap(new))?;
        let _ = is_locked.then(|| on_pages(libc::SYS_mlock, span, 0));
    }
    Ok(())
}

/// Whether this process has more than a sixteenth of a chunk's pages in its page tables. False if that cannot be told.
pub(crate) fn is_in_use(chunk: Span) -> bool {
    const IS_PRESENT: u64 = 1 << 63;
    let (mut entries, page) = ([0u64; CHUNK >> 12], memory::page_size());
    let count = (chunk.len() / page).min(entries.len());
    let _ = open_at(libc::AT_FDCWD, c"/proc/self/pagemap", libc::O_RDONLY).and_then(|table| {
        let arguments = [table.0, address_of(entries.as_mut_ptr()), 8 * count, 8 * (chunk.start / page), 0];
        // SAFETY: `entries` is valid for writing that much.
        unsafe { call(libc::SYS_pread64, arguments) }
    });
    entries.iter().filter(|&entry| entry & IS_PRESENT != 0).count() > count / 16
}

/// Whether `span` is exactly one mapping of a file. It is not if a call that the heap did not hear of has changed a part.
pub(crate) fn is_one_mapping(span: Span) -> bool {
    let (mut path, mut target) = ([0; 64], [0u8]);
    let _ = write!(&mut path[..63], "/proc/self/map_files/{:x}-{:x}", span.start, span.end);
    let arguments = [libc::AT_FDCWD as usize, address_of(path.as_ptr()), address_of(target.as_mut_ptr()), 1, 0];
    // SAFETY: `path` is a C string, and `target` is valid for writing.
    unsafe { call(libc::SYS_readlinkat, arguments) }.is_ok()
}

/// Calls `visit` with each shared mapping whose offset 0 would lie at `base`, and its protection. False if the list cannot be read.
pub(super) fn for_each_shared(base: usize, visit: &mut dyn FnMut(Span, c_int)) -> bool {
    let mut parse = |line: &[u8]| {
        let mut fields = line.splitn(4, |&byte| byte == b' ').map_while(|field| str::from_utf8(field).ok());
        let ((start, end), letters) = (fields.next()?.split_once('-')?, fields.next()?);
        let [start, end, offset] = [start, end, fields.next()?].map(|number| usize::from_str_radix(number, 16).ok());
        let bits = letters.chars().zip([libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC]);
        let protection = bits.filter(|&(letter, _)| letter != '-').map(|(_, bit)| bit).sum();
        let span = Span::between(start?, end?);
        (letters.ends_with('s') && span.start.wrapping_sub(offset?) == base).then(|| visit(span, protection))
    };
    for_each_line(c"/proc/self/maps", &mut |line| _ = parse(line))
}
