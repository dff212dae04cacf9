//! Freezing the heap last before a `fork`, as glibc does with its own.
//!
//! Whatever `fork` locks after the heap can deadlock: another thread may hold that lock while it waits in `malloc`.
//! Handlers run in reverse order of registration, so ours has to be registered first. glibc then still locks its
//! list of streams, so that is taken ahead of the heap.

use crate::symbol::{Home, Symbol};
use crate::{early, sampling};
use core::ffi::{c_int, c_void};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

type Handler = Option<unsafe extern "C" fn()>;

// SAFETY: the type is that of the C function.
static REGISTER: Symbol<unsafe extern "C" fn(Handler, Handler, Handler, *mut c_void) -> c_int> =
    unsafe { Symbol::new(c"__register_atfork", &[Home::Next]) };

unsafe extern "C" {
    fn _IO_list_lock();
    fn _IO_list_unlock();
    fn _IO_list_resetlock();
}

/// Every `pthread_atfork` comes here, the heap's own included.
#[unsafe(no_mangle)]
unsafe extern "C" fn __register_atfork(
    prepare: Handler,
    parent: Handler,
    child: Handler,
    library: *mut c_void,
) -> c_int {
    static HAS_STREAM_HANDLERS: AtomicBool = AtomicBool::new(false);
    let Some(register) = REGISTER.get() else { return libc::ENOMEM };
    // This comes back here once, unless it is the heap that is calling.
    heap::__private::heap::register_fork_handlers();
    // SAFETY: the arguments are our caller's.
    let result = unsafe { register(prepare, parent, child, library) };
    if !HAS_STREAM_HANDLERS.swap(true, Relaxed) {
        // SAFETY: the lock is recursive, and these are the calls that `fork` itself makes around it.
        unsafe {
            register(Some(_IO_list_lock), Some(_IO_list_unlock), Some(_IO_list_resetlock), core::ptr::null_mut())
        };
        // SAFETY: the handlers are safe functions.
        unsafe {
            register(None, Some(early::after_fork_in_parent), Some(early::after_fork_in_child), core::ptr::null_mut())
        };
        sampling::register_fork_handlers();
    }
    result
}
