//! The preloaded heap, which is another copy of millpond than this extension's, and the watcher.

use core::ffi::{CStr, c_void};
use millpond::__private::layout::STATS_WORDS;
use pyo3::prelude::*;

/// # Safety
/// `F` is the type of the function `name`.
unsafe fn preloaded<F>(name: &CStr) -> Option<F> {
    // SAFETY: `name` is a C string.
    let address: *mut c_void = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    // SAFETY: the caller's promise.
    (!address.is_null()).then(|| unsafe { core::mem::transmute_copy(&address) })
}

#[pyfunction]
pub fn heap_stats() -> Option<[u64; STATS_WORDS]> {
    // SAFETY: that is its type, and its name changes with the layout.
    let read =
        unsafe { preloaded::<extern "C" fn(*const u8, &mut [u64; STATS_WORDS]) -> bool>(c"millpond_counters_3") }?;
    let (probe, mut words) = (Box::new(0), [0; STATS_WORDS]);
    read(&raw const *probe, &mut words).then_some(words)
}

#[pyfunction]
pub fn heap_trim(py: Python<'_>) -> Option<usize> {
    heap_stats()?;
    // SAFETY: that is its type.
    let trim = unsafe { preloaded::<extern "C" fn() -> usize>(c"millpond_trim_1") }?;
    Some(py.detach(|| trim()))
}

#[pyfunction]
pub fn mark(label: &str) {
    millpond::mark(label);
}

#[pyfunction]
pub fn check_spill_folder(folder: std::path::PathBuf) -> std::io::Result<()> {
    millpond::__private::limit::check_spill_folder(&folder)
}
