//! Growing a buffer, and appending to it.

use super::Buffer;
use crate::error::Error;
use crate::pool::block::Block;
use crate::pool::request::{LongerBlock, Request};
use core::time::Duration;
use std::io;

/// Keeps a buffer's length at 0 while its block changes, so that it is within the block even if this is never dropped.
struct Growing<'a> {
    block: &'a mut Block,
    len: &'a mut usize,
    old_len: usize,
}

impl Drop for Growing<'_> {
    fn drop(&mut self) {
        *self.len = self.old_len.min(self.block.span().len());
    }
}

impl Buffer {
    /// The length that it can reach without asking the pool for more.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.block.span().len()
    }

    /// Sets the length to 0, and keeps the capacity. Only what is appended from now on shows.
    ///
    /// ```
    /// use std::io::Write;
    /// let pool = millpond::Pool::builder().budget(64 << 20).host()?;
    /// let mut line = pool.take(4096)?;
    /// line.clear();
    /// write!(line, "{} rows", 12)?;
    /// assert_eq!(line.freeze(), "12 rows");
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn clear(&mut self) {
        self.wait_for_copies();
        self.cut_to(0);
    }

    /// Makes room for `additional` more bytes, and waits for as long as the budget has none.
    ///
    /// The budget is charged only the pages that are added, even if the bytes have to move, and buffers that wait to
    /// grow come before requests for new ones. So writers whose final sizes fit the budget together never deadlock.
    ///
    /// # Errors
    /// As for [`Pool::take`](crate::Pool::take), and [`OverBudget`](crate::ErrorKind::OverBudget) if the budget is held
    /// by buffers that all wait to grow. The buffer is then as it was.
    #[inline]
    pub fn reserve(&mut self, additional: usize) -> Result<(), Error> {
        self.reserve_by(additional, |request| request.wait(None))
    }

    /// [`Self::reserve`], but it fails with [`TimedOut`](crate::ErrorKind::TimedOut) after waiting for `timeout`.
    pub fn reserve_timeout(&mut self, additional: usize, timeout: Duration) -> Result<(), Error> {
        self.reserve_by(additional, |request| request.wait(Some(timeout)))
    }

    /// [`Self::reserve`], but it fails with [`Full`](crate::ErrorKind::Full) instead of waiting.
    pub fn try_reserve(&mut self, additional: usize) -> Result<(), Error> {
        self.reserve_by(additional, |request| request.now())
    }

    /// [`Self::reserve`] for any async runtime. Call it before appending in a task, since the other calls block the
    /// thread when there is no room. Dropping the future loses nothing. A move is made inside the poll.
    pub async fn reserve_async(&mut self, additional: usize) -> Result<(), Error> {
        let Some(len) = self.needed_capacity(additional) else { return Ok(()) };
        if self.grow_without_asking(len) {
            return Ok(());
        }
        self.zeros_from = {
            let (supplier, growing) = (self.block.supplier()?, self.begin_growing());
            let mut request = Request::lengthen(&supplier, growing.block, len, growing.old_len);
            core::future::poll_fn(|context| request.poll(context)).await?
        };
        Ok(())
    }

    /// Appends `bytes`. It waits and fails like [`Self::reserve`].
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.reserve(bytes.len())?;
        self.spare_capacity()[..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
        Ok(())
    }

    /// Changes the length, and keeps the contents. Added bytes are zeros, if a new buffer's are.
    ///
    /// It shrinks like [`Self::truncate`], and waits and fails like [`Self::reserve`]. After any form of `reserve` for
    /// the added bytes it does neither.
    pub fn resize(&mut self, len: usize) -> Result<(), Error> {
        match len.checked_sub(self.len) {
            Some(additional) => self.reserve(additional)?,
            None => self.truncate(len),
        }
        self.wait_for_copies();
        let stale = len.min(self.zeros_from).saturating_sub(self.len);
        if stale > 0 && self.block.is_zeroing() {
            self.spare_capacity()[..stale].fill(0);
        }
        self.len = len;
        Ok(())
    }

    /// The bytes between the length and the capacity.
    #[inline]
    pub(super) fn spare_capacity(&mut self) -> &mut [u8] {
        self.wait_for_copies();
        let start = self.block.span().as_ptr::<u8>().wrapping_add(self.len);
        // SAFETY: rule 1 (one holder), and no copy is using it.
        unsafe { core::slice::from_raw_parts_mut(start, self.capacity() - self.len) }
    }

    /// `None` if it has enough.
    #[inline]
    fn needed_capacity(&self, additional: usize) -> Option<usize> {
        Some(self.len.saturating_add(additional)).filter(|&len| len > self.capacity())
    }

    /// Whether a worker's block has grown to hold `len` bytes with no call to the pool's owner.
    #[cfg_attr(not(native), allow(unused_variables))]
    fn grow_without_asking(&mut self, len: usize) -> bool {
        #[cfg(native)]
        return self.block.grow_into_lent_spare(len);
        #[cfg(not(native))]
        false
    }

    fn begin_growing(&mut self) -> Growing<'_> {
        self.wait_for_copies();
        // The block may change although the request is given up.
        self.zeros_from = usize::MAX;
        Growing { block: &mut self.block, old_len: core::mem::take(&mut self.len), len: &mut self.len }
    }

    #[inline]
    fn reserve_by(&mut self, additional: usize, wait: impl Wait) -> Result<(), Error> {
        self.needed_capacity(additional).map_or(Ok(()), |len| self.grow(len, wait))
    }

    #[cold]
    fn grow(&mut self, len: usize, wait: impl Wait) -> Result<(), Error> {
        if self.grow_without_asking(len) {
            return Ok(());
        }
        self.zeros_from = {
            let (supplier, growing) = (self.block.supplier()?, self.begin_growing());
            wait(Request::lengthen(&supplier, growing.block, len, growing.old_len))?
        };
        Ok(())
    }
}

/// One of the ways of waiting for a longer block.
trait Wait: for<'a> FnOnce(Request<'a, LongerBlock<'a>>) -> Result<usize, Error> {}

impl<F: for<'a> FnOnce(Request<'a, LongerBlock<'a>>) -> Result<usize, Error>> Wait for F {}

/// Appends, like [`Buffer::extend_from_slice`]. A buffer from `take(len)` has `len` bytes already: [`Buffer::clear`] it
/// first, or take 0.
impl io::Write for Buffer {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        Ok(self.extend_from_slice(bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
