//! For tests: makes the calling thread's system calls fail, and checks that it holds no lock across one.

use super::Errno;
use crate::sync::GUARDS;
use std::cell::{Cell, RefCell};

thread_local! {
    static PLAN: RefCell<Option<(fastrand::Rng, u32)>> = const { RefCell::new(None) };
    static FORBIDS_LOCKS: Cell<bool> = const { Cell::new(false) };
}

/// From now on, a system call that this thread makes under a lock is a panic.
pub(crate) fn forbid_calls_under_locks() {
    FORBIDS_LOCKS.set(true);
}

pub(crate) fn check_locks() {
    assert!(!FORBIDS_LOCKS.get() || GUARDS.get() == 0, "a system call under a lock");
}

/// Runs `body` with `percent` of its calls failing.
pub(crate) fn with<T>(seed: u64, percent: u32, body: impl FnOnce() -> T) -> T {
    PLAN.set(Some((fastrand::Rng::with_seed(seed), percent)));
    let result = body();
    PLAN.set(None);
    result
}

pub(super) fn next() -> Result<(), Errno> {
    const ERRORS: [Errno; 4] = [libc::ENOMEM, libc::EAGAIN, libc::EPERM, libc::EINVAL];
    check_locks();
    PLAN.with_borrow_mut(|plan| {
        let Some((random, percent)) = plan else { return Ok(()) };
        if random.u32(..100) < *percent { Err(ERRORS[random.usize(..ERRORS.len())]) } else { Ok(()) }
    })
}
