//! The forked children that may still be reading shared memory which was on loan when they began.
//!
//! Each such child holds one end of a socket pair until it ends or calls `exec`, and passes it on to its own children.

use core::cell::RefCell;
use core::ffi::c_void;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use core::time::Duration;
use millpond::__private::lending::{on_fork, set_thread_name, spawn_thread};
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const POLL: Duration = Duration::from_millis(50);

/// Our end. A child that got none, for want of descriptors, never counts as gone.
pub(super) struct ForkedChild(Option<UnixStream>);

type Held = (Box<dyn Send>, Vec<Arc<ForkedChild>>);

struct ForkRegistry {
    watches: usize,
    forks: u64,
    /// Each with the count of forks before its own.
    children: Vec<(u64, Arc<ForkedChild>)>,
    /// Values to drop once their children have gone. A thread polls them for as long as there are any.
    held: Vec<Held>,
}

/// The standard library's lock, since `fork` handlers take it and hold its guard between them.
static REGISTRY: Mutex<ForkRegistry> =
    Mutex::new(ForkRegistry { watches: 0, forks: 0, children: Vec::new(), held: Vec::new() });

thread_local! {
    /// During a `fork`, with the child's end.
    static FORKING: RefCell<Option<(MutexGuard<'static, ForkRegistry>, Option<UnixStream>)>> = const { RefCell::new(None) };
}

fn registry() -> MutexGuard<'static, ForkRegistry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ForkedChild {
    pub(super) fn is_gone(&self) -> bool {
        self.0.as_ref().is_some_and(|mut end| matches!(end.read(&mut [0]), Ok(0)))
    }
}

extern "C" fn before_fork() {
    let (mut registry, mut childs_end) = (registry(), None);
    if registry.watches > 0 {
        registry.children.retain(|(_, child)| !child.is_gone());
        let (own_end, other) = UnixStream::pair().ok().filter(|(own, _)| own.set_nonblocking(true).is_ok()).unzip();
        let forks = registry.forks;
        registry.children.push((forks, Arc::new(ForkedChild(own_end))));
        registry.forks += 1;
        childs_end = other;
    }
    let _ = FORKING.try_with(|forking| forking.replace(Some((registry, childs_end))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    if let Ok(Some((mut registry, own_end))) = FORKING.try_with(RefCell::take) {
        registry.children.clear();
        core::mem::forget((own_end, core::mem::take(&mut registry.held)));
    }
}

/// Comes before the first watch. It does not wait for another thread's call, which a `fork` might cut short.
pub(super) fn watch_forks() {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    let is_watching = IS_WATCHING.swap(true, Relaxed) || on_fork(before_fork, in_parent, in_child);
    assert!(is_watching, "no memory for the fork handlers");
}

extern "C" fn release_held(_: *mut c_void) -> *mut c_void {
    set_thread_name(c"millpond-forks");
    loop {
        std::thread::sleep(POLL);
        let mut registry = registry();
        let free: Vec<_> =
            registry.held.extract_if(.., |(_, children)| children.iter().all(|child| child.is_gone())).collect();
        let is_last = registry.held.is_empty();
        drop((registry, free));
        if is_last {
            return core::ptr::null_mut();
        }
    }
}

/// Drops `value` once `children` have gone. It is leaked if no thread can be started.
pub(super) fn hold(value: impl Send + 'static, children: Vec<Arc<ForkedChild>>) {
    let mut registry = registry();
    // The standard library's threads take locks that a `fork` may have left held.
    if registry.held.is_empty() && !spawn_thread(release_held) {
        return core::mem::forget(value);
    }
    registry.held.push((Box::new(value), children));
}

/// While it lives, each child that is forked is tracked.
pub(super) struct ForkWatch(u64);

impl ForkWatch {
    pub(super) fn new() -> Self {
        let mut registry = registry();
        registry.watches += 1;
        Self(registry.forks)
    }

    pub(super) fn living_children(&self) -> Vec<Arc<ForkedChild>> {
        let mut registry = registry();
        registry.children.retain(|(forks, child)| *forks < self.0 || !child.is_gone());
        registry.children.iter().filter(|(forks, _)| *forks >= self.0).map(|(_, child)| child.clone()).collect()
    }
}

impl Drop for ForkWatch {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.watches -= 1;
        if registry.watches == 0 {
            registry.children.clear();
        }
    }
}
