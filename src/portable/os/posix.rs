//! Pages and `fork` on any POSIX system.

use super::{FORKS, Span};
use crate::sync::{Relaxed, mutex, plain::AtomicBool};
use core::ffi::c_int;
use std::io;

pub(crate) fn page_size() -> usize {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// # Safety
/// With `MAP_FIXED`, the span is the caller's, and nobody needs its contents.
unsafe fn map_zeroed(span: Span, flags: c_int) -> io::Result<Span> {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: the caller's promise.
    match unsafe { libc::mmap(span.as_ptr(), span.len(), access, flags, -1, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        start => Ok(Span::at(start.expose_provenance(), span.len())),
    }
}

/// Addresses that take no memory yet.
pub(crate) fn reserve(len: usize) -> io::Result<Span> {
    // SAFETY: without `MAP_FIXED` nothing is replaced.
    unsafe { map_zeroed(Span::at(0, len), 0) }
}

/// Lets reserved pages be used. Here each comes when it is first touched.
pub(crate) fn commit(_: Span) -> io::Result<()> {
    Ok(())
}

/// Gives the pages back, by mapping new ones over them: no `madvise` does that at once on every system.
///
/// # Safety
/// The span is whole pages of a reservation, and nobody needs their contents.
pub(crate) unsafe fn decommit(span: Span) -> bool {
    // SAFETY: the caller's promise.
    unsafe { map_zeroed(span, libc::MAP_FIXED) }.is_ok()
}

/// # Safety
/// The span is a whole reservation, and is not used again.
pub(crate) unsafe fn unmap(span: Span) -> bool {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(span.as_ptr(), span.len()) == 0 }
}

/// Makes [`Generation`](super::Generation) count forks from now on.
pub(crate) fn watch_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
        mutex::stop_parking();
    }
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.load(Relaxed) {
        // Two threads may both come here, and counting a fork twice does no harm.
        // SAFETY: the handler is a safe function.
        if unsafe { libc::pthread_atfork(None, None, Some(in_child)) } != 0 {
            super::fatal(format_args!("no memory to register a fork handler"));
        }
        IS_WATCHING.store(true, Relaxed);
    }
}
