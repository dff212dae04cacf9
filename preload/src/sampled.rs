//! The heap's calls, with sampling. Only the library that `millpond run` loads is built with them.

use crate::objects::is_ours;
use crate::tls::{self, Tls};
use heap::__private::heap::{self as raw, MIN_ALIGN, Slot};
use heap::__private::sampling::{Pick, Resource, Sampler, Samples, alloc_picked, forget_sample, realloc_sampled};
use millpond_probe::cpython::Python;
use millpond_probe::mapped::{Log, Mapped};
use millpond_probe::sampler::{self, Countdown, NativeFrames, tracking};

/// Under Python code, the frames further out than these are mostly the interpreter's.
const FRAMES: NativeFrames = NativeFrames { under_python: 20, is_ours };
/// For a Python object, unwinding would cost most of the sample, and find the interpreter.
const FRAMES_OF_OBJECT: NativeFrames = NativeFrames { under_python: 0, ..FRAMES };

/// A sample weighs at most one part in this many of the live bytes, unless it is light or its block is that large.
const HEAVIEST_SHARE: u64 = 4;
const LIGHT_BYTES: u64 = 32 << 20;

/// For the other copies of the crate in this process: a Rust program's `Millpond`, and pools.
#[unsafe(export_name = "millpond_sampler_2")]
static SAMPLER: Sampler = {
    extern "C" fn pick(size: usize) -> Pick {
        countdown().count_and_pick(size, MIN_ALIGN).unwrap_or(Pick { weight: 0, row: 0 })
    }
    extern "C" fn forget(block: usize) {
        sampler::forget(block);
    }
    Sampler { pick, record, forget }
};

#[unsafe(export_name = "millpond_mapped")]
static MAPPED: Log = Log::EMPTY;

/// For a private, anonymous mapping. Short ones would only push the others out of the log.
pub(crate) fn note_mapping(start: usize, len: usize, caller: usize) {
    if len >= 64 << 10 {
        MAPPED.add(Mapped { start, len, caller });
    }
}

/// This thread's. It lasts as long as the thread, and cannot leave it.
#[inline(always)]
pub(crate) fn countdown() -> &'static Countdown {
    const { assert!(size_of::<Countdown>() <= tls::EXTRA_BYTES) };
    // SAFETY: there is zeroed room for it after the thread's word.
    unsafe { &*Tls::address().add(1).cast() }
}

pub(crate) extern "C" fn record(block: usize, pick: Pick, resource: Resource) {
    sampler::record(countdown(), block, pick, resource, FRAMES);
}

/// The samples of `malloc`'s own blocks.
struct Own(NativeFrames);

impl Samples for Own {
    fn record(&self, block: usize, pick: Pick) {
        // A sample of a size that is thinned much can stand for more than the whole heap. If it is a temporary, it would be
        // taken for the peak.
        let (size, weight) = (countdown().picked_size() as u64, pick.weight);
        let is_heavy = weight > LIGHT_BYTES.max(2 * size);
        let most =
            if is_heavy { (raw::live_bytes() as u64 / HEAVIEST_SHARE).max(LIGHT_BYTES).max(2 * size) } else { weight };
        sampler::record(countdown(), block, Pick { weight: weight.min(most), ..pick }, Resource::Private, self.0);
    }

    #[inline(always)]
    fn forget(&self, block: usize) {
        sampler::forget(block);
    }
}

#[inline(always)]
pub(crate) fn alloc_cached(size: usize, align: usize) -> Option<*mut u8> {
    if countdown().count(raw::index_for(size, align)?.into(), size) {
        None
    } else {
        raw::alloc_cached::<Tls>(size, align)
    }
}

/// For a request that [`alloc_cached`] has turned down.
#[inline(always)]
pub(crate) fn alloc_slow(size: usize, align: usize, zeroed: bool, is_python_object: bool) -> *mut u8 {
    let pick = countdown().pick(size, align);
    let own = Own(if is_python_object { FRAMES_OF_OBJECT } else { FRAMES });
    let block = match pick {
        Some(pick) => alloc_picked::<Tls>(&own, pick, size, align, zeroed),
        None => raw::alloc_slow::<Tls>(size, align, zeroed),
    };
    track_peak(size, pick);
    block
}

/// Small blocks reach this with their samples, so a tracked peak can be short by what lies between two of those.
#[inline(always)]
fn track_peak(size: usize, pick: Option<Pick>) {
    if tracking::is_on() && (size > raw::MAX_SMALL || pick.is_some()) {
        tracking::note(raw::live_bytes());
    }
}

/// Private to the Python package's `track`. Gives the highest live bytes since the last call, and their time.
#[unsafe(no_mangle)]
extern "C" fn millpond_take_peak_1(goes_on: bool, peak: &mut [u64; 2]) {
    *peak = tracking::take(raw::live_bytes(), goes_on);
}

/// # Safety
/// `block` is a block of the heap that the caller gives up.
#[inline(always)]
pub(crate) unsafe fn free_slow(block: *mut u8) {
    forget_sample(&Own(FRAMES), block);
    // SAFETY: the caller's promise.
    unsafe { raw::free_slow::<Tls>(block) }
}

/// # Safety
/// `block` is a block of the heap that the caller owns.
pub(crate) unsafe fn realloc(block: *mut u8, size: usize) -> *mut u8 {
    let pick = countdown().count_and_pick(size, MIN_ALIGN);
    // SAFETY: the caller's promise.
    let new = unsafe { realloc_sampled::<Tls>(&Own(FRAMES), pick, block, size, MIN_ALIGN) };
    track_peak(size, pick);
    new
}

/// Called once, after the heap's and the streams' and ahead of any other library's.
pub(crate) fn register_fork_handlers() {
    extern "C" fn in_child() {
        sampler::after_fork_in_child(countdown());
    }
    // SAFETY: the handlers are safe functions, and this library is never unloaded.
    if unsafe { libc::pthread_atfork(Some(sampler::before_fork), Some(sampler::after_fork_in_parent), Some(in_child)) }
        != 0
    {
        // No sample is ever taken, since a child would write to its parent's board.
        sampler::before_fork();
    }
}

/// Gives samples the Python frames of this interpreter.
///
/// # Safety
/// `thread_state` is its `PyGILState_GetThisThreadState`.
pub(crate) unsafe fn follow_python(
    minor_version: u32,
    is_free_threaded: bool,
    code_type: usize,
    thread_state: unsafe extern "C" fn() -> usize,
    has_objects_on_heap: bool,
) {
    let python = Python { process: 0, minor_version, is_free_threaded, code_type, main_thread: 0 };
    // SAFETY: the caller's promise.
    unsafe { sampler::follow_python(python, thread_state, has_objects_on_heap) }
}
