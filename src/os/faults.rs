//! Makes the calling thread's system calls fail, for tests.

use super::Errno;
use std::cell::RefCell;

thread_local! {
    static PLAN: RefCell<Option<(fastrand::Rng, u32)>> = const { RefCell::new(None) };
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
    PLAN.with_borrow_mut(|plan| {
        let Some((random, percent)) = plan else { return Ok(()) };
        if random.u32(..100) < *percent { Err(ERRORS[random.usize(..ERRORS.len())]) } else { Ok(()) }
    })
}
