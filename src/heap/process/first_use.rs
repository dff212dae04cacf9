//! Whether the heap has been used at all.
//!
//! Until then a `fork` leaves it alone. Taking its locks would write dozens of pages, which both sides would then have to
//! copy, and the preloaded library serves a shell without the heap.

use super::HEAP;
use crate::heap::map::MAP;
use crate::sync::{Lock, Status};
use crate::watch::HeapPlaces;

static HAS_HAPPENED: Status = Status::new();
/// Held to set that, and frozen across a `fork`.
static GATE: Lock<()> = Lock::new(());

#[inline(always)]
pub(super) fn has_happened() -> bool {
    HAS_HAPPENED.get() != 0
}

/// Comes before any call that may take one of the heap's locks, unless the caller has one of its blocks.
#[inline(always)]
pub(super) fn announce() {
    #[cold]
    #[inline(never)]
    fn first() {
        let _gate = GATE.lock();
        if !has_happened() {
            // Another library's `fork` handler is allocating. Other threads are about to be let in.
            if GATE.is_frozen_here() {
                HEAP.freeze(None);
            }
            HEAP.store.limit().pressure.expire();
            let [map, state] = [core::ptr::from_ref(&MAP).addr(), core::ptr::from_ref(&HEAP).addr()];
            HEAP.watched.set_places(HeapPlaces {
                map,
                map_len: size_of_val(&MAP),
                state,
                state_len: size_of_val(&HEAP),
            });
            HAS_HAPPENED.set(1);
        }
    }
    if !has_happened() {
        first();
    }
}

/// Keeps other threads from a first use until [`thaw`].
pub(super) fn freeze() {
    GATE.freeze();
}

/// # Safety
/// This thread has called [`freeze`].
pub(super) unsafe fn thaw() {
    // SAFETY: the caller's promise, and no guard outlives `announce`.
    unsafe { GATE.thaw() };
}
