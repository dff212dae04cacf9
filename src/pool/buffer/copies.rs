//! Host buffers in cudarc's copies, which go on after the call has returned.
//!
//! A buffer keeps a fence for each stream that has copied to or from it. The processor waits for them before it reads
//! what a copy writes or writes what a copy reads, and the pool before it reuses the block.
//!
//! Only these copies are given the pinned address of a buffer. A plain slice has an address that the driver takes for
//! pageable memory, so cudarc's copy has finished with it when the borrow ends.

use super::{Buffer, Frozen};
use crate::cuda::{Fence, Guarded, Scope, Stream, stream_id, wait_for_all_work};
use crate::error::Error;
use crate::pool::block::Block;
use crate::pool::engine::Unfinished;
use crate::sync::{Mutex, plain::Published};
use bytemuck::Pod;
use core::ops::Range;
use core::ptr::null_mut;
use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};
use std::sync::Arc;

/// Null until the first copy, and else from `Box::into_raw`. The buffer takes it before it ends.
#[derive(Default)]
pub(super) struct Copies(Published<Streams>);

/// None leaves the list while the buffer is borrowed.
pub(super) struct Streams(Mutex<Vec<Arc<Use>>>);

struct Use {
    stream_id: u64,
    fence: Fence,
    /// The default stream, whose fence we record ourselves: cudarc does so only in a context with other streams.
    default_stream: Option<Guarded<Arc<CudaStream>>>,
    is_writing: Mutex<bool>,
}

impl Use {
    /// A fence after the copies that the stream has been given.
    fn fence(&self) -> &Fence {
        if let Some(stream) = &self.default_stream
            && let Ok(scope) = Scope::of(stream.context())
            && (Fence::is_capturing(&scope, Stream::DEFAULT) || self.fence.record(&scope, Stream::DEFAULT).is_err())
        {
            wait_for_all_work(&scope, stream.context());
        }
        &self.fence
    }
}

impl Copies {
    #[inline(always)]
    fn get(&self) -> Option<&Streams> {
        // SAFETY: it is freed only through `&mut self`.
        unsafe { self.0.get().as_ref() }
    }

    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<Box<Streams>> {
        let streams = Some(self.0.get()).filter(|streams| !streams.is_null())?;
        self.0.set(null_mut());
        // SAFETY: it came from a box, and has just been forgotten.
        Some(unsafe { Box::from_raw(streams) })
    }

    fn get_or_add(&self) -> &Streams {
        self.get().unwrap_or_else(|| {
            let own = Box::into_raw(Box::new(Streams(Mutex::new(Vec::new()))));
            if !self.0.replace(null_mut(), own) {
                // SAFETY: another thread was first, so nobody has seen ours.
                drop(unsafe { Box::from_raw(own) });
            }
            self.get_or_add()
        })
    }

    #[inline(always)]
    pub(super) fn wait_for_writes(&self) {
        if let Some(streams) = self.get() {
            streams.wait_for_writes();
        }
    }

    #[inline(always)]
    pub(super) fn wait_for_all(&mut self) {
        if let Some(streams) = self.take() {
            streams.wait_for_all();
        }
    }

    /// Orders a copy on `stream` after those that it conflicts with. The guard marks its end.
    fn begin<'a>(&'a self, stream: &'a CudaStream, is_writing: bool) -> SyncOnDrop<'a> {
        let streams = self.get_or_add();
        streams.begin(stream, is_writing).unwrap_or_else(|_| {
            streams.wait_for_all();
            SyncOnDrop::sync_stream(stream)
        })
    }
}

impl Streams {
    #[cold]
    fn wait_for_writes(&self) {
        let uses = self.0.lock().clone();
        for each in uses {
            // No write begins while the buffer is borrowed for reading.
            let mut is_writing = each.is_writing.lock();
            if *is_writing {
                each.fence().wait();
                *is_writing = false;
            }
        }
    }

    #[cold]
    fn wait_for_all(&self) {
        self.0.lock().iter().for_each(|each| each.fence().wait());
    }

    #[cold]
    #[inline(never)]
    pub(super) fn outlast(mut self: Box<Self>, block: Block) {
        self.0.lock().iter().for_each(|each| _ = each.fence());
        if block.is_leased() {
            self.wait_for_all();
        } else if !self.has_finished() {
            block.drop_after(self);
        }
    }

