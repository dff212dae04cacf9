//! The process's CPython, if it has one. Its small objects are put on the heap under `millpond run`, and if it may spill.
//!
//! `PYTHONMALLOC=malloc` would do that too, but children inherit it, and a free-threaded interpreter refuses to start
//! with it. An allocator that is set before the interpreter starts gives way to that variable and to `-X dev`.

use crate::raw::{self, MIN_ALIGN};
use crate::tls::Tls;
use core::ffi::{CStr, c_char, c_int};
use heap::__private::{cpython::Python, keep_address_order, symbol_if_watched};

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

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = at_load;

extern "C" fn at_load() {
    if let Some(python) = find() {
        let _has_objects = !python.is_free_threaded && set_allocator().is_some();
        #[cfg(feature = "stacks")]
        crate::stacks::follow_python(python, _has_objects);
    }
}

/// `None` also in a process that is not watched and may not spill.
///
/// # Safety
/// `T` is as wide as a pointer, and is the type of the address of `name`.
pub(crate) unsafe fn symbol<T>(name: &CStr) -> Option<T> {
    let address = symbol_if_watched(name);
    // SAFETY: the caller's promise.
    (!address.is_null()).then(|| unsafe { core::mem::transmute_copy(&address) })
}

fn find() -> Option<Python> {
    // SAFETY: that is its type. It may be called before the interpreter starts, and returns a C string.
    let version = unsafe { CStr::from_ptr(symbol::<extern "C" fn() -> *const c_char>(c"Py_GetVersion")?()) };
    let version = version.to_str().ok()?;
    let minor_version = version.strip_prefix("3.")?.split('.').next()?.parse().ok()?;
    // SAFETY: any address is a valid `usize`.
    let [code_type, without_gil] = [c"PyCode_Type", c"_Py_MergeZeroLocalRefcount"].map(|name| unsafe { symbol(name) });
    let is_free_threaded = without_gil.is_some() || version.contains("free-threading");
    let python = Python { process: 0, minor_version, is_free_threaded, code_type: code_type?, main_thread: 0 };
    (minor_version >= Python::OLDEST_VERSION).then_some(python)
}

/// `None` if the interpreter keeps its own.
fn set_allocator() -> Option<()> {
    // SAFETY: the name is a C string, and the loader reads the environment too.
    let choice = unsafe { libc::getenv(c"PYTHONMALLOC".as_ptr()).as_ref() };
    // SAFETY: those are their types.
    let (set, is_initialised) = unsafe {
        (
            symbol::<extern "C" fn(c_int, &Allocator)>(c"PyMem_SetAllocator")?,
            symbol::<extern "C" fn() -> c_int>(c"Py_IsInitialized")?,
        )
    };
    // A function whose address a program without PIE takes is found in that program, as `malloc` is in Debian's Python.
    // SAFETY: any address is a valid `usize`.
    let is_ours = |name| unsafe { symbol(name) }.is_some_and(crate::symbol::is_ours);
    let is_our_malloc = [c"malloc", c"calloc", c"posix_memalign"].into_iter().any(is_ours);
    // Behind another allocator, the user has chosen that one. And objects that exist already must not change theirs.
    (choice.is_none_or(|&first| first == 0) && is_our_malloc && is_initialised() == 0).then_some(())?;
    keep_address_order();
    DOMAINS.into_iter().for_each(|domain| set(domain, &Allocator { context: 0, malloc, calloc, realloc, free }));
    Some(())
}

extern "C" fn malloc(_: usize, size: usize) -> Pointer {
    #[inline(never)]
    extern "C" fn slow(size: usize) -> Pointer {
        #[cfg(feature = "stacks")]
        return raw::alloc_object::<Tls>(size);
        #[cfg(not(feature = "stacks"))]
        raw::alloc_slow::<Tls>(size, MIN_ALIGN, false)
    }
    raw::alloc_cached::<Tls>(size, MIN_ALIGN).unwrap_or_else(|| slow(size))
}

extern "C" fn calloc(_: usize, count: usize, size: usize) -> Pointer {
    raw::alloc_zeroed::<Tls>(count.saturating_mul(size), MIN_ALIGN)
}

/// # Safety
/// Rule 1 (the C contract).
unsafe extern "C" fn realloc(_: usize, block: Pointer, size: usize) -> Pointer {
    // SAFETY: the caller's promise. For Python a size of 0 keeps the block.
    unsafe { crate::malloc::resize(block.cast(), size.max(1)) }.cast()
}

/// # Safety
/// Rule 1 (the C contract).
unsafe extern "C" fn free(_: usize, block: Pointer) {
    // SAFETY: the caller's promise.
    unsafe { crate::malloc::release(block.cast()) }
}
