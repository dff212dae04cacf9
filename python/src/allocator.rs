//! The shared device pools, as PyTorch's C functions and as an object for CuPy.

use crate::convert::{PoolStatsFields, exception, pool_stats_fields};
use core::cell::RefCell;
use core::ffi::{c_char, c_int};
use core::ptr::null;
use millpond::__private::foreign::allocator;
use millpond::ErrorKind;
use pyo3::prelude::*;
use std::ffi::CString;
use std::sync::OnceLock;

/// `c10::detail::torchCheckFail`, which throws its last argument as a `c10::Error`.
type Throw = unsafe extern "C-unwind" fn(*const c_char, *const c_char, u32, *const c_char) -> !;

static THROW: OnceLock<Throw> = OnceLock::new();

thread_local! {
    /// Outlives the frame that throws it.
    static FAILURE: RefCell<CString> = RefCell::default();
}

#[repr(C)]
struct Outcome {
    address: usize,
    /// Null after a success.
    failure: *const c_char,
}

/// # Safety
/// As for [`allocator::allocate`].
#[inline(never)]
unsafe extern "C" fn try_allocate(size: usize, device: c_int, stream: usize) -> Outcome {
    // SAFETY: the caller's promise.
    let error = match unsafe { allocator::allocate(size, device as usize, stream) } {
        Ok(address) => return Outcome { address, failure: null() },
        Err(error) => error,
    };
    // Lightning's and accelerate's searches for a batch size look for these words.
    let opening = if error.kind() == ErrorKind::OutOfMemory { "CUDA out of memory. " } else { "" };
    let message = CString::new(format!("{opening}millpond, on device {device}: {error}")).unwrap_or_default();
    let failure = message.as_ptr();
    let is_kept = FAILURE.try_with(|kept| kept.replace(message)).is_ok();
    Outcome { address: 0, failure: if is_kept { failure } else { c"millpond cannot allocate".as_ptr() } }
}

/// PyTorch does not check for null, so a failure is thrown. This frame has nothing to drop, since the exception
/// belongs to another unwinder than the one that may be linked in here.
///
/// # Safety
/// PyTorch calls it. Its own streams are never destroyed, and the manual asks that an external one outlive its tensors.
unsafe extern "C-unwind" fn allocate(size: usize, device: c_int, stream: usize) -> usize {
    // SAFETY: the caller's promise.
    let Outcome { address, failure } = unsafe { try_allocate(size, device, stream) };
    if let Some(throw) = THROW.get().filter(|_| !failure.is_null()) {
        // SAFETY: the arguments are C strings, and PyTorch expects an allocator to throw.
        unsafe { throw(c"allocate".as_ptr(), c"millpond".as_ptr(), 0, failure) }
    }
    address
}

extern "C" fn free(address: usize, _size: usize, _device: c_int, _stream: usize) {
    allocator::free(address);
}

/// # Safety
/// As for [`allocate`].
unsafe extern "C" fn record_stream(address: usize, stream: usize) {
    // SAFETY: the caller's promise.
    unsafe { allocator::record_stream(address, stream) }
}

extern "C" fn empty_cache() {
    allocator::trim();
}

/// Takes the address of the function that throws. Returns those of the four above.
#[pyfunction]
pub fn plug_into_torch(throw: usize) -> [usize; 4] {
    // SAFETY: the package passes that function, from a library that stays loaded.
    THROW.get_or_init(|| unsafe { core::mem::transmute::<usize, Throw>(throw) });
    [allocate as *const (), free as _, record_stream as _, empty_cache as _].map(<*const ()>::addr)
}

#[pyfunction]
pub fn device_stats(py: Python<'_>, device: usize) -> PoolStatsFields {
    py.detach(|| pool_stats_fields(&allocator::stats(device)))
}

/// Freed in its stream's order when it is dropped.
#[pyclass(frozen, module = "millpond._native")]
pub struct DeviceBlock {
    #[pyo3(get)]
    address: usize,
    _stream_owner: Py<PyAny>,
}

#[pymethods]
impl DeviceBlock {
    #[new]
    fn new(py: Python<'_>, size: usize, device: usize, stream: usize, stream_owner: Py<PyAny>) -> PyResult<Self> {
        // SAFETY: the package passes the stream's owner, which is dropped after the block. For an external stream, as
        // in `allocate`.
        let address = py.detach(|| unsafe { allocator::allocate(size, device, stream) }).map_err(exception)?;
        Ok(Self { address, _stream_owner: stream_owner })
    }
}

impl Drop for DeviceBlock {
    fn drop(&mut self) {
        allocator::free(self.address);
    }
}
