//! One device's context, and the host memory that is pinned through it.
//!
//! Rule 2 (unused): a span given to an `unsafe` function here is the caller's, and no queued work uses it.

use super::{Guarded, Scope, failed};
use crate::error::Error;
use crate::os::Span;
use core::ffi::c_int;
use cudarc::driver::{CudaContext, result::device, sys};
use std::sync::Arc;

/// A device's primary context.
pub(crate) struct Context(pub(crate) Guarded<Arc<CudaContext>>);

fn is_in_use(_: &Scope, ordinal: i32) -> bool {
    let (mut flags, mut is_active) = (0, 0);
    // SAFETY: rule 1 (in scope), and both pointers are valid.
    let ask = |device| unsafe { sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active) }.result();
    device::get(ordinal).and_then(ask).is_ok() && is_active != 0
}

impl Context {
    pub(crate) fn open(ordinal: usize) -> Result<Self, Error> {
        let _scope = Scope::new()?;
        let context = CudaContext::new(ordinal.min(c_int::MAX as usize));
        context.map(|context| Self(Guarded::new(context))).map_err(failed(&format!("open device {ordinal}")))
    }

    pub(crate) fn enter(&self) -> Result<Scope, Error> {
        Scope::of(&self.0)
    }

    /// The contexts of the devices that any library in this process uses.
    pub(crate) fn all_in_use() -> Result<Vec<Self>, Error> {
        let scope = Scope::new()?;
        let ordinals = 0..device::get_count().map_err(failed("count devices"))?;
        ordinals.filter(|&ordinal| is_in_use(&scope, ordinal)).map(|ordinal| Self::open(ordinal as usize)).collect()
    }

    pub(crate) fn total_memory(&self, _: &Scope) -> Result<usize, Error> {
        self.0.total_mem().map_err(failed("tell the size of the device's memory"))
    }

    pub(crate) fn free_memory(&self, _: &Scope) -> Result<usize, Error> {
        self.0.mem_get_info().map(|(free, _)| free).map_err(failed("tell how much memory is free"))
    }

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
