//! Pinned and device pools beside the driver's own calls.

use crate::{compare, time_each, without_zeroing};
use cudarc::driver::{CudaStream, HostSlice, result};
use millpond::{DeviceBuffer, Pool};
use std::sync::Arc;

const MIB: usize = 1 << 20;

/// Times `call` with lengths from 1 to 64 MiB, after a first pass over the same ones.
fn warm(count: usize, mut call: impl FnMut(usize)) -> (f64, String) {
    let len = |index: usize| fastrand::Rng::with_seed(index as u64).usize(MIB..=64 * MIB);
    (0..count).map(len).for_each(&mut call);
    time_each(count, |index| call(len(index)))
}

fn uploads(stream: &Arc<CudaStream>, from: &impl HostSlice<u8>, mut to: DeviceBuffer) -> (f64, String) {
    let (time, _) =
        time_each(20, |_| stream.memcpy_htod(from, &mut to).and_then(|()| stream.synchronize()).expect("a copy"));
    (time / 1e6, format!("{:.1} GB/s", from.len() as f64 / time))
}

pub fn all(rounds: usize) {
    let device = match without_zeroing().device(0) {
        Ok(device) => device,
        Err(error) => return println!("\nskipped the GPU: {error}"),
    };
    let stream = device.stream().context().new_stream().expect("a stream");
    let (device, pinned) = (device.on(&stream).expect("a stream"), without_zeroing().pinned(0).expect("a pool"));

    // SAFETY: the memory is freed once, and is never used.
    let host_alloc = |len| unsafe { result::malloc_host(len, 0).and_then(|start| result::free_host(start)) };
    compare(
        "pinned: take and drop",
        "ns",
        rounds,
        &[
            ("millpond", &|| warm(10_000, |len| drop(pinned.take(len).expect("a buffer")))),
            ("cuMemHostAlloc", &|| warm(20, |len| host_alloc(len).expect("pinned memory"))),
        ],
    );

    let target = || device.take(64 * MIB).expect("a buffer");
    // SAFETY: it is only copied to the device, where nothing reads it.
    let drivers = unsafe { stream.context().alloc_pinned_with_flags::<u8>(64 * MIB, 0) }.expect("pinned memory");
    compare(
        "pinned: upload 64 MiB",
        "ms",
        rounds,
        &[
            ("millpond", &|| uploads(&stream, &pinned.take_zeroed(64 * MIB).expect("a buffer"), target())),
            ("cuMemHostAlloc", &|| uploads(&stream, &drivers, target())),
        ],
    );

    let raw = stream.cu_stream();
    // SAFETY: the stream is alive, and the memory is freed once, on it.
    let alloc_async = |len| unsafe { result::malloc_async(raw, len).and_then(|start| result::free_async(start, raw)) };
    compare(
        "device: take and drop",
        "ns",
        rounds,
        &[
            ("millpond", &|| warm(10_000, |len| drop(device.take(len).expect("a buffer")))),
            ("cuMemAllocAsync", &|| warm(10_000, |len| alloc_async(len).expect("device memory"))),
        ],
    );
}

/// The pool's own count, which depends on the sizes alone.
pub fn pinned_footprint(_: usize) {
    if let Err(error) = without_zeroing().pinned(0) {
        return println!("\nskipped the pinned footprint: {error}");
    }
    println!("\npinned: peak against live bytes, six in flight, over 21 seeds");
    let even = |share: f64| 1.0 + 63.0 * share;
    let skewed = |share: f64| 20.0 * 15f64.powf(share);
    let sizes = [("1 to 64 MiB, evenly", even as fn(f64) -> f64), ("20 to 300 MiB, skewed", skewed)];
    for ((name, mib), taker) in ["the owner", "a worker"].into_iter().flat_map(|taker| sizes.map(|each| (each, taker)))
    {
        let ratio = |seed| {
            let (owner, mut random) =
                (without_zeroing().shared_pinned(0).expect("a pool"), fastrand::Rng::with_seed(seed));
            let worker = (taker == "a worker").then(|| Pool::connect(owner.address().expect("an address")));
            let pool = worker.map_or_else(|| owner.clone(), |worker| worker.expect("a worker"));
            let mut live = [const { None }; 6];
            for index in (0..live.len()).cycle().take(600) {
                live[index] = None;
                live[index] = Some(pool.take((mib(random.f64()) * MIB as f64) as usize).expect("a buffer"));
            }
            let peak = pool.stats().memory.peak;
            peak.committed as f64 / peak.live as f64
        };
        let mut ratios: Vec<_> = (0..21).map(ratio).collect();
        ratios.sort_by(f64::total_cmp);
        println!("  {name:24} taken by {taker:10} median {:.2}, worst {:.2}", ratios[10], ratios[20]);
    }
}
