//! Where the Python stacks of this process are.

use crate::cpython::Python;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::OnceLock;

struct Interpreter {
    python: Python,
    thread_state: unsafe extern "C" fn() -> usize,
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();
/// The main thread, as `pthread_self` names it, and its state when it last took a sample.
static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
static MAIN_STATE: AtomicUsize = AtomicUsize::new(0);

fn this_thread() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Called from a constructor. An interpreter whose objects are not on the heap may never be sampled by chance, and
/// the command learns of it only from a sample.
///
/// # Safety
/// `thread_state` is that interpreter's `PyGILState_GetThisThreadState`.
pub unsafe fn follow_python(python: Python, thread_state: unsafe extern "C" fn() -> usize, has_objects_on_heap: bool) {
    _ = INTERPRETER.set(Interpreter { python, thread_state });
    note_main_thread();
    super::countdown::set_eager(!has_objects_on_heap);
}

/// In a forked child, the main thread is the one that forked.
pub(super) fn note_main_thread() {
    MAIN_THREAD.store(this_thread(), Relaxed);
    current();
}

/// The interpreter, and this thread's state in it or 0.
pub(super) fn current() -> Option<(Python, usize)> {
    let Interpreter { python, thread_state } = INTERPRETER.get()?;
    // SAFETY: the call needs no GIL, and gives null before the interpreter starts and after it ends.
    let state = unsafe { thread_state() };
    if this_thread() == MAIN_THREAD.load(Relaxed) {
        MAIN_STATE.store(state, Relaxed);
    }
    Some((Python { process: crate::memory::this_thread(), main_thread: MAIN_STATE.load(Relaxed), ..*python }, state))
}
