//! Making a pool.

use super::engine::{Config, UNLIMITED};
use super::handle::{AfterFork, Pool};
use super::kinds;
use crate::error::Error;
use crate::settings;
use core::time::Duration;
#[cfg(feature = "cuda")]
use {
    super::gpu::Device,
    super::handle::{Handle, Link},
    super::source::DeviceSource,
    crate::cuda::Context,
};

/// The settings of a new [`Pool`]. The last call chooses its memory.
///
/// Each of those calls fails if the budget is 0, or if the system refuses a thread or a descriptor.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    budget: usize,
    idle_time: Duration,
    is_zeroing: bool,
}

impl Pool {
    /// Starts with no budget, with zeroing, and with the idle time of `MILLPOND_IDLE_MS`, one second by default.
    pub fn builder() -> Builder {
        super::setup::set_up_process();
        Builder { budget: UNLIMITED, idle_time: Duration::from_millis(settings::idle_ms().into()), is_zeroing: true }
    }
}

impl Builder {
    /// Bounds the pool's resident memory, in whole pages. Requests beyond it wait for buffers to come back.
    pub fn budget(self, bytes: usize) -> Self {
        Self { budget: bytes.min(UNLIMITED), ..self }
    }

    /// How long a quiet pool keeps idle pages. While it is in use, it keeps them ten times as long.
    ///
    /// Pinned pages stay until [`Pool::trim`] or the end of the pool, since unpinning them may wait for the whole device.
    pub fn idle_time(self, idle_time: Duration) -> Self {
        Self { idle_time, ..self }
    }

    /// Whether new buffers, and the bytes that [`resize`](crate::Buffer::resize) adds, are zeros. They are by default.
    ///
    /// Pass `false` only if you overwrite every byte before anything reads or sends it. That saves clearing memory which
    /// is reused, but **a buffer then shows whatever earlier buffers left there**. A shared pool's workers follow its owner.
    ///
    /// ```
    /// let pool = millpond::Pool::builder().zeroing(false).host()?;
    /// let mut batch = pool.take(1 << 20)?;
    /// batch.fill(7);
    /// # Ok::<(), millpond::Error>(())
    /// ```
    pub fn zeroing(self, is_zeroing: bool) -> Self {
        Self { is_zeroing, ..self }
    }

    pub(super) fn config(self) -> Result<Config, Error> {
        match self {
            Self { budget: 0, .. } => Err(Error::invalid("a pool's budget cannot be 0 bytes")),
            Self { budget, idle_time, is_zeroing } => Ok(Config::new(budget, idle_time, is_zeroing)),
        }
    }

    /// Ordinary memory of this process.
    pub fn host(self) -> Result<Pool, Error> {
        Pool::open_as(AfterFork::NewHostPool(self.config()?))
    }

    /// Memory that forked and spawned processes share, under one budget. See [`Buffer::send`](crate::Buffer::send).
    ///
    /// This process is the pool's owner. Once it has dropped the pool, the others keep their buffers but get no more.
    pub fn shared(self) -> Result<Pool, Error> {
        kinds::shared(self.config()?)
    }
}

/// These need the feature `cuda`. Each loads the driver and uses the primary context of the device numbered `ordinal`.
/// Without a driver or such a device it fails with [`NoDriver`](crate::ErrorKind::NoDriver).
#[cfg(feature = "cuda")]
impl Builder {
    /// Page-locked memory, which every device copies to and from at full speed, while the processor goes on.
    pub fn pinned(self, ordinal: usize) -> Result<Pool, Error> {
        kinds::pinned(self.config()?, ordinal, false)
    }

    /// [`Self::shared`] memory that is [`Self::pinned`] in this process. Workers make no CUDA call.
    pub fn shared_pinned(self, ordinal: usize) -> Result<Pool, Error> {
        kinds::pinned(self.config()?, ordinal, true)
    }

    /// A device's own memory, on its default stream. See [`Pool::on`] for other streams.
    pub fn device(self, ordinal: usize) -> Result<Pool<Device>, Error> {
        let source = DeviceSource::new(Context::open(ordinal)?)?;
        // The device clears its own memory, in a buffer's stream.
        let memory = Device::new(source.fences.clone(), self.is_zeroing)?;
        Ok(Pool { handle: Handle::new(Link::open(source, self.zeroing(false).config()?)?, AfterFork::Refuse), memory })
    }
}
