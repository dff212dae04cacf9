//! Making the C library's own `malloc` and `free` lead here.
//!
//! Preloading wins only the searches that begin at the program. A library that is opened with `RTLD_DEEPBIND` searches its
//! own dependencies first, and `ctypes.CDLL("libc.so.6").free` searches nothing else. Either would give our blocks to glibc.
//! So the entries in the C library's symbol table are pointed at our functions. Every such search follows a `dlopen`, and a
//! process that makes none is spared the pages that this copies.

use crate::objects::{self, Object};
use crate::symbol::{Home, Symbol};
use crate::{control, foreign, intercept, malloc};
use core::arch::naked_asm;
use core::ffi::{CStr, c_int};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use heap::__private::system::{keeping_errno, page_size};

// SAFETY: they are only jumped to.
static DLOPEN: Symbol<usize> = unsafe { Symbol::new(c"dlopen", &[Home::Next]) };
// SAFETY: as above.
static DLMOPEN: Symbol<usize> = unsafe { Symbol::new(c"dlmopen", &[Home::Next]) };

/// The id of the process that is changing the table, or 0. A forked child may find its parent's here.
static WRITER: AtomicU32 = AtomicU32::new(0);
/// Whether the allocator's functions, and the intercepted ones, have been seen to.
static IS_DONE: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

/// The pages of the segment that has `address`, and their protection.
fn segment_of(library: &Object, address: usize) -> Option<(usize, usize, c_int)> {
    let header = core::ptr::with_exposed_provenance::<libc::Elf64_Ehdr>(library.bias);
    // SAFETY: the C library begins with its header, and its program headers follow in the same segment.
    let segments = unsafe {
        let first = header.byte_add((*header).e_phoff as usize).cast::<libc::Elf64_Phdr>();
        core::slice::from_raw_parts(first, (*header).e_phnum.into())
    };
    let offset = (address - library.bias) as u64;
    let has_it = |segment: &&libc::Elf64_Phdr| offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz;
    let segment = segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD).find(has_it)?;
    let rights = [(libc::PF_R, libc::PROT_READ), (libc::PF_W, libc::PROT_WRITE), (libc::PF_X, libc::PROT_EXEC)];
    let protection = rights.iter().filter(|(flag, _)| segment.p_flags & flag != 0).map(|(_, right)| right).sum();
    let start = library.bias + segment.p_vaddr as usize;
    Some((start - start % page_size(), start % page_size() + segment.p_memsz as usize, protection))
}

/// Calls `change` with a function that redirects one name. `None` if the table cannot be written.
fn with_open_table(change: impl FnOnce(&Object, &dyn Fn(&CStr))) -> Option<()> {
    let (library, ours) = (objects::c_library()?, objects::from_ours().next()?);
    let (start, len, protection) = segment_of(library, library.definitions(c"malloc").next()?.0.addr())?;
    // SAFETY: the segment keeps every right that it has.
    let protect = |protection: c_int| unsafe { libc::syscall(libc::SYS_mprotect, start, len, protection) } == 0;
    if !protect(protection | libc::PROT_WRITE) {
        return None;
    }
    change(library, &|name| {
        let Some(address) = ours.address_of(name) else { return };
        for (symbol, _) in library.definitions(name) {
            // SAFETY: the entry is writable now, and aligned. The loader reads the word whole, and adds the bias to it.
            let value = unsafe { AtomicU64::from_ptr((&raw const (*symbol).st_value).cast_mut()) };
            value.store(address.wrapping_sub(library.bias) as u64, Relaxed);
        }
    });
    protect(protection);
    Some(())
}

fn redirect_allocator() {
    foreign::look_up_now();
    let names = [malloc::NAMES, control::NAMES].into_iter().flat_map(|names| names.split_inclusive('\0'));
    with_open_table(|_, redirect| {
        names.filter_map(|name| CStr::from_bytes_with_nul(name.as_bytes()).ok()).for_each(redirect)
    });
}

/// A deeply bound library has our blocks now, so the heap has to hear of its `mprotect` too. A function that we pass to
/// another preloaded library stays as it is: that one may look for the C library's later, and would find ours.
fn redirect_intercepted() {
    with_open_table(|library, redirect| {
        intercept::for_each(|name, next| {
            if next.is_some() && next == library.address_of(name) {
                redirect(name);
            }
        });
    });
}

fn once(is_done: &AtomicBool, work: fn()) {
    if is_done.load(Acquire) {
        return;
    }
    let this_process = std::process::id();
    while WRITER.swap(this_process, Acquire) == this_process {
        std::thread::yield_now();
    }
    if !is_done.load(Relaxed) {
        keeping_errno(work);
        is_done.store(true, Release);
    }
    WRITER.store(0, Release);
}

/// Returns the function to go on to.
fn prepare(next: &Symbol<usize>, flags: c_int) -> usize {
    extern "C" fn missing() -> usize {
        0
    }
    once(&IS_DONE[0], redirect_allocator);
    if flags & libc::RTLD_DEEPBIND != 0 {
        once(&IS_DONE[1], redirect_intercepted);
    }
    next.get().unwrap_or((missing as *const ()).addr())
}

extern "C" fn before_dlopen(_path: usize, flags: c_int) -> usize {
    prepare(&DLOPEN, flags)
}

extern "C" fn before_dlmopen(_namespace: usize, _path: usize, flags: c_int) -> usize {
    prepare(&DLMOPEN, flags)
}

/// Defines a function of up to three arguments that calls `$before` with them, and then jumps to what that returns. It has to
/// be a jump: the loader finds the caller's `RUNPATH` and `$ORIGIN` by the return address.
macro_rules! jump_after {
    ($name:ident, $before:ident) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                "push rdi", "push rsi", "push rdx", "call {}", "pop rdx", "pop rsi", "pop rdi", "jmp rax",
                sym $before,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                "stp x0, x1, [sp, -32]!", "stp x2, x30, [sp, 16]", "bl {}", "mov x16, x0",
                "ldp x2, x30, [sp, 16]", "ldp x0, x1, [sp], 32", "br x16",
                sym $before,
            );
        }
    };
}

jump_after!(dlopen, before_dlopen);
jump_after!(dlmopen, before_dlmopen);

/// The sampler has to forget what it knows of the code that goes.
#[cfg(feature = "stacks")]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlclose(handle: *mut core::ffi::c_void) -> c_int {
    type Close = unsafe extern "C" fn(*mut core::ffi::c_void) -> c_int;
    // SAFETY: the type is that of the C function.
    static NEXT: Symbol<Close> = unsafe { Symbol::new(c"dlclose", &[Home::Next]) };
    // SAFETY: the argument is our caller's.
    let result = NEXT.get().map_or(-1, |next| unsafe { next(handle) });
    millpond_probe::sampler::note_unload();
    result
}
