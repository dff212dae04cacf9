//! Reporting a failure as the C library does.

use core::ffi::{c_int, c_void};

/// Sets `errno`, and returns null.
#[cold]
pub(crate) fn fail(error: c_int) -> *mut c_void {
    // SAFETY: `errno` is this thread's own.
    unsafe { *libc::__errno_location() = error };
    core::ptr::null_mut()
}
