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
use cudarc::driver::CudaStream;
use std::sync::Arc;

/// `CU_STREAM_PER_THREAD`, which is another stream on each thread.
pub(super) const PER_THREAD: usize = 2;

/// A CUDA device's memory, as seen from one stream. Needs the feature `cuda`.
#[derive(Clone)]
pub struct Device(Arc<Lane>);

struct Lane {
    stream: Guarded<Arc<CudaStream>>,
    stream_id: u64,
    fences: Arc<Fences>,
    /// cudarc orders the uses of a slice only if the slice's own `CudaContext` has made a stream. The user's streams
    /// may come from another `CudaContext` for the same device.
    _witness: Option<Guarded<Arc<CudaStream>>>,
}

impl Device {
    pub(super) fn new(fences: Arc<Fences>) -> Result<Self, Error> {
        let (scope, context) = (fences.context.enter()?, &fences.context.0);
        let witness = context.default_stream().fork().map_err(failed("make a stream"))?;
        Self::on(&scope, fences.clone(), context.default_stream(), Some(Guarded::new(witness)))
    }

    pub(super) fn fences(&self) -> &Fences {
        &self.0.fences
    }

    fn on(
        scope: &Scope,
        fences: Arc<Fences>,
        stream: Arc<CudaStream>,
        witness: Option<Guarded<Arc<CudaStream>>>,
    ) -> Result<Self, Error> {
        let stream = Guarded::new(stream);
        Ok(Self(Arc::new(Lane {
            stream_id: stream_id(scope, Stream::of(&stream))?,
            stream,
            fences,
            _witness: witness,
        })))
    }
}

impl Lane {
    fn enter(&self) -> Result<Scope, Error> {
        self.fences.context.enter()
    }

    fn stream(&self) -> Stream<'_> {
        Stream::of(&self.stream)
    }

    /// Frees `block` in the stream's order.
    fn retire(self: &Arc<Self>, scope: &Scope, block: Block) {
        if !self.fence(scope, block.span()) {
            let span = block.span();
            block.drop_after(Box::new(Captured { lane: self.clone(), span }));
        }
    }

    /// False while the stream is being captured: an event there would be a part of the graph.
    fn fence(&self, scope: &Scope, span: Span) -> bool {
        if Fence::is_capturing(scope, self.stream()) {
            return false;
        }
        if self.fences.set(scope, span, self.stream(), self.stream_id).is_err() {
            let _ = self.stream.synchronize();
        }
        true
    }
}

/// A block that was dropped during a graph capture.
struct Captured {
    lane: Arc<Lane>,
    span: Span,
}

impl Unfinished for Captured {
    fn has_finished(&mut self) -> bool {
        let Ok(scope) = self.lane.enter() else { return false };
        // This is not the stream's own thread, so a new capture may begin at any moment.
        let is_sound = self.lane.fence(&scope, self.span) && !Fence::is_capturing(&scope, self.lane.stream());
        if !is_sound {
            self.lane.fences.lift(self.span, |_, _| {});
        }
        is_sound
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
        let (lane, scope) = (&self.0, self.0.enter()?);
        lane.fences.hand_to(&scope, block.span(), lane.stream(), lane.stream_id);
        Ok(DeviceBuffer::new(lane.clone(), block, len))
    }

    fn __zero(buffer: &mut DeviceBuffer) -> Result<(), Error> {
        let _scope = buffer.enter()?;
        buffer.stream().clone().memset_zeros(buffer).map_err(failed("clear memory"))
    }
}

impl Pool<Device> {
    /// The same pool, for buffers that are taken and dropped in the order of `stream`.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a stream of another device or context, and for the
    /// per-thread stream.
    pub fn on(&self, stream: &Arc<CudaStream>) -> Result<Self, Error> {
        let lane = &self.memory.0;
        let (own, other) = (&**lane.fences.context.0, &**stream.context());
        if own != other {
            let (own, other) = (own.ordinal(), other.ordinal());
            let message = format_args!("the pool needs the primary context of device {own}, not one of device {other}");
            return Err(Error::invalid(message));
        }
        if stream.cu_stream().addr() == PER_THREAD {
            return Err(Error::invalid("the per-thread stream cannot order a buffer, which any thread may drop"));
        }
        let witness = lane._witness.as_ref().map(|witness| Guarded::new(Arc::clone(witness)));
        let memory = Device::on(&lane.enter()?, lane.fences.clone(), stream.clone(), witness)?;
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
