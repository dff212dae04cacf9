//! Time as the heap counts it, and who does the work that falls due with it.

use super::activity::Activity;
use super::clock::Clock;
use crate::sync::{Relaxed, const_fn, plain};

/// Who gives back the pages that stay unused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reclaimer {
    /// No helper thread runs, but one may be started. Until then `free` keeps the idle pages few.
    Nobody,
    Helper,
    /// No helper thread can be had, so the slow paths do its work.
    Callers,
}

pub(super) struct Upkeep {
    /// Counts reclaim's rounds. Ages are measured in it, so that `free` reads no clock.
    tick: plain::AtomicU32,
    /// Counts the forks, on either side of them.
    forks: plain::AtomicU8,
    reclaimer: plain::Status,
    wants_helper: plain::AtomicBool,
    pub(super) clock: Clock,
    /// Wakes the helper between two ticks, to work ahead of growth.
    pub(super) work_waiting: Activity,
}

impl Upkeep {
    const_fn! {
        pub(super) fn new() -> Self {
            Self {
                tick: plain::AtomicU32::new(0),
                forks: plain::AtomicU8::new(0),
                reclaimer: plain::Status::new(),
                wants_helper: plain::AtomicBool::new(false),
                clock: Clock::new(),
                work_waiting: Activity::new(),
            }
        }
    }

    #[inline]
    pub(super) fn now(&self) -> u32 {
        self.tick.load(Relaxed)
    }

    pub(super) fn advance(&self, ticks: u32) {
        self.tick.fetch_add(ticks, Relaxed);
    }

    #[inline]
    pub(super) fn forks(&self) -> u8 {
        self.forks.load(Relaxed)
    }

    pub(super) fn note_fork(&self) {
        self.forks.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(super) fn reclaimer(&self) -> Reclaimer {
        [Reclaimer::Nobody, Reclaimer::Helper, Reclaimer::Callers][self.reclaimer.get() as usize % 3]
    }

    pub(super) fn set_reclaimer(&self, reclaimer: Reclaimer) {
        self.reclaimer.set(reclaimer as u32);
    }

    /// True for the one thread that is to start the helper.
    pub(super) fn claim_helper(&self) -> bool {
        let old = self.reclaimer();
        old != Reclaimer::Helper && self.reclaimer.replace(old as u32, Reclaimer::Helper as u32)
    }

    /// The next allocation starts a helper thread, unless there is one.
    pub(super) fn ask_for_helper(&self) {
        self.wants_helper.store(true, Relaxed);
    }

    #[inline]
    pub(super) fn wants_helper(&self) -> bool {
        self.wants_helper.load(Relaxed)
    }

    /// Returns whether a helper was wanted.
    pub(super) fn take_request(&self) -> bool {
        self.wants_helper.swap(false, Relaxed)
    }
}
