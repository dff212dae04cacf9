//! Loading the driver without a panic, and knowing when it may not be called.

use crate::error::{Error, ErrorKind};
use crate::os::{Generation, process};
use crate::sync::plain::{AtomicBool, AtomicU32, AtomicUsize};
use core::ffi::{CStr, c_void};
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;
use cudarc::driver::{DriverError, result, sys};
use std::sync::OnceLock;

/// The names that cudarc finds on Linux, in its order.
const LIBRARIES: [&CStr; 2] = [c"libcuda.so", c"libcuda.so.1"];
/// The newest function that we need, from CUDA 12.0. A driver that has it has the others, for which cudarc would
/// panic. cudarc itself declares it only if the program chose such a version.
const STREAM_GET_ID: &CStr = c"cuStreamGetId";
/// How long the process's exit waits for calls that are under way.
const EXIT_WAIT_MS: usize = 2000;

pub(super) type StreamGetId = unsafe extern "C" fn(sys::CUstream, *mut u64) -> sys::CUresult;
pub(super) type RecordContext = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> sys::CUresult;

pub(super) struct Driver {
    pub(super) stream_get_id: StreamGetId,
    /// From CUDA 12.5.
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

fn load() -> Result<Driver, Error> {
    let missing = |why: &str| Error::new(ErrorKind::NoDriver, format_args!("no usable CUDA driver: {why}"));
    let library = LIBRARIES.into_iter().find_map(process::open_library);
    let library = library.ok_or_else(|| missing("libcuda.so.1 cannot be loaded"))?;
    let function = library.symbol(STREAM_GET_ID).ok_or_else(|| missing("it is older than CUDA 12.0"))?;
    result::init().map_err(|error| missing(&failed("start")(error).to_string()))?;
    // Handlers run in reverse order, so this one comes before the driver's own.
    process::at_exit(at_exit);
    // SAFETY: this is the function's signature.
    let stream_get_id = unsafe { core::mem::transmute::<*mut c_void, StreamGetId>(function.as_ptr()) };
    let record_context = library.symbol(c"cuCtxRecordEvent").map(|function| {
        // SAFETY: this is the function's signature.
        unsafe { core::mem::transmute::<*mut c_void, RecordContext>(function.as_ptr()) }
    });
    Ok(Driver { stream_get_id, record_context })
}

extern "C" fn at_exit() {
    IS_EXITING.store(true, SeqCst);
    let is_own = Generation(LOADER.load(SeqCst)).is_current();
    for _ in (0..EXIT_WAIT_MS).take_while(|_| is_own && CALLS.load(SeqCst) > 0) {
        std::thread::sleep(Duration::from_millis(1));
    }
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
