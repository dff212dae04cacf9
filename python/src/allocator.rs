//! The shared device pools, as PyTorch's C functions and as an object for CuPy.

use crate::convert::{exception, words};
use crate::exceptions;
use crate::foreign::allocator::{self, Totals};
use core::cell::RefCell;
use core::ffi::{c_char, c_int};
use core::num::NonZeroUsize;
use core::ptr::null;
use millpond::ErrorKind;
use pyo3::prelude::*;
use std::ffi::CString;
use std::sync::OnceLock;

thread_local! {
    /// Outlives the frame that throws it.
    static FAILURE: RefCell<CString> = RefCell::default();
}

#[repr(C)]
struct Outcome {
    address: usize,
    /// Null after a success.
    failure: *const c_char,
    is_out_of_memory: bool,
}

/// # Safety
/// As for [`allocator::allocate`].
#[inline(never)]
unsafe extern "C" fn try_allocate(size: usize, device: c_int, stream: usize) -> Outcome {
    // SAFETY: the caller's promise.
    let error = match unsafe { allocator::allocate(size, device as usize, stream) } {
        Ok(address) => return Outcome { address, failure: null(), is_out_of_memory: false },
        Err(error) => error,
    };
    let is_out_of_memory = error.kind() == ErrorKind::OutOfMemory;
    // Lightning's and accelerate's searches for a batch size look for these words.
    let opening = if is_out_of_memory { "CUDA out of memory. " } else { "" };
    let message = CString::new(format!("{opening}millpond, on device {device}: {error}")).unwrap_or_default();
    let failure = message.as_ptr();
    let is_kept = FAILURE.try_with(|kept| kept.replace(message)).is_ok();
    Outcome {
        address: 0,
        failure: if is_kept { failure } else { c"millpond cannot allocate".as_ptr() },
        is_out_of_memory,
    }
}

/// PyTorch does not check for null, so a failure is thrown.
///
/// # Safety
/// PyTorch calls it. Its own streams are never destroyed, and the manual asks that an external one outlive its tensors.
unsafe extern "C-unwind" fn allocate(size: usize, device: c_int, stream: usize) -> usize {
    // SAFETY: the caller's promise.
    let Outcome { address, failure, is_out_of_memory } = unsafe { try_allocate(size, device, stream) };
    if !failure.is_null() {
        // SAFETY: PyTorch expects an allocator to throw, and this frame has nothing to drop.
        unsafe { exceptions::throw(failure, is_out_of_memory) }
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

/// A device that cannot be opened has nothing to limit.
extern "C" fn set_memory_fraction(fraction: f64, device: c_int) {
    let _ = allocator::limit(device as usize, fraction);
}

/// The method `CUDAAllocator::cacheInfo`, whose answer bounds the workspaces that cuDNN tries.
extern "C" fn cache_info(_this: usize, device: i8, longest_block: &mut usize) {
    *longest_block = allocator::room(device as usize).unwrap_or(0).max(*longest_block);
}

/// The method `CUDAAllocator::memcpyAsync`, which returns a `cudaError_t`.
type CopyMethod = unsafe extern "C" fn(usize, usize, c_int, usize, c_int, usize, usize, bool) -> c_int;

/// The pluggable allocator's own.
static PLAIN_COPY: OnceLock<CopyMethod> = OnceLock::new();

/// A [`CopyMethod`] that also works between devices which cannot be peers. The plain one does not, on mapped memory.
///
/// # Safety
/// PyTorch calls it, with a stream of the source's device.
unsafe extern "C" fn copy(
    this: usize,
    to: usize,
    to_device: c_int,
    from: usize,
    from_device: c_int,
    len: usize,
    stream: usize,
    has_peer_access: bool,
) -> c_int {
    /// The driver and the runtime number their errors alike.
    const UNKNOWN_ERROR: c_int = 999;
    if let Some(plain) = PLAIN_COPY.get().filter(|_| to_device == from_device) {
        // SAFETY: the caller's promise.
        return unsafe { plain(this, to, to_device, from, from_device, len, stream, has_peer_access) };
    }
    // SAFETY: the caller's promise.
    unsafe { allocator::copy_between((from_device as usize, from), (to_device as usize, to), len, stream) }
        .unwrap_or(UNKNOWN_ERROR)
}

/// Takes the address of the pluggable allocator's `memcpyAsync`, and returns that of the method to use instead.
#[pyfunction]
pub fn torch_copy(plain: NonZeroUsize) -> usize {
    // SAFETY: the package passes that address, from PyTorch's libraries.
    PLAIN_COPY.get_or_init(|| unsafe { core::mem::transmute::<NonZeroUsize, CopyMethod>(plain) });
    (copy as *const ()).addr()
}

/// Takes the arguments of [`exceptions::install`]. Returns the addresses of the functions that every allocator has.
#[pyfunction]
pub fn plug_into_torch(check_fail: usize, out_of_memory: Option<[usize; 6]>) -> [usize; 4] {
    // SAFETY: the package passes those addresses, from PyTorch's libraries.
    unsafe { exceptions::install(check_fail, out_of_memory) };
    [allocate as *const (), free as _, record_stream as _, empty_cache as _].map(<*const ()>::addr)
}

#[pyfunction]
pub fn torch_extras() -> [usize; 2] {
    [set_memory_fraction as *const (), cache_info as _].map(<*const ()>::addr)
}

#[pyfunction]
pub fn device_totals(device: usize, reset_peaks: bool) -> [usize; 4] {
    let Totals { allocated, peak_allocated, reserved, peak_reserved } = allocator::totals(device, reset_peaks);
    [allocated, peak_allocated, reserved, peak_reserved]
}

#[pyfunction]
pub fn device_stats(py: Python<'_>, device: usize) -> Vec<u64> {
    py.detach(|| words(&allocator::stats(device)))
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
