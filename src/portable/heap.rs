//! The heap's public names on other systems, where they stand for the system's allocator.

use crate::metrics::Stats;
use std::alloc::{GlobalAlloc, Layout, System};

/// The allocator. On this system it is [`System`]: the real heap is for Linux on x86-64 and aarch64.
#[derive(Clone, Copy, Debug, Default)]
pub struct Millpond;

// SAFETY: every call is passed to one allocator as it is.
unsafe impl GlobalAlloc for Millpond {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.realloc(block, layout, new_size) }
    }
}

/// All zeros on this system, whose own allocator keeps no such accounts.
pub fn stats() -> Stats {
    Stats::EMPTY
}

/// Does nothing on this system, and returns 0.
pub fn trim() -> usize {
    0
}

/// Does nothing on this system.
pub fn set_memory_limit(_bytes: usize) {}

/// Fails on this system, whose own allocator cannot spill.
pub fn spill_to(_folder: impl AsRef<std::path::Path>) -> std::io::Result<()> {
    Err(std::io::Error::new(std::io::ErrorKind::Unsupported, "millpond can spill only on Linux"))
}
