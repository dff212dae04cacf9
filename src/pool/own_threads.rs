//! Telling the pools' own threads from the program's.
//!
//! While one thread waits for a whole GPU, the driver keeps others from launching. If the program is between the launches
//! of a collective, its first kernel then waits for ever for the next. Only the program knows when that may be, so such
//! waits are made only inside its own calls, and never on a thread of ours.

use core::cell::Cell;

std::thread_local!(static IS_OWN: Cell<bool> = const { Cell::new(false) });

/// Each thread that works on a pool's source calls it first.
pub(super) fn mark_this_thread() {
    IS_OWN.set(true);
}

#[cfg(feature = "cuda")]
pub(super) fn may_wait_for_device() -> bool {
    !IS_OWN.get()
}
