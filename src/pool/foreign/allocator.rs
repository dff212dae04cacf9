//! The process's one pool on each device, behind the `malloc` and `free` that PyTorch and CuPy can be given.
//!
//! Rule 5 (live streams): a stream's handle is one of the block's device, and is valid until that block is freed.

use super::loan::Users;
use crate::cuda::{Fence, Horizon, Scope, Stream, stream_id};
use crate::error::{Error, ErrorKind};
use crate::metrics::PoolStats;
use crate::os::Generation;
use crate::pool::block::Block;
use crate::pool::engine::Unfinished;
use crate::pool::gpu::PER_THREAD;
use crate::pool::request::Request;
use crate::pool::source::Fences;
use crate::pool::{Device, Pool};
use crate::sync::Lock;
use std::collections::BTreeMap;
use std::sync::OnceLock;

const DEFAULT: usize = 0;
/// `CU_STREAM_LEGACY`, another name for the default stream.
const LEGACY: usize = 1;

struct Allocator {
    generation: Generation,
    pools: Lock<BTreeMap<usize, &'static Pool<Device>>>,
    /// By address.
    blocks: Lock<BTreeMap<usize, Allocation>>,
}

struct Allocation {
    block: Block,
    fences: &'static Fences,
    stream: usize,
    other_streams: Vec<usize>,
}

/// The end of some streams' work.
struct Ends(Vec<Fence>);

impl Unfinished for Ends {
    fn has_finished(&mut self) -> bool {
        self.0.iter().all(Fence::is_passed)
    }
}

/// Made by the first allocation, so that a process may fork until then.
static ALLOCATOR: OnceLock<Allocator> = OnceLock::new();

/// `None` in a forked child too, where another thread may have held its locks.
fn own() -> Option<&'static Allocator> {
    ALLOCATOR.get().filter(|allocator| allocator.generation.is_current())
}

fn pools() -> BTreeMap<usize, &'static Pool<Device>> {
    own().map(|allocator| allocator.pools.lock().clone()).unwrap_or_default()
}

impl Allocator {
    fn new() -> Self {
        Self {
            generation: Generation::current(),
            pools: Lock::new(BTreeMap::new()),
            blocks: Lock::new(BTreeMap::new()),
        }
    }

    fn pool(&self, ordinal: usize) -> Result<&'static Pool<Device>, Error> {
        let mut pools = self.pools.lock();
        if let Some(pool) = pools.get(&ordinal) {
            return Ok(pool);
        }
        let pool = Box::leak(Box::new(Pool::builder().device(ordinal)?));
        pool.memory.fences().omit();
        Ok(pools.entry(ordinal).or_insert(pool))
    }
}

/// When the device is full, blocks that other streams still use are worth waiting for.
fn take(pool: &Pool<Device>, len: usize) -> Result<Block, Error> {
    let attempt = || Request::new(pool.handle.supplier()?, len).now();
    match attempt() {
        Err(error) if error.kind() == ErrorKind::OutOfMemory && pool.stats().memory.current.cached > 0 => {
            Horizon::now()?.wait();
            attempt()
        }
        result => result,
    }
}

/// Returns the address of `len` bytes on a device, for use in the order of `stream`. Even 0 bytes have their own.
///
/// # Safety
/// Rule 5 (live streams).
pub unsafe fn allocate(len: usize, ordinal: usize, stream: usize) -> Result<usize, Error> {
    let allocator = ALLOCATOR.get_or_init(Allocator::new);
    let pool = own().ok_or_else(|| Error::invalid("CUDA cannot be used in a forked child"))?.pool(ordinal)?;
    let (fences, stream) = (pool.memory.fences(), if stream == LEGACY { DEFAULT } else { stream });
    // SAFETY: the caller's promise.
    let handle = unsafe { Stream::foreign(stream) };
    if stream != DEFAULT {
        let scope = fences.context.enter()?;
        if Fence::is_capturing(&scope, handle) {
            return Err(Error::invalid("memory cannot be allocated while a CUDA graph is being captured"));
        }
        fences.resume(&scope);
    }
    let block = take(pool, len)?;
    if !fences.are_omitted() {
        let scope = fences.context.enter()?;
        fences.hand_to(&scope, block.span(), handle, stream_id(&scope, handle)?);
    }
    let address = block.span().start;
    // Any thread may free it, and the default stream waits for every thread's own.
    let stream = if stream == PER_THREAD { DEFAULT } else { stream };
    allocator.blocks.lock().insert(address, Allocation { block, fences, stream, other_streams: Vec::new() });
    Ok(address)
}

/// Keeps the block around `address`, if it is ours, from being reused before `stream` has finished with it.
///
/// # Safety
/// Rule 5 (live streams), but the stream may be another device's.
pub unsafe fn record_stream(address: usize, stream: usize) {
    let Some(mut blocks) = own().map(|allocator| allocator.blocks.lock()) else { return };
    let stream = if matches!(stream, LEGACY | PER_THREAD) { DEFAULT } else { stream };
    if let Some((_, found)) = blocks.range_mut(..=address).next_back()
        && found.block.span().contains(address)
        && found.stream != stream
        && !found.other_streams.contains(&stream)
    {
        found.other_streams.push(stream);
    }
}

/// Frees a block after the work that its streams have now. Any other address is ignored.
pub fn free(address: usize) {
    let Some(allocation) = own().and_then(|allocator| allocator.blocks.lock().remove(&address)) else { return };
    let Allocation { block, fences, stream, other_streams } = allocation;
    if other_streams.is_empty() && fences.are_omitted() {
        return drop(block);
    }
    // SAFETY: rule 5 (live streams).
    let streams = || other_streams.iter().chain([&stream]).map(|&stream| unsafe { Stream::foreign(stream) });
    // A graph may use it for as long as the graph lives, which nobody tells us.
    let is_captured =
        |scope: &Scope| streams().any(|stream| !stream.is_default() && Fence::is_capturing(scope, stream));
    let Some(scope) = fences.context.enter().ok().filter(|scope| !is_captured(scope)) else {
        return core::mem::forget(block);
    };
    let end_of =
        |stream| Fence::new(&scope, &fences.context.0).and_then(|end| end.record(&scope, stream).map(|()| end));
    let fence_own = |own| stream_id(&scope, own).and_then(|id| fences.set(&scope, block.span(), own, id));
    if other_streams.is_empty() && streams().try_for_each(fence_own).is_ok() {
        return drop(block);
    }
    match streams().map(end_of).collect() {
        Ok(ends) => block.drop_after(Box::new(Ends(ends))),
        Err(_) => Users::outlast(block, true, Vec::new()),
    }
}

/// All zeros before the device's first allocation.
pub fn stats(ordinal: usize) -> PoolStats {
    pools().get(&ordinal).map(|pool| pool.stats()).unwrap_or_default()
}

/// Gives back every device's idle memory, and returns how many bytes went.
pub fn trim() -> usize {
    pools().values().map(|pool| pool.trim()).sum()
}
