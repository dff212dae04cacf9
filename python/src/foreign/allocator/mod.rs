//! The process's device pools, behind the `malloc` and `free` that PyTorch and CuPy can be given.
//!
//! It keeps the promises of their own allocators, on which programs such as FSDP2 rely when they use a block on another
//! stream without recording that. A freed block is reused only on the stream that it was allocated on, and its pages stay
//! mapped until all the work that the device had at the free has finished.
//!
//! Rule 1 (live streams): a stream's handle is one of the block's device, and is valid until that block is freed.

mod pools;

use super::all_devices::AllDevicesFence;
use core::sync::atomic::Ordering::Relaxed;
use millpond::__private::lending::{Fence, Generation, Mutex, PER_THREAD, RawBlock, Stream, Unfinished, error};
use millpond::{Error, ErrorKind, PoolStats};
use pools::{DevicePools, StreamPool};
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

const DEFAULT: usize = 0;
/// `CU_STREAM_LEGACY`, another name for the default stream.
const LEGACY: usize = 1;
/// PyTorch counts each block as a multiple of this.
const COUNTED_UNIT: usize = 512;

struct Allocator {
    generation: Generation,
    devices: Mutex<BTreeMap<usize, &'static DevicePools>>,
    live: Mutex<Live>,
}

#[derive(Default)]
struct Live {
    /// By address.
    blocks: BTreeMap<usize, Allocation>,
    /// By device, without the reserved bytes.
    totals: BTreeMap<usize, Totals>,
}

/// A device's bytes, as PyTorch counts them.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub allocated: usize,
    pub peak_allocated: usize,
    pub reserved: usize,
    pub peak_reserved: usize,
}

struct Allocation {
    block: RawBlock,
    counted: usize,
    ordinal: usize,
    device: &'static DevicePools,
    pool: Arc<StreamPool>,
    stream: usize,
    recorded_streams: Vec<usize>,
}

/// A fence on each stream that was recorded for a block.
struct RecordedWork(Vec<Fence>);

impl Unfinished for RecordedWork {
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

fn devices() -> BTreeMap<usize, &'static DevicePools> {
    own().map(|allocator| allocator.devices.lock().clone()).unwrap_or_default()
}

fn open(ordinal: usize) -> Result<(&'static Allocator, &'static DevicePools), Error> {
    ALLOCATOR.get_or_init(|| Allocator {
        generation: Generation::current(),
        devices: Mutex::default(),
        live: Mutex::default(),
    });
    let allocator = own().ok_or_else(|| error(ErrorKind::InvalidInput, "CUDA cannot be used in a forked child"))?;
    let mut devices = allocator.devices.lock();
    if let Some(device) = devices.get(&ordinal) {
        return Ok((allocator, device));
    }
    Ok((allocator, devices.entry(ordinal).or_insert(Box::leak(Box::new(DevicePools::new(ordinal)?)))))
}

/// Returns the address of `len` bytes on a device, for use in the order of `stream`. Even 0 bytes have their own.
///
/// # Safety
/// Rule 1 (live streams).
pub unsafe fn allocate(len: usize, ordinal: usize, stream: usize) -> Result<usize, Error> {
    let (allocator, device) = open(ordinal)?;
    let stream = if stream == LEGACY { DEFAULT } else { stream };
    // SAFETY: the caller's promise.
    let pool = device.pool_of(unsafe { Stream::foreign(stream) })?;
    let block = device.take(&pool, len)?;
    let (address, counted) = (block.addresses().start, len.next_multiple_of(COUNTED_UNIT));
    let mut live = allocator.live.lock();
    live.blocks
        .insert(address, Allocation { block, counted, ordinal, device, pool, stream, recorded_streams: Vec::new() });
    let totals = live.totals.entry(ordinal).or_default();
    totals.allocated += counted;
    totals.peak_allocated = totals.peak_allocated.max(totals.allocated);
    Ok(address)
}

/// Keeps the block around `address`, if it is ours, from being reused before `stream` has finished with it.
///
/// # Safety
/// Rule 1 (live streams), but the stream may be another device's.
pub unsafe fn record_stream(address: usize, stream: usize) {
    let Some(mut live) = own().map(|allocator| allocator.live.lock()) else { return };
    // Any thread may free the block, and the default stream waits for every thread's own.
    let stream = if matches!(stream, LEGACY | PER_THREAD) { DEFAULT } else { stream };
    if let Some((_, found)) = live.blocks.range_mut(..=address).next_back()
        && found.block.addresses().contains(&address)
        && (found.stream != stream || stream == DEFAULT)
        && !found.recorded_streams.contains(&stream)
    {
        found.recorded_streams.push(stream);
    }
}

