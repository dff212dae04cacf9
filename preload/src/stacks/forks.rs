//! Keeps samples and `fork` apart: the unwinder may hold a lock of the loader's, which a child could never take.

use super::{Pace, interpreter, scratch, sites};
use core::sync::atomic::{AtomicUsize, Ordering::SeqCst};

static SAMPLES: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// While one exists, `fork` waits.
pub(super) struct SampleGuard(());

/// `None` during a `fork`. It never waits.
pub(super) fn begin_sample() -> Option<SampleGuard> {
    if FORKS.load(SeqCst) > 0 {
        return None;
    }
    SAMPLES.fetch_add(1, SeqCst);
    Some(SampleGuard(())).filter(|_| FORKS.load(SeqCst) == 0)
}

impl Drop for SampleGuard {
    fn drop(&mut self) {
        SAMPLES.fetch_sub(1, SeqCst);
    }
}

/// Called once, after the heap's and the streams' and ahead of any other library's.
pub(crate) fn register_fork_handlers() {
    // SAFETY: the handlers are safe functions, and this library is never unloaded.
    if unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) } != 0 {
        FORKS.fetch_add(1, SeqCst);
    }
}

extern "C" fn before_fork() {
    FORKS.fetch_add(1, SeqCst);
    // Not for ever: the forking thread may itself hold the lock that a sample waits for.
    let end = heap::__private::now_ms() + 1000;
    while SAMPLES.load(SeqCst) > 0 && heap::__private::now_ms() < end {
        std::thread::yield_now();
    }
}

extern "C" fn in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    sites::reset_in_child();
    scratch::reset_in_child();
    interpreter::note_main_thread();
    Pace::own().reseed();
    SAMPLES.store(0, SeqCst);
    FORKS.store(0, SeqCst);
}
