//! CUDA: work that finishes late, several streams and devices, and the driver's rules.

use crate::gpu::{delay, forbid_peers, require_devices};
use crate::processes::fork;
use crate::support::{Kind, MIB, Source, cases, eventually, pattern, refusal, skip};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, LaunchConfig, PushKernelArg, result, sys};
use millpond::{Device, DeviceBuffer, ErrorKind, Host, Pool};
use std::sync::Arc;
use std::time::Duration;

const PINNED: &[Source] = &[Source::Pinned, Source::SharedPinned];
const DEVICE: &[Source] = &[Source::Device];
const LATE_MS: usize = 150;

cases! {
    without_a_driver_the_error_says_so: &[Source::Host],
    a_dropped_buffer_is_not_reused_before_its_copy: PINNED,
    the_processor_waits_for_copies: PINNED,
    a_frozen_buffer_goes_to_several_streams_and_devices: PINNED,
    a_worker_writes_the_bytes_that_are_copied: &[Source::SharedPinned],
    the_same_stream_reuses_at_once_and_another_waits: DEVICE,
    every_stream_that_used_a_buffer_is_waited_for: DEVICE,
    idle_granules_are_moved_once_their_work_is_done: DEVICE,
    kernels_take_buffers_from_any_stream: DEVICE,
    two_devices_leave_the_current_context_alone: DEVICE,
    a_full_device_gives_back_what_is_idle_and_then_fails: DEVICE,
    a_graph_capture_survives_the_pool: DEVICE,
    no_drop_spoils_a_capture: PINNED,
    a_plain_slice_cannot_race_with_its_copy: PINNED,
    a_peer_reads_and_writes_device_memory: DEVICE,
    devices_that_are_not_peers_copy_buffers: DEVICE,
    a_forked_child_makes_no_call: DEVICE,
    the_exit_makes_no_call: DEVICE,
}

fn device_pool() -> Pool<Device> {
    Pool::builder().device(0).unwrap()
}

/// From a `CudaContext` of the user's own.
fn new_streams<const N: usize>() -> [Arc<CudaStream>; N] {
    let context = CudaContext::new(0).unwrap();
    [(); N].map(|()| context.new_stream().unwrap())
}

/// A stream that cudarc tracks, then the default stream of a context with no other, which it does not.
fn both_kinds_of_stream() -> [Arc<CudaStream>; 2] {
    [CudaContext::new(0).unwrap().new_stream().unwrap(), CudaContext::new(0).unwrap().default_stream()]
}

fn without_a_driver_the_error_says_so(_: Source) {
    if Pool::builder().device(0).is_ok() {
        skip("this machine has a driver");
    }
    let builder = Pool::builder;
    for result in [builder().pinned(0).map(drop), builder().shared_pinned(0).map(drop), builder().device(0).map(drop)] {
        assert!(refusal(result, ErrorKind::NoDriver).contains("CUDA"));
    }
}

fn a_dropped_buffer_is_not_reused_before_its_copy(source: Source) {
    for (stream, len) in both_kinds_of_stream().iter().flat_map(|stream| [(stream, 4096), (stream, 4 * MIB)]) {
        let (pool, device) = (Host::with_budget(source, len), device_pool().on(stream).unwrap());
        let (first, mut target) = (Host::filled(&pool, len, 1), device.take(len).unwrap());
        delay(stream, LATE_MS);
        stream.memcpy_htod(&first, &mut target).unwrap();
        drop(first);
        assert_eq!((pool.trim(), pool.stats().memory.current.cached), (0, len));
        refusal(pool.try_take(len), ErrorKind::Full);
        let second = Host::filled(&pool, len, 2);
        Device::check(&target, 1);

        // Nor does the end of the pool take it away.
        delay(stream, LATE_MS);
        stream.memcpy_htod(&second, &mut target).unwrap();
        drop((second, pool));
        Device::check(&target, 2);
    }
}

fn the_processor_waits_for_copies(source: Source) {
    let pool = Host::open(source, Pool::builder());
    for stream in both_kinds_of_stream() {
        let (mut buffer, mut target) =
            (Host::filled(&pool, MIB, 1), device_pool().on(&stream).unwrap().take(MIB).unwrap());
        delay(&stream, LATE_MS);
        stream.memcpy_htod(&buffer, &mut target).unwrap();
        buffer.fill(0);
        delay(&stream, LATE_MS);
        stream.memcpy_dtoh(&target, &mut buffer).unwrap();
        Host::check(&buffer, 1);
    }
}

