//! The heap's highest live bytes while a program tracks a block of its code. Threads update it without a lock, and one that
//! loses a race leaves a peak that is lower by its own block at most.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

static IS_ON: AtomicBool = AtomicBool::new(false);
static PEAK: AtomicU64 = AtomicU64::new(0);
static PEAK_NS: AtomicU64 = AtomicU64::new(0);

/// The clock of samples, which is Python's `time.monotonic_ns` too.
pub(super) fn now_ns() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Whether [`note`] is wanted.
#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// Takes in the live bytes after an allocation.
pub fn note(live: usize) {
    if PEAK.fetch_max(live as u64, Relaxed) < live as u64 {
        PEAK_NS.store(now_ns(), Relaxed);
    }
}

/// Returns the peak and its time, and begins the next one at `live`.
pub fn take(live: usize, goes_on: bool) -> [u64; 2] {
    note(live);
    IS_ON.store(goes_on, Relaxed);
    [PEAK.swap(live as u64, Relaxed), PEAK_NS.swap(now_ns(), Relaxed)]
}

/// Whether a sample that is being freed may have been a part of a tracked peak.
pub(super) fn was_at_peak(born_ns: u64) -> bool {
    is_on() && born_ns <= PEAK_NS.load(Relaxed)
}
