//! `malloc` and its family.

use crate::foreign;
use crate::raw::{self, MIN_ALIGN};
use crate::tls::Tls;
use core::ffi::{c_int, c_void};
use core::ptr::null_mut;

#[cold]
pub(crate) fn fail(error: c_int) -> *mut c_void {
    // SAFETY: `errno` is this thread's own.
    unsafe { *libc::__errno_location() = error };
    null_mut()
}

#[inline(always)]
fn or_no_memory(block: *mut u8) -> *mut c_void {
    if block.is_null() { fail(libc::ENOMEM) } else { block.cast() }
}

#[inline(always)]
fn allocate(size: usize, align: usize) -> *mut c_void {
    #[inline(never)]
    extern "C" fn slow(size: usize, align: usize) -> *mut c_void {
        or_no_memory(raw::alloc_slow::<Tls>(size, align, false))
    }
    raw::alloc_cached::<Tls>(size, align).map_or_else(|| slow(size, align), <*mut u8>::cast)
}

#[inline(always)]
fn allocate_zeroed(count: usize, size: usize) -> *mut c_void {
    or_no_memory(raw::alloc_zeroed::<Tls>(count.saturating_mul(size), MIN_ALIGN))
}

/// Rounds the alignment up to a power of two.
fn allocate_aligned(align: usize, size: usize) -> *mut c_void {
    align.checked_next_power_of_two().map_or_else(|| fail(libc::EINVAL), |align| allocate(size, align))
}

fn allocate_pages(size: usize) -> *mut c_void {
    allocate(size.checked_next_multiple_of(raw::page_size()).unwrap_or(usize::MAX), raw::page_size())
}

/// # Safety
/// Rule 1 (the C contract).
#[inline(always)]
pub(crate) unsafe fn release(block: *mut c_void) {
    #[inline(never)]
    unsafe extern "C" fn slow(block: *mut c_void) {
        if block.is_null() {
        } else if raw::owns(block.cast()) {
            // SAFETY: rule 1 (the C contract).
            unsafe { raw::free_slow::<Tls>(block.cast()) }
        } else {
            // SAFETY: rule 1 (the C contract).
            unsafe { foreign::free(block) }
        }
    }
    // SAFETY: rule 1 (the C contract).
    unsafe {
        if !raw::free_cached::<Tls>(block.cast()) {
            slow(block);
        }
    }
}

/// # Safety
/// Rule 1 (the C contract).
pub(crate) unsafe fn resize(block: *mut c_void, size: usize) -> *mut c_void {
    if block.is_null() {
        return allocate(size, MIN_ALIGN);
    }
    if size > 0 && raw::owns(block.cast()) {
        // SAFETY: rule 1 (the C contract).
        return or_no_memory(unsafe { raw::realloc::<Tls>(block.cast(), size, MIN_ALIGN) });
    }
    let mut new = null_mut();
    if size > 0 {
        new = allocate(size, MIN_ALIGN);
        if new.is_null() {
            return new;
        }
        // SAFETY: rule 1 (the C contract). The block is glibc's, and both hold the bytes that are copied.
        unsafe { new.copy_from_nonoverlapping(block, size.min(foreign::usable_size(block))) };
    }
    // SAFETY: rule 1 (the C contract).
    unsafe { release(block) };
    new
}

/// # Safety
/// Rule 1 (the C contract).
unsafe fn usable_size(block: *mut c_void) -> usize {
    if block.is_null() {
        0
    } else if raw::owns(block.cast()) {
        raw::usable_size(block.cast())
    } else {
        // SAFETY: rule 1 (the C contract).
        unsafe { foreign::usable_size(block) }
    }
}

/// # Safety
/// `result` is valid for writing.
unsafe fn allocate_into(result: *mut *mut c_void, align: usize, size: usize) -> c_int {
    if !align.is_power_of_two() || align < size_of::<usize>() {
        return libc::EINVAL;
    }
    let block = raw::alloc::<Tls>(size, align);
    if block.is_null() {
        return libc::ENOMEM;
    }
    // SAFETY: the caller's promise.
    unsafe { result.write(block.cast()) };
    0
}

/// Exports one function under each of the names. None calls another, which a program might have replaced.
macro_rules! export {
    ($([$($name:ident),+] $parameters:tt -> $result:ty = $body:expr;)*) => {$($(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name $parameters -> $result {
            #[allow(unused_unsafe)]
            // SAFETY: rule 1 (the C contract).
            unsafe { $body }
        }
    )+)*};
}

export! {
    [malloc, __libc_malloc] (size: usize) -> *mut c_void = allocate(size, MIN_ALIGN);
    [calloc, __libc_calloc] (count: usize, size: usize) -> *mut c_void = allocate_zeroed(count, size);
    [memalign, aligned_alloc, __libc_memalign] (align: usize, size: usize) -> *mut c_void = allocate_aligned(align, size);
    [posix_memalign] (result: *mut *mut c_void, align: usize, size: usize) -> c_int = allocate_into(result, align, size);
    [valloc, __libc_valloc] (size: usize) -> *mut c_void = allocate(size, raw::page_size());
    [pvalloc, __libc_pvalloc] (size: usize) -> *mut c_void = allocate_pages(size);
    [realloc, __libc_realloc] (block: *mut c_void, size: usize) -> *mut c_void = resize(block, size);
    [reallocarray] (block: *mut c_void, count: usize, size: usize) -> *mut c_void = resize(block, count.saturating_mul(size));
    [free, cfree, __libc_free] (block: *mut c_void) -> () = release(block);
    [free_sized] (block: *mut c_void, _size: usize) -> () = release(block);
    [free_aligned_sized] (block: *mut c_void, _align: usize, _size: usize) -> () = release(block);
    [malloc_usable_size] (block: *mut c_void) -> usize = usable_size(block);
}