fn a_frozen_buffer_goes_to_several_streams_and_devices(source: Source) {
    let (pool, [down, up]) = (Host::with_budget(source, MIB), new_streams());
    let (original, mut buffer) = (Device::filled(&device_pool(), MIB, 1), pool.take(MIB).unwrap());
    delay(&down, LATE_MS);
    down.memcpy_dtoh(&original, &mut buffer).unwrap();
    let frozen = buffer.freeze();
    let far = Pool::builder().device(1).ok().map(|far| far.on(&far.stream().context().new_stream().unwrap()).unwrap());
    let pools = [device_pool().on(&up).unwrap(), device_pool()].into_iter().chain(far);
    let upload = |pool: Pool<Device>| {
        let mut target = pool.take(MIB).unwrap().cast::<u32>();
        delay(pool.stream(), LATE_MS);
        pool.stream().memcpy_htod(&frozen, &mut target).unwrap();
        target.cast()
    };
    let targets: Vec<_> = pools.map(upload).collect();
    drop(frozen);
    pool.take(MIB).unwrap().fill(0);
    targets.iter().for_each(|target| Device::check(target, 1));
}

fn a_worker_writes_the_bytes_that_are_copied(source: Source) {
    let (pool, [stream]) = (Host::with_budget(source, 2 * MIB), new_streams());
    let (device, (mut reader, writer)) = (device_pool().on(&stream).unwrap(), std::io::pipe().unwrap());
    let deliver = |token: millpond::Token| std::io::Write::write_all(&mut &writer, &token.to_bytes());
    let worker = fork(|| (0..8).for_each(|seed| Host::filled(&pool, MIB, seed).send(deliver).unwrap()));
    let upload = |_| {
        let (mut bytes, mut target) = ([0; _], device.take(MIB).unwrap());
        std::io::Read::read_exact(&mut reader, &mut bytes).unwrap();
        delay(&stream, 20);
        stream.memcpy_htod(&pool.receive(millpond::Token::from_bytes(bytes)).unwrap(), &mut target).unwrap();
        target
    };
    let targets: Vec<_> = (0..8).map(upload).collect();
    worker.join();
    (0..).zip(&targets).for_each(|(seed, target)| Device::check(target, seed));
}

/// Has `stream` copy `from` to a new buffer, late.
fn copy_late(pool: &Pool<Device>, stream: &Arc<CudaStream>, from: &DeviceBuffer) -> DeviceBuffer {
    let mut to = pool.on(stream).unwrap().take(from.len()).unwrap();
    delay(stream, LATE_MS);
    stream.memcpy_dtod(from, &mut to).unwrap();
    to
}

fn the_same_stream_reuses_at_once_and_another_waits(_: Source) {
    let ([own, other], copies) = (new_streams(), device_pool());
    for (next, len) in [(&own, 4 * MIB), (&other, 4 * MIB), (&other, 1000)] {
        let pool = device_pool();
        let first = Device::filled(&pool.on(&own).unwrap(), len, 1);
        let (start, copy) = (Device::span(&first).start, copy_late(&copies, &own, &first));
        let pending = own.record_event(None).unwrap();
        drop(first);
        // Each half takes a part of the fence.
        let halves = [(); 2].map(|()| pool.on(next).unwrap().take_zeroed(len.div_ceil(2).max(len.min(1000))).unwrap());
        assert!(Device::span(&halves[0]).start == start && !pending.is_complete());
        next.synchronize().unwrap();
        Device::check(&copy, 1);
    }
}

fn every_stream_that_used_a_buffer_is_waited_for(_: Source) {
    let ([first, second, writer], pool, others) = (new_streams(), device_pool(), device_pool());
    for is_dropped in [true, false] {
        let mut buffer = Device::filled(&pool, MIB, 1);
        let copies = [&first, &second].map(|reader| copy_late(&others, reader, &buffer));
        if is_dropped {
            drop(buffer);
            buffer = pool.take(MIB).unwrap();
        }
        writer.memset_zeros(&mut buffer).unwrap();
        writer.synchronize().unwrap();
        copies.iter().for_each(|copy| Device::check(copy, 1));
    }
}

fn idle_granules_are_moved_once_their_work_is_done(source: Source) {
    let (pool, others) = (Device::with_budget(source, 64 * MIB), device_pool());
    let mut all: Vec<_> = (0..16).map(|seed| (Device::filled(&pool, 4 * MIB, seed), seed)).collect();
    let dropped: Vec<_> = all.extract_if(.., |(_, seed)| *seed % 2 == 0).collect();
    let copy = copy_late(&others, pool.stream(), &dropped[3].0);
    drop(dropped);
    let large = Device::filled(&pool, 32 * MIB, 99);
    assert_eq!(pool.stats().memory.peak.committed, 64 * MIB);
    all.extend([(copy, 6), (large, 99)]);
    all.iter().for_each(|(buffer, seed)| Device::check(buffer, *seed));
}

