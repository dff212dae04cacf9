//! The time that the heap passes to its policies. In tests it is simulated, so that a seeded run repeats exactly.

#[cfg(not(any(test, fuzzing)))]
pub(super) use system::Clock;

#[cfg(any(test, fuzzing))]
pub(super) use simulated::Clock;

#[cfg(not(any(test, fuzzing)))]
mod system {
    pub(in crate::heap) struct Clock;

    impl Clock {
        pub(in crate::heap) const fn new() -> Self {
            Self
        }

        pub(in crate::heap) fn now_ns(&self) -> u64 {
            crate::os::now_ns()
        }

        /// The processor time that the calling thread has used.
        pub(in crate::heap) fn thread_ns(&self) -> u64 {
            crate::os::thread_time_ns()
        }
    }
}

#[cfg(any(test, fuzzing))]
mod simulated {
    use crate::sync::{Relaxed, plain::AtomicU64};

    /// Moves on by one step each time that it is read.
    pub(in crate::heap) struct Clock {
        now_ns: AtomicU64,
        pub(in crate::heap) step_ns: AtomicU64,
    }

    impl Clock {
        pub(in crate::heap) const fn new() -> Self {
            Self { now_ns: AtomicU64::new(1 << 40), step_ns: AtomicU64::new(1000) }
        }

        pub(in crate::heap) fn now_ns(&self) -> u64 {
            crate::os::faults::check_locks();
            self.now_ns.fetch_add(self.step_ns.load(Relaxed), Relaxed)
        }

        pub(in crate::heap) fn thread_ns(&self) -> u64 {
            self.now_ns()
        }
    }
}
