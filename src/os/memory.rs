//! Mapping, moving and releasing pages, through libc's wrappers, which libraries such as UCX hook.
//!
//! Rule 1 (own pages): a span given to an `unsafe` function here is page-aligned, was mapped by [`map`], and holds
//! nothing that anyone still needs.

use super::trials::{self, MOVE_FLAGS};
use super::{Errno, Span, checked, read_start};
use crate::sync::{Relaxed, plain};
use core::ffi::c_int;

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// The only huge page size that the heap uses.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// The system's page size.
pub fn page_size() -> usize {
    static SIZE: plain::AtomicUsize = plain::AtomicUsize::new(0);
    if SIZE.load(Relaxed) == 0 {
        // SAFETY: the call has no preconditions.
        SIZE.store(unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize, Relaxed);
    }
    SIZE.load(Relaxed)
}

/// # Safety
/// With `MAP_FIXED`, rule 1 (own pages).
unsafe fn mmap(span: Span, flags: c_int) -> Result<Span, Errno> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the caller's promise.
    let start = checked(|| unsafe { libc::mmap(span.as_ptr(), span.len(), READ_WRITE, flags, -1, 0) } as isize)?;
    Ok(Span::at(start, span.len()))
}

/// Maps zeroed pages, at `hint` if it is vacant. The kernel counts them, so it refuses what can never fit.
pub(crate) fn map(hint: usize, len: usize) -> Option<Span> {
    // SAFETY: without `MAP_FIXED` nothing is replaced.
    unsafe { mmap(Span::at(hint, len.next_multiple_of(page_size())), 0) }.ok()
}

static LABELS_TABLES: plain::AtomicBool = plain::AtomicBool::new(false);

/// From now on, tables are advised `MADV_RANDOM`, which `/proc` shows. The command can then leave them out when it looks for
/// what holds a block: they point at blocks that they do not hold.
pub(crate) fn label_tables() {
    LABELS_TABLES.store(true, Relaxed);
}

/// Maps zeroed pages for a table that may be used sparsely.
pub(crate) fn map_small_pages(len: usize) -> Option<Span> {
    let span = map(0, len)?;
    if len >= HUGE_PAGE / 2 {
        advise_huge(span, false);
    }
    if LABELS_TABLES.load(Relaxed) {
        // SAFETY: this advice changes no contents.
        let _ = checked(|| unsafe { libc::madvise(span.as_ptr(), span.len(), libc::MADV_RANDOM) } as isize);
    }
    Some(span)
}

/// # Safety
/// Rule 1 (own pages).
pub(crate) unsafe fn unmap(span: Span) -> bool {
    // SAFETY: the caller's promise.
    span.is_empty() || checked(|| unsafe { libc::munmap(span.as_ptr(), span.len()) } as isize).is_ok()
}

/// Gives the pages back. After success they read as zero.
///
/// # Safety
/// Rule 1 (own pages).
pub(crate) unsafe fn release(span: Span) -> bool {
    // SAFETY: the caller's promise.
    span.is_empty() || (trials::released_pages_are_zero(page_size()) && unsafe { advise(span, libc::MADV_DONTNEED) })
}

/// # Safety
/// If the advice drops contents, rule 1 (own pages).
unsafe fn advise(span: Span, advice: c_int) -> bool {
    // SAFETY: the caller's promise.
    checked(|| unsafe { libc::madvise(span.as_ptr(), span.len(), advice) } as isize).is_ok()
}

/// Lets the kernel drop each of the pages until it is next written. Returns whether it may.
///
/// # Safety
/// Rule 1 (own pages).
pub(crate) unsafe fn free_lazily(span: Span) -> bool {
    /// 0 until it is known, then 1 for no and 2 for yes.
    static IS_SAFE: plain::AtomicU8 = plain::AtomicU8::new(0);
    if IS_SAFE.load(Relaxed) == 0 {
        // Earlier kernels may drop such a page just after direct I/O has filled it.
        IS_SAFE.store(1 + u8::from(kernel_version() >= Some([5, 18])), Relaxed);
    }
    // SAFETY: the caller's promise.
    IS_SAFE.load(Relaxed) == 2 && unsafe { advise(span, libc::MADV_FREE) }
}

