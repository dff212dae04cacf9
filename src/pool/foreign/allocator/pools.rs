//! One device's pools: one for each stream.

use crate::cuda::{Context, Fence, Scope, Stream, stream_id, wait_for_all_work};
use crate::error::{Error, ErrorKind};
use crate::metrics::{ClassStats, PoolStats, Stats, Usage};
use crate::os::Span;
use crate::pool::Pool;
use crate::pool::block::{Block, Supplier};
use crate::pool::engine::{Config, Engine};
use crate::pool::gpu::PER_THREAD;
use crate::pool::handle::{AfterFork, Handle, Link};
use crate::pool::request::Request;
use crate::pool::source::{DeviceSource, DeviceWork, Quota};
use crate::sync::{Mutex, Relaxed, plain::AtomicU64};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The driver charges for each call rather than for each byte, so a working set should take few of them.
const PAGE: usize = 16 << 20;
/// Moving idle pages stalls the whole device, so a pool grows this far beyond its peak first: percent, and bytes.
const SLACK: (usize, usize) = (8, 4 * PAGE);
/// How many times as long as another pool's the idle time is. A checkpoint or a validation must not cost the working set.
const IDLE_FACTOR: u32 = 30;

pub(super) struct DevicePools {
    pub(super) context: Arc<Context>,
    pub(super) total: usize,
    pub(super) quota: Arc<Quota>,
    /// By a stream's handle, with its id if that handle is the per-thread stream's.
    pools: Mutex<BTreeMap<(usize, u64), Arc<StreamPool>>>,
}

pub(super) struct StreamPool {
    handle: Arc<Handle>,
    freed: Arc<FreedPages>,
    /// Of the stream that had the handle last.
    stream_id: AtomicU64,
}

/// The pages in which a block has been freed since the pool last waited for the device. Any stream may be using them.
struct FreedPages {
    context: Arc<Context>,
    /// Addresses, divided by [`PAGE`].
    pages: Mutex<BTreeSet<usize>>,
}

fn page_numbers(span: Span) -> core::ops::Range<usize> {
    span.start / PAGE..span.end.div_ceil(PAGE)
}

impl DeviceWork for FreedPages {
    fn context(&self) -> &Context {
        &self.context
    }

    fn wait_for(&self, scope: &Scope, span: Span) {
        let mut pages = self.pages.lock();
        if pages.range(page_numbers(span)).next().is_some() {
            // Only one thread at a time works on a source, so nobody unmaps these pages before the wait has ended.
            pages.clear();
            drop(pages);
            wait_for_all_work(scope, &self.context.0);
        }
    }
}

impl StreamPool {
    fn new(device: &DevicePools, stream_id: u64) -> Result<Self, Error> {
        let freed = Arc::new(FreedPages { context: device.context.clone(), pages: Mutex::default() });
        let source = DeviceSource::with(freed.clone(), device.quota.clone(), PAGE, SLACK)?;
        let usual = Pool::builder().config()?;
        let link = Link::open(source, None, Config { idle_time: usual.idle_time * IDLE_FACTOR, ..usual })?;
        Ok(Self { handle: Handle::new(link, AfterFork::Refuse), freed, stream_id: stream_id.into() })
    }

    fn engine(&self) -> Option<&Engine> {
        if let Ok(Supplier::Local(engine)) = self.handle.supplier() { Some(engine) } else { None }
    }

    fn stats(&self) -> PoolStats {
        self.engine().map(Engine::stats).unwrap_or_default()
    }

    /// Comes before the block goes back.
    pub(super) fn note_free(&self, block: &Block) {
        self.freed.pages.lock().extend(page_numbers(block.span()));
    }
}

impl DevicePools {
    pub(super) fn new(ordinal: usize) -> Result<Self, Error> {
        let context = Context::open(ordinal)?;
        let total = context.total_memory(&context.enter()?)?;
        Ok(Self { context: Arc::new(context), total, quota: Arc::default(), pools: Mutex::default() })
    }

    /// The pool of a stream that is not being captured. The default stream's takes no call to the driver.
    pub(super) fn pool_of(&self, stream: Stream<'_>) -> Result<Arc<StreamPool>, Error> {
        let scope = (!stream.is_default()).then(|| self.context.enter()).transpose()?;
        if scope.as_ref().is_some_and(|scope| Fence::is_capturing(scope, stream)) {
            return Err(Error::invalid("memory cannot be allocated while a CUDA graph is being captured"));
        }
        let id = scope.as_ref().map_or(Ok(0), |scope| stream_id(scope, stream))?;
        let key = (stream.handle(), if stream.handle() == PER_THREAD { id } else { 0 });
        let mut pools = self.pools.lock();
        let Some(pool) = pools.get(&key).cloned() else {
            pools.retain(|_, pool| Arc::strong_count(pool) > 1 || pool.stats().memory.current.committed > 0);
            return Ok(pools.entry(key).or_insert(Arc::new(StreamPool::new(self, id)?)).clone());
        };
        drop(pools);
        if let Some(scope) = scope.filter(|_| pool.stream_id.load(Relaxed) != id) {
            // A new stream has the handle of one that was destroyed, whose work may still be running.
            wait_for_all_work(&scope, &self.context.0);
            pool.stream_id.store(id, Relaxed);
        }
        Ok(pool)
    }

    /// When the device is full, every stream's pool gives back what is free or will be.
    pub(super) fn take(&self, pool: &StreamPool, len: usize) -> Result<Block, Error> {
        if len > self.total {
            let message = format_args!("no memory for {len} bytes: the device has {}", self.total);
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let attempt = || Request::new(pool.handle.supplier()?, len).now();
        match attempt() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.trim() > 0 => attempt(),
            result => result,
        }
    }

    fn all(&self) -> Vec<Arc<StreamPool>> {
        self.pools.lock().values().cloned().collect()
    }

    /// Returns how many bytes went back to the driver or became free.
    pub(super) fn trim(&self) -> usize {
        let in_use_elsewhere = self.stats().memory.current.cached;
        if let Some(scope) = (in_use_elsewhere > 0).then(|| self.context.enter().ok()).flatten() {
            wait_for_all_work(&scope, &self.context.0);
        }
        self.all().iter().flat_map(|pool| pool.engine()).map(Engine::trim).sum::<usize>().max(in_use_elsewhere)
    }

    /// The sums over the pools, of their peaks too.
    pub(super) fn stats(&self) -> PoolStats {
        self.all().iter().map(|pool| pool.stats()).reduce(add_stats).unwrap_or_default()
    }
}

fn add_usage(one: Usage, other: Usage) -> Usage {
    let [committed, live, cached, stranded, idle, metadata] =
        core::array::from_fn(|term| one.terms()[term] + other.terms()[term]);
    Usage { committed, live, cached, stranded, idle, metadata, spilled: 0 }
}

fn add_stats(mut sum: PoolStats, other: PoolStats) -> PoolStats {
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
