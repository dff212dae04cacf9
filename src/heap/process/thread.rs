//! How a thread finds its cache, and gives it up when it ends.
//!
//! Rule 1 (own word): a thread's word is a count of its slow paths, [`ATTACHING`], [`RETIRED`], or the address of its cache. Only
//! the thread itself writes it, and it stops being an address before the cache is retired.

use super::{HEAP, helper, ticks};
use crate::heap::OwnCache;
use crate::heap::policy::small::UNCACHED_CALLS;
use crate::os::thread::{ExitKey, ThreadId};
use crate::sync::Status;
use core::ffi::c_void;
use core::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

/// The thread is registering its cache with glibc, which may call `calloc`, even from inside `free`.
const ATTACHING: usize = UNCACHED_CALLS + 1;
const RETIRED: usize = ATTACHING + 1;
/// The exit key's value for a main thread without a cache. With one, the value is the address of the thread's word.
const NO_WORD: usize = 1;

/// The exit key plus 1, or 0 before it is made.
static KEY: Status = Status::new();

/// A word of thread-local storage. The C library has a faster kind than a crate can use.
///
/// # Safety
/// Each thread has its own word, which starts as 0, lasts until the thread has run its `pthread` key destructors,
/// and is used for nothing else. A process uses one `Slot` for each copy of this crate.
pub unsafe trait Slot {
    /// Up to this size its callers find a block's class from the size alone, so `realloc` keeps no block in a larger class.
    const SIZED_UP_TO: usize = 0;

    /// Reads this thread's word.
    fn get() -> usize;
    /// Where this thread's word is.
    fn address() -> *mut usize;
}

/// # Safety
/// `word` is the value of this thread's word.
#[inline(always)]
unsafe fn cache_at(word: usize) -> Option<OwnCache> {
    if word <= RETIRED {
        crate::space::cold_path();
        return None;
    }
    // SAFETY: rule 1 (own word). Callers use the cache within one call on this thread.
    Some(unsafe { OwnCache::at(word) })
}

#[inline(always)]
pub(super) fn cache<S: Slot>() -> Option<OwnCache> {
    // SAFETY: it is this thread's word.
    unsafe { cache_at(S::get()) }
}

/// Counts a slow path, and gives the thread a cache when it is due.
#[inline]
pub(super) fn cache_for_slow_path<S: Slot>() -> Option<OwnCache> {
    match S::get() {
        // SAFETY: rule 1 (own word).
        count @ ..UNCACHED_CALLS => unsafe { S::address().write(count + 1) },
        // SAFETY: it is this thread's word, and holds a count.
        UNCACHED_CALLS => unsafe { attach(S::address()) },
        _ => {}
    }
    cache::<S>()
}

/// Starts the helper thread if the heap has asked for one. For the end of an allocation.
#[inline(always)]
pub(super) fn start_helper_if_wanted<S: Slot>() {
    if HEAP.upkeep().wants_helper() && S::get() != ATTACHING {
        helper::start();
    }
}

fn key() -> Option<ExitKey> {
    KEY.get().checked_sub(1).map(ExitKey)
}

/// # Safety
/// `word` is this thread's, and holds no cache.
#[cold]
#[inline(never)]
unsafe fn attach(word: *mut usize) {
    // SAFETY: rule 1 (own word).
    unsafe { word.write(ATTACHING) };
    // Inside `fork`, the child's handler could not yet know of the cache.
    let is_watched = !HEAP.pages().is_frozen_here() && key().is_some_and(|key| key.set(word.expose_provenance()));
    let cache = if is_watched { HEAP.new_cache() } else { None };
    // SAFETY: rule 1 (own word).
    unsafe { word.write(cache.map_or(0, OwnCache::address)) };
}

unsafe extern "C" fn at_thread_exit(value: *mut c_void) {
    if value.addr() != NO_WORD {
        // SAFETY: `attach` stored this thread's word, or that of an ended thread whose stack and TLS this one has.
        let cache = unsafe { cache_at(with_exposed_provenance_mut::<usize>(value.addr()).replace(RETIRED)) };
        // SAFETY: the thread can no longer find its cache.
        cache.inspect(|&cache| ticks::around_slow_path(|| unsafe { HEAP.retire_cache(cache) }));
    }
    if ThreadId::current().is_main() {
        helper::set_anchored(false);
    }
}

/// The calling thread's cache, whichever slot holds it.
pub(super) fn own_cache() -> Option<OwnCache> {
    let word = key().map(ExitKey::get).filter(|&value| value > NO_WORD)?;
    // SAFETY: `attach` stored this thread's word.
    unsafe { cache_at(*with_exposed_provenance(word)) }
}

pub(super) fn make_exit_key() {
    if let Some(ExitKey(key)) = ExitKey::new(at_thread_exit) {
        KEY.set(key + 1);
    }
}

/// On the main thread, arranges to hear of its `pthread_exit`.
pub(super) fn watch_main_thread() {
    let is_watched = |key: ExitKey| key.get() != 0 || key.set(NO_WORD);
    helper::set_anchored(ThreadId::current().is_main() && key().is_some_and(is_watched));
}
