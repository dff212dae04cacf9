//! The forked children that may still be reading shared memory which was on loan when they began.
//!
//! Each such child holds one end of a socket pair until it ends or calls `exec`, and passes it on to its own children.

use crate::os::{process, thread};
use crate::sync::{Relaxed, plain::AtomicBool};
use core::cell::RefCell;
use core::ffi::c_void;
use core::time::Duration;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const POLL: Duration = Duration::from_millis(50);

/// Our end. A child that got none, for want of descriptors, never counts as gone.
pub(super) struct Heir(Option<UnixStream>);

type Held = (Box<dyn Send>, Vec<Arc<Heir>>);

struct Estate {
    claims: usize,
    forks: u64,
    /// Each with the count of forks before its own.
    heirs: Vec<(u64, Arc<Heir>)>,
    /// A thread looks after these for as long as there are any.
    held: Vec<Held>,
}

/// Not the lock of `sync`: this one's guard has to wait between two `fork` handlers.
static ESTATE: Mutex<Estate> = Mutex::new(Estate { claims: 0, forks: 0, heirs: Vec::new(), held: Vec::new() });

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
        core::mem::forget((own_end, core::mem::take(&mut estate.held)));
    }
}

/// Comes before the first claim. It does not wait for another thread's call, which a `fork` might cut short.
pub(super) fn watch_forks() {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    let is_watching = IS_WATCHING.swap(true, Relaxed) || process::on_fork(before_fork, in_parent, in_child);
    assert!(is_watching, "no memory for the fork handlers");
}

extern "C" fn release_held(_: *mut c_void) -> *mut c_void {
    thread::set_name(c"millpond-heirs");
    loop {
        std::thread::sleep(POLL);
        let mut estate = estate();
        let free: Vec<_> = estate.held.extract_if(.., |(_, heirs)| heirs.iter().all(|heir| heir.is_gone())).collect();
        let is_last = estate.held.is_empty();
        drop((estate, free));
        if is_last {
            return core::ptr::null_mut();
        }
    }
}

/// Drops `value` once `heirs` have gone, or without a thread never.
pub(super) fn hold(value: impl Send + 'static, heirs: Vec<Arc<Heir>>) {
    let mut estate = estate();
    // The standard library's threads take locks that a `fork` may have left held.
    if estate.held.is_empty() && !thread::spawn(release_held) {
        return core::mem::forget(value);
    }
    estate.held.push((Box::new(value), heirs));
}

/// Makes heirs of the children that are forked from now on.
pub(super) struct Claim(u64);

impl Claim {
    pub(super) fn new() -> Self {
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
