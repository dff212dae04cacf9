//! Host memory that is pinned through a context.
//!
//! Rule 2 (unused): a span given to an `unsafe` function here is the caller's, and no queued work uses it.

use super::{Context, Scope, failed};
use crate::error::Error;
use crate::os::Span;
use cudarc::driver::sys;

impl Context {
    /// Pins host pages, for every context.
    ///
    /// # Safety
    /// No part of the span is pinned, and it stays mapped until [`Self::unpin`].
    pub(crate) unsafe fn pin(&self, _: &Scope, span: Span) -> Result<(), Error> {
        // SAFETY: rule 1 (in scope), and the caller's promise.
        let pinned = unsafe { sys::cuMemHostRegister_v2(span.as_ptr(), span.len(), sys::CU_MEMHOSTREGISTER_PORTABLE) };
        pinned.result().map_err(failed("pin memory"))
    }

    /// # Safety
    /// Rule 2 (unused). The span is one that was pinned, whole.
    pub(crate) unsafe fn unpin(&self, _: &Scope, span: Span) -> bool {
        // SAFETY: rule 1 (in scope), and the caller's promise.
        unsafe { sys::cuMemHostUnregister(span.as_ptr()) }.result().is_ok()
    }
}
