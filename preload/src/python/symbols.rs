//! Looking up the interpreter's symbols.

use crate::objects;
use core::ffi::CStr;

/// The definition of `name` that the process uses. For the constructor.
///
/// # Safety
/// `T` is as wide as a pointer, and is the type of the address of `name`.
pub(super) unsafe fn symbol<T>(name: &CStr) -> Option<T> {
    // SAFETY: the loader is still running the first files' constructors.
    let address = unsafe { objects::all() }.find_map(|object| object.address_of(name))?;
    // SAFETY: the caller's promise.
    Some(unsafe { core::mem::transmute_copy(&address) })
}