/// Frees a block in its stream's order, and after the work that its recorded streams have now. Any other address is
/// ignored.
pub fn free(address: usize) {
    let Some(mut live) = own().map(|allocator| allocator.live.lock()) else { return };
    let Some(allocation) = live.blocks.remove(&address) else { return };
    live.totals.entry(allocation.ordinal).or_default().allocated -= allocation.counted;
    drop(live);
    allocation.pool.note_free(&allocation.block);
    match allocation.fences() {
        Some(fences) if fences.is_empty() => {}
        Some(fences) => allocation.block.drop_after(Box::new(RecordedWork(fences))),
        None => core::mem::forget(allocation.block),
    }
}

impl Allocation {
    /// What has to be passed before the block is reused. `None` if it never may be: one of its streams is being captured,
    /// and nobody tells us when that graph ends.
    fn fences(&self) -> Option<Vec<Fence>> {
        // SAFETY: rule 1 (live streams).
        let stream_of = |handle| unsafe { Stream::foreign(handle) };
        if self.stream != DEFAULT && Fence::is_capturing(&self.device.context.enter().ok()?, stream_of(self.stream)) {
            return None;
        }
        let mut fences = Vec::new();
        for stream in self.recorded_streams.iter().map(|&handle| stream_of(handle)) {
            // The default stream has the same handle on every device, so it could be that of any.
            let mut is_found = false;
            for (ordinal, device) in devices() {
                let (context, scope) = (&*device.context, device.context.enter().ok()?);
                let is_own = stream.handle() == self.stream && ordinal == self.ordinal;
                if stream.belongs_to(&scope, context) {
                    is_found = true;
                    match Fence::is_capturing(&scope, stream) {
                        _ if is_own => {}
                        true if stream.is_default() => context.wait_for_all_work(&scope),
                        true => return None,
                        false => fences.push(Fence::after(&scope, context, stream).ok()?),
                    }
                }
            }
            if !is_found {
                AllDevicesFence::wait_for_pending();
            }
        }
        Some(fences)
    }
}

/// Queues a copy between two devices, each given by its number and an address. Returns the driver's status.
///
/// # Safety
/// As for [`Context::copy_to_peer`](millpond::__private::lending::Context::copy_to_peer). `stream` is one of the source's.
pub unsafe fn copy_between(from: (usize, usize), to: (usize, usize), len: usize, stream: usize) -> Result<i32, Error> {
    let (source, target) = (&open(from.0)?.1.context, &open(to.0)?.1.context);
    // SAFETY: the caller's promise.
    Ok(unsafe { source.copy_to_peer(&source.enter()?, from.1, target, to.1, len, Stream::foreign(stream)) })
}

/// The sums over the pools of the device's streams. All zeros before its first allocation.
pub fn stats(ordinal: usize) -> PoolStats {
    devices().get(&ordinal).map(|device| device.stats()).unwrap_or_default()
}

/// All zeros before the device's first allocation. With `reset_peaks`, the peaks first drop to the current figures.
pub fn totals(ordinal: usize, reset_peaks: bool) -> Totals {
    let Some((allocator, quota)) = own().zip(devices().get(&ordinal).map(|device| &device.quota)) else {
        return Totals::default();
    };
    let mut live = allocator.live.lock();
    let (totals, reserved) = (live.totals.entry(ordinal).or_default(), quota.used.load(Relaxed));
    if reset_peaks {
        totals.peak_allocated = totals.allocated;
        quota.peak.store(reserved, Relaxed);
    }
    Totals { reserved, peak_reserved: quota.peak.load(Relaxed).max(reserved), ..*totals }
}

/// Keeps the pools of a device from growing beyond this share of its memory.
pub fn limit(ordinal: usize, fraction: f64) -> Result<(), Error> {
    let (_, device) = open(ordinal)?;
    device.quota.withheld.store((device.total as f64 * (1.0 - fraction)) as usize, Relaxed);
    Ok(())
}

/// About the longest block that the device has room for.
pub fn room(ordinal: usize) -> Result<usize, Error> {
    let (_, device) = open(ordinal)?;
    let allowed = device.total.saturating_sub(device.quota.withheld.load(Relaxed) + device.quota.used.load(Relaxed));
    Ok(device.context.free_memory(&device.context.enter()?)?.min(allowed) + device.stats().memory.current.idle)
}

/// Gives back every device's idle memory.
pub fn trim() {
    devices().values().for_each(|device| _ = device.trim());
}
