//! Buffers on a device, for cudarc's copies and launches.
//!
//! A launch does not show its stream to its arguments, so the uses are ordered by a `CudaSlice` over the block. It is
//! made at the first use, and is leaked rather than dropped, which would free the addresses.

use super::{StreamState, TrackedUses};
use crate::cuda::{Fence, Stream, failed};
use crate::error::Error;
use crate::pool::block::Block;
use bytemuck::Pod;
use core::cell::{Cell, OnceCell};
use core::fmt;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use std::sync::Arc;

/// Items from a device [`Pool`](crate::Pool), which go wherever cudarc takes a `CudaSlice<T>` through its traits.
/// Needs the feature `cuda`.
///
/// It starts at a multiple of 256 bytes, and a new one holds [zeros](crate::Builder::zeroing). It may be used on any
/// stream of its device, and dropped at once on any thread: the memory is reused only after that work.
pub struct DeviceBuffer<T = u8> {
    bytes: Bytes,
    items: PhantomData<T>,
}

struct Bytes {
    state: Arc<StreamState>,
    /// Taken on drop.
    block: Option<Block>,
    len: usize,
    slice: OnceCell<TrackedUses>,
    /// The reads since the last write.
    reads: Cell<u8>,
}

impl Bytes {
    fn slice(&self) -> &CudaSlice<u8> {
        self.slice.get_or_init(|| {
            let _scope = self.state.enter();
            let start = self.block.as_ref().map_or(0, |block| block.span().start as CUdeviceptr);
            // SAFETY: rule 1 (one holder), and the slice is never dropped.
            let mut slice = ManuallyDrop::new(unsafe { self.state.stream.upgrade_device_ptr(start, self.len) });
            // Taking the buffer counts as a write on its own stream, which others wait for.
            drop(slice.device_ptr_mut(&self.state.stream));
            slice
        })
    }

    /// The slice remembers one read only, so its own stream waits for that one before another takes its place.
    fn before_read(&self) -> &CudaSlice<u8> {
        let slice = self.slice();
        if self.reads.replace((self.reads.get() + 1).min(2)) > 0
            && let SyncOnDrop::Record(target) = &mut slice.device_ptr(&self.state.stream).1
            && let Some((last_read, stream)) = target.take()
            && let Ok(scope) = self.state.enter()
        {
            let _ = Fence::make_wait(&scope, Stream::of(stream), last_read);
        }
        slice
    }

    fn before_write(&mut self) -> &mut CudaSlice<u8> {
        self.slice();
        let slice = self.slice.get_mut().expect("the slice has been made");
        if self.reads.take() > 1 {
            // Passes on the reads that its own stream has waited for.
            drop(slice.device_ptr_mut(&self.state.stream));
        }
        slice
    }
}

/// cudarc neither orders nor records a use on a stream whose context tracks no events. Such a use is waited for.
fn tracked<'a>(own: &CudaStream, stream: &'a CudaStream, guard: SyncOnDrop<'a>) -> SyncOnDrop<'a> {
    let is_tracked = |stream: &CudaStream| stream.context().is_managing_stream_synchronization();
    if own == stream || (is_tracked(own) && is_tracked(stream)) {
        return guard;
    }
    if !is_tracked(own) {
        stream.context().record_err(own.record_event(None).and_then(|event| stream.wait(&event)));
    }
    SyncOnDrop::sync_stream(stream)
}

impl Drop for Bytes {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        let Ok(scope) = self.state.enter() else { return core::mem::forget(block) };
        self.state.free(&scope, block, self.slice.take());
    }
}

impl DeviceBuffer {
    pub(super) fn new(state: Arc<StreamState>, block: Block, len: usize) -> Self {
        let bytes = Bytes { state, block: Some(block), len, slice: OnceCell::new(), reads: Cell::new(0) };
        Self { bytes, items: PhantomData }
    }

    /// For a buffer that cudarc has not used.
    #[cfg(native)]
    pub(in crate::pool) fn into_block(mut self) -> Block {
        self.bytes.block.take().expect("the buffer has its block")
    }

    /// For a buffer that has just been taken.
    pub(super) fn zero_unless_zeroed(&mut self) -> Result<(), Error> {
        if self.bytes.state.is_zeroing {
            return Ok(());
        }
        let _scope = self.bytes.state.enter()?;
        self.stream().clone().memset_zeros(self).map_err(failed("clear memory"))
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// The number of items.
    pub fn len(&self) -> usize {
        self.bytes.len / size_of::<T>()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.bytes.len == 0
    }

    /// The stream in whose order it was taken, and will be dropped.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.bytes.state.stream
    }

    /// The same bytes as items of another type.
    ///
    /// # Panics
    /// If the bytes are not a whole number of `U`.
    pub fn cast<U: Pod>(self) -> DeviceBuffer<U> {
        let (len, name) = (self.bytes.len, core::any::type_name::<U>());
        let is_suitable = len.checked_rem(size_of::<U>()) == Some(0) && align_of::<U>() <= 256;
        assert!(is_suitable, "{len} bytes are not a whole number of {name}");
        DeviceBuffer { bytes: self.bytes, items: PhantomData }
    }

    /// A cudarc view of it, to slice or to pass to code that takes one. cudarc orders the uses of a view by itself.
    pub fn view_mut(&mut self) -> CudaViewMut<'_, T> {
        let len = self.len();
        // SAFETY: any bytes are valid as `T`.
        unsafe { self.bytes.before_write().transmute_mut(len) }.expect("the items fit")
    }
}

impl<T: Pod> DeviceSlice<T> for DeviceBuffer<T> {
    fn len(&self) -> usize {
        self.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream()
    }
}

impl<T: Pod> DevicePtr<T> for DeviceBuffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let (start, guard) = self.bytes.before_read().device_ptr(stream);
        (start, tracked(self.stream(), stream, guard))
    }
}

impl<T: Pod> DevicePtrMut<T> for DeviceBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let own = self.stream().clone();
        let (start, guard) = self.bytes.before_write().device_ptr_mut(stream);
        (start, tracked(&own, stream, guard))
    }
}

// SAFETY: the argument is that of a `CudaSlice`, which lives as long as the buffer.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b DeviceBuffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b DeviceBuffer<T>) -> &mut Self {
        self.arg(buffer.bytes.before_read())
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut DeviceBuffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b mut DeviceBuffer<T>) -> &mut Self {
        self.arg(buffer.bytes.before_write())
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer").field("bytes", &self.bytes.len).finish_non_exhaustive()
    }
}
