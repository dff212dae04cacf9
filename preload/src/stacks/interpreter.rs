//! Where the Python stacks of this process are.

use crate::python::symbol;
use core::ffi::c_int;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use heap::__private::cpython::Python;
use std::sync::OnceLock;

struct Interpreter {
    python: Python,
    thread_state: unsafe extern "C" fn() -> usize,
    is_initialised: unsafe extern "C" fn() -> c_int,
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();
/// The main thread, as `pthread_self` names it, and its state when it last took a sample.
static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
static MAIN_STATE: AtomicUsize = AtomicUsize::new(0);

fn this_thread() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Called from a constructor.
pub(crate) fn follow_python(python: Python) {
    // SAFETY: the fields have the types of these symbols.
    let calls = unsafe { symbol(c"PyGILState_GetThisThreadState").zip(symbol(c"Py_IsInitialized")) };
    if let Some((thread_state, is_initialised)) = calls {
        _ = INTERPRETER.set(Interpreter { python, thread_state, is_initialised });
        note_main_thread();
    }
}

/// In a forked child, the main thread is the one that forked.
pub(super) fn note_main_thread() {
    MAIN_THREAD.store(this_thread(), Relaxed);
    current();
}

/// The running interpreter, and this thread's state in it or 0.
pub(super) fn current() -> Option<(Python, usize)> {
    let Interpreter { python, thread_state, is_initialised } = INTERPRETER.get()?;
    // SAFETY: neither call needs the GIL.
    let state = unsafe { (is_initialised() != 0).then(|| thread_state()) }?;
    if this_thread() == MAIN_THREAD.load(Relaxed) {
        MAIN_STATE.store(state, Relaxed);
    }
    Some((Python { process: std::process::id() as i32, main_thread: MAIN_STATE.load(Relaxed), ..*python }, state))
}
