//! Sends each call to the home of its block: the heap, the area of first blocks, or glibc.

use crate::tls::Tls;
use crate::{early, foreign, sampling};
use heap::__private::heap::{self as raw, MIN_ALIGN};

pub(crate) use crate::sampling::alloc_cached;

/// For a request that [`alloc_cached`] has turned down. Null if there is no memory.
#[inline(always)]
pub(crate) fn alloc_slow(size: usize, align: usize, zeroed: bool) -> *mut u8 {
    early::alloc(size, align, zeroed).unwrap_or_else(|| sampling::alloc_slow(size, align, zeroed, false))
}

#[inline(never)]
extern "C" fn alloc_out_of_line(size: usize, align: usize, zeroed: bool) -> *mut u8 {
    alloc_slow(size, align, zeroed)
}

#[inline(always)]
pub(crate) fn alloc(size: usize, align: usize) -> *mut u8 {
    alloc_cached(size, align).unwrap_or_else(|| alloc_out_of_line(size, align, false))
}

#[inline(always)]
pub(crate) fn alloc_zeroed(size: usize) -> *mut u8 {
    // SAFETY: the block is ours, and has that many bytes.
    unsafe { raw::cleared(alloc_cached(size, MIN_ALIGN), size) }
        .unwrap_or_else(|| alloc_out_of_line(size, MIN_ALIGN, true))
}

/// Whether a block is from this library.
pub(crate) fn owns(block: *const u8) -> bool {
    early::owns(block) || raw::owns(block)
}

/// # Safety
/// Rule 1 (the C contract).
#[inline(always)]
pub(crate) unsafe fn free(block: *mut u8) {
    #[inline(never)]
    unsafe extern "C" fn slow(block: *mut u8) {
        if block.is_null() {
        } else if early::owns(block) {
            early::free(block);
        } else if raw::owns(block) {
            // SAFETY: rule 1 (the C contract).
            unsafe { sampling::free_slow(block) }
        } else {
            // SAFETY: rule 1 (the C contract).
            unsafe { foreign::free(block.cast()) }
        }
    }
    // SAFETY: rule 1 (the C contract).
    unsafe {
        if !raw::free_cached::<Tls>(block) {
            slow(block);
        }
    }
}

/// Null if there is no memory, and the block is then as it was. A `size` of 0 gives a block too.
///
/// # Safety
/// Rule 1 (the C contract).
pub(crate) unsafe fn realloc(block: *mut u8, size: usize) -> *mut u8 {
    if block.is_null() {
        return alloc(size, MIN_ALIGN);
    }
    if !early::owns(block) && raw::owns(block) {
        // SAFETY: rule 1 (the C contract).
        return unsafe { sampling::realloc(block, size) };
    }
    // SAFETY: rule 1 (the C contract).
    let old_size = unsafe { usable_size(block) };
    // Finding a long first block's size is slow. Each move counts as a call, so one that keeps being resized ends up in the heap.
    if early::owns(block) && size <= old_size && old_size <= 4096 {
        return block;
    }
    let new = alloc(size, MIN_ALIGN);
    if !new.is_null() {
        // SAFETY: rule 1 (the C contract), and both blocks hold the bytes that are copied.
        unsafe { new.copy_from_nonoverlapping(block, size.min(old_size)) };
        // SAFETY: rule 1 (the C contract).
        unsafe { free(block) };
    }
    new
}

/// # Safety
/// Rule 1 (the C contract).
pub(crate) unsafe fn usable_size(block: *mut u8) -> usize {
    if block.is_null() {
        0
    } else if early::owns(block) {
        early::usable_size(block)
    } else if raw::owns(block) {
        raw::usable_size(block)
    } else {
        // SAFETY: rule 1 (the C contract).
        unsafe { foreign::usable_size(block.cast()) }
    }
}
