//! How a thread finds its cache, and gives it up when it ends.
//!
//! Rule 1 (own word): a thread's word is a count of its slow paths, [`RETIRED`], or the address of its cache. Only
//! the thread itself writes it, and it stops being an address before the cache is retired.

use super::{HEAP, helper};
use crate::heap::Cache;
use crate::os::thread::{ExitKey, ThreadId};
use crate::sync::{Acquire, Release, plain::AtomicU64};
use core::ffi::c_void;
use core::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

/// A thread gets a cache after this many slow paths. So a tiny program maps none, and neither do glibc's own few
/// calls to `free` after a thread's exit hooks have run.
const UNCACHED_CALLS: usize = 32;
const RETIRED: usize = UNCACHED_CALLS + 1;
/// The exit key's value for a main thread without a cache. With one, the value is the address of the thread's word.
const NO_WORD: usize = 1;

/// The exit key plus 1, or 0 before it is made.
static KEY: AtomicU64 = AtomicU64::new(0);

/// A word of thread-local storage. The C library has a faster kind than a crate can use.
///
/// # Safety
/// Each thread has its own word, which starts as 0, lasts until the thread has run its `pthread` key destructors,
/// and is used for nothing else. A process uses one `Slot` for each copy of this crate.
pub unsafe trait Slot {
    /// Reads this thread's word.
    fn get() -> usize;
    /// Where this thread's word is.
    fn address() -> *mut usize;
}

#[inline(always)]
fn cache_at(word: usize) -> Option<&'static Cache> {
    // SAFETY: rule 1 (own word). Callers use the cache within one call on this thread.
    (word > RETIRED).then(|| unsafe { &*with_exposed_provenance(word) })
}

#[inline(always)]
pub(super) fn cache<S: Slot>() -> Option<&'static Cache> {
    cache_at(S::get())
}

/// Counts a slow path, and gives the thread a cache when it is due. The helper knows threads by their caches, so
/// one that makes large blocks gets it `at_once`.
#[inline]
pub(super) fn cache_for_slow_path<S: Slot>(at_once: bool) -> Option<&'static Cache> {
    let count = S::get();
    if count < UNCACHED_CALLS && !at_once {
        // SAFETY: rule 1 (own word).
        unsafe { S::address().write(count + 1) };
    } else if count <= UNCACHED_CALLS {
        // SAFETY: it is this thread's word, and holds a count.
        unsafe { attach(S::address()) };
    }
    cache::<S>()
}

fn key() -> Option<ExitKey> {
    KEY.load(Acquire).checked_sub(1).map(|key| ExitKey(key as _))
}

/// # Safety
/// `word` is this thread's, and holds no cache.
#[cold]
unsafe fn attach(word: *mut usize) {
    // Inside `fork`, the child's handler could not yet know of the cache.
    let cache = key().filter(|_| !HEAP.is_frozen_here()).and_then(|key| Some((key, HEAP.new_cache()?)));
    // SAFETY: rule 1 (own word). It is set first, because setting the key may allocate.
    unsafe { word.write(cache.map_or(0, |(_, cache)| core::ptr::from_ref(cache).expose_provenance())) };
    if cache.is_some_and(|(key, _)| !key.set(word.expose_provenance())) {
        // SAFETY: it is this thread's word.
        unsafe { detach(word, 0) };
    }
}

/// # Safety
/// `word` is this thread's.
unsafe fn detach(word: *mut usize, new_value: usize) {
    // SAFETY: rule 1 (own word).
    let cache = unsafe { word.replace(new_value) };
    // SAFETY: the thread can no longer find its cache, and a value that is no listed cache is ignored.
    helper::around_slow_path(|| unsafe { HEAP.retire_cache(with_exposed_provenance(cache)) });
}

unsafe extern "C" fn at_thread_exit(value: *mut c_void) {
    if value.addr() != NO_WORD {
        // SAFETY: `attach` stored this thread's word, or that of an ended thread whose stack and TLS this one has.
        unsafe { detach(with_exposed_provenance_mut(value.addr()), RETIRED) };
    }
    if ThreadId::current().is_main() {
        helper::set_anchored(false);
    }
}

/// The calling thread's cache, whichever slot holds it.
pub(super) fn own_cache() -> Option<&'static Cache> {
    let word = key().map(ExitKey::get).filter(|&value| value > NO_WORD)?;
    // SAFETY: `attach` stored this thread's word.
    cache_at(unsafe { *with_exposed_provenance(word) })
}

pub(super) fn make_exit_key() {
    if let Some(ExitKey(key)) = ExitKey::new(at_thread_exit) {
        KEY.store(u64::from(key) + 1, Release);
    }
}

/// On the main thread, arranges to hear of its `pthread_exit`.
pub(super) fn watch_main_thread() {
    let is_watched = |key: ExitKey| key.get() != 0 || key.set(NO_WORD);
    helper::set_anchored(ThreadId::current().is_main() && key().is_some_and(is_watched));
}
