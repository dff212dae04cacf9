//! Pools' memory by its address, for the wheel, which lends it to libraries that tell us nothing of their copies.

use super::block::Block;
use super::engine::Config;
use super::handle::{AfterFork, Handle, Link, Sealed};
use super::source::{DeviceSource, HostSource, PinnedSource, Segments, SharedSource};
use super::{Buffer, Builder, DeviceBuffer, Memory, Pool, Token, kinds};
use crate::cuda::Context;
use crate::error::{Error, ErrorKind};
use crate::metrics::{ClassStats, PoolStats, Stats, Usage};
use core::ops::Range;
use std::sync::Arc;

pub use super::engine::Unfinished;
pub use super::gpu::PER_THREAD;
pub use super::source::{DeviceWork, Quota};

/// A buffer's memory, with nothing to order its uses. It goes back when it is dropped.
pub struct RawBlock(Block);

impl RawBlock {
    /// Waits for the buffer's copies.
    pub fn of_host(buffer: Buffer) -> Self {
        Self(buffer.into_block())
    }

    /// For a buffer that cudarc has not used.
    pub fn of_device(buffer: DeviceBuffer) -> Self {
        Self(buffer.into_block())
    }

    /// On the host or on the device.
    pub fn addresses(&self) -> Range<usize> {
        self.0.span().start..self.0.span().end
    }

    /// Whether it is a worker's, in a shared pool.
    pub fn is_leased(&self) -> bool {
        self.0.is_leased()
    }

    /// Whether it belongs to the process that this one was forked from.
    pub fn is_inherited(&self) -> bool {
        self.0.supplier().is_err()
    }

    /// Gives back a block that is not leased once `work` has finished.
    pub fn drop_after(self, work: Box<dyn Unfinished>) {
        self.0.drop_after(work);
    }

    /// Leaves a worker's block to whoever receives the token, as a buffer of `len` bytes. If the worker ends first, the
    /// memory comes back and the token is stale. Any other block is dropped.
    pub fn offer(self, len: usize) -> Option<Token> {
        self.0.offer(len)
    }
}

/// Like [`Builder::pinned`], but a block's own address is the pinned one.
///
/// # Safety
/// Its buffers are only made into [`RawBlock`]s: cudarc would not wait for a copy from one's slice.
pub unsafe fn pinned_in_place(builder: Builder, ordinal: usize) -> Result<Pool, Error> {
    let source = PinnedSource::new(HostSource::new(), Some(Context::open(ordinal)?));
    Ok(Pool::on_host(Link::open(source, builder.config()?)?, AfterFork::Refuse))
}

/// Pins the blocks of one shared pool, when it is asked to.
pub struct Pinner(Arc<Segments>);

impl Pinner {
    /// Makes the pool, which never exceeds its budget. That calls no driver, so the process may still choose its device or
    /// fork.
    ///
    /// # Safety
    /// As for [`pinned_in_place`].
    pub unsafe fn with_pool(builder: Builder) -> Result<(Self, Pool), Error> {
        let (config, pages) = (Config { is_strict: true, ..builder.config()? }, SharedSource::new()?);
        let (file, source) = (pages.file.clone(), PinnedSource::new(pages, None));
        Ok((Self(source.segments.clone()), kinds::serve(source, file, config)?))
    }

    /// Pins the segment of one of the pool's blocks through a device, unless it is pinned.
    pub fn pin(&self, block: &RawBlock, ordinal: usize) -> Result<(), Error> {
        self.0.pin_around(block.0.span(), ordinal)
    }
}

/// A device's memory whose uses the caller orders.
#[derive(Clone, Copy)]
pub struct RawDevice;

impl Memory for RawDevice {
    type Buffer = RawBlock;
}

impl Sealed<RawBlock> for RawDevice {
    fn __wrap(&self, block: Block, _len: usize) -> Result<RawBlock, Error> {
        Ok(RawBlock(block))
    }

    fn __zero(_: &mut RawBlock) -> Result<(), Error> {
        Err(Error::invalid("a raw block has no stream on which to be cleared"))
    }
}

/// How a pool of [`RawDevice`] takes and keeps its pages.
pub struct DeviceTuning {
    /// The least length of a page.
    pub page: usize,
    /// How far it grows beyond its peak before it moves idle pages: percent, and bytes.
    pub slack: (usize, usize),
}

impl RawDevice {
    /// `work` is asked before a page is unmapped.
    pub fn pool(
        work: Arc<impl DeviceWork + 'static>,
        quota: Arc<Quota>,
        tuning: &DeviceTuning,
    ) -> Result<Pool<Self>, Error> {
        let source = DeviceSource::with(work, quota, tuning.page, tuning.slack)?;
        let link = Link::open(source, Pool::builder().zeroing(false).config()?)?;
        Ok(Pool { handle: Handle::new(link, AfterFork::Refuse), memory: Self })
    }
}

/// An error like the pools' own.
pub fn error(kind: ErrorKind, message: impl core::fmt::Display) -> Error {
    Error::new(kind, message)
}

fn add_usage(one: Usage, other: Usage) -> Usage {
    let [committed, live, cached, stranded, idle, metadata] =
        core::array::from_fn(|term| one.terms()[term] + other.terms()[term]);
    Usage { committed, live, cached, stranded, idle, metadata, spilled: 0 }
}

/// The sums for two pools, of their peaks too.
pub fn add_stats(mut sum: PoolStats, other: PoolStats) -> PoolStats {
    let add_rows = |(one, other): (&ClassStats, &ClassStats)| ClassStats {
        size: one.size,
        slabs: one.slabs + other.slabs,
        live: one.live + other.live,
        cached: one.cached + other.cached,
        stranded: one.stranded + other.stranded,
    };
    let (own, added) = (&sum.memory, &other.memory);
    let rows: Vec<_> = own.classes().iter().zip(added.classes()).map(add_rows).collect();
    sum.memory = Stats::new(add_usage(own.current, added.current), add_usage(own.peak, added.peak), &rows);
    sum.hits += other.hits;
    sum.misses += other.misses;
    sum
}
