//! Blocks from glibc's own `malloc`, which a library can still reach where `redirect` was refused.

use crate::symbol::{Home, Symbol};
use core::ffi::c_void;
use heap::__private::system::{fatal, keeping_errno};

const GLIBC: &[Home] = &[Home::Glibc];

// SAFETY: the type is that of the C function.
static FREE: Symbol<unsafe extern "C" fn(*mut c_void)> = unsafe { Symbol::new(c"free", GLIBC) };
// SAFETY: the type is that of the C function.
static USABLE_SIZE: Symbol<unsafe extern "C" fn(*mut c_void) -> usize> =
    unsafe { Symbol::new(c"malloc_usable_size", GLIBC) };

/// Comes before the C library's table is changed.
pub(crate) fn look_up_now() {
    FREE.get();
    USABLE_SIZE.get();
}

fn stray(block: *mut c_void) -> ! {
    fatal(format_args!("invalid pointer, from no allocator in this process: {block:p}"))
}

/// # Safety
/// `block` is a block of glibc's that the caller gives up.
#[cold]
pub(crate) unsafe fn free(block: *mut c_void) {
    let free = FREE.get().unwrap_or_else(|| stray(block));
    // SAFETY: the caller's promise.
    keeping_errno(|| unsafe { free(block) });
}

/// # Safety
/// `block` is a block of glibc's.
#[cold]
pub(crate) unsafe fn usable_size(block: *mut c_void) -> usize {
    let usable_size = USABLE_SIZE.get().unwrap_or_else(|| stray(block));
    // SAFETY: the caller's promise.
    unsafe { usable_size(block) }
}
