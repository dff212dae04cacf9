//! Pages on Windows.

use super::Span;
use core::ffi::c_void;
use std::io;
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc, VirtualFree,
};

/// The same on every processor that Windows runs on.
pub(crate) fn page_size() -> usize {
    4096
}

fn checked(start: *mut c_void) -> io::Result<usize> {
    if start.is_null() { Err(io::Error::last_os_error()) } else { Ok(start.expose_provenance()) }
}

/// Addresses that take no memory yet.
pub(crate) fn reserve(len: usize) -> io::Result<Span> {
    // SAFETY: the system chooses free addresses.
    checked(unsafe { VirtualAlloc(core::ptr::null(), len, MEM_RESERVE, PAGE_READWRITE) })
        .map(|start| Span::at(start, len))
}

/// Lets reserved pages be used.
pub(crate) fn commit(span: Span) -> io::Result<()> {
    // SAFETY: committing leaves the contents of committed pages alone.
    checked(unsafe { VirtualAlloc(span.as_ptr(), span.len(), MEM_COMMIT, PAGE_READWRITE) }).map(drop)
}

/// Gives the pages back.
///
/// # Safety
/// The span is whole pages of a reservation, at least one, and nobody uses them until they are committed again.
pub(crate) unsafe fn decommit(span: Span) -> bool {
    // SAFETY: the caller's promise.
    unsafe { VirtualFree(span.as_ptr(), span.len(), MEM_DECOMMIT) != 0 }
}

/// # Safety
/// The span is a whole reservation, and is not used again.
pub(crate) unsafe fn unmap(span: Span) -> bool {
    // SAFETY: the caller's promise.
    unsafe { VirtualFree(span.as_ptr(), 0, MEM_RELEASE) != 0 }
}

/// Windows has no `fork`.
pub(crate) fn watch_forks() {}
