//! The sampler's own memory. Its few tables each get a mapping.

use core::alloc::{GlobalAlloc, Layout};

struct Mappings;

#[global_allocator]
static MAPPINGS: Mappings = Mappings;

/// Zeroed pages, or null. The calls here are raw because libraries hook libc's.
pub(super) fn map(len: usize) -> *mut u8 {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: without `MAP_FIXED` nothing is replaced.
    let start = unsafe { libc::syscall(libc::SYS_mmap, 0usize, len, access, flags, -1, 0usize) };
    if start == -1 { core::ptr::null_mut() } else { start as *mut u8 }
}

// SAFETY: each block is a new mapping, and nothing in this library is aligned to more than a page.
unsafe impl GlobalAlloc for Mappings {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        map(layout.size())
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller gives up one of our mappings.
        unsafe { libc::syscall(libc::SYS_munmap, block, layout.size()) };
    }
}
