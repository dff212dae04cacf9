//! The driver's functions. Every handle and address is a `usize`, and every result goes through a reference.

use crate::memory::{GRANULE, Memory, TOTAL};
use crate::streams::{Access, Clock, Work};
use crate::*;
use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::time::{Duration, Instant};

const HAS_DESCRIPTOR_EXPORT: u32 = 103;
const HAS_RDMA: u32 = 110;

/// Declares functions whose bodies run under the driver's lock, and may use `?`.
macro_rules! calls {
    ($driver:ident; $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            enter(|$driver| {
                let _ = &$driver;
                $body
                Ok(())
            })
        }
    )*};
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> u32 {
    extern "C" fn at_exit() {
        PROCESS.store(u32::MAX, SeqCst);
        // Leaves time for another thread to make a call that it should not.
        std::thread::sleep(Duration::from_millis(30));
    }
    if PROCESS.compare_exchange(0, std::process::id(), SeqCst, SeqCst).is_ok() {
        // SAFETY: the handler is a safe function, and the library is never unloaded.
        unsafe { libc::atexit(at_exit) };
    }
    enter(|_| Ok(()))
}

fn name_of(error: u32) -> &'static CStr {
    match error {
        INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
        OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
        INVALID_DEVICE => c"CUDA_ERROR_INVALID_DEVICE",
        _ => c"CUDA_ERROR_UNKNOWN",
    }
}

/// # Safety
/// The caller of a copy promises that the range is valid until the copy has run.
unsafe fn host<'a>(span: &Range<usize>) -> &'a mut [u8] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(span.start as *mut u8, span.len()) }
}

fn read(memory: &mut Memory, span: Range<usize>, device: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(span.len());
    memory.visit(span, device, |part, _| bytes.extend_from_slice(part));
    bytes
}

fn write(memory: &mut Memory, start: usize, device: usize, bytes: &[u8]) {
    memory.visit(start..start + bytes.len(), device, |part, at| part.copy_from_slice(&bytes[at..][..part.len()]));
}

impl Driver {
    fn stream(&self, handle: usize) -> usize {
        self.streams.id(handle, self.device())
    }

    fn enqueue(&mut self, handle: usize, accesses: Vec<Access>, work: Work) {
        self.streams.enqueue(self.stream(handle), accesses, Duration::ZERO, work);
    }

    fn event(&self, handle: usize) -> Clock {
        self.streams.events.get(&handle).expect("an event that was destroyed").1.clone()
    }

    fn finish(&mut self, point: &Clock) {
        self.check_capture_allows("a wait");
        self.streams.run(&mut self.memory, point, None);
    }

    fn check_unused(&self, span: Range<usize>, what: &str) {
        self.check_capture_allows(what);
        self.streams.check_ordered(&Access::Write(span), &Clock::new(), what);
    }
}