fn kernels_take_buffers_from_any_stream(_: Source) {
    let ([stream], pool, len) = (new_streams(), device_pool(), 3 * MIB);
    let module =
        stream.context().load_module(include_str!("../../../examples/jpeg/loaders/invert.ptx").into()).unwrap();
    let invert = module.load_function("invert").unwrap();
    delay(pool.stream(), LATE_MS);
    let (from, mut to) = (Device::filled(&pool, len, 1), pool.take(len).unwrap());
    delay(&stream, 2 * LATE_MS);
    // SAFETY: the kernel reads and writes `len` bytes.
    unsafe {
        stream.launch_builder(&invert).arg(&mut to).arg(&from).arg(&len).launch(LaunchConfig::for_num_elems(len as u32))
    }
    .unwrap();
    drop(from);
    drop(pool.take_zeroed(len).unwrap());
    stream.memset_zeros(&mut to.view_mut().slice_mut(..100)).unwrap();
    let expected = pattern(len, 1).into_iter().enumerate().map(|(at, byte)| if at < 100 { 0 } else { !byte });
    assert!(Device::read(&to).into_iter().eq(expected));
}

fn two_devices_leave_the_current_context_alone(_: Source) {
    require_devices(2);
    let (own, current) = (CudaContext::new(0).unwrap(), || result::ctx::get_current().unwrap());
    let far = Pool::builder().device(1).unwrap();
    let (zeroed, pinned) = (far.take_zeroed(5 * MIB).unwrap(), Pool::builder().pinned(1).unwrap().take(MIB).unwrap());
    assert!(refusal(far.on(&own.default_stream()), ErrorKind::InvalidInput).contains("device 1"));
    refusal(device_pool().on(&own.per_thread_stream()), ErrorKind::InvalidInput);
    refusal(Pool::builder().device(usize::MAX), ErrorKind::NoDriver);
    assert_eq!(current(), Some(own.cu_ctx()));

    let near = Device::filled(&device_pool(), MIB, 1);
    assert!(Device::read(&zeroed) == vec![0; 5 * MIB]);
    Device::check(&near, 1);
    std::thread::spawn(move || {
        drop((zeroed, pinned, near));
        assert!(far.trim() > 0);
        drop(far);
        assert_eq!(current(), None);
    })
    .join()
    .unwrap();
}

fn a_full_device_gives_back_what_is_idle_and_then_fails(_: Source) {
    let (pool, other) = (device_pool(), device_pool());
    let (free, _) = pool.stream().context().mem_get_info().unwrap();
    let (kept, _ballast) = (Device::filled(&pool, 2 * MIB, 1), other.take(free / 2).unwrap());
    drop(pool.take(free / 4).unwrap());
    let message = refusal(pool.take(free / 4 * 3), ErrorKind::OutOfMemory);
    assert!(message.contains("CUDA_ERROR_OUT_OF_MEMORY") && message.contains("live 2097152"), "{message}");
    assert_eq!(pool.stats().memory.current.committed, 2 * MIB);
    pool.take(free / 8 * 3).unwrap();
    Device::check(&kept, 1);
}

fn a_graph_capture_survives_the_pool(_: Source) {
    let ([stream], pool) = (new_streams(), Pool::builder().idle_time(Duration::ZERO).device(0).unwrap());
    let captured = pool.on(&stream).unwrap();
    let (during, elsewhere) = (captured.take(4 * MIB).unwrap(), pool.take(4 * MIB).unwrap());
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    refusal(captured.take(MIB), ErrorKind::InvalidInput);
    drop((during, elsewhere));
    drop(pool.take(8 * MIB).unwrap());
    eventually("only the captured buffer is left", || pool.stats().memory.current.committed == 4 * MIB);
    stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH).unwrap();
    eventually("the pool is empty", || pool.stats().memory.current.committed == 0);
}

