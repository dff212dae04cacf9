//! A pool of any kind that hands out loans.

use super::{Loan, children};
use crate::cuda::{AllDevicesFence, Context};
use crate::error::Error;
use crate::metrics::PoolStats;
use crate::pool::block::Block;
use crate::pool::engine::Config;
use crate::pool::handle::{AfterFork, Handle, Link};
use crate::pool::source::{HostSource, PinnedSource, Segments, SharedSource};
use crate::pool::{Builder, Device, Host, Pool, Token};
use std::sync::Arc;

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
    segments: Option<Arc<Segments>>,
}

#[allow(missing_docs)]
impl Lender {
    pub fn new(builder: Builder, kind: Kind) -> Result<Self, Error> {
        children::watch_forks();
        let mut segments = None;
        let pool = match kind {
            Kind::Host => AnyPool::Host(builder.host()?),
            Kind::Shared => AnyPool::Host(builder.shared()?),
            Kind::Pinned(ordinal) => {
                let source = PinnedSource::new(HostSource::new(), Some(Context::open(ordinal)?));
                let handle = Handle::new(Link::open(source, None, builder.config()?)?, AfterFork::Refuse);
                AnyPool::Host(Pool { handle, memory: Host })
            }
            Kind::Device(ordinal) => AnyPool::Device(builder.device(ordinal)?),
            Kind::Pinnable => {
                let (config, pages) = (Config { is_strict: true, ..builder.config()? }, SharedSource::new()?);
                let (file, source) = (pages.file.clone(), PinnedSource::new(pages, None));
                segments = Some(source.segments.clone());
                AnyPool::Host(Pool::served(Link::open(source, Some(file), config)?))
            }
        };
        Ok(Self { pool, is_pinned: matches!(kind, Kind::Pinned(_)), segments })
    }

    pub fn connect(address: &str) -> Result<Self, Error> {
        children::watch_forks();
        Ok(Self { pool: AnyPool::Host(Pool::connect(address)?), is_pinned: false, segments: None })
    }

    pub fn address(&self) -> Option<&str> {
        self.on_host().ok()?.address()
    }

    fn on_host(&self) -> Result<&Pool, Error> {
        if let AnyPool::Host(pool) = &self.pool { Ok(pool) } else { Err(Error::invalid("the pool is on a device")) }
    }

    /// Whether a device may be using its loans.
    pub fn is_for_cuda(&self) -> bool {
        self.is_pinned || matches!(self.pool, AnyPool::Device(_))
    }

    /// Lets the loans that have been dropped come back as soon as the devices have finished the work that they have now.
    /// Without it they come back a second later. It spoils a capture on a non-blocking stream that was not announced with
    /// [`begin_capture`](super::begin_capture).
    pub fn fence_dropped_loans(&self) {
        AllDevicesFence::record_pending();
    }

    fn lend(&self, block: Block, len: usize, is_for_cuda: bool) -> Loan {
        Loan::new(block, len, is_for_cuda, self.address().is_some())
    }

    /// A device's memory comes with no work pending on it, so any stream may use it at once.
    pub async fn take_async(&self, len: usize) -> Result<Loan, Error> {
        Ok(match &self.pool {
            AnyPool::Host(pool) => self.lend(pool.take_polled(len).await?.into_block(), len, self.is_pinned),
            AnyPool::Device(pool) => self.lend(pool.take_polled(len).await?.into_block(), len, true),
        })
    }

    pub fn try_take(&self, len: usize) -> Result<Loan, Error> {
        Ok(match &self.pool {
            AnyPool::Host(pool) => self.lend(pool.try_take(len)?.into_block(), len, self.is_pinned),
            AnyPool::Device(pool) => self.lend(pool.try_take(len)?.into_block(), len, true),
        })
    }

    /// With the number of a device, a pinnable pool pins the loan. It stays pageable if the driver refuses, or could
    /// not tell when its copies have ended without waiting for them.
    pub fn receive(&self, token: Token, pin_through: Option<usize>) -> Result<Loan, Error> {
        let buffer = self.on_host()?.receive(token)?;
        let (len, block) = (buffer.len(), buffer.into_block());
        let pinning = self
            .segments
            .as_ref()
            .zip(pin_through)
            .filter(|_| !block.is_leased() && AllDevicesFence::can_be_recorded());
        // After a refusal, a later loan may still pin the same segment.
        let _ = pinning.map(|(segments, ordinal)| segments.pin_around(block.span(), ordinal));
        Ok(self.lend(block, len, pinning.is_some()))
    }

    pub fn stats(&self) -> PoolStats {
        match &self.pool {
            AnyPool::Host(pool) => pool.stats(),
            AnyPool::Device(pool) => pool.stats(),
        }
    }

    pub fn trim(&self) -> usize {
        if self.is_for_cuda() && self.stats().memory.current.cached > 0 {
            AllDevicesFence::wait_for_pending();
        }
        match &self.pool {
            AnyPool::Host(pool) => pool.trim(),
            AnyPool::Device(pool) => pool.trim(),
        }
    }
}
