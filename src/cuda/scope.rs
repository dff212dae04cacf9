//! Calling the driver without changing the calling thread's context or capture mode.

use super::driver::{Permit, failed};
use crate::error::Error;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use cudarc::driver::{CudaContext, result::ctx, sys};

/// Afterwards the thread's current context is as it was, whatever cudarc has bound meanwhile. Calls inside it do not
/// break a graph capture on another stream.
pub struct Scope {
    pub(super) permit: Permit,
    context: sys::CUcontext,
    capture_mode: sys::CUstreamCaptureMode,
}

fn current() -> sys::CUcontext {
    ctx::get_current().ok().flatten().unwrap_or(core::ptr::null_mut())
}

impl Scope {
    /// Fails without a driver, in a child that was forked after it was loaded, and at exit.
    pub fn new() -> Result<Self, Error> {
        let permit = Permit::new()?;
        let mut capture_mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: rule 1 (in scope), and `capture_mode` is valid for writing.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut capture_mode) };
        Ok(Self { permit, context: current(), capture_mode })
    }

    /// With `context` current.
    pub(crate) fn of(context: &CudaContext) -> Result<Self, Error> {
        let scope = Self::new()?;
        if scope.context != context.cu_ctx() {
            // SAFETY: rule 1 (in scope), and the context is alive.
            unsafe { ctx::set_current(context.cu_ctx()) }.map_err(failed("use its context"))?;
        }
        Ok(scope)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        if current() != self.context {
            // SAFETY: rule 1 (in scope). It is the caller's context, or none.
            let _ = unsafe { ctx::set_current(self.context) };
        }
        // SAFETY: rule 1 (in scope), and `capture_mode` is valid for writing.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.capture_mode) };
    }
}

/// A value of cudarc's whose destructor calls the driver. It is dropped in a [`Scope`], or not at all.
pub(crate) struct Guarded<T>(ManuallyDrop<T>);

impl<T> Guarded<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T> Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Guarded<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        if let Ok(_scope) = Scope::new() {
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}
