//! A block from the C library, used as a C program would use it.

use std::ffi::c_void;
use std::hint::black_box;
use std::ops::Range;

pub const PAGE: usize = 4096;

pub struct Block {
    start: *mut u8,
    pub len: usize,
}

// SAFETY: it owns its block, and any thread may free one.
unsafe impl Send for Block {}

impl Block {
    fn adopt(start: *mut c_void, len: usize) -> Self {
        assert!(!black_box(start).is_null(), "no memory for {len} bytes");
        Self { start: black_box(start.cast()), len }
    }

    pub fn new(len: usize) -> Self {
        // SAFETY: the call takes no pointers.
        Self::adopt(unsafe { libc::malloc(len) }, len)
    }

    pub fn zeroed(len: usize) -> Self {
        // SAFETY: the call takes no pointers.
        Self::adopt(unsafe { libc::calloc(1, len) }, len)
    }

    pub fn aligned(align: usize, len: usize) -> Self {
        // SAFETY: the call takes no pointers.
        Self::adopt(unsafe { libc::memalign(align, len) }, len)
    }

    pub fn filled(len: usize) -> Self {
        Self::new(len).written(0..len)
    }

    pub fn write(&mut self, range: Range<usize>) {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside the block.
        unsafe { black_box(self.start).add(range.start).write_bytes(1, range.len()) };
    }

    pub fn written(mut self, range: Range<usize>) -> Self {
        self.write(range);
        self
    }

    /// For a byte that was zeroed or written.
    pub fn read(&self, offset: usize) -> u8 {
        assert!(offset < self.len);
        // SAFETY: the offset is inside the block.
        unsafe { self.start.add(offset).read_volatile() }
    }

    pub fn resize(&mut self, len: usize) {
        // SAFETY: the block is ours, and the old value is forgotten.
        std::mem::forget(std::mem::replace(self, Self::adopt(unsafe { libc::realloc(self.start.cast(), len) }, len)));
    }

    fn whole_pages(&self, most: usize) -> (*mut c_void, usize) {
        let skipped = self.start.align_offset(PAGE).min(self.len);
        (self.start.wrapping_add(skipped).cast(), (self.len - skipped).min(most) / PAGE * PAGE)
    }

    /// Makes its first page a guard page, or an ordinary one again.
    pub fn guard(&mut self, is_guarded: bool) {
        let (start, len) = self.whole_pages(PAGE);
        let access = if is_guarded { libc::PROT_NONE } else { libc::PROT_READ | libc::PROT_WRITE };
        // SAFETY: the page is the block's own. A use of it while it is guarded ends the process.
        unsafe { libc::mprotect(start, len, access) };
    }

    pub fn ask_for_huge_pages(self) -> Self {
        let (start, len) = self.whole_pages(usize::MAX);
        // SAFETY: this advice leaves contents alone.
        unsafe { libc::madvise(start, len, libc::MADV_HUGEPAGE) };
        self
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block is ours.
        unsafe { libc::free(black_box(self.start).cast()) };
    }
}
