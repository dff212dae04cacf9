//! What runs when this code is loaded, and around `fork`. The heap works before either, without thread caches.

use super::{HEAP, first_use, helper, limits, thread, ticks};
use crate::os::{process, schedule};
use crate::sync::{Relaxed, plain::AtomicBool};
use crate::{sampling, settings};

/// Has the loader call [`at_load`]. Only code that allocates from the heap contains this, so a program that uses
/// pools alone has no constructor: keep every function that leads here generic or `#[inline]`.
#[inline(always)]
pub(super) fn link_constructor() {
    // SAFETY: it adds no instruction, only an entry in a table of functions like this one.
    unsafe {
        core::arch::asm!(
            ".pushsection .init_array.00200, \"aw\", %init_array",
            ".balign 8",
            ".8byte {}",
            ".popsection",
            sym at_load,
            options(nomem, nostack, preserves_flags),
        );
    }
}

/// Its number puts it before the constructors that have none. It may be listed more than once.
extern "C" fn at_load() {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    if HAS_RUN.swap(true, Relaxed) {
        return;
    }
    sampling::connect();
    settings::load_settings();
    limits::apply_settings();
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
    first_use::freeze();
    if first_use::has_happened() {
        helper::before_fork();
        HEAP.freeze(thread::own_cache());
    }
}

unsafe extern "C" fn in_parent() {
    if first_use::has_happened() {
        helper::after_fork();
        // SAFETY: `fork` calls this on the thread that ran `before_fork`, and a first use since then has frozen the heap too.
        unsafe { HEAP.thaw(thread::own_cache()) };
        HEAP.store.files().wake_waiters();
    }
    // SAFETY: as above.
    unsafe { first_use::thaw() };
}

unsafe extern "C" fn in_child() {
    // SAFETY: `fork` calls this on the copy of the thread that ran `before_fork`.
    unsafe { first_use::thaw() };
    if first_use::has_happened() {
        // SAFETY: as in the parent.
        unsafe { HEAP.thaw(thread::own_cache()) };
        // SAFETY: that is the child's only thread.
        unsafe {
            ticks::restart_in_child();
            HEAP.become_child(thread::own_cache());
        }
        if HEAP.store.files().must_page() {
            HEAP.upkeep().ask_for_helper();
        }
    }
    thread::watch_main_thread();
}
