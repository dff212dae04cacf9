//! One device's pools: one for each stream.

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use millpond::__private::lending::{
    Context, DeviceTuning, DeviceWork, Fence, Mutex, PER_THREAD, Quota, RawBlock, RawDevice, Scope, Stream, add_stats,
    error, stream_id,
};
use millpond::{Error, ErrorKind, Pool, PoolStats};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The driver charges for each call rather than for each byte, so a working set should take few of them.
const PAGE: usize = 16 << 20;
const TUNING: DeviceTuning = DeviceTuning {
    page: PAGE,
    // Moving idle pages stalls the whole device.
    slack: (8, 4 * PAGE),
};

pub(super) struct DevicePools {
    pub(super) context: Arc<Context>,
    pub(super) total: usize,
    pub(super) quota: Arc<Quota>,
    /// By a stream's handle, with its id if that handle is the per-thread stream's.
    pools: Mutex<BTreeMap<(usize, u64), Arc<StreamPool>>>,
}

pub(super) struct StreamPool {
    memory: Pool<RawDevice>,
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

fn page_numbers(span: Range<usize>) -> Range<usize> {
    span.start / PAGE..span.end.div_ceil(PAGE)
}

impl DeviceWork for FreedPages {
    const WAITS_FOR_DEVICE: bool = true;

    fn context(&self) -> &Context {
        &self.context
    }

    fn wait_for(&self, scope: &Scope, span: Range<usize>) {
        let mut pages = self.pages.lock();
        if pages.range(page_numbers(span)).next().is_some() {
            // Only one thread at a time works on a source, so nobody unmaps these pages before the wait has ended.
            pages.clear();
            drop(pages);
            self.context.wait_for_all_work(scope);
        }
    }
}

impl StreamPool {
    fn new(device: &DevicePools, stream_id: u64) -> Result<Self, Error> {
        let freed = Arc::new(FreedPages { context: device.context.clone(), pages: Mutex::default() });
        Ok(Self {
            memory: RawDevice::pool(freed.clone(), device.quota.clone(), &TUNING)?,
            freed,
            stream_id: stream_id.into(),
        })
    }

    /// Comes before the block goes back.
    pub(super) fn note_free(&self, block: &RawBlock) {
        self.freed.pages.lock().extend(page_numbers(block.addresses()));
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
            return Err(error(
                ErrorKind::InvalidInput,
                "memory cannot be allocated while a CUDA graph is being captured",
            ));
        }
        let id = scope.as_ref().map_or(Ok(0), |scope| stream_id(scope, stream))?;
        let key = (stream.handle(), if stream.handle() == PER_THREAD { id } else { 0 });
        let mut pools = self.pools.lock();
        let Some(pool) = pools.get(&key).cloned() else {
            pools.retain(|_, pool| Arc::strong_count(pool) > 1 || pool.memory.stats().memory.current.committed > 0);
            return Ok(pools.entry(key).or_insert(Arc::new(StreamPool::new(self, id)?)).clone());
        };
        drop(pools);
        if let Some(scope) = scope.filter(|_| pool.stream_id.load(Relaxed) != id) {
            // A new stream has the handle of one that was destroyed, whose work may still be running.
            self.context.wait_for_all_work(&scope);
            pool.stream_id.store(id, Relaxed);
        }
        Ok(pool)
    }

    /// When the device is full, every stream's pool gives back what is free or will be.
    pub(super) fn take(&self, pool: &StreamPool, len: usize) -> Result<RawBlock, Error> {
        if len > self.total {
            let message = format_args!("no memory for {len} bytes: the device has {}", self.total);
            return Err(error(ErrorKind::OutOfMemory, message));
        }
        let attempt = || pool.memory.try_take(len);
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
            self.context.wait_for_all_work(&scope);
        }
        self.all().iter().map(|pool| pool.memory.trim()).sum::<usize>().max(in_use_elsewhere)
    }

    /// The sums over the pools, of their peaks too.
    pub(super) fn stats(&self) -> PoolStats {
        self.all().iter().map(|pool| pool.memory.stats()).reduce(add_stats).unwrap_or_default()
    }
}
