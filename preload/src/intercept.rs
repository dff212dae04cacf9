//! Calls of the program's that the heap has to hear of. Each is passed on to the next definition, usually glibc's.

use crate::malloc::fail;
use crate::symbol::{Home, Symbol};
use core::ffi::{c_char, c_int, c_void};
use heap::__private::intercepted::{
    follow_advice, promise_to_report_changes, report_advice, report_protection, stop_helper,
};
use libc::{gid_t, uid_t};

/// Defines functions that end the helper thread first, and `find_ahead`, which looks up their next definitions.
///
/// The kernel refuses a namespace to a process with a second thread. And glibc makes each change of ids on every thread,
/// and aborts if they disagree, as they do when only the program's own thread has kept its capabilities.
macro_rules! without_helper {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        $(mod $name {
            use super::*;

            const NAME: &[u8] = concat!(stringify!($name), "\0").as_bytes();
            pub(super) static NEXT: Symbol<unsafe extern "C" fn($($type),*) -> c_int> =
                // SAFETY: the name ends with its one zero, and the type is that of the C function.
                unsafe { Symbol::new(core::ffi::CStr::from_bytes_with_nul_unchecked(NAME), &[Home::Next]) };

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
                stop_helper();
                // SAFETY: the arguments are our caller's.
                NEXT.get().map_or_else(missing, |next| unsafe { next($($argument),*) })
            }
        })*

        fn find_ahead() {
            $($name::NEXT.get();)*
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

/// The heap calls these from inside `malloc`, where nothing can be looked up. Until the constructor has run, the bare
/// system call stands in.
///
/// # Safety
/// The arguments are those of the C function.
unsafe fn pass_on(next: &Symbol<OnPages>, number: libc::c_long, start: *mut c_void, len: usize, value: c_int) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        next.found().map_or_else(|| libc::syscall(number, start, len, value) as c_int, |next| next(start, len, value))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mprotect(start: *mut c_void, len: usize, protection: c_int) -> c_int {
    report_protection(start.addr(), len, protection);
    // SAFETY: the arguments are our caller's.
    unsafe { pass_on(&MPROTECT, libc::SYS_mprotect, start, len, protection) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int {
    // SAFETY: the arguments are our caller's.
    if unsafe { follow_advice(start.addr(), len, advice) } {
        return 0;
    }
    report_advice(start.addr(), len, advice);
    // SAFETY: the arguments are our caller's.
    unsafe { pass_on(&MADVISE, libc::SYS_madvise, start, len, advice) }
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = at_load;

/// Looks everything up now, because these calls may come from a signal handler or from the child of a `vfork`.
extern "C" fn at_load() {
    find_ahead();
    MPROTECT.get();
    MADVISE.get();
    promise_to_report_changes();
}
