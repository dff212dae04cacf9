//! A pool of any kind that hands out loans.

use super::all_devices::AllDevicesFence;
use super::{Loan, children};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use core::time::Duration;
use millpond::__private::lending::{Generation, Pinner, RawBlock, error, pinned_in_place};
use millpond::{Builder, Device, Error, ErrorKind, Pool, PoolStats, Token};

/// The memory of a [`Lender`]. A number is that of a device.
#[derive(Clone, Copy)]
pub enum Kind {
    /// See [`Builder::host`].
    Host,
    /// See [`Builder::shared`].
    Shared,
    /// Shared, and pinned by [`Lender::receive`]. Making it calls no driver, so the process may still choose its
    /// device or fork. It never exceeds its budget.
    Pinnable,
    /// Like [`Builder::pinned`], but a loan's own address is the pinned one.
    Pinned(usize),
    /// See [`Builder::device`].
    Device(usize),
}

enum AnyPool {
    Host(Pool),
    Device(Pool<Device>),
}

/// See [`Pool`] for the calls that have its names.
pub struct Lender {
    pool: AnyPool,
    is_pinned: bool,
    /// For [`Kind::Pinnable`].
    pinner: Option<Pinner>,
    /// Whether the pinner has been used.
    has_pinned: AtomicBool,
    made_in: Generation,
}

impl Lender {
    pub fn new(builder: Builder, kind: Kind) -> Result<Self, Error> {
        children::watch_forks();
        // `empty` has NumPy's meaning, and the loader overwrites all that it sends.
        let (builder, mut pinner) = (builder.zeroing(false), None);
        let pool = match kind {
            Kind::Host => AnyPool::Host(builder.host()?),
            Kind::Shared => AnyPool::Host(builder.shared()?),
            // SAFETY: `lend` makes every buffer a raw block.
            Kind::Pinned(ordinal) => AnyPool::Host(unsafe { pinned_in_place(builder, ordinal) }?),
            Kind::Device(ordinal) => AnyPool::Device(builder.device(ordinal)?),
            Kind::Pinnable => {
                // SAFETY: as above.
                let (own, pool) = unsafe { Pinner::with_pool(builder) }?;
                pinner = Some(own);
                AnyPool::Host(pool)
            }
        };
        Ok(Self::of(pool, matches!(kind, Kind::Pinned(_)), pinner))
    }

    fn of(pool: AnyPool, is_pinned: bool, pinner: Option<Pinner>) -> Self {
        Self { pool, is_pinned, pinner, has_pinned: AtomicBool::new(false), made_in: Generation::current() }
    }

    pub fn connect(address: &str) -> Result<Self, Error> {
        children::watch_forks();
        Ok(Self::of(AnyPool::Host(Pool::connect(address)?), false, None))
    }

    pub fn address(&self) -> Option<&str> {
        self.on_host().ok()?.address()
    }

    fn on_host(&self) -> Result<&Pool, Error> {
        if let AnyPool::Host(pool) = &self.pool {
            Ok(pool)
        } else {
            Err(error(ErrorKind::InvalidInput, "the pool is on a device"))
        }
    }

    /// Whether a device may be using its loans.
    pub fn is_for_cuda(&self) -> bool {
        self.is_pinned || matches!(self.pool, AnyPool::Device(_))
    }

    /// Lets the loans that have been dropped come back as soon as the devices have finished the work that they have now.
    /// Without it they come back only on [`Self::trim`]. It spoils a capture on a non-blocking stream that was not announced with
    /// [`begin_capture`](super::begin_capture).
    pub fn fence_dropped_loans(&self) {
        AllDevicesFence::record_pending();
    }

    fn lend(&self, block: RawBlock, len: usize, is_for_cuda: bool) -> Loan {
        Loan::new(block, len, is_for_cuda, self.address().is_some())
    }

    /// A device's memory comes with no work pending on it, so any stream may use it at once.
    pub async fn take_async(&self, len: usize) -> Result<Loan, Error> {
        Ok(match &self.pool {
            AnyPool::Host(pool) => self.lend(RawBlock::of_host(pool.take_async(len).await?), len, self.is_pinned),
            AnyPool::Device(pool) => self.lend(RawBlock::of_device(pool.take_async(len).await?), len, true),
        })
    }

    /// The last try of a request whose time is up.
    pub fn take_overdue(&self, len: usize) -> Result<Loan, Error> {
        let zero = Duration::ZERO;
        Ok(match &self.pool {
            AnyPool::Host(pool) => self.lend(RawBlock::of_host(pool.take_timeout(len, zero)?), len, self.is_pinned),
            AnyPool::Device(pool) => self.lend(RawBlock::of_device(pool.take_timeout(len, zero)?), len, true),
        })
    }

    pub fn try_take(&self, len: usize) -> Result<Loan, Error> {
        Ok(match &self.pool {
            AnyPool::Host(pool) => self.lend(RawBlock::of_host(pool.try_take(len)?), len, self.is_pinned),
            AnyPool::Device(pool) => self.lend(RawBlock::of_device(pool.try_take(len)?), len, true),
        })
    }

    /// With the number of a device, a pinnable pool pins the loan. It stays pageable if the driver refuses, or could
    /// not tell when its copies have ended without waiting for them.
    pub fn receive(&self, token: Token, pin_through: Option<usize>) -> Result<Loan, Error> {
        let buffer = self.on_host()?.receive(token)?;
        let (len, block) = (buffer.len(), RawBlock::of_host(buffer));
        let pinning =
            self.pinner.as_ref().zip(pin_through).filter(|_| !block.is_leased() && AllDevicesFence::can_be_recorded());
        // After a refusal, a later loan may still pin the same segment.
        let _ = pinning.map(|(pinner, ordinal)| pinner.pin(&block, ordinal));
        self.has_pinned.fetch_or(pinning.is_some(), Relaxed);
        Ok(self.lend(block, len, pinning.is_some()))
    }

    pub fn stats(&self) -> PoolStats {
        match &self.pool {
            AnyPool::Host(pool) => pool.stats(),
            AnyPool::Device(pool) => pool.stats(),
        }
    }

    /// Waits for the devices, if they may still be using loans that have been dropped.
    fn wait_for_dropped_loans(&self) {
        let has_cuda_loans = self.made_in.is_current() && (self.is_for_cuda() || self.has_pinned.load(Relaxed));
        if has_cuda_loans && self.stats().memory.current.cached > 0 {
            AllDevicesFence::wait_for_pending();
        }
    }

    pub fn trim(&self) -> usize {
        self.wait_for_dropped_loans();
        match &self.pool {
            AnyPool::Host(pool) => pool.trim(),
            AnyPool::Device(pool) => pool.trim(),
        }
    }
}

impl Drop for Lender {
    /// This may be the program's last call, and no thread of ours could free those loans later.
    fn drop(&mut self) {
        self.wait_for_dropped_loans();
    }
}