calls! {
    driver;

    fn cuGetErrorName(error: u32, name: &mut *const c_char) { *name = name_of(error).as_ptr(); }
    fn cuGetErrorString(error: u32, text: &mut *const c_char) { *text = name_of(error).as_ptr(); }
    fn cuDeviceGetCount(count: &mut i32) { *count = DEVICES as i32; }
    fn cuDeviceCanAccessPeer(can: &mut i32, device: u32, peer: u32) { *can = i32::from(device != peer && !driver.has_no_peers); }
    fn cuDeviceTotalMem_v2(bytes: &mut usize, _device: u32) { *bytes = TOTAL; }
    fn cuCtxGetCurrent(context: &mut usize) { *context = CONTEXT.get(); }
    fn cuCtxSetCurrent(context: usize) { CONTEXT.set(context); }
    fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) { *mode = CAPTURE_MODE.replace(*mode); }
    fn cuDevicePrimaryCtxRelease_v2(device: u32) { driver.retained[device as usize] -= 1; }

    fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, _device: u32) {
        *value = i32::from([HAS_DESCRIPTOR_EXPORT, HAS_RDMA].contains(&attribute));
    }

    fn cuDeviceGet(device: &mut u32, ordinal: u32) {
        *device = Some(ordinal).filter(|&ordinal| ordinal < DEVICES as u32).ok_or(INVALID_DEVICE)?;
    }

    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: u32) {
        driver.retained[device as usize] += 1;
        *context = device as usize + 1;
    }

    fn cuCtxSynchronize() {
        driver.check_may_wait_for_device("cuCtxSynchronize");
        assert!(!driver.streams.any_is_capturing(), "a wait for a whole context broke a capture");
        driver.finish(&driver.streams.clock_of_device(driver.device()));
    }

    fn cuDevicePrimaryCtxGetState(device: u32, flags: &mut u32, is_active: &mut i32) {
        (*flags, *is_active) = (0, i32::from(driver.retained[device as usize] > 0));
    }

    fn cuCtxRecordEvent(context: usize, event: usize) {
        let point = driver.streams.clock_of_device(context - 1);
        assert!(!driver.streams.any_is_capturing(), "an event for a whole context broke a capture");
        let (device, _) = driver.streams.events.insert(event, (context - 1, point)).expect("an event that was destroyed");
        assert_eq!(device, context - 1, "an event of another context");
    }

    fn cuStreamGetCtx(stream: usize, context: &mut usize) {
        *context = driver.streams.device_of(stream).unwrap_or_else(|| driver.device()) + 1;
    }

    fn cuStreamCreate(stream: &mut usize, flags: u32) { *stream = driver.streams.create(driver.device(), flags == 0); }
    fn cuStreamDestroy_v2(stream: usize) { driver.streams.destroy(stream); }
    fn cuStreamGetId(stream: usize, id: &mut usize) { *id = driver.stream(stream); }
    fn cuStreamSynchronize(stream: usize) { driver.finish(&driver.streams.clock(driver.stream(stream))); }
    fn cuStreamBeginCapture_v2(stream: usize, _mode: u32) { *driver.streams.is_capturing(driver.stream(stream)) = true; }

    fn cuStreamEndCapture(stream: usize, graph: &mut usize) {
        (*driver.streams.is_capturing(driver.stream(stream)), *graph) = (false, 0);
    }

    fn cuStreamIsCapturing(stream: usize, status: &mut u32) {
        (!driver.streams.is_barred(driver.stream(stream))).then_some(()).ok_or(CAPTURE_IMPLICIT)?;
        *status = u32::from(*driver.streams.is_capturing(driver.stream(stream)));
    }

    fn cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) {
        driver.streams.order_after(driver.stream(stream), &driver.event(event));
    }

    fn cuEventCreate(event: &mut usize, _flags: u32) {
        driver.streams.events_ever += 1;
        *event = driver.streams.events_ever;
        driver.streams.events.insert(*event, (driver.device(), Clock::new()));
    }

    fn cuEventRecord(event: usize, stream: usize) {
        let point = (driver.device(), driver.streams.clock(driver.stream(stream)));
        let (device, _) = driver.streams.events.insert(event, point).expect("an event that was destroyed");
        assert_eq!(device, driver.device(), "an event of another context");
    }

    fn cuEventQuery(event: usize) {
        driver.check_capture_allows("a query");
        let point = driver.event(event);
        driver.streams.run(&mut driver.memory, &point, Some(Instant::now())).then_some(()).ok_or(NOT_READY)?;
    }

    fn cuEventSynchronize(event: usize) { driver.finish(&driver.event(event)); }
    fn cuEventDestroy_v2(event: usize) { driver.streams.events.remove(&event).expect("destroyed twice"); }

    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) {
        (*free, *total) = (TOTAL - driver.memory.used[driver.device()], TOTAL);
    }

    fn cuMemGetAllocationGranularity(len: &mut usize, _properties: usize, _kind: u32) { *len = GRANULE; }

    fn cuMemAddressReserve(start: &mut usize, len: usize, align: usize, _hint: usize, _flags: u64) {
        *start = driver.memory.reserve(len, align)?;
    }

    fn cuMemAddressFree(start: usize, len: usize) { driver.memory.unreserve(start..start + len); }

    fn cuMemCreate(handle: &mut usize, len: usize, properties: &[u32; 8], _flags: u64) {
        driver.check_capture_allows("an allocation");
        let &[kind, export, place, device, _, _, flags, _] = properties;
        assert_eq!([kind, place, device], [1, 1, driver.device() as u32], "not memory of the current device");
        let has_rdma = flags.to_le_bytes()[1] == 1;
        (!driver.is_minimal || (export == 0 && !has_rdma)).then_some(()).ok_or(NOT_SUPPORTED)?;
        *handle = driver.memory.create(driver.device(), len, export == 1 && has_rdma)?;
    }

    // This memory has no address that work could use.
    fn cuMemAlloc_v2(handle: &mut usize, len: usize) {
        driver.check_capture_allows("an allocation");
        *handle = driver.memory.create(driver.device(), len.next_multiple_of(GRANULE), false)?;
    }

    fn cuMemFree_v2(handle: usize) {
        driver.check_may_wait_for_device("cuMemFree");
        if !driver.is_minimal {
            driver.finish(&driver.streams.clock_of_device(driver.device()));
        }
        driver.memory.release(handle);
    }

    fn cuMemRelease(handle: usize) { driver.memory.release(handle); }

    fn cuMemMap(start: usize, len: usize, offset: usize, handle: usize, _flags: u64) {
        assert_eq!(offset, 0);
        driver.memory.map(start..start + len, handle);
    }

    fn cuMemUnmap(start: usize, len: usize) {
        driver.check_unused(start..start + len, "unmapping");
        driver.memory.unmap(start..start + len);
    }

    fn cuMemSetAccess(start: usize, len: usize, first: *const [u32; 3], count: usize) {
        // SAFETY: the caller passes that many.
        for &[place, device, access] in unsafe { std::slice::from_raw_parts(first, count) } {
            assert_eq!((place, access), (1, 3), "not a device's access for reading and writing");
            (!(driver.is_minimal || driver.has_no_peers) || device as usize == driver.device()).then_some(()).ok_or(NOT_SUPPORTED)?;
            driver.memory.allow_access(start..start + len, device as usize);
        }
    }

    fn cuMemHostRegister_v2(start: usize, len: usize, flags: u32) {
        driver.device();
        driver.check_capture_allows("pinning");
        assert_eq!(flags, 1, "not portable");
        driver.memory.register(start..start + len);
    }

    // It may wait for the device, but does not promise to.
    fn cuMemHostUnregister(start: usize) {
        driver.check_may_wait_for_device("cuMemHostUnregister");
        driver.device();
        let span = driver.memory.unregister(start);
        driver.check_unused(span, "unpinning");
    }

    fn cuMemsetD8Async(start: usize, value: u8, len: usize, stream: usize) {
        let (device, to) = (driver.device(), start..start + len);
        let accesses = vec![Access::Write(to.clone())];
        driver.enqueue(stream, accesses, Box::new(move |memory| memory.visit(to, device, |part, _| part.fill(value))));
    }

    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let (device, accesses) = (driver.device(), vec![Access::Read(from..from + len), Access::Write(to..to + len)]);
        driver.enqueue(stream, accesses, Box::new(move |memory| {
            let bytes = read(memory, from..from + len, device);
            write(memory, to, device, &bytes);
        }));
    }

    // Unlike the plain copy, it needs no access from one device to the other's mapped memory.
    fn cuMemcpyPeerAsync(to: usize, to_context: usize, from: usize, from_context: usize, len: usize, stream: usize) {
        let accesses = vec![Access::Read(from..from + len), Access::Write(to..to + len)];
        // The stream may be either context's.
        let id = driver.streams.id(stream, driver.streams.device_of(stream).unwrap_or_else(|| driver.device()));
        driver.streams.enqueue(id, accesses, Duration::ZERO, Box::new(move |memory| {
            let bytes = read(memory, from..from + len, from_context - 1);
            write(memory, to, to_context - 1, &bytes);
        }));
    }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let (device, source) = (driver.device(), from..from + len);
        let is_pinned = driver.memory.is_pinned(&source)?;
        let is_settled = !driver.streams.will_write(&source);
        // SAFETY: the caller's promise.
        let staged = unsafe { host(&source) }.to_vec();
        let read = is_pinned.then(|| Access::Read(source.clone()));
        driver.enqueue(stream, read.into_iter().chain([Access::Write(to..to + len)]).collect(), Box::new(move |memory| {
            // SAFETY: the caller's promise.
            let bytes = if is_pinned { unsafe { host(&source) } } else { &staged[..] };
            assert!(!is_settled || bytes == staged, "pinned memory changed before its copy had run");
            write(memory, to, device, bytes);
        }));
    }

    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let (device, target) = (driver.device(), to..to + len);
        let is_pinned = driver.memory.is_pinned(&target)?;
        let accesses = vec![Access::Read(from..from + len), Access::Write(target.clone())];
        driver.enqueue(stream, accesses, Box::new(move |memory| {
            // SAFETY: the caller's promise.
            unsafe { host(&target) }.copy_from_slice(&read(memory, from..from + len, device));
        }));
        if !is_pinned {
            driver.finish(&driver.streams.clock(driver.stream(stream)));
        }
    }

    fn cuLaunchHostFunc(stream: usize, function: extern "C" fn(usize), argument: usize) {
        driver.streams.enqueue(driver.stream(stream), Vec::new(), Duration::from_secs(1), Box::new(move |_| function(argument)));
    }

    fn cuModuleLoadData(module: &mut usize, _image: usize) { *module = 1; }
    fn cuModuleUnload(_module: usize) {}
    fn cuModuleGetFunction(function: &mut usize, _module: usize, _name: usize) { *function = 1; }

    // Every kernel is `invert(u8 *to, const u8 *from, u64 len)`.
    fn cuLaunchKernel(
        _function: usize, _x: u32, _y: u32, _z: u32, _bx: u32, _by: u32, _bz: u32, _shared: u32,
        stream: usize, arguments: &[&usize; 3], _extra: usize
    ) {
        let (device, [&to, &from, &len]) = (driver.device(), *arguments);
        let accesses = vec![Access::Read(from..from + len), Access::Write(to..to + len)];
        driver.enqueue(stream, accesses, Box::new(move |memory| {
            let bytes: Vec<_> = read(memory, from..from + len, device).iter().map(|byte| !byte).collect();
            write(memory, to, device, &bytes);
        }));
    }

    // The rest are not the driver's.
    fn simulatedPinned(start: usize, len: usize, is_pinned: &mut usize) {
        *is_pinned = usize::from(driver.memory.is_pinned(&(start..start + len))?);
    }

    fn simulatedShareable(address: usize, is_shareable: &mut usize) {
        *is_shareable = usize::from(driver.memory.is_shareable(address));
    }

    fn simulatedAllocations(count: &mut usize) { *count = driver.memory.allocations_ever; }
    fn simulatedMinimal() { driver.is_minimal = true; }
    fn simulatedNoPeers() { driver.has_no_peers = true; }

    fn simulatedDelay(stream: usize, milliseconds: u64) {
        driver.streams.enqueue(driver.stream(stream), Vec::new(), Duration::from_millis(milliseconds), Box::new(|_| ()));
    }

    fn simulatedObjects(count: &mut usize) {
        *count = driver.memory.objects() + driver.streams.objects() + driver.retained.iter().sum::<usize>();
    }
}
