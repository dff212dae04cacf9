//! The driver under the suite: the simulated one, or the machine's.

use crate::support::skip;
use cudarc::driver::{CudaStream, result};
use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

pub fn simulate() {
    let path = std::env::current_exe().unwrap().with_file_name("libsimulated_driver.so");
    let path = CString::new(path.into_os_string().into_vec()).unwrap();
    // SAFETY: the path is a C string, and the library has no constructor.
    assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) }.is_null(), "no {path:?}");
}

pub fn require_devices(count: usize) {
    if let Err(error) = millpond::Pool::builder().device(count - 1) {
        assert_eq!(error.kind(), millpond::ErrorKind::NoDriver, "{error}");
        skip(&error.to_string());
    }
}

/// # Safety
/// `F` is the type of that function of the simulated driver.
unsafe fn simulated<F>(name: &CStr) -> Option<F> {
    // SAFETY: `name` is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    // SAFETY: the caller's promise.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// How many granules, mappings, registrations, streams, events and contexts there are.
pub fn simulated_objects() -> usize {
    let mut count = 0;
    result::init().unwrap();
    // SAFETY: that is its type.
    unsafe { simulated::<extern "C" fn(&mut usize) -> u32>(c"simulatedObjects") }.unwrap()(&mut count);
    count
}

/// Makes the simulated devices unable to be each other's peers. Real ones stay as they are.
pub fn forbid_peers() {
    result::init().unwrap();
    // SAFETY: that is its type.
    if let Some(forbid) = unsafe { simulated::<extern "C" fn() -> u32>(c"simulatedNoPeers") } {
        assert_eq!(forbid(), 0);
    }
}

/// Keeps the stream's later work from running for a while.
pub fn delay(stream: &CudaStream, milliseconds: usize) {
    extern "C" fn sleep(milliseconds: *mut c_void) {
        std::thread::sleep(Duration::from_millis(milliseconds.addr() as u64));
    }
    stream.context().bind_to_thread().unwrap();
    // SAFETY: that is its type.
    match unsafe { simulated::<extern "C" fn(usize, usize) -> u32>(c"simulatedDelay") } {
        Some(delay) => assert_eq!(delay(stream.cu_stream().addr(), milliseconds), 0),
        // SAFETY: the stream is alive, and the function makes no CUDA call.
        None => unsafe { result::stream::launch_host_function(stream.cu_stream(), sleep, milliseconds as _) }.unwrap(),
    }
}
