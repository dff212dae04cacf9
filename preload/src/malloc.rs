//! `malloc` and its family.

use crate::blocks;
use crate::errno::fail;
use core::ffi::{c_int, c_void};
use heap::__private::heap::MIN_ALIGN;
use heap::__private::system::page_size;

#[inline(always)]
fn or_no_memory(block: *mut u8) -> *mut c_void {
    if block.is_null() { fail(libc::ENOMEM) } else { block.cast() }
}

#[inline(always)]
fn allocate(size: usize, align: usize) -> *mut c_void {
    #[inline(never)]
    extern "C" fn slow(size: usize, align: usize) -> *mut c_void {
        or_no_memory(blocks::alloc_slow(size, align, false))
    }
    blocks::alloc_cached(size, align).map_or_else(|| slow(size, align), <*mut u8>::cast)
}

#[inline(always)]
fn allocate_zeroed(count: usize, size: usize) -> *mut c_void {
    or_no_memory(blocks::alloc_zeroed(count.saturating_mul(size)))
}

/// Rounds the alignment up to a power of two.
fn allocate_aligned(align: usize, size: usize) -> *mut c_void {
    align.checked_next_power_of_two().map_or_else(|| fail(libc::EINVAL), |align| allocate(size, align))
}

fn allocate_pages(size: usize) -> *mut c_void {
    allocate(size.checked_next_multiple_of(page_size()).unwrap_or(usize::MAX), page_size())
}

/// # Safety
/// Rule 1 (the C contract).
unsafe fn resize(block: *mut c_void, size: usize) -> *mut c_void {
    if size == 0 && !block.is_null() {
        // SAFETY: rule 1 (the C contract).
        unsafe { blocks::free(block.cast()) };
        return core::ptr::null_mut();
    }
    // SAFETY: rule 1 (the C contract).
    or_no_memory(unsafe { blocks::realloc(block.cast(), size) })
}

/// # Safety
/// `result` is valid for writing.
unsafe fn allocate_into(result: *mut *mut c_void, align: usize, size: usize) -> c_int {
    if !align.is_power_of_two() || align < size_of::<usize>() {
        return libc::EINVAL;
    }
    let block = blocks::alloc(size, align);
    if block.is_null() {
        return libc::ENOMEM;
    }
    // SAFETY: the caller's promise.
    unsafe { result.write(block.cast()) };
    0
}

/// Exports one function under each of the names, and lists those. None calls another, which a program might have replaced.
macro_rules! export {
    ($([$($name:ident),+] $parameters:tt -> $result:ty = $body:expr;)*) => {
        pub(crate) const NAMES: &str = concat!($($(stringify!($name), "\0",)+)*);
        $($(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name $parameters -> $result {
            #[allow(unused_unsafe)]
            // SAFETY: rule 1 (the C contract).
            unsafe { $body }
        }
        )+)*
    };
}

export! {
    [malloc, __libc_malloc] (size: usize) -> *mut c_void = allocate(size, MIN_ALIGN);
    [calloc, __libc_calloc] (count: usize, size: usize) -> *mut c_void = allocate_zeroed(count, size);
    [memalign, aligned_alloc, __libc_memalign] (align: usize, size: usize) -> *mut c_void = allocate_aligned(align, size);
    [posix_memalign] (result: *mut *mut c_void, align: usize, size: usize) -> c_int = allocate_into(result, align, size);
    [valloc, __libc_valloc] (size: usize) -> *mut c_void = allocate(size, page_size());
    [pvalloc, __libc_pvalloc] (size: usize) -> *mut c_void = allocate_pages(size);
    [realloc, __libc_realloc] (block: *mut c_void, size: usize) -> *mut c_void = resize(block, size);
    [reallocarray] (block: *mut c_void, count: usize, size: usize) -> *mut c_void = resize(block, count.saturating_mul(size));
    [free, cfree, __libc_free] (block: *mut c_void) -> () = blocks::free(block.cast());
    [free_sized] (block: *mut c_void, _size: usize) -> () = blocks::free(block.cast());
    [free_aligned_sized] (block: *mut c_void, _align: usize, _size: usize) -> () = blocks::free(block.cast());
    [malloc_usable_size] (block: *mut c_void) -> usize = blocks::usable_size(block.cast());
}
