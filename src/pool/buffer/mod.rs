//! Buffers that the processor can reach.

mod append;
#[cfg(feature = "cuda")]
mod copies;
mod frozen;
mod frozen_traits;
mod interop;
mod rows;

pub use frozen::Frozen;
pub use rows::Row;

use super::block::Block;
use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::panic::{RefUnwindSafe, UnwindSafe};

/// Bytes from a host, shared or pinned [`Pool`](crate::Pool). They go back to it when this is dropped, on any thread,
/// and may outlive every handle to it.
///
/// It is a `[u8]` that starts at a multiple of 64, or of 4096 if it was taken with at least that length. A new buffer
/// holds zeros. If its pool was built without [zeroing](crate::Builder::zeroing), it holds whatever earlier buffers left
/// there, but never uninitialised memory.
pub struct Buffer {
    /// Taken only when the buffer ends.
    block: ManuallyDrop<Block>,
    len: usize,
    /// In a zeroing pool, the bytes that lie beyond both this offset and the length are known to be zeros.
    zeros_from: usize,
    #[cfg(feature = "cuda")]
    copies: copies::Copies,
}

impl Buffer {
    #[inline(always)]
    pub(super) fn new(block: Block, len: usize) -> Self {
        debug_assert!(len <= block.span().len());
        Self {
            block: ManuallyDrop::new(block),
            len,
            zeros_from: usize::MAX,
            #[cfg(feature = "cuda")]
            copies: Default::default(),
        }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Cuts it to at most `len` bytes, and gives the pages beyond them back to the pool.
    pub fn truncate(&mut self, len: usize) {
        self.wait_for_copies();
        self.cut_to(self.len.min(len));
        self.block.shorten(self.len);
    }

    /// Lowers the length. The bytes that it leaves behind may have been written.
    fn cut_to(&mut self, len: usize) {
        (self.zeros_from, self.len) = (self.zeros_from.max(self.len), len);
    }

    pub(super) fn is_from_zeroing_pool(&self) -> bool {
        self.block.is_zeroing()
    }

    #[cfg(native)]
    pub(super) fn into_block(mut self) -> Block {
        self.wait_for_copies();
        // SAFETY: the buffer is never dropped, and after its copies it owns nothing else.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).block) }
    }

    /// Waits for the CUDA copies that use it.
    #[inline(always)]
    fn wait_for_copies(&mut self) {
        #[cfg(feature = "cuda")]
        self.copies.wait_for_all();
    }

    #[inline(always)]
    fn bytes(&self) -> *mut [u8] {
        core::ptr::slice_from_raw_parts_mut(self.block.span().as_ptr(), self.len)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        #[cfg(feature = "cuda")]
        self.copies.wait_for_writes();
        // SAFETY: rule 1 (one holder), and no copy is writing to it.
        unsafe { &*self.bytes() }
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.wait_for_copies();
        // SAFETY: rule 1 (one holder), and no copy is using it.
        unsafe { &mut *self.bytes() }
    }
}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the buffer ends here.
        let _block = unsafe { ManuallyDrop::take(&mut self.block) };
        #[cfg(feature = "cuda")]
        if let Some(copies) = self.copies.take() {
            copies.outlast(_block);
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).finish_non_exhaustive()
    }
}

impl UnwindSafe for Buffer {}
impl RefUnwindSafe for Buffer {}
