//! Loading the driver without a panic, and knowing when it may not be called.

#[cfg(native)]
mod library;

use crate::error::{Error, ErrorKind};
use crate::os::Generation;
use crate::sync::plain::{AtomicBool, AtomicU32, AtomicUsize};
use core::ffi::CStr;
use core::sync::atomic::Ordering::SeqCst;
use cudarc::driver::{DriverError, sys};
#[cfg(native)]
use library::load;
use std::sync::OnceLock;

pub(super) type StreamGetId = unsafe extern "C" fn(sys::CUstream, *mut u64) -> sys::CUresult;
#[cfg(native)]
pub(super) type RecordContext = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> sys::CUresult;

pub(super) struct Driver {
    pub(super) stream_get_id: StreamGetId,
    /// From CUDA 12.5.
    #[cfg(native)]
    pub(super) record_context: Option<RecordContext>,
}

static DRIVER: OnceLock<Result<Driver, Error>> = OnceLock::new();
/// The generation that began to load it. A child that was forked meanwhile would wait for the end of that for ever.
static LOADER: AtomicU32 = AtomicU32::new(u32::MAX);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicUsize = AtomicUsize::new(0);

/// For `map_err`, on a call that was meant to do `what`.
pub(crate) fn failed(what: &str) -> impl Fn(DriverError) -> Error {
    move |error| {
        let kind = match error.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            sys::CUresult::CUDA_ERROR_INVALID_DEVICE => ErrorKind::NoDriver,
            _ => ErrorKind::Other,
        };
        let name = error.error_name().map_or("an unknown error".into(), CStr::to_string_lossy);
        Error::new(kind, format_args!("CUDA cannot {what}: {name}"))
    }
}

#[cfg(not(native))]
fn load() -> Result<Driver, Error> {
    Err(Error::new(ErrorKind::NoDriver, "no usable CUDA driver: millpond uses it only on Linux on x86-64 or aarch64"))
}

/// Permission to call the driver. The process's exit waits until it is dropped.
pub(super) struct Permit(pub(super) &'static Driver);

impl Permit {
    pub(super) fn new() -> Result<Self, Error> {
        if DRIVER.get().is_none() {
            LOADER.fetch_min(Generation::current().0, SeqCst);
        }
        if !Generation(LOADER.load(SeqCst)).is_current() && !matches!(DRIVER.get(), Some(Err(_))) {
            return Err(Error::invalid("CUDA cannot be used in a child that was forked after it was loaded"));
        }
        let driver = DRIVER.get_or_init(load).as_ref().map_err(Error::clone)?;
        CALLS.fetch_add(1, SeqCst);
        let permit = Self(driver);
        if IS_EXITING.load(SeqCst) {
            Err(Error::invalid("CUDA cannot be used while the process exits"))
        } else {
            Ok(permit)
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, SeqCst);
    }
}