pub(crate) fn kernel_version() -> Option<[u32; 2]> {
    // SAFETY: it is all bytes.
    let mut names: libc::utsname = unsafe { core::mem::zeroed() };
    // SAFETY: `names` is valid for writing.
    checked(|| unsafe { libc::uname(&raw mut names) } as isize).ok()?;
    let release = names.release.map(|byte| byte.to_ne_bytes()[0]);
    let number = |digits: &[u8]| digits.iter().fold(0u32, |sum, digit| sum.wrapping_mul(10) + u32::from(digit - b'0'));
    let mut numbers = release.split(|byte| !byte.is_ascii_digit()).map(number);
    Some([numbers.next()?, numbers.next()?])
}

/// Drops the pages that have not been written since [`free_lazily`], and a file's. Where there is swap, the others may go there.
pub(crate) fn page_out(span: Span) {
    // SAFETY: this advice loses nothing that was written.
    unsafe { advise(span, libc::MADV_PAGEOUT) };
}

/// Asks for huge pages, or forbids them.
pub(crate) fn advise_huge(span: Span, huge: bool) -> bool {
    // SAFETY: this advice leaves contents alone.
    unsafe { advise(span, if huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE }) }
}

/// Makes pages resident as if each were written, at about half the cost. Needs Linux 5.14.
pub(crate) fn populate(span: Span) -> bool {
    // SAFETY: this advice leaves contents alone.
    unsafe { advise(span, libc::MADV_POPULATE_WRITE) }
}

/// Enters a file's pages in this process's tables, many to each fault. Needs Linux 5.14.
pub(crate) fn populate_shared(span: Span) {
    // SAFETY: this advice leaves contents alone.
    unsafe { advise(span, libc::MADV_POPULATE_READ) };
}

/// Puts a huge page under a chunk that has at least one page, whatever the system's default. Needs Linux 6.1.
pub(crate) fn collapse(chunk: Span) -> bool {
    const MADV_COLLAPSE: c_int = 25;
    // SAFETY: this advice leaves contents alone.
    unsafe { advise(chunk, MADV_COLLAPSE) }
}

/// Leaves the span out of forked children.
pub(crate) fn keep_from_children(span: Span) {
    // SAFETY: this advice leaves contents alone.
    unsafe { advise(span, libc::MADV_DONTFORK) };
}

/// Splits a huge page that has holes.
///
/// Released parts of a huge page leave the process's resident size at once. But the kernel frees none of them, and
/// keeps charging the cgroup, until memory runs short or advice like this makes it split the page.
pub(crate) fn split_huge_page(span: Span) {
    // SAFETY: this advice leaves contents alone.
    unsafe { advise(span, libc::MADV_COLD) };
}

/// Undoes what a block's user may have done to its pages with `mprotect` and `madvise`.
pub(crate) fn make_ordinary(span: Span) {
    // SAFETY: allowing more access breaks no one's use of the pages.
    let _ = checked(|| unsafe { libc::mprotect(span.as_ptr(), span.len(), READ_WRITE) } as isize);
    for advice in [libc::MADV_DOFORK, libc::MADV_KEEPONFORK, libc::MADV_DODUMP] {
        // SAFETY: this advice leaves contents alone.
        unsafe { advise(span, advice) };
    }
}

/// How a call that replaces a range's mapping ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Replaced {
    Done,
    /// Nothing was put there. The range is still ours, with unknown contents.
    Refused,
    /// The range may have been unmapped, and may be someone else's by now. It must never be touched again.
    Lost,
}

/// The kernel may unmap a destination before it finds that it cannot go on.
fn after_replacing(span: Span, result: Result<(), Errno>) -> Replaced {
    match result {
        Ok(()) => Replaced::Done,
        // A filter's answers, and an old kernel's to a flag that it does not know.
        Err(libc::EPERM | libc::EACCES | libc::ENOSYS | libc::EINVAL) => Replaced::Refused,
        // SAFETY: this flag replaces nothing.
        Err(_) => match unsafe { mmap(span, libc::MAP_FIXED_NOREPLACE) } {
            Ok(mapped) if mapped == span => Replaced::Refused,
            Ok(elsewhere) => {
                // SAFETY: rule 1 (own pages). A kernel before 4.17 took the address as a hint.
                unsafe { unmap(elsewhere) };
                Replaced::Lost
            }
            Err(_) => Replaced::Lost,
        },
    }
}

/// Maps new zeroed pages over the span, which drops its locks, advice and page tables, and joins it to its neighbours.
///
/// # Safety
/// Rule 1 (own pages).
pub(crate) unsafe fn renew(span: Span) -> Replaced {
    // SAFETY: the caller's promise.
    after_replacing(span, unsafe { mmap(span, libc::MAP_FIXED) }.map(drop))
}

