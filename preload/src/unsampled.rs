//! The heap's calls as they are. `sampled.rs` has the same names, for the library that `millpond run` loads.

use crate::tls::Tls;
use heap::__private::heap as raw;

#[inline(always)]
pub(crate) fn alloc_cached(size: usize, align: usize) -> Option<*mut u8> {
    raw::alloc_cached::<Tls>(size, align)
}

#[inline(always)]
pub(crate) fn alloc_slow(size: usize, align: usize, zeroed: bool, _is_python_object: bool) -> *mut u8 {
    raw::alloc_slow::<Tls>(size, align, zeroed)
}

/// # Safety
/// `block` is a block of the heap that the caller gives up.
#[inline(always)]
pub(crate) unsafe fn free_slow(block: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { raw::free_slow::<Tls>(block) }
}

/// # Safety
/// `block` is a block of the heap that the caller owns.
#[inline(always)]
pub(crate) unsafe fn realloc(block: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: the caller's promise.
    unsafe { raw::realloc::<Tls>(block, size, raw::MIN_ALIGN) }
}

pub(crate) fn note_mapping(_: usize, _: usize, _: usize) {}

pub(crate) fn register_fork_handlers() {}

/// # Safety
/// As in `sampled.rs`.
pub(crate) unsafe fn follow_python(_: u32, _: bool, _: usize, _: unsafe extern "C" fn() -> usize, _: bool) {}
