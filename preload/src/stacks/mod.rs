//! The heap's calls, with sampling. Only the library that `millpond run` loads is built with them.
//!
//! A sampled block is cut to size, however small, so that freeing it takes the slow path and no other `free` has to
//! look for it.

// The layers, bottom up. Each imports only from those before it.
mod mappings;

mod interpreter;
mod native;
mod pace;
mod scratch;
mod sites;

mod forks;
mod threads;

pub(crate) use forks::register_fork_handlers;
pub(crate) use heap::__private::{MIN_ALIGN, fatal, free_cached, owns, page_size, usable_size};
pub(crate) use interpreter::follow_python;
pub(crate) use pace::Pace;

use heap::__private::cpython::Stack;
use heap::__private::{self as raw, GRANULE, MAX_MEDIUM, Pick, Resource, Sampler, Slot, board, keeping_errno};

/// The most native frames of a stack that has Python frames. Those further out are mostly the interpreter's.
const NATIVE_UNDER_PYTHON: usize = 20;

/// For the other copies of the crate in this process: a Rust program's `Millpond`, and pools.
#[unsafe(export_name = "millpond_sampler_1")]
static SAMPLER: Sampler = {
    extern "C" fn pick(size: usize) -> Pick {
        Pace::own().count_and_pick(size, MIN_ALIGN).unwrap_or(Pick { weight: 0, row: 0 })
    }
    extern "C" fn record_block(block: usize, pick: Pick, resource: Resource) {
        record(block, pick, resource, NATIVE_UNDER_PYTHON);
    }
    extern "C" fn forget(block: usize) {
        sites::remove(block);
    }
    Sampler { pick, record: record_block, forget }
};

#[inline(always)]
pub(crate) fn alloc_cached<S: Slot>(size: usize, align: usize) -> Option<*mut u8> {
    if Pace::own().count(raw::index_for(size, align)?.into(), size) {
        None
    } else {
        raw::alloc_cached::<S>(size, align)
    }
}

#[inline(always)]
fn alloc_and_sample<S: Slot>(size: usize, align: usize, zeroed: bool, native_frames: usize) -> *mut u8 {
    let Some(pick) = Pace::own().pick(size, align) else { return raw::alloc_slow::<S>(size, align, zeroed) };
    // No size class has such an alignment.
    let block = raw::alloc_slow::<S>(size, if size > MAX_MEDIUM { align } else { align.max(2 * GRANULE) }, zeroed);
    record(block.addr(), pick, Resource::Private, native_frames);
    block
}

/// For a request that [`alloc_cached`] has turned down.
#[inline(never)]
pub(crate) fn alloc_slow<S: Slot>(size: usize, align: usize, zeroed: bool) -> *mut u8 {
    alloc_and_sample::<S>(size, align, zeroed, NATIVE_UNDER_PYTHON)
}

/// The same for a Python object. Unwinding would cost most of the sample, and find the interpreter.
#[inline(always)]
pub(crate) fn alloc_object<S: Slot>(size: usize) -> *mut u8 {
    alloc_and_sample::<S>(size, MIN_ALIGN, false, 0)
}

#[inline(always)]
pub(crate) fn alloc<S: Slot>(size: usize, align: usize) -> *mut u8 {
    alloc_cached::<S>(size, align).unwrap_or_else(|| alloc_slow::<S>(size, align, false))
}

#[inline(always)]
pub(crate) fn alloc_zeroed<S: Slot>(size: usize, align: usize) -> *mut u8 {
    let Some(block) = alloc_cached::<S>(size, align) else { return alloc_slow::<S>(size, align, true) };
    // SAFETY: the block is ours until we return it.
    unsafe { block.write_bytes(0, size) };
    block
}

/// # Safety
/// `block` is a block of the heap that the caller gives up.
pub(crate) unsafe fn free_slow<S: Slot>(block: *mut u8) {
    forget(block);
    // SAFETY: the caller's promise.
    unsafe { raw::free_slow::<S>(block) }
}

/// Counts as a free and an allocation.
///
/// # Safety
/// `block` is a block of the heap that the caller owns.
pub(crate) unsafe fn realloc<S: Slot>(block: *mut u8, size: usize, align: usize) -> *mut u8 {
    // First, because another thread may be given the address as soon as the block has moved.
    forget(block);
    // SAFETY: the caller's promise.
    let resize = || unsafe { raw::realloc::<S>(block, size, align) };
    let Some(pick) = Pace::own().count_and_pick(size, align) else { return resize() };
    let new = if size > MAX_MEDIUM { resize() } else { raw::alloc_slow::<S>(size, 2 * GRANULE, false) };
    if size <= MAX_MEDIUM && !new.is_null() {
        // SAFETY: both blocks are ours, and both hold the bytes that are copied.
        unsafe { new.copy_from_nonoverlapping(block, size.min(usable_size(block))) };
        // SAFETY: the caller's promise.
        unsafe { raw::free_slow::<S>(block) };
    }
    record(new.addr(), pick, Resource::Private, NATIVE_UNDER_PYTHON);
    new
}

/// Enters `block` under the calling thread's stack. It is published before the caller can fill it.
#[inline(never)]
fn record(block: usize, pick: Pick, resource: Resource, native_under_python: usize) {
    let capture = || {
        let sites = sites::open(pick.weight)?;
        let python = interpreter::current();
        let stack = python.map_or(Stack::EMPTY, |(python, thread)| {
            sites.publish_interpreter(python);
            python.capture(thread, |frame| sites.name_frame(&python, frame))
        });
        let mut slot = board::Slot::new(resource, stack.frames(), stack.own);
        native::add_callers(&mut slot, if stack.frames().is_empty() { usize::MAX } else { native_under_python });
        sites.add(block, pick.weight, &slot)
    };
    let sample = || {
        if let Some(_guard) = forks::begin_sample().filter(|_| block != 0) {
            scratch::run(|| _ = capture());
        }
    };
    keeping_errno(|| Pace::own().pay_for(pick, sample));
}

#[inline(always)]
fn forget(block: *mut u8) {
    if raw::is_cut_to_size(block) {
        sites::remove(block.addr());
    }
}
