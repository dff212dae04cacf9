//! The heap across `fork`.

use super::large::WORTH_RELEASING;
use super::pages::Sweep;
use super::{Cache, Heap};
use crate::metrics::Usage;
use crate::sync::Relaxed;

impl Heap {
    /// Waits until no other thread is in a slow path, and keeps them out.
    pub(super) fn freeze(&self) {
        self.watched.freeze();
        self.working_ahead.freeze();
        self.flight.freeze();
        self.caches.freeze();
        self.classes.iter().for_each(|class| class.central.freeze());
        self.pages.freeze();
        self.peak.freeze();
    }

    pub(super) fn is_frozen_here(&self) -> bool {
        self.flight.is_frozen_here()
    }

    /// Ends the freeze, in the parent or the child.
    pub(super) fn thaw(&self) {
        self.forks.fetch_add(1, Relaxed);
        self.peak.thaw();
        self.pages.thaw();
        self.classes.iter().for_each(|class| class.central.thaw());
        self.caches.thaw();
        self.flight.thaw();
        self.working_ahead.thaw();
        self.watched.thaw();
    }

    /// Stops a child from reusing the free memory that it inherited: each write there would copy a page, on
    /// whichever side of the fork it happened.
    pub(super) fn become_child(&self, cache: Option<&Cache>) {
        self.set_has_helper(false);
        self.abandon_inherited_blocks(cache);
        self.sweep(Sweep::new(0, WORTH_RELEASING));
        self.pages.lock().start_afresh();
        *self.peak.lock() = Usage::ZERO;
        self.watch_child();
        self.wants_helper.store(false, Relaxed);
    }
}
