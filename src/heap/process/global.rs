//! The heap as Rust's global allocator.

use super::thread::{self, Slot};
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
/// It serves Rust's allocations only, and leaves the process's `malloc` alone.
#[derive(Clone, Copy, Debug, Default)]
pub struct Millpond;

/// Ordinary thread-local storage, which takes none of the static space that `dlopen` can run out of.
pub(super) struct StdSlot;

thread_local! {
    static WORD: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: the word starts as 0, is private to this type, and has no destructor, so it lasts as long as its thread.
unsafe impl Slot for StdSlot {
    #[inline(always)]
    fn get() -> usize {
        WORD.get()
    }

    fn address() -> *mut usize {
        WORD.with(Cell::as_ptr)
    }
}

// SAFETY: by rule 1 (one owner) a block is its caller's alone until it is freed, and nothing here unwinds.
unsafe impl GlobalAlloc for Millpond {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        super::alloc::<StdSlot>(layout.size(), layout.align())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        super::alloc_zeroed::<StdSlot>(layout.size(), layout.align())
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // The layout gives the class without the page map, since `realloc` never keeps a block across small classes.
        let cached = thread::cache::<StdSlot>().zip(classes::index_for(layout.size(), layout.align()));
        if !cached.is_some_and(|(cache, class)| cache.push(class, block.expose_provenance())) {
            // SAFETY: the caller of `dealloc` gives up a block of ours.
            unsafe { super::free_slow::<StdSlot>(block) };
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller of `realloc` owns a block of ours with this alignment.
        unsafe { super::realloc::<StdSlot>(block, new_size, layout.align()) }
    }
}
