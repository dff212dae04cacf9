//! Lets one thread sleep until there is news.

use super::{Acquire, Futex, Release};
use core::time::Duration;
use std::sync::Arc;
use std::task::Wake;

pub(crate) struct Signal(Futex);

impl Signal {
    pub(crate) fn new() -> Self {
        Self(Futex::new())
    }

    pub(crate) fn raise(&self) {
        if self.0.word.swap(1, Release) == 0 {
            self.0.wake_one();
        }
    }

    /// Sleeps unless it was raised since the last call. It may return early, so callers check again.
    pub(crate) fn wait(&self, timeout: Option<Duration>) {
        if self.0.word.swap(0, Acquire) == 0 {
            self.0.wait(0, timeout);
            self.0.word.swap(0, Acquire);
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.raise();
    }
}
