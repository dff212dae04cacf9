//! The sampler's own memory. Its few tables each get a mapping.

use core::alloc::{GlobalAlloc, Layout};

struct Mappings;

#[global_allocator]
static MAPPINGS: Mappings = Mappings;

// SAFETY: each block is a new mapping, and nothing in this library is aligned to more than a page.
unsafe impl GlobalAlloc for Mappings {
    /// The calls here are raw because libraries hook libc's.
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: without `MAP_FIXED` nothing is replaced.
        let start = unsafe { libc::syscall(libc::SYS_mmap, 0usize, layout.size(), access, flags, -1, 0usize) };
        if start == -1 {
            return core::ptr::null_mut();
        }
        // The command knows millpond's own tables by this advice, and takes no pointer in them for a block's holder.
        // SAFETY: it changes no contents.
        unsafe { libc::syscall(libc::SYS_madvise, start, layout.size(), libc::MADV_RANDOM) };
        start as *mut u8
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise. New pages are zeroed.
        unsafe { self.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller gives up one of our mappings.
        unsafe { libc::syscall(libc::SYS_munmap, block, layout.size()) };
    }
}
