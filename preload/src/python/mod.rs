//! The process's CPython, if it has one. Its small objects are put on the heap under `millpond run`, and if it may spill.
//!
//! `PYTHONMALLOC=malloc` would do that too, but children inherit it, and a free-threaded interpreter refuses to start
//! with it. An allocator that is set before the interpreter starts gives way to that variable and to `-X dev`.

// The layers, bottom up. Each imports only from those before it.
mod symbols;

mod count;

mod allocator;

use crate::{early, sampling};
use core::ffi::{CStr, c_char};
use symbols::symbol;

/// The oldest minor version that is taken over, and whose stacks can be read.
const OLDEST_VERSION: u32 = 8;

/// For the constructor. `None` if there is no Python that we know.
pub(crate) fn take_over() -> Option<()> {
    // SAFETY: that is its type. It may be called before the interpreter starts, and returns a C string.
    let version = unsafe { CStr::from_ptr(symbol::<extern "C" fn() -> *const c_char>(c"Py_GetVersion")?()) };
    let version = version.to_str().ok()?;
    let minor_version =
        version.strip_prefix("3.")?.split('.').next()?.parse().ok().filter(|&minor| minor >= OLDEST_VERSION)?;
    // SAFETY: any address is a valid `usize`.
    let [code_type, without_gil] =
        [c"PyCode_Type", c"_Py_MergeZeroLocalRefcount"].map(|name| unsafe { symbol::<usize>(name) });
    let (code_type, is_free_threaded) = (code_type?, without_gil.is_some() || version.contains("free-threading"));
    early::close();
    let has_objects_on_heap = !is_free_threaded && allocator::install().is_some();
    // SAFETY: the parameter has the type of this symbol.
    unsafe {
        let thread_state = symbol(c"PyGILState_GetThisThreadState")?;
        sampling::follow_python(minor_version, is_free_threaded, code_type, thread_state, has_objects_on_heap);
    }
    Some(())
}
