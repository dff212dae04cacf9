//! The two kinds of buffer that a pool can give.

use crate::error::Error;
use crate::pool::block::Block;
use crate::pool::buffer::Buffer;

/// The kind of memory in a [`Pool`](crate::Pool): [`Host`], or `Device` with the feature `cuda`. It cannot be
/// implemented outside this crate.
pub trait Memory: Clone + Send + Sync + 'static + Sealed<<Self as Memory>::Buffer> {
    /// What such a pool hands out.
    type Buffer: Send + 'static;
}

/// Generic code outside can see these names, so they are ones that no other trait has.
#[doc(hidden)]
pub trait Sealed<B> {
    /// Whether a buffer may be taken now.
    #[inline(always)]
    fn __check(&self) -> Result<(), Error> {
        Ok(())
    }

    fn __wrap(&self, block: Block, len: usize) -> Result<B, Error>;

    /// Clears a buffer that has just been taken, unless its pool has.
    fn __zero(buffer: &mut B) -> Result<(), Error>;
}

/// Memory that the processor can reach: private, shared or pinned.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Host;

impl Memory for Host {
    type Buffer = Buffer;
}

impl Sealed<Buffer> for Host {
    #[inline(always)]
    fn __wrap(&self, block: Block, len: usize) -> Result<Buffer, Error> {
        Ok(Buffer::new(block, len))
    }

    fn __zero(buffer: &mut Buffer) -> Result<(), Error> {
        if !buffer.is_from_zeroing_pool() {
            buffer.fill(0);
        }
        Ok(())
    }
}
