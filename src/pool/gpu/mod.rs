//! Device pools as their users hold them: a stream, and buffers in that stream's order.

mod buffer;

pub use buffer::DeviceBuffer;

use super::block::Block;
use super::engine::Unfinished;
use super::handle::{Memory, Pool, Sealed};
use super::source::Fences;
use crate::cuda::{Fence, Guarded, Scope, Stream, failed, stream_id};
use crate::error::Error;
use crate::os::Span;
use core::fmt;
use core::mem::ManuallyDrop;
use cudarc::driver::{CudaSlice, CudaStream};
use std::sync::Arc;

/// `CU_STREAM_PER_THREAD`, which is another stream on each thread.
pub const PER_THREAD: usize = 2;

/// A CUDA device's memory, as seen from one stream. Needs the feature `cuda`.
#[derive(Clone)]
pub struct Device(Arc<StreamState>);

struct StreamState {
    stream: Guarded<Arc<CudaStream>>,
    stream_id: u64,
    fences: Arc<Fences>,
    is_zeroing: bool,
    /// cudarc orders the uses of a slice only if the slice's own `CudaContext` has made a stream. The user's streams
    /// may come from another `CudaContext` for the same device.
    _extra_stream: Option<Guarded<Arc<CudaStream>>>,
}

impl Device {
    pub(super) fn new(fences: Arc<Fences>, is_zeroing: bool) -> Result<Self, Error> {
        let (scope, context) = (fences.context.enter()?, &fences.context.0);
        let extra_stream = context.default_stream().fork().map_err(failed("make a stream"))?;
        Self::on(&scope, fences.clone(), is_zeroing, context.default_stream(), Some(Guarded::new(extra_stream)))
    }

    fn on(
        scope: &Scope,
        fences: Arc<Fences>,
        is_zeroing: bool,
        stream: Arc<CudaStream>,
        extra_stream: Option<Guarded<Arc<CudaStream>>>,
    ) -> Result<Self, Error> {
        let stream = Guarded::new(stream);
        Ok(Self(Arc::new(StreamState {
            stream_id: stream_id(scope, Stream::of(&stream))?,
            stream,
            fences,
            is_zeroing,
            _extra_stream: extra_stream,
        })))
    }
}

impl StreamState {
    fn enter(&self) -> Result<Scope, Error> {
        self.fences.context.enter()
    }

    fn stream(&self) -> Stream<'_> {
        Stream::of(&self.stream)
    }

    /// Frees `block` in the stream's order, after the uses that `slice` has tracked.
    fn free(self: &Arc<Self>, scope: &Scope, block: Block, mut slice: Option<TrackedUses>) {
        let span = block.span();
        if !self.fence(scope, span, &mut slice) {
            block.drop_after(Box::new(DroppedInCapture { state: self.clone(), span, slice }));
        }
    }

    /// False while a graph is being captured that a wait or an event on the stream would join or spoil.
    fn fence(&self, scope: &Scope, span: Span, slice: &mut Option<TrackedUses>) -> bool {
        if Fence::is_capturing(scope, self.stream()) {
            return false;
        }
        // This makes the stream wait for the others.
        slice.take().map(|slice| ManuallyDrop::into_inner(slice).leak());
        if self.fences.set(scope, span, self.stream(), self.stream_id).is_err() {
            let _ = self.stream.synchronize();
        }
        true
    }
}

/// cudarc's view of a block. Dropping it would free the addresses.
type TrackedUses = ManuallyDrop<CudaSlice<u8>>;

struct DroppedInCapture {
    state: Arc<StreamState>,
    span: Span,
    slice: Option<TrackedUses>,
}

impl Unfinished for DroppedInCapture {
    fn has_finished(&mut self) -> bool {
        let Self { state, span, slice } = self;
        let Ok(scope) = state.enter() else { return false };
        // This is not the stream's own thread, so a new capture may begin at any moment.
        let is_fenced = state.fence(&scope, *span, slice) && !Fence::is_capturing(&scope, state.stream());
        if !is_fenced {
            state.fences.remove(*span, |_, _| {});
        }
        is_fenced
    }
}

impl Memory for Device {
    type Buffer = DeviceBuffer;
}

impl Sealed<DeviceBuffer> for Device {
    fn __check(&self) -> Result<(), Error> {
        if Fence::is_capturing(&self.0.enter()?, self.0.stream()) {
            return Err(Error::invalid("a graph would outlive the buffer: take buffers before the capture begins"));
        }
        Ok(())
    }

    fn __wrap(&self, block: Block, len: usize) -> Result<DeviceBuffer, Error> {
        let (state, scope) = (&self.0, self.0.enter()?);
        state.fences.hand_to(&scope, block.span(), state.stream(), state.stream_id);
        let (span, buffer) = (Span::at(block.span().start, len), DeviceBuffer::new(state.clone(), block, len));
        if state.is_zeroing {
            // The driver does not promise that new memory is zero, so that is cleared too.
            // SAFETY: rule 1 (one holder), and the stream comes after all earlier uses.
            unsafe { state.stream().clear(&scope, span) }?;
        }
        Ok(buffer)
    }

    fn __zero(buffer: &mut DeviceBuffer) -> Result<(), Error> {
        buffer.zero_unless_zeroed()
    }
}

impl Pool<Device> {
    /// The same pool, for buffers that are taken and dropped in the order of `stream`.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a stream of another device or context, and for the
    /// per-thread stream.
    pub fn on(&self, stream: &Arc<CudaStream>) -> Result<Self, Error> {
        let state = &self.memory.0;
        let (own, other) = (&**state.fences.context.0, &**stream.context());
        if own != other {
            let (own, other) = (own.ordinal(), other.ordinal());
            let message = format_args!("the pool needs the primary context of device {own}, not one of device {other}");
            return Err(Error::invalid(message));
        }
        if stream.cu_stream().addr() == PER_THREAD {
            return Err(Error::invalid("the per-thread stream cannot order a buffer, which any thread may drop"));
        }
        let extra_stream = state._extra_stream.as_ref().map(|extra_stream| Guarded::new(Arc::clone(extra_stream)));
        let memory = Device::on(&state.enter()?, state.fences.clone(), state.is_zeroing, stream.clone(), extra_stream)?;
        Ok(Self { handle: self.handle.clone(), memory })
    }

    /// The stream of its buffers. Its `context()` makes other streams and loads modules.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.memory.0.stream
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("ordinal", &self.0.stream.context().ordinal()).finish_non_exhaustive()
    }
}
