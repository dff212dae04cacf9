//! Opening the driver's library, and keeping the process's exit from cutting a call short.

use super::{CALLS, Driver, IS_EXITING, LOADER, RecordContext, StreamGetId, failed};
use crate::error::{Error, ErrorKind};
use crate::os::{Generation, process};
use core::ffi::{CStr, c_void};
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;
use cudarc::driver::result;

/// The names that cudarc finds on Linux, in its order.
const LIBRARIES: [&CStr; 2] = [c"libcuda.so", c"libcuda.so.1"];
/// The newest function that we need, from CUDA 12.0. A driver that has it has the others, for which cudarc would
/// panic. cudarc itself declares it only if the program chose such a version.
const STREAM_GET_ID: &CStr = c"cuStreamGetId";
/// How long the process's exit waits for calls that are under way.
const EXIT_WAIT_MS: usize = 2000;

pub(super) fn load() -> Result<Driver, Error> {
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
