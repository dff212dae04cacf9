//! The heap across `fork`.
//!
//! The forking thread takes every lock, so the child finds every table whole. It does not wait for system calls that other
//! threads are making. The spans that those were working on stay out in the child, like the blocks that they held.

use super::arena::{Arena, Sweep, ZoneId};
use super::policy::WORTH_RELEASING;
use super::{Heap, OwnCache, Reclaimer};
use crate::metrics::Usage;
use crate::sync::Relaxed;

impl Heap {
    /// Waits until no other thread holds a lock, and keeps them out.
    pub(super) fn freeze(&self) {
        self.arenas.listing.freeze();
        self.caches.spare.freeze();
        self.large_stacks.freeze();
        self.classes.iter().for_each(|class| class.central.freeze());
        self.arenas.iter().for_each(|arena| arena.lock.freeze());
        self.spill.space.freeze();
        self.peak.freeze();
        // SAFETY: this thread has just frozen it.
        unsafe { self.seal_spill_files() };
    }

    pub(super) fn is_frozen_here(&self) -> bool {
        self.arenas.listing.is_frozen_here()
    }

    /// Ends the freeze, in the parent or the child.
    ///
    /// # Safety
    /// This thread froze the heap, and is in none of its calls.
    pub(super) unsafe fn thaw(&self) {
        self.forks.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise. No arena was added meanwhile.
        unsafe {
            self.peak.thaw();
            self.spill.space.thaw();
            self.arenas.iter().for_each(|arena| arena.lock.thaw());
            self.classes.iter().for_each(|class| class.central.thaw());
            self.large_stacks.thaw();
            self.caches.spare.thaw();
            self.arenas.listing.thaw();
        }
    }

    /// Stops a child from reusing the free memory that it inherited: each write there would copy a page, on whichever
    /// side of the fork it happened.
    ///
    /// # Safety
    /// The caller is the only thread, and no other `OwnCache` is used again.
    pub(super) unsafe fn become_child(&self, cache: Option<OwnCache>) {
        // SAFETY: the caller's promise.
        unsafe {
            self.inherit_spill_files();
            self.restart_pressure();
        }
        // So that what is freed on the way waits for the sweep.
        let reclaimer = self.reclaimer();
        self.reclaimer.store(Reclaimer::Callers as u8, Relaxed);
        (0..self.arenas.count()).for_each(|index| self.with_arena(index, Arena::restart));
        // SAFETY: the caller's promise.
        unsafe { self.forget_other_threads(cache) };
        self.drain_large_stacks(true);
        for zone in (0..2 * self.arenas.count()).map(ZoneId::from_index) {
            let mut sweep = Sweep::new(0, WORTH_RELEASING);
            while !sweep.is_done {
                self.sweep_once(zone, &mut sweep);
            }
            self.with_arena(zone.arena, Arena::restart);
        }
        self.admission.restart();
        *self.peak.lock() = Usage::ZERO;
        // SAFETY: the caller's promise.
        unsafe { self.watch_child() };
        self.reclaimer.store(if reclaimer == Reclaimer::Helper { Reclaimer::Nobody } else { reclaimer } as u8, Relaxed);
        self.wants_helper.store(false, Relaxed);
    }
}
