//! Calls of the program's that the heap has to hear of. Each is passed on to the next definition, usually glibc's.

use crate::errno::fail;
use crate::symbol::{Home, Symbol, c_name};
use core::ffi::{CStr, c_char, c_int, c_void};
use heap::__private::heap::{follow_advice, report_advice, report_protection, stop_helper};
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
            [&MPROTECT, &MADVISE].into_iter().for_each(|next| visit(next.name(), next.address()));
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

type OnPages = unsafe extern "C" fn(*mut c_void, usize, c_int) -> c_int;

// SAFETY: the type is that of the C function.
static MPROTECT: Symbol<OnPages> = unsafe { Symbol::new(c"mprotect", &[Home::Next]) };
// SAFETY: the type is that of the C function.
static MADVISE: Symbol<OnPages> = unsafe { Symbol::new(c"madvise", &[Home::Next]) };

#[unsafe(no_mangle)]
unsafe extern "C" fn mprotect(start: *mut c_void, len: usize, protection: c_int) -> c_int {
    report_protection(start.addr(), len, protection);
    // SAFETY: the arguments are our caller's.
    MPROTECT.get().map_or_else(missing, |next| unsafe { next(start, len, protection) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int {
    // SAFETY: the arguments are our caller's.
    if unsafe { follow_advice(start.addr(), len, advice) } {
        return 0;
    }
    report_advice(start.addr(), len, advice);
    // SAFETY: the arguments are our caller's.
    MADVISE.get().map_or_else(missing, |next| unsafe { next(start, len, advice) })
}
