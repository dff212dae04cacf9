//! What runs when this code is loaded, and around `fork`. The heap works before either, without thread caches.

use super::{HEAP, helper, thread, ticks};
use crate::os::{descriptor, process, schedule};
use crate::settings;
use crate::sync::{Relaxed, plain::AtomicBool};

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = at_load;

extern "C" fn at_load() {
    // SAFETY: a program that changes its environment may not load code on another thread meanwhile: the loader
    // reads it too.
    unsafe { process::for_each_variable(settings::apply) };
    schedule::note_first_nice();
    process::stay_loaded();
    register_fork_handlers();
    thread::make_exit_key();
    thread::watch_main_thread();
}

/// Registers the heap's `fork` handlers unless they are. The earlier that happens, the fewer of other libraries'
/// handlers run while the heap is frozen.
pub fn register_fork_handlers() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    // SAFETY: the last two undo the first.
    if !IS_REGISTERED.swap(true, Relaxed) && !unsafe { process::on_fork_unchecked(before_fork, in_parent, in_child) } {
        crate::os::fatal(format_args!("no memory to register the fork handlers"));
    }
}

extern "C" fn before_fork() {
    helper::before_fork();
    descriptor::before_fork();
    HEAP.freeze();
}

unsafe extern "C" fn in_parent() {
    helper::after_fork();
    // SAFETY: `fork` calls this on the thread that ran `before_fork`.
    unsafe {
        HEAP.thaw();
        descriptor::in_parent();
    }
}

unsafe extern "C" fn in_child() {
    // SAFETY: `fork` calls this on the copy of the thread that ran `before_fork`.
    unsafe {
        HEAP.thaw();
        descriptor::in_child();
    }
    // SAFETY: that is the child's only thread.
    unsafe {
        ticks::restart_in_child();
        HEAP.become_child(thread::own_cache());
    }
    thread::watch_main_thread();
}
