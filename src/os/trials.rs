//! Whether calls that report success have their effect, each found out once on two scratch pages.
//!
//! qemu-user ignores `MADV_REMOVE`, may ignore `MADV_DONTNEED`, and takes the source of a `MREMAP_DONTUNMAP` for unmapped.
//! Each would leave old bytes in pages that count as zero. A hook on `mremap` may drop the destination.
//! A call that fails is no concern here: its caller sees that each time.

use crate::sync::plain::AtomicU8;
use crate::sync::{Relaxed, keeping_errno};
use core::ffi::c_int;
use core::ptr::null_mut;

const UNTRIED: u8 = 0;
const PASSED: u8 = 1;
const FAILED: u8 = 2;

/// Moves pages and leaves their addresses mapped.
pub(super) const MOVE_FLAGS: c_int = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;

/// Runs `trial` on two new pages, unless `verdict` is known. Without them, the call is trusted for this once.
/// They are never unmapped, since a move that went wrong may have left their addresses to someone else.
fn passes(verdict: &AtomicU8, page: usize, trial: impl FnOnce(*mut u8) -> bool) -> bool {
    if verdict.load(Relaxed) == UNTRIED {
        keeping_errno(|| {
            let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            // SAFETY: without `MAP_FIXED` nothing is replaced.
            let pages = unsafe { libc::mmap(null_mut(), 2 * page, access, flags, -1, 0) };
            if pages != libc::MAP_FAILED {
                verdict.store(if trial(pages.cast()) { PASSED } else { FAILED }, Relaxed);
            }
        });
    }
    verdict.load(Relaxed) != FAILED
}

fn fails_or_clears(verdict: &AtomicU8, page: usize, advice: c_int) -> bool {
    // SAFETY: the page is the trial's own.
    passes(verdict, page, |first| unsafe {
        first.write_volatile(1);
        libc::madvise(first.cast(), page, advice) != 0 || first.read_volatile() == 0
    })
}

pub(super) fn released_pages_are_zero(page: usize) -> bool {
    static VERDICT: AtomicU8 = AtomicU8::new(UNTRIED);
    fails_or_clears(&VERDICT, page, libc::MADV_DONTNEED)
}

/// Linux refuses this advice on a page that no file backs, so a system that accepts it there does nothing with it.
pub(super) fn punched_holes_are_zero(page: usize) -> bool {
    static VERDICT: AtomicU8 = AtomicU8::new(UNTRIED);
    fails_or_clears(&VERDICT, page, libc::MADV_REMOVE)
}

static MOVES: AtomicU8 = AtomicU8::new(UNTRIED);

/// Whether a move lands where it is asked to, and leaves its source mapped.
pub(super) fn moves_work(page: usize) -> bool {
    passes(&MOVES, page, |first| {
        let second = first.wrapping_add(page).cast::<libc::c_void>();
        // SAFETY: both pages are the trial's own.
        let moved = unsafe { libc::mremap(first.cast(), page, page, MOVE_FLAGS, second) };
        // SAFETY: as above. Unlike the wrapper, the bare call has the kernel write to the page.
        let write = || unsafe { libc::syscall(libc::SYS_clock_gettime, libc::CLOCK_MONOTONIC, first) };
        moved == libc::MAP_FAILED || (moved == second && keeping_errno(write) != (-1, libc::EFAULT))
    })
}

/// For a hook that came after the trial.
pub(super) fn give_up_moves() {
    MOVES.store(FAILED, Relaxed);
}
