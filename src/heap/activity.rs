//! How slow paths tell the helper thread that there may be work, so that it can sleep for good when there is none.

use crate::sync::{Futex, Relaxed, const_fn};
use core::time::Duration;
use crossbeam_utils::CachePadded;

const QUIET: u32 = 0;
const BUSY: u32 = 1;
const ASLEEP: u32 = 2;

/// It orders nothing: the helper finds its work under the heap's locks, in the ticks that follow a report.
pub(super) struct Activity(CachePadded<Futex>);

impl Activity {
    const_fn! {
        pub(super) fn new() -> Self {
            Self(CachePadded::new(Futex::new()))
        }
    }

    /// Costs one load, except once in each tick.
    #[inline]
    pub(super) fn report(&self) {
        if self.0.word.load(Relaxed) != BUSY {
            self.wake();
        }
    }

    pub(super) fn wake(&self) {
        if self.0.word.swap(BUSY, Relaxed) == ASLEEP {
            self.0.wake_one();
        }
    }

    /// Whether there was a report since the last call.
    pub(super) fn take(&self) -> bool {
        self.0.word.swap(QUIET, Relaxed) == BUSY
    }

    /// Sleeps until a report, unless there was one since the last [`Self::take`].
    pub(super) fn sleep(&self, timeout: Option<Duration>) {
        if self.0.word.compare_exchange(QUIET, ASLEEP, Relaxed, Relaxed).is_ok() {
            self.0.wait(ASLEEP, timeout);
        }
    }
}