fn no_drop_spoils_a_capture(source: Source) {
    let [side] = new_streams();
    for is_blocking in [true, false] {
        let pinned = Host::open(source, Pool::builder().idle_time(Duration::ZERO));
        let device = Pool::builder().idle_time(Duration::ZERO).device(0).unwrap();
        let (from, mut to, mut other) =
            (Host::filled(&pinned, MIB, 1), device.take(MIB).unwrap(), device.take(MIB).unwrap());
        delay(device.stream(), LATE_MS);
        device.stream().memcpy_htod(&from, &mut to).unwrap();
        side.memset_zeros(&mut other).unwrap();

        let mut stream = std::ptr::null_mut();
        // SAFETY: the context is current, and the stream is used only here.
        unsafe {
            sys::cuStreamCreate(&mut stream, u32::from(!is_blocking)).result().unwrap();
            result::stream::begin_capture(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        }
        drop((from, other));
        eventually("the pinned pool is empty", || pinned.trim() > 0);
        drop((pinned, device));
        // SAFETY: as above.
        unsafe {
            result::stream::end_capture(stream).unwrap();
            result::stream::destroy(stream).unwrap();
        }
        Device::check(&to, 1);
    }
}

fn a_plain_slice_cannot_race_with_its_copy(source: Source) {
    let (pool, [stream]) = (Host::with_budget(source, MIB), new_streams());
    let mut on_device = Device::filled(&device_pool().on(&stream).unwrap(), MIB, 1);
    let mut first = pool.take(MIB).unwrap();
    delay(&stream, LATE_MS);
    stream.memcpy_dtoh(&on_device, &mut first[..]).unwrap();
    Host::check(&first, 1);
    drop(first);
    let mut next = Host::filled(&pool, MIB, 2);
    delay(&stream, LATE_MS);
    stream.memcpy_htod(&next[..], &mut on_device).unwrap();
    Host::write(&mut next, &pattern(MIB, 3));
    Device::check(&on_device, 2);
    Host::check(&next, 3);

    // SAFETY: the pinned address has the buffer's bytes, and no copy is using them.
    assert!(unsafe { std::slice::from_raw_parts(next.pinned_ptr().unwrap(), MIB) } == &next[..]);
    assert_eq!(Pool::builder().host().unwrap().take(MIB).unwrap().pinned_ptr(), None);
}

fn a_peer_reads_and_writes_device_memory(_: Source) {
    require_devices(2);
    let (near, far) = (Device::filled(&device_pool(), 5 * MIB, 1), Pool::builder().device(1).unwrap());
    let (copy, back) = (far.take(5 * MIB).unwrap(), device_pool().take(5 * MIB).unwrap());
    near.stream().synchronize().unwrap();
    let [from, between, to] = [&near, &copy, &back].map(|buffer| buffer.device_ptr(buffer.stream()).0);
    far.stream().context().bind_to_thread().unwrap();
    for (to, from) in [(between, from), (to, between)] {
        // SAFETY: both are that long, and nothing else uses them before the wait below.
        unsafe { result::memcpy_dtod_async(to, from, 5 * MIB, far.stream().cu_stream()) }.unwrap();
    }
    far.stream().synchronize().unwrap();
    Device::check(&back, 1);
}

fn devices_that_are_not_peers_copy_buffers(_: Source) {
    forbid_peers();
    require_devices(2);
    let (near, far) = (Device::filled(&device_pool(), 5 * MIB, 1), Pool::builder().device(1).unwrap());
    // cudarc would queue a copy for the default stream on that of the source's device.
    let far = far.on(&far.stream().context().new_stream().unwrap()).unwrap();
    let mut copy = far.take(5 * MIB).unwrap();
    far.stream().memcpy_dtod(&near, &mut copy).unwrap();
    Device::check(&copy, 1);
}

fn a_forked_child_makes_no_call(_: Source) {
    let (device, pinned) = (device_pool(), Pool::builder().pinned(0).unwrap());
    let (from, mut to) = (Host::filled(&pinned, MIB, 1), device.take(MIB).unwrap());
    device.stream().memcpy_htod(&from, &mut to).unwrap();
    let mut all = Some((device, pinned, from, to));
    fork(|| {
        let (device, pinned, ..) = all.take().unwrap();
        assert!(refusal(device.take(1), ErrorKind::InvalidInput).contains("fork"));
        assert!(refusal(pinned.take(1), ErrorKind::InvalidInput).contains("fork"));
        refusal(Pool::builder().device(0), ErrorKind::InvalidInput);
    })
    .join();
    Device::check(&all.unwrap().3, 1);
}

fn the_exit_makes_no_call(_: Source) {
    let pool = Pool::builder().idle_time(Duration::ZERO).device(0).unwrap();
    let (sender, started) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        loop {
            drop((pool.take(4 * MIB), pool.trim(), sender.send(())));
        }
    });
    assert_eq!(started.iter().take(100).count(), 100);
    std::process::exit(0);
}