    fn begin<'a>(&'a self, stream: &'a CudaStream, is_writing: bool) -> Result<SyncOnDrop<'a>, Error> {
        let scope = Scope::of(stream.context())?;
        if Fence::is_capturing(&scope, Stream::of(stream)) {
            // The copy runs when the graph does. A fence would be part of the graph, and asking about it would spoil that.
            self.wait_for_all();
            return Ok(SyncOnDrop::Sync(None));
        }
        let id = stream_id(&scope, Stream::of(stream))?;
        let mut uses = self.0.lock();
        for other in uses.iter().filter(|other| other.stream_id != id && (is_writing || *other.is_writing.lock())) {
            Fence::make_wait(&scope, Stream::of(stream), &other.fence().0)?;
        }
        let is_default = stream.cu_stream().is_null();
        if !is_default && !stream.context().is_managing_stream_synchronization() {
            return Ok(SyncOnDrop::sync_stream(stream));
        }
        let index = uses.iter().position(|each| each.stream_id == id).unwrap_or(uses.len());
        if index == uses.len() {
            let fence = Fence::new(&scope, stream.context())?;
            let default_stream = is_default.then(|| Guarded::new(stream.context().default_stream()));
            uses.push(Arc::new(Use { stream_id: id, fence, default_stream, is_writing: Mutex::new(false) }));
        }
        // SAFETY: it stays in the list while `self` is borrowed.
        let own: &'a Use = unsafe { &*Arc::as_ptr(&uses[index]) };
        *own.is_writing.lock() |= is_writing;
        Ok(SyncOnDrop::Record((!is_default).then_some((&own.fence.0, stream))))
    }
}

impl Unfinished for Streams {
    fn has_finished(&mut self) -> bool {
        self.0.lock().iter().all(|each| each.fence.is_passed())
    }
}

impl Buffer {
    /// For a buffer of a pinned pool, the address at which CUDA knows its bytes as pinned. Needs the feature `cuda`.
    ///
    /// It is for kernels and for other libraries' copies, which the pool cannot see. They have to finish before the
    /// buffer is used in any other way, or dropped. `as_ptr` gives another address of the same bytes, from which copies
    /// are as slow, and as safe, as from a `Vec`.
    pub fn pinned_ptr(&self) -> Option<*mut u8> {
        #[cfg(native)]
        return crate::pool::source::pinned_address(self.block.span().start)
            .map(core::ptr::with_exposed_provenance_mut);
        #[cfg(not(native))]
        None
    }

    /// The items in `range`, for a copy that `stream` is about to be given.
    fn for_copy<'a, T: Pod>(
        &'a self,
        range: Range<usize>,
        stream: &'a CudaStream,
        is_writing: bool,
    ) -> (*mut [T], SyncOnDrop<'a>) {
        let first = self.pinned_ptr().unwrap_or(self.bytes().cast()).wrapping_add(range.start).cast::<T>();
        assert!(first.is_aligned(), "the buffer is not aligned for {}", core::any::type_name::<T>());
        let items = core::ptr::slice_from_raw_parts_mut(first, count::<T>(range.len()));
        (items, self.copies.begin(stream, is_writing))
    }
}

fn count<T>(bytes: usize) -> usize {
    let name = core::any::type_name::<T>();
    assert!(bytes.checked_rem(size_of::<T>()) == Some(0), "{bytes} bytes are not a whole number of {name}");
    bytes / size_of::<T>()
}

/// The copy is tracked, and from a pinned pool it overlaps other work, which a slice's does not. It panics if the length does not suit `T`.
impl<T: Pod> HostSlice<T> for Buffer {
    fn len(&self) -> usize {
        count::<T>(self.len)
    }

    unsafe fn stream_synced_slice<'a>(&'a self, stream: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        let (items, guard) = self.for_copy(0..self.len, stream, false);
        // SAFETY: rule 1 (one holder), and the caller uses the items on `stream` only.
        (unsafe { &*items }, guard)
    }

    unsafe fn stream_synced_mut_slice<'a>(&'a mut self, stream: &'a CudaStream) -> (&'a mut [T], SyncOnDrop<'a>) {
        let (items, guard) = self.for_copy(0..self.len, stream, true);
        // SAFETY: rule 1 (one holder), and the caller uses the items on `stream` only.
        (unsafe { &mut *items }, guard)
    }
}

/// As for [`Buffer`], but a copy into it panics.
impl<T: Pod> HostSlice<T> for Frozen {
    fn len(&self) -> usize {
        count::<T>(self.range.len())
    }

    unsafe fn stream_synced_slice<'a>(&'a self, stream: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        let (items, guard) = self.whole.for_copy(self.range.clone(), stream, false);
        // SAFETY: rule 1 (one holder), and the caller uses the items on `stream` only.
        (unsafe { &*items }, guard)
    }

    unsafe fn stream_synced_mut_slice<'a>(&'a mut self, _: &'a CudaStream) -> (&'a mut [T], SyncOnDrop<'a>) {
        panic!("a frozen buffer cannot be written to");
    }
}
