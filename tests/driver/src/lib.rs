//! A strict stand-in for `libcuda.so`, with two devices, so that millpond's and cudarc's real code runs without a GPU.
//!
//! Memory is real. Work runs as late as it may: when something waits for it, or asks after its time has come. The
//! process is aborted for a use of memory that is unmapped or closed to that device, for two unordered uses of the same bytes, for a change to host
//! memory that a copy has yet to read, for a wrong context, for a call that would break a graph capture, for a
//! wait for a whole device on one of millpond's own threads, and for any call in a forked child or after the driver's exit handler.

mod calls;
mod memory;
mod streams;

use memory::Memory;
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex};
use streams::Streams;

type Status = Result<(), u32>;

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const INVALID_DEVICE: u32 = 101;
const NOT_READY: u32 = 600;
const NOT_SUPPORTED: u32 = 801;
const CAPTURE_IMPLICIT: u32 = 906;
const DEVICES: usize = 2;
const RELAXED_CAPTURE: u32 = 2;

#[derive(Default)]
struct Driver {
    memory: Memory,
    streams: Streams,
    retained: [usize; DEVICES],
    /// Makes it a driver that keeps only what the documentation promises: `cuMemFree` does not wait, and what a device's
    /// attributes offer may still be refused.
    is_minimal: bool,
    /// Whether neither device can be given access to the other's memory.
    has_no_peers: bool,
}

static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
/// The process that may call: 0 before `cuInit`, and `u32::MAX` after the exit handler.
static PROCESS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// A context's handle is its device's number plus 1.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

/// A panic cannot leave an `extern "C"` function, so each failed assertion aborts the process.
fn enter(call: impl FnOnce(&mut Driver) -> Status) -> u32 {
    if PROCESS.load(SeqCst) != std::process::id() {
        // Not a panic, whose backtrace would lose the race against the exit.
        eprintln!("a CUDA call before cuInit, in a forked child or at exit");
        std::process::abort();
    }
    call(&mut DRIVER.lock().unwrap()).err().unwrap_or(0)
}

impl Driver {
    /// The device of the calling thread's context.
    fn device(&self) -> usize {
        let device = CONTEXT.get().checked_sub(1).expect("no context is current");
        assert!(self.retained[device] > 0, "the current context has been released");
        device
    }

    /// Such a wait keeps other threads from launching. If the program is between the launches of a collective, the kernels
    /// that it has launched wait for those that it cannot, for ever. Only the program knows when that may be.
    fn check_may_wait_for_device(&self, what: &str) {
        let mut name = [0u8; 16];
        // SAFETY: `name` is valid for writing a thread's name.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        assert!(!name.starts_with(b"millpond-"), "{what} on a thread of millpond's could deadlock a collective");
    }

    fn check_capture_allows(&self, what: &str) {
        assert!(CAPTURE_MODE.get() == RELAXED_CAPTURE || !self.streams.any_is_capturing(), "{what} broke a capture");
    }
}
