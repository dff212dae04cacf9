//! A point in a stream's work that others can wait for.

use super::{Guarded, Scope, failed};
use crate::error::Error;
use crate::os::Span;
use core::marker::PhantomData;
use cudarc::driver::result::{self, event, stream};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, sys};
use std::sync::Arc;

/// A stream that is alive: cudarc's, or another library's.
#[derive(Clone, Copy)]
pub struct Stream<'a>(pub(super) sys::CUstream, PhantomData<&'a CudaStream>);

impl<'a> Stream<'a> {
    /// That of the current context.
    pub(crate) const DEFAULT: Self = Self(core::ptr::null_mut(), PhantomData);

    pub(crate) fn of(stream: &'a CudaStream) -> Self {
        Self(stream.cu_stream(), PhantomData)
    }

    /// Another library's stream.
    ///
    /// # Safety
    /// `handle` stays that of a stream for `'a`.
    pub unsafe fn foreign(handle: usize) -> Self {
        Self(handle as sys::CUstream, PhantomData)
    }

    /// Queues the zeroing of device memory. The scope is that of the stream's context.
    ///
    /// # Safety
    /// The span is mapped, and is the caller's in this stream's order.
    pub(crate) unsafe fn clear(self, _: &Scope, span: Span) -> Result<(), Error> {
        if span.is_empty() {
            return Ok(());
        }
        // SAFETY: rule 1 (in scope), and the caller's promise.
        unsafe { result::memset_d8_async(span.start as u64, 0, span.len(), self.0) }.map_err(failed("clear memory"))
    }
}

/// Handles are used again after a stream is destroyed, and this number is not.
pub fn stream_id(scope: &Scope, stream: Stream<'_>) -> Result<u64, Error> {
    let mut id = 0;
    // SAFETY: rule 1 (in scope). The stream is alive, and `id` is valid for writing.
    unsafe { (scope.permit.0.stream_get_id)(stream.0, &mut id) }.result().map_err(failed("name a stream"))?;
    Ok(id)
}

/// An event. One that has never been recorded counts as passed.
pub struct Fence(pub(crate) Guarded<CudaEvent>);

impl Fence {
    pub(crate) fn new(_: &Scope, context: &Arc<CudaContext>) -> Result<Self, Error> {
        context.new_event(None).map(|event| Self(Guarded::new(event))).map_err(failed("make an event"))
    }

    /// Whether a fence on `stream` would become part of a graph, or spoil one.
    pub fn is_capturing(_: &Scope, stream: Stream<'_>) -> bool {
        // SAFETY: rule 1 (in scope), and the stream is alive.
        let status = unsafe { stream::is_capturing(stream.0) };
        match status {
            Ok(status) => status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
            // The default stream, while one that waits for it is being captured.
            Err(error) => error.0 == sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
        }
    }

    /// Moves it to the end of the work that `stream` has now. The scope is that of the stream's context.
    pub(crate) fn record(&self, _: &Scope, stream: Stream<'_>) -> Result<(), Error> {
        // SAFETY: rule 1 (in scope), and both are alive.
        unsafe { event::record(self.0.cu_event(), stream.0) }.map_err(failed("record an event"))
    }

    /// Makes later work on `stream` wait for it. The scope is that of the stream's context.
    pub(crate) fn make_wait(_: &Scope, stream: Stream<'_>, event: &CudaEvent) -> Result<(), Error> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: rule 1 (in scope), and both are alive.
        unsafe { stream::wait_event(stream.0, event.cu_event(), flags) }.map_err(failed("order two streams"))
    }

    /// A context that has failed runs nothing more, so its fences count as passed.
    pub fn is_passed(&self) -> bool {
        Scope::of(self.0.context()).is_ok_and(|_scope| {
            // SAFETY: rule 1 (in scope), and the event is alive.
            let answer = unsafe { event::query(self.0.cu_event()) };
            answer != Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_READY))
        })
    }

    pub(crate) fn wait(&self) {
        if let Ok(_scope) = Scope::of(self.0.context()) {
            // SAFETY: rule 1 (in scope), and the event is alive.
            let _ = unsafe { event::synchronize(self.0.cu_event()) };
        }
    }
}
