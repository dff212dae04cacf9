//! Samples of running threads, each under the stack that started it.

use crate::objects::is_ours;
use crate::symbol::{Home, Symbol};
use crate::{blocks, sampling};
use core::ffi::{c_int, c_void};
use heap::__private::heap::MIN_ALIGN;
use heap::__private::sampling::Resource;
use libc::{pthread_attr_t, pthread_key_t, pthread_t};
use millpond_probe::sampler;
use std::sync::OnceLock;

/// `pthread_exit` and cancellation unwind through it.
type Body = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;
type Create = unsafe extern "C" fn(*mut pthread_t, *const pthread_attr_t, Body, *mut c_void) -> c_int;

// SAFETY: the type is that of the C function.
static CREATE: Symbol<Create> = unsafe { Symbol::new(c"pthread_create", &[Home::Next]) };
/// Its value is a sampled thread's [`Start`].
static EXIT_KEY: OnceLock<pthread_key_t> = OnceLock::new();

/// Lasts as long as its thread, and its address stands for that thread among the samples.
#[derive(Clone, Copy)]
struct Start {
    body: Body,
    argument: *mut c_void,
}

/// For the constructor.
pub(crate) fn make_exit_key() {
    let mut key = 0;
    // SAFETY: `key` is valid for writing.
    if unsafe { libc::pthread_key_create(&mut key, Some(finish)) } == 0 {
        _ = EXIT_KEY.set(key);
    }
}

/// # Safety
/// `start` is a [`Start`] that the caller gives up.
unsafe extern "C" fn finish(start: *mut c_void) {
    sampler::forget(start.addr());
    // SAFETY: the caller's promise.
    unsafe { blocks::free(start.cast()) };
}

/// # Safety
/// `start` is a [`Start`] that is given to this thread.
unsafe extern "C-unwind" fn begin(start: *mut c_void) -> *mut c_void {
    // SAFETY: the caller's promise. The key is never deleted, and its destructor takes `start` over.
    unsafe {
        let Start { body, argument } = start.cast::<Start>().read();
        if EXIT_KEY.get().is_none_or(|&key| libc::pthread_setspecific(key, start) != 0) {
            finish(start);
        }
        body(argument)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    body: Body,
    argument: *mut c_void,
) -> c_int {
    let Some(create) = CREATE.get() else { return libc::EAGAIN };
    let pick = (!is_ours(body as usize)).then(|| sampling::countdown().pick_thread()).flatten();
    let start = pick.map(|pick| (pick, blocks::alloc(size_of::<Start>(), MIN_ALIGN).cast::<Start>()));
    let Some((pick, start)) = start.filter(|(_, start)| !start.is_null()) else {
        // SAFETY: the arguments are our caller's.
        return unsafe { create(thread, attributes, body, argument) };
    };
    sampling::record(start.addr(), pick, Resource::Thread);
    // SAFETY: the block is ours until the new thread has it, and the other arguments are our caller's.
    unsafe {
        start.write(Start { body, argument });
        let error = create(thread, attributes, begin, start.cast());
        if error != 0 {
            finish(start.cast());
        }
        error
    }
}
