//! What runs when this code is loaded, and around `fork`. The heap works before either, without thread caches.

use super::{HEAP, helper, thread};
use crate::os::{descriptor, process};
use crate::settings;
use crate::sync::{Relaxed, plain::AtomicBool};

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = at_load;

extern "C" fn at_load() {
    // SAFETY: a program that changes its environment may not load code on another thread meanwhile: the loader
    // reads it too.
    unsafe { process::for_each_variable(settings::apply) };
    process::stay_loaded();
    register_fork_handlers();
    thread::make_exit_key();
    thread::watch_main_thread();
}

/// Registers the heap's `fork` handlers unless they are. The earlier that happens, the fewer of other libraries'
/// handlers run while the heap is frozen.
pub fn register_fork_handlers() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Relaxed) && !process::on_fork(before_fork, in_parent, in_child) {
        crate::os::fatal(format_args!("no memory to register the fork handlers"));
    }
}

extern "C" fn before_fork() {
    descriptor::before_fork();
    HEAP.freeze();
}

extern "C" fn in_parent() {
    HEAP.thaw();
    descriptor::in_parent();
}

extern "C" fn in_child() {
    HEAP.thaw();
    descriptor::in_child();
    HEAP.become_child(thread::own_cache());
    helper::forget_in_child();
    thread::watch_main_thread();
}
