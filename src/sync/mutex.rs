//! The lock for code outside `malloc`, where no `fork` handler takes it: `parking_lot`'s, or loom's under the models.
//!
//! `parking_lot` keeps sleeping threads in one table for the process, and `fork` may copy that table while it is
//! locked. Pools are made and used in forked children, so a thread there never sleeps in the table. It polls.

#[cfg(not(all(test, loom)))]
pub use shipped::Mutex;

#[cfg(all(test, loom))]
pub use model::Mutex;

use super::{Relaxed, plain::AtomicBool};

static IS_FORKED_CHILD: AtomicBool = AtomicBool::new(false);

/// For a `fork` handler, in the child.
pub(crate) fn stop_parking() {
    IS_FORKED_CHILD.store(true, Relaxed);
}

#[cfg(not(all(test, loom)))]
mod shipped {
    use super::{IS_FORKED_CHILD, Relaxed};
    use core::time::Duration;
    use crossbeam_utils::Backoff;
    use parking_lot::MutexGuard;

    const POLL: Duration = Duration::from_micros(50);

    /// `parking_lot`'s lock, which a forked child polls: `fork` may have copied the table of parked threads locked.
    #[derive(Default)]
    pub struct Mutex<T>(parking_lot::Mutex<T>);

    impl<T> Mutex<T> {
        /// Unlocked.
        pub const fn new(value: T) -> Self {
            Self(parking_lot::Mutex::new(value))
        }

        /// Waits for it.
        #[inline]
        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.try_lock().unwrap_or_else(|| self.wait())
        }

        #[cfg(native)]
        pub(crate) fn get_mut(&mut self) -> &mut T {
            self.0.get_mut()
        }

        #[cold]
        fn wait(&self) -> MutexGuard<'_, T> {
            if !IS_FORKED_CHILD.load(Relaxed) {
                return self.0.lock();
            }
            let backoff = Backoff::new();
            loop {
                match self.0.try_lock() {
                    Some(guard) => return guard,
                    None if backoff.is_completed() => std::thread::sleep(POLL),
                    None => backoff.snooze(),
                }
            }
        }
    }
}

#[cfg(all(test, loom))]
mod model {
    #[derive(Default)]
    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }

        #[cfg(native)]
        pub(crate) fn get_mut(&mut self) -> &mut T {
            self.0.get_mut().unwrap()
        }
    }
}
