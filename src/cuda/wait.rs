//! Waiting for all of a context's work while another thread may be capturing a graph.
//!
//! The calls that are meant for this, `cuCtxSynchronize` and `cuCtxRecordEvent`, spoil every capture in the context, and
//! no call tells whether there is one. `cuMemFree` waits for the same work and spoils none. PyTorch's allocator depends
//! on that wait too, but the driver's documentation only says that it *may* happen, so it is tested before it is trusted.

use super::{Fence, Scope, Stream};
use core::ffi::c_void;
use core::time::Duration;
use cudarc::driver::CudaContext;
use cudarc::driver::result::{self, stream};
use std::sync::{Arc, OnceLock};

const TRIAL_TIME: Duration = Duration::from_millis(20);

static DOES_FREE_WAIT: OnceLock<bool> = OnceLock::new();

/// Allocates a byte, runs `before_free` and frees the byte. `None` if the device is full.
fn free_a_byte<T>(_: &Scope, before_free: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: rule 1 (in scope), and the byte is never used.
    let byte = unsafe { result::malloc_sync(1) }.ok()?;
    let value = before_free();
    // SAFETY: rule 1 (in scope), and the byte is ours.
    unsafe { result::free_sync(byte) }.ok().map(|()| value)
}

/// Whether a free outlasts slow work on a stream that nothing else waits for. `None` if that cannot be tried now.
fn try_free(scope: &Scope, context: &Arc<CudaContext>) -> Option<bool> {
    extern "C" fn sleep(_: *mut c_void) {
        std::thread::sleep(TRIAL_TIME);
    }
    let fence = Fence::new(scope, context).ok()?;
    let handle = stream::create(stream::StreamKind::NonBlocking).ok()?;
    let queue_work = || {
        // SAFETY: rule 1 (in scope). The stream is alive, and the function makes no CUDA call.
        unsafe { stream::launch_host_function(handle, sleep, core::ptr::null_mut()) }.ok()?;
        // SAFETY: the stream is destroyed only below.
        fence.record(scope, unsafe { Stream::foreign(handle.addr()) }).ok()
    };
    let has_waited = free_a_byte(scope, queue_work).flatten().map(|()| fence.is_passed());
    // SAFETY: rule 1 (in scope), and the stream is ours.
    let _ = unsafe { stream::destroy(handle) };
    has_waited
}

/// Waits for the work that all streams of `context`, which is the scope's, have now. One that has failed runs no more.
///
/// Only the program's threads call it: on one of ours it could come between the launches of a collective, and deadlock.
pub(crate) fn wait_for_all_work(scope: &Scope, context: &Arc<CudaContext>) {
    let does_free_wait = DOES_FREE_WAIT.get().or_else(|| {
        let outcome = try_free(scope, context)?;
        Some(DOES_FREE_WAIT.get_or_init(|| outcome))
    });
    if does_free_wait != Some(&true) || free_a_byte(scope, || ()).is_none() {
        let _ = result::ctx::synchronize();
    }
}
