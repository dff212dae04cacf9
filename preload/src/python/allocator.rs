//! The heap as CPython's allocator of objects.

use super::count;
use super::symbols::symbol;
use crate::objects::is_ours;
use crate::{blocks, sampling};
use core::ffi::c_int;
use heap::__private::heap::MIN_ALIGN;

/// `PYMEM_DOMAIN_MEM` and `PYMEM_DOMAIN_OBJ`. The third domain is on `malloc` already.
const DOMAINS: [c_int; 2] = [1, 2];

type Pointer = *mut u8;

/// `PyMemAllocatorEx`.
#[repr(C)]
struct Allocator {
    context: usize,
    malloc: extern "C" fn(usize, usize) -> Pointer,
    calloc: extern "C" fn(usize, usize, usize) -> Pointer,
    realloc: unsafe extern "C" fn(usize, Pointer, usize) -> Pointer,
    free: unsafe extern "C" fn(usize, Pointer),
}

/// For the constructor. `None` if the interpreter keeps its own.
pub(super) fn install() -> Option<()> {
    // SAFETY: the name is a C string, and the loader reads the environment too.
    let choice = unsafe { libc::getenv(c"PYTHONMALLOC".as_ptr()).as_ref() };
    // SAFETY: those are their types.
    let (set, is_initialised, malloc_in_force) = unsafe {
        (
            symbol::<extern "C" fn(c_int, &Allocator)>(c"PyMem_SetAllocator")?,
            symbol::<extern "C" fn() -> c_int>(c"Py_IsInitialized")?,
            symbol::<usize>(c"malloc")?,
        )
    };
    // Behind another allocator, the user has chosen that one. And objects that exist already must not change theirs.
    if choice.is_some_and(|&first| first != 0) || !is_ours(malloc_in_force) || is_initialised() != 0 {
        return None;
    }
    count::install()?;
    DOMAINS.into_iter().for_each(|domain| set(domain, &Allocator { context: 0, malloc, calloc, realloc, free }));
    Some(())
}

#[inline(always)]
fn counted(block: Pointer) -> Pointer {
    count::add((!block.is_null()).into());
    block
}

extern "C" fn malloc(_: usize, size: usize) -> Pointer {
    #[inline(never)]
    extern "C" fn slow(size: usize) -> Pointer {
        counted(sampling::alloc_slow(size, MIN_ALIGN, false, true))
    }
    let Some(block) = blocks::alloc_cached(size, MIN_ALIGN) else { return slow(size) };
    count::add(1);
    block
}

extern "C" fn calloc(_: usize, count: usize, size: usize) -> Pointer {
    counted(blocks::alloc_zeroed(count.saturating_mul(size)))
}

/// # Safety
/// Rule 1 (the C contract).
unsafe extern "C" fn realloc(_: usize, block: Pointer, size: usize) -> Pointer {
    // SAFETY: the caller's promise. For Python a size of 0 keeps the block.
    let new = unsafe { blocks::realloc(block, size.max(1)) };
    if block.is_null() { counted(new) } else { new }
}

/// # Safety
/// Rule 1 (the C contract).
unsafe extern "C" fn free(_: usize, block: Pointer) {
    if !block.is_null() {
        count::add(-1);
        // SAFETY: the caller's promise.
        unsafe { blocks::free(block) }
    }
}
