//! The forked children that may still be reading shared memory which was on loan when they began.
//!
//! Each such child holds one end of a socket pair until it ends or calls `exec`, and passes it on to its own children.

use crate::os::process;
use core::cell::RefCell;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

/// Our end. A child that got none, for want of descriptors, never counts as gone.
pub(super) struct Heir(Option<UnixStream>);

struct Estate {
    claims: usize,
    forks: u64,
    /// Each with the count of forks before its own.
    heirs: Vec<(u64, Arc<Heir>)>,
}

/// Not the lock of `sync`: this one's guard has to wait between two `fork` handlers.
static ESTATE: Mutex<Estate> = Mutex::new(Estate { claims: 0, forks: 0, heirs: Vec::new() });

thread_local! {
    /// During a `fork`, with the child's end.
    static FORKING: RefCell<Option<(MutexGuard<'static, Estate>, Option<UnixStream>)>> = const { RefCell::new(None) };
}

fn estate() -> MutexGuard<'static, Estate> {
    ESTATE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Heir {
    pub(super) fn is_gone(&self) -> bool {
        self.0.as_ref().is_some_and(|mut end| matches!(end.read(&mut [0]), Ok(0)))
    }
}

extern "C" fn before_fork() {
    let (mut estate, mut childs_end) = (estate(), None);
    if estate.claims > 0 {
        estate.heirs.retain(|(_, heir)| !heir.is_gone());
        let (own_end, other) = UnixStream::pair().ok().filter(|(own, _)| own.set_nonblocking(true).is_ok()).unzip();
        let forks = estate.forks;
        estate.heirs.push((forks, Arc::new(Heir(own_end))));
        estate.forks += 1;
        childs_end = other;
    }
    let _ = FORKING.try_with(|forking| forking.replace(Some((estate, childs_end))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    if let Ok(Some((mut estate, own_end))) = FORKING.try_with(RefCell::take) {
        estate.heirs.clear();
        core::mem::forget(own_end);
    }
}

/// Makes heirs of the children that are forked from now on.
pub(super) struct Claim(u64);

impl Claim {
    pub(super) fn new() -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS
            .call_once(|| assert!(process::on_fork(before_fork, in_parent, in_child), "no memory for fork handlers"));
        let mut estate = estate();
        estate.claims += 1;
        Self(estate.forks)
    }

    pub(super) fn living_heirs(&self) -> Vec<Arc<Heir>> {
        let mut estate = estate();
        estate.heirs.retain(|(forks, heir)| *forks < self.0 || !heir.is_gone());
        estate.heirs.iter().filter(|(forks, _)| *forks >= self.0).map(|(_, heir)| heir.clone()).collect()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut estate = estate();
        estate.claims -= 1;
        if estate.claims == 0 {
            estate.heirs.clear();
        }
    }
}