/// Moves pages to the address `to`, and leaves zeroed ones mapped behind them. Before Linux 6.17 they have to lie in
/// one mapping. A failure speaks of the destination.
///
/// # Safety
/// Rule 1 (own pages) for the destination. The same for `from`, whose contents are needed at `to` only.
pub(super) unsafe fn move_pages(from: Span, to: usize) -> Replaced {
    if !trials::moves_work(page_size()) {
        return Replaced::Refused;
    }
    let target = Span::at(to, from.len());
    // SAFETY: the caller's promise.
    let result = checked(|| unsafe {
        libc::mremap(from.as_ptr(), from.len(), from.len(), MOVE_FLAGS, target.as_ptr::<u8>()) as isize
    });
    if let Some(landed) = result.ok().filter(|&landed| landed != to) {
        trials::give_up_moves();
        // SAFETY: the caller's promise, and the pages that moved are ours.
        unsafe { bring_back(Span::at(landed, from.len()), target) };
    }
    after_replacing(target, result.map(drop))
}

/// Completes a move that a hook sent to the wrong place, as UCX's do up to 1.14 by dropping the destination.
///
/// # Safety
/// Rule 1 (own pages) for both spans, but for the contents of `stray`.
unsafe fn bring_back(stray: Span, target: Span) {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: the caller's promise. The bare call passes the hook by.
    let call =
        || unsafe { libc::syscall(libc::SYS_mremap, stray.start, stray.len(), stray.len(), flags, target.start) };
    if after_replacing(target, checked(|| call() as isize).map(drop)) != Replaced::Done {
        // SAFETY: the caller's promise. The spans have one length, and do not overlap.
        unsafe {
            libc::memcpy(target.as_ptr(), stray.as_ptr(), stray.len());
            unmap(stray);
        }
    }
}

/// Whether the word at `address` is `value`, or `None` if it cannot be read. The kernel compares them, so the word may
/// be protected, unmapped or in another thread's use.
pub(crate) fn word_equals(address: usize, value: u32) -> Option<bool> {
    let operation = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the call wakes and moves no waiter, and writes nothing.
    match checked(|| unsafe { libc::syscall(libc::SYS_futex, address, operation, 0, 0usize, address, value) } as isize)
    {
        Ok(_) => Some(true),
        Err(libc::EAGAIN) => Some(false),
        Err(_) => None,
    }
}

/// Fills `words` from `address`, and returns whether it could. The kernel copies them, as for [`word_equals`].
pub(crate) fn read_words(address: usize, words: &mut [u32]) -> bool {
    let len = size_of_val(words);
    let [to, from] = [words.as_mut_ptr().expose_provenance(), address].map(|start| [start, len]);
    // SAFETY: each pair is an `iovec`, and the call writes only to `words`. Through `syscall` it is no cancellation point.
    let read =
        || unsafe { libc::syscall(libc::SYS_process_vm_readv, libc::getpid(), &to, 1usize, &from, 1usize, 0usize) };
    checked(|| read() as isize) == Ok(len)
}

/// Counts the resident bytes of a page-aligned span of at most [`HUGE_PAGE`].
pub(crate) fn resident_bytes(span: Span) -> Result<usize, Errno> {
    let mut pages = [0u8; HUGE_PAGE / 4096];
    let pages = &mut pages[..span.len() / page_size()];
    // SAFETY: `pages` has a byte for each page of the span.
    checked(|| unsafe { libc::mincore(span.as_ptr(), pages.len() * page_size(), pages.as_mut_ptr()) } as isize)?;
    Ok(pages.iter().filter(|&&page| page & 1 == 1).count() * page_size())
}

/// Whether advice gets this process huge pages of the size [`HUGE_PAGE`].
pub(crate) fn has_huge_pages() -> bool {
    // SAFETY: the call takes no pointers.
    let disabled = checked(|| unsafe { libc::prctl(libc::PR_GET_THP_DISABLE, 0usize, 0usize, 0usize, 0usize) } as _);
    if page_size() != 4096 || disabled == Ok(1) {
        return false;
    }
    // Without /sys, asking is the only way to find out.
    let mut text = [0u8; 64];
    read_start(c"/sys/kernel/mm/transparent_hugepage/enabled", &mut text);
    !text.windows(7).any(|word| word == b"[never]")
}
