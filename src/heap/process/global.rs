//! The heap as Rust's global allocator.

use super::sampled::{alloc_picked, forget_sample, realloc_sampled};
use super::thread::{self, Slot};
use crate::heap::OwnCache;
use crate::heap::map::MAP;
use crate::sampling::{Sampler, sampler};
use crate::space::classes;
use core::alloc::{GlobalAlloc, Layout};
use core::cell::Cell;

/// The allocator. It works in a program, and in a `cdylib` that is opened with `dlopen`.
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: millpond::Millpond = millpond::Millpond;
/// ```
///
/// It serves Rust's allocations only, and leaves the process's `malloc` alone. Under `millpond run` they are sampled.
#[derive(Clone, Copy, Debug, Default)]
pub struct Millpond;

/// Ordinary thread-local storage, which takes none of the static space that `dlopen` can run out of.
pub(super) struct StdSlot;

/// The same, for the fast paths. Where allocations are sampled it stays 0, so they all take the slow paths, and the
/// fast ones need no test for it.
struct UnsampledSlot;

thread_local! {
    static WORD: Cell<usize> = const { Cell::new(0) };
    static SAMPLED_WORD: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: the word starts as 0, is private to these types, and has no destructor, so it lasts as long as its thread.
unsafe impl Slot for UnsampledSlot {
    const SIZED_UP_TO: usize = 512;

    #[inline(always)]
    fn get() -> usize {
        WORD.get()
    }

    fn address() -> *mut usize {
        WORD.with(Cell::as_ptr)
    }
}

// SAFETY: as above. Which of the words it is has been settled before any thread has a cache.
unsafe impl Slot for StdSlot {
    const SIZED_UP_TO: usize = UnsampledSlot::SIZED_UP_TO;

    #[inline(always)]
    fn get() -> usize {
        if sampler().is_some() { SAMPLED_WORD.get() } else { WORD.get() }
    }

    fn address() -> *mut usize {
        if sampler().is_some() { SAMPLED_WORD.with(Cell::as_ptr) } else { UnsampledSlot::address() }
    }
}

/// As `extern "C"` it cannot unwind, so its callers need no frame. These functions are generic so that only a program
/// that uses the heap links it in.
#[inline(never)]
extern "C" fn alloc_slow<S: Slot>(size: usize, align: usize, zeroed: bool) -> *mut u8 {
    match sampler().map(|sampler| (sampler, sampler.pick(size))) {
        None => super::alloc_slow::<S>(size, align, zeroed),
        Some((sampler, Some(pick))) => alloc_picked::<S>(sampler, pick, size, align, zeroed),
        Some(_) if zeroed => super::alloc_zeroed::<S>(size, align),
        Some(_) => super::alloc::<S>(size, align),
    }
}

/// # Safety
/// `block` is a block of this heap that the caller gives up.
#[inline(never)]
unsafe extern "C" fn free_slow<S: Slot>(block: *mut u8) {
    let is_sampling = sampler().inspect(|&sampler| forget_sample(sampler, block)).is_some();
    // SAFETY: the caller's promise.
    unsafe {
        if !(is_sampling && super::free_cached::<S>(block)) {
            super::free_slow::<S>(block);
        }
    }
}

/// # Safety
/// `block` is a block of this heap that the caller owns, with this alignment.
#[inline(never)]
unsafe fn realloc_slow<S: Slot>(sampler: &Sampler, block: *mut u8, size: usize, align: usize) -> *mut u8 {
    // SAFETY: the caller's promise.
    unsafe { realloc_sampled::<S>(sampler, sampler.pick(size), block, size, align) }
}

// SAFETY: by rule 1 (one owner) a block is its caller's alone until it is freed, and nothing here unwinds.
unsafe impl GlobalAlloc for Millpond {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (size, align) = (layout.size(), layout.align());
        super::alloc_cached::<UnsampledSlot>(size, align).unwrap_or_else(|| alloc_slow::<StdSlot>(size, align, false))
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let (size, align) = (layout.size(), layout.align());
        // SAFETY: the block is ours, and has that many bytes.
        let cached = unsafe { super::cleared(super::alloc_cached::<UnsampledSlot>(size, align), size) };
        cached.unwrap_or_else(|| alloc_slow::<StdSlot>(size, align, true))
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let class = match layout.size() {
            size @ ..=UnsampledSlot::SIZED_UP_TO => classes::index_for(size, layout.align()).unwrap_or(0),
            _ => MAP.class(block.addr()),
        };
        // SAFETY: the caller of `dealloc` gives up a block of ours with this layout.
        let push = |cache: OwnCache| unsafe { cache.push(class, block.expose_provenance()) };
        if !thread::cache::<UnsampledSlot>().is_some_and(push) {
            // SAFETY: the caller of `dealloc` gives up a block of ours.
            unsafe { free_slow::<StdSlot>(block) };
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller of `realloc` owns a block of ours with this layout.
        unsafe {
            match sampler() {
                Some(sampler) => realloc_slow::<StdSlot>(sampler, block, new_size, layout.align()),
                None => super::realloc::<UnsampledSlot>(block, new_size, layout.align()),
            }
        }
    }
}
