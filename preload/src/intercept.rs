//! Calls of the program's that the heap has to hear of. Each is passed on to the next definition, usually glibc's.

use crate::errno::fail;
use crate::sampling;
use crate::symbol::{Home, Symbol, c_name};
use core::arch::naked_asm;
use core::ffi::{CStr, c_char, c_int, c_void};
use heap::__private::heap::{HOOKED, Next, hook, stop_helper};
use libc::{gid_t, uid_t};

/// Defines functions that end the helper thread first, and `for_each`.
///
/// The kernel refuses a namespace to a process with a second thread. And glibc makes each change of ids on every thread,
/// and aborts if they disagree, as they do when only the program's own thread has kept its capabilities.
macro_rules! without_helper {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        $(mod $name {
            use super::*;

            pub(super) static NEXT: Symbol<unsafe extern "C" fn($($type),*) -> c_int> =
                // SAFETY: the type is that of the C function.
                unsafe { Symbol::new(c_name!($name), &[Home::Next]) };

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
                stop_helper();
                // SAFETY: the arguments are our caller's.
                NEXT.get().map_or_else(missing, |next| unsafe { next($($argument),*) })
            }
        })*

        /// Calls `visit` with the name of each function in this file, and the address that it passes its calls to.
        pub(crate) fn for_each(mut visit: impl FnMut(&'static CStr, Option<usize>)) {
            $(visit($name::NEXT.name(), $name::NEXT.address());)*
            NEXT_HOOKED.iter().for_each(|next| visit(next.name(), next.address()));
        }
    };
}

without_helper! {
    setns(descriptor: c_int, kind: c_int);
    unshare(flags: c_int);
    capset(header: *mut c_void, data: *const c_void);
    setuid(user: uid_t);
    setgid(group: gid_t);
    seteuid(user: uid_t);
    setegid(group: gid_t);
    setreuid(real: uid_t, effective: uid_t);
    setregid(real: gid_t, effective: gid_t);
    setresuid(real: uid_t, effective: uid_t, saved: uid_t);
    setresgid(real: gid_t, effective: gid_t, saved: gid_t);
    setgroups(count: usize, groups: *const gid_t);
    initgroups(user: *const c_char, group: gid_t);
}

fn missing() -> c_int {
    fail(libc::ENOSYS);
    -1
}

/// Defines the functions of [`HOOKED`]. Other libraries, such as UCX, overwrite the first bytes of such functions, so each has
/// some to spare.
macro_rules! hooked {
    ($($index:literal $name:ident $way:ident),*) => {
        // SAFETY: they are only used as addresses.
        static NEXT_HOOKED: [Symbol<usize>; HOOKED.len()] = [$(unsafe { Symbol::new(c_name!($name), &[Home::Next]) }),*];

        $(#[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            hooked!($way $index);
        })*
    };
    (plain $index:literal) => {
        #[cfg(target_arch = "x86_64")]
        naked_asm!("jmp {}", ".zero 32", sym hook::<Following, $index>);
        #[cfg(target_arch = "aarch64")]
        naked_asm!("b {}", ".zero 32", sym hook::<Following, $index>);
    };
    (with_caller $index:literal) => {
        #[cfg(target_arch = "x86_64")]
        naked_asm!(
            ".cfi_startproc", "push qword ptr [rsp]", ".cfi_def_cfa_offset 16", "call {}", "pop rcx", ".cfi_def_cfa_offset 8", "ret",
            ".cfi_endproc", ".zero 32", sym map::<$index>,
        );
        #[cfg(target_arch = "aarch64")]
        naked_asm!("mov x6, x30", "b {}", ".zero 32", sym map::<$index>);
    };
}

hooked! {
    0 syscall plain, 1 mmap with_caller, 2 mmap64 with_caller, 3 mprotect plain, 4 pkey_mprotect plain, 5 madvise plain,
    6 mlock plain, 7 mlock2 plain, 8 mlockall plain, 9 munlockall plain, 10 _exit plain, 11 _Exit plain,
    12 _Fork plain, 13 clone plain
}

/// # Safety
/// As for `mmap`.
unsafe extern "C-unwind" fn map<const INDEX: usize>(
    hint: usize,
    len: usize,
    protection: usize,
    flags: usize,
    file: usize,
    offset: usize,
    caller: usize,
) -> isize {
    // SAFETY: the caller's promise.
    let start = unsafe { hook::<Following, INDEX>(hint, len, protection, flags, file, offset, 0) };
    if start != -1 && flags as c_int & (libc::MAP_ANONYMOUS | libc::MAP_SHARED) == libc::MAP_ANONYMOUS {
        sampling::note_mapping(start.cast_unsigned(), len, caller);
    }
    start
}

struct Following;

// SAFETY: the list above is in the order of `HOOKED`.
unsafe impl Next for Following {
    #[inline]
    fn address(index: usize) -> Option<usize> {
        NEXT_HOOKED[index].address()
    }
}
