//! One device: its virtual memory, and the host memory that is pinned through it.
//!
//! Rule 2 (unused): a span given to an `unsafe` function here is the caller's, and no queued work uses it.

use super::{Guarded, Scope, failed};
use crate::error::Error;
use crate::os::Span;
use core::ffi::c_int;
use cudarc::driver::{CudaContext, sys};
use std::sync::Arc;

/// A device's primary context.
pub(crate) struct Context(pub(crate) Guarded<Arc<CudaContext>>);

/// Physical memory of one granule.
pub(crate) struct Granule(sys::CUmemGenericAllocationHandle);

impl Context {
    pub(crate) fn open(ordinal: usize) -> Result<Self, Error> {
        let _scope = Scope::new()?;
        let context = CudaContext::new(ordinal.min(c_int::MAX as usize));
        context.map(|context| Self(Guarded::new(context))).map_err(failed(&format!("open device {ordinal}")))
    }

    pub(crate) fn enter(&self) -> Result<Scope, Error> {
        Scope::of(&self.0)
    }

    /// Waits for the work that the default stream has now.
    pub(crate) fn wait_for_default_stream(&self, _: &Scope) {
        // SAFETY: rule 1 (in scope). A context that has failed runs nothing more.
        unsafe { sys::cuStreamSynchronize(core::ptr::null_mut()) };
    }

    fn location(&self) -> sys::CUmemLocation {
        let device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        // SAFETY: it is these two fields in every version of CUDA, though the second has changed its name.
        unsafe { core::mem::transmute::<[c_int; 2], sys::CUmemLocation>([device as c_int, self.0.cu_device()]) }
    }

    fn properties(&self) -> sys::CUmemAllocationProp {
        // SAFETY: zero is a valid value of each field.
        let none: sys::CUmemAllocationProp = unsafe { core::mem::zeroed() };
        let type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        sys::CUmemAllocationProp { type_, location: self.location(), ..none }
    }

    /// The length of a granule, and of all the device's memory.
    pub(crate) fn geometry(&self, _: &Scope) -> Result<(usize, usize), Error> {
        let (mut granule, kind) = (0, sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
        // SAFETY: rule 1 (in scope), and both pointers are valid.
        let asked = unsafe { sys::cuMemGetAllocationGranularity(&mut granule, &self.properties(), kind) };
        asked.result().map_err(failed("manage virtual memory on this device"))?;
        Ok((granule, self.0.total_mem().map_err(failed("tell the size of the device's memory"))?))
    }

    pub(crate) fn reserve(&self, _: &Scope, len: usize, align: usize) -> Result<Span, Error> {
        let mut start = 0;
        // SAFETY: rule 1 (in scope), and `start` is valid for writing.
        unsafe { sys::cuMemAddressReserve(&mut start, len, align, 0, 0) }
            .result()
            .map_err(failed("reserve addresses"))?;
        Ok(Span::at(start as usize, len))
    }

    /// # Safety
    /// Rule 2 (unused). The span came from [`Self::reserve`].
    pub(crate) unsafe fn unreserve(&self, _: &Scope, span: Span) {
        // SAFETY: rule 1 (in scope), and the caller's promise.
        unsafe { sys::cuMemAddressFree(span.start as u64, span.len()) };
    }

    pub(crate) fn create(&self, _: &Scope, len: usize) -> Result<Granule, Error> {
        let mut handle = 0;
        // SAFETY: rule 1 (in scope), and both pointers are valid.
        unsafe { sys::cuMemCreate(&mut handle, len, &self.properties(), 0) }.result().map_err(failed("allocate"))?;
        Ok(Granule(handle))
    }

    /// The memory goes once it is mapped nowhere.
    pub(crate) fn destroy(&self, _: &Scope, granule: Granule) {
        // SAFETY: rule 1 (in scope), and the handle is given up.
        unsafe { sys::cuMemRelease(granule.0) };
    }

    /// # Safety
    /// Rule 2 (unused).
    pub(crate) unsafe fn map(&self, _: &Scope, span: Span, granule: &Granule) -> Result<(), Error> {
        // SAFETY: rule 1 (in scope), and the caller's promise.
        unsafe { sys::cuMemMap(span.start as u64, span.len(), 0, granule.0, 0) }.result().map_err(failed("map memory"))
    }

    /// # Safety
    /// Rule 2 (unused).
    pub(crate) unsafe fn unmap(&self, _: &Scope, span: Span) -> bool {
        // SAFETY: rule 1 (in scope), and the caller's promise.
        unsafe { sys::cuMemUnmap(span.start as u64, span.len()) }.result().is_ok()
    }

    /// Lets this device read and write a span that is mapped.
    pub(crate) fn allow_access(&self, _: &Scope, span: Span) -> Result<(), Error> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: self.location(), flags };
        // SAFETY: rule 1 (in scope). Allowing access breaks no one's use of the span.
        unsafe { sys::cuMemSetAccess(span.start as u64, span.len(), &access, 1) }.result().map_err(failed("map memory"))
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
