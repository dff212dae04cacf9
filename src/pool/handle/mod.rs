//! The pool as its users hold it.

#[cfg(feature = "allocator-api2")]
mod allocator;
mod link;
mod memory;

pub(super) use link::{AfterFork, Handle, Link};
#[cfg(feature = "cuda")]
pub(super) use memory::Sealed;
pub use memory::{Host, Memory};

use super::block::{Block, Supplier};
use super::request::Request;
use crate::error::Error;
use crate::metrics::{Budget, PoolStats};
use core::fmt;
use core::panic::{RefUnwindSafe, UnwindSafe};
use core::time::Duration;
use std::sync::Arc;

/// A pool of buffers of any size, on host, shared, pinned or device memory, within a budget.
///
/// ```
/// let pool = millpond::Pool::builder().budget(512 << 20).host()?;
/// let mut batch = pool.take(3 << 20)?;
/// batch.fill(7);
/// std::thread::spawn(move || assert_eq!(batch[0], 7)).join().unwrap();
/// assert_eq!(pool.stats().memory.current.live, 0);
/// # Ok::<(), millpond::Error>(())
/// ```
///
/// Clones are the same pool. Idle memory goes back on [`Self::trim`], when the last clone and the last buffer are gone,
/// and when the pool is quiet, unless it is pinned.
///
/// A request succeeds when it fits the budget beside the pages that live buffers hold. Others wait, in order.
///
/// In a forked child a host pool is a new, empty one, and a shared pool is the same one. Inherited buffers stay the
/// parent's: dropping them does nothing, and the child must not touch pinned ones or write to shared ones.
#[derive(Clone)]
pub struct Pool<M: Memory = Host> {
    pub(super) handle: Arc<Handle>,
    pub(super) memory: M,
}

impl<M: Memory> Pool<M> {
    #[inline(always)]
    fn take_by(&self, len: usize, wait: impl FnOnce(Request) -> Result<Block, Error>) -> Result<M::Buffer, Error> {
        self.memory.__check()?;
        self.memory.__wrap(self.take_block(len, len, wait)?, len)
    }

    /// A zeroing pool clears the first `shown` bytes, here and below.
    #[inline(always)]
    fn take_block(
        &self,
        len: usize,
        shown: usize,
        wait: impl FnOnce(Request) -> Result<Block, Error>,
    ) -> Result<Block, Error> {
        match self.take_cached(len, shown) {
            Some(block) => Ok(block),
            None => self.take_slowly(len, shown, wait),
        }
    }

    #[inline(always)]
    fn take_cached(&self, len: usize, shown: usize) -> Option<Block> {
        let Ok(Supplier::Local(engine)) = self.handle.current() else { return None };
        let span = engine.take_cached(len)?;
        if engine.config.is_zeroing {
            // SAFETY: the engine has just handed the span to us, and only host memory is zeroed like this.
            unsafe { span.as_ptr::<u8>().write_bytes(0, shown) };
        }
        // SAFETY: the engine has just handed the span to us.
        Some(unsafe { Block::local(engine, span) })
    }

    #[cold]
    #[inline(never)]
    fn take_slowly(
        &self,
        len: usize,
        shown: usize,
        wait: impl FnOnce(Request) -> Result<Block, Error>,
    ) -> Result<Block, Error> {
        wait(Request::new(self.handle.supplier()?, len, shown))
    }

    /// Takes a buffer of `len` zeros, and waits for as long as the budget has no room. See
    /// [`Builder::zeroing`](crate::Builder::zeroing) for a pool that does not clear its buffers.
    ///
    /// # Errors
    /// [`OverBudget`](crate::ErrorKind::OverBudget) at once if `len` is above the budget,
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the system has none, and in a worker process
    /// [`Disconnected`](crate::ErrorKind::Disconnected) once the pool's owner has gone.
    #[inline(always)]
    pub fn take(&self, len: usize) -> Result<M::Buffer, Error> {
        self.take_by(len, |request| request.wait(None))
    }

    /// [`Self::take`], with every byte set to zero even if the pool was built without zeroing.
    pub fn take_zeroed(&self, len: usize) -> Result<M::Buffer, Error> {
        let mut buffer = self.take(len)?;
        M::__zero(&mut buffer).map(|()| buffer)
    }

    /// [`Self::take`], but it fails with [`TimedOut`](crate::ErrorKind::TimedOut) after waiting for `timeout`.
    ///
    /// In a worker process it does so too if the pool's owner does not answer, but gives each call a quarter of a second.
    #[inline]
    pub fn take_timeout(&self, len: usize, timeout: Duration) -> Result<M::Buffer, Error> {
        self.take_by(len, |request| request.wait(Some(timeout)))
    }

    /// [`Self::take`], but it fails with [`Full`](crate::ErrorKind::Full) instead of waiting.
    ///
    /// In a worker process it does so too if the pool's owner does not answer within a second.
    #[inline]
    pub fn try_take(&self, len: usize) -> Result<M::Buffer, Error> {
        self.take_by(len, |request| request.now())
    }

    /// [`Self::take`] for any async runtime. The request joins the queue when it is first polled, and dropping it
    /// loses nothing. When the pool has to grow, that is done inside the poll. In a worker process a thread makes the
    /// calls to the pool's owner, so neither polling nor dropping the future waits for that process.
    pub async fn take_async(&self, len: usize) -> Result<M::Buffer, Error> {
        self.memory.__check()?;
        if let Some(block) = self.take_cached(len, len) {
            return self.memory.__wrap(block, len);
        }
        let mut request = Request::new(self.handle.supplier()?, len, len);
        self.memory.__wrap(core::future::poll_fn(|context| request.poll(context)).await?, len)
    }

    /// Gives all idle memory back now, and returns how many bytes went.
    pub fn trim(&self) -> usize {
        match self.handle.supplier() {
            Ok(Supplier::Local(engine)) => engine.trim(),
            #[cfg(native)]
            Ok(Supplier::Remote(worker)) => worker.trim().unwrap_or(0),
            Err(_) => 0,
        }
    }

    /// The budget, its room and the requests that wait now, in every process of a shared pool. `None` without a budget,
    /// and where this process cannot use the pool.
    ///
    /// It empties the threads' caches to be exact, so it is for logs and for back-pressure, not for every buffer.
    pub fn budget(&self) -> Option<Budget> {
        self.handle.supplier().ok()?.budget(None)
    }

    /// Takes a snapshot, which for a shared pool covers every process. It is all zeros where this process cannot use
    /// the pool.
    pub fn stats(&self) -> PoolStats {
        match self.handle.supplier() {
            Ok(Supplier::Local(engine)) => engine.stats(),
            #[cfg(native)]
            Ok(Supplier::Remote(worker)) => worker.stats().unwrap_or_default(),
            Err(_) => PoolStats::default(),
        }
    }
}

impl Pool {
    pub(super) fn on_host(link: Link, after_fork: AfterFork) -> Self {
        Self { handle: Handle::new(link, after_fork), memory: Host }
    }

    pub(super) fn open_as(after_fork: AfterFork) -> Result<Self, Error> {
        Ok(Self::on_host(after_fork.open()?, after_fork))
    }
}

impl<M: Memory> fmt::Debug for Pool<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").finish_non_exhaustive()
    }
}

impl<M: Memory> UnwindSafe for Pool<M> {}
impl<M: Memory> RefUnwindSafe for Pool<M> {}
