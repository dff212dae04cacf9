//! The preloaded heap, which is another copy of millpond than this extension's, and the watcher.

use crate::convert::{StatsFields, stats_fields};
use core::ffi::{CStr, c_void};
use millpond::__private::{Mark, Reading, WORDS};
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
pub fn heap_stats() -> Option<StatsFields> {
    // SAFETY: that is its type, and its name changes with `WORDS`.
    let read = unsafe { preloaded::<extern "C" fn(*const u8, &mut [u64; WORDS]) -> bool>(c"millpond_counters_2") }?;
    let (probe, mut words) = (Box::new(0), [0; WORDS]);
    read(&raw const *probe, &mut words).then(|| Reading::decode(&words))?.map(|read| stats_fields(&read.stats.memory))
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
    Mark::send(label);
}

#[pyfunction]
pub fn check_spill_folder(folder: std::path::PathBuf) -> std::io::Result<()> {
    millpond::__private::check_spill_folder(&folder)
}
