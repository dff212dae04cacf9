//! How much memory a pool has, by its own accounts and by the system's.

use crate::support::{Kind, MIB, Source, cases, eventually, resident, skip};
use millpond::{Device, Host, Pool, Usage};
use procfs::process::Process;
use std::collections::VecDeque;
use std::time::Duration;

cases! {
    the_terms_match_the_system_and_trim_gives_back<_>,
    large_buffers_lie_on_huge_pages: &[Source::Host, Source::Shared],
    a_quiet_pool_gives_back_by_itself<_>,
    the_last_buffer_takes_the_memory_with_it<_>,
    batches_of_changing_size_stay_near_their_live_bytes<_>,
    a_small_survivor_does_not_hold_a_large_buffers_pages<_>,
    two_sizes_in_turn_settle_on_the_same_pages<_>,
    a_workers_growing_batches_do_not_each_get_a_pinned_segment: &[Source::SharedPinned],
    a_thousand_pools_leave_nothing<_>,
    threads_that_come_and_go_leave_nothing<_>,
    rescaled_batches_fit_a_device: &[Source::Device],
    growing_sequences_fit_a_device: &[Source::Device],
    phases_of_one_size_fit_a_device: &[Source::Device],
}

/// Takes a buffer whose pages are resident. Unlike `filled`, it leaves nothing in the test's own heap.
fn touched<M: Kind>(pool: &Pool<M>, len: usize) -> M::Buffer {
    let mut buffer = pool.take(len).unwrap();
    M::touch(&mut buffer);
    buffer
}

fn the_terms_match_the_system_and_trim_gives_back<M: Kind>(source: Source) {
    let pool = M::open(source, Pool::builder().idle_time(Duration::MAX));
    let before = resident(source);
    let mut small: Vec<_> = (0..1000).map(|_| touched(&pool, 1000)).collect();
    let large = [20, 30].map(|len| touched(&pool, len * MIB));
    let mut index = 0..;
    small.retain(|_| index.next().unwrap() % 2 == 0);

    let stats = pool.stats();
    let Usage { committed, live, cached, stranded, idle, .. } = stats.memory.current;
    assert_eq!((live, cached + stranded), (50 * MIB + 500 * 1024, 500 * 1024));
    let class = stats.memory.classes().iter().find(|class| class.size == 1024).unwrap();
    assert_eq!((class.slabs, class.live, class.cached + class.stranded), (250, 500 * 1024, 500 * 1024));
    assert!((resident(source) - before).abs_diff(committed) < 4 * MIB, "{} against {stats}", resident(source) - before);

    // The pool derives each term from the others, so they are checked against what the system gets back.
    let ([first, second], with_both) = (large, resident(source));
    drop(second);
    assert_eq!(pool.stats().memory.current.idle, idle + 30 * MIB);
    drop(touched(&pool, 10 * MIB));
    assert_eq!((pool.stats().misses, pool.stats().hits), (stats.misses, stats.hits + 1));
    let released = pool.trim();
    assert!(released.abs_diff(with_both - resident(source)) < 3 * MIB, "{released} against {stats}");
    // Part of a pinned segment, or of a device's granule, cannot go.
    assert!(released >= 30 * MIB || source.needs_driver(), "{released} against {stats}");
    assert!(resident(source) - before >= 20 * MIB);

    drop((small, first));
    assert_eq!(released + pool.trim(), committed);
    let after = pool.stats().memory;
    assert_eq!((after.current, after.peak.committed), (Usage::default(), committed));
    assert!(resident(source) < before + 2 * MIB);
}

fn large_buffers_lie_on_huge_pages(source: Source) {
    let (term, advice) = if source == Source::Host { ("AnonHugePages", 14) } else { ("ShmemPmdMapped", 25) };
    let huge =
        || Process::myself().unwrap().smaps_rollup().unwrap().memory_map_rollup.0[0].extension.map[term] as usize;
    let (before, len) = (huge(), 64 * MIB);
    // What this kernel gives now to a mapping that asks for them with `MADV_HUGEPAGE` or `MADV_COLLAPSE`.
    let kind = libc::MAP_ANONYMOUS | if source == Source::Host { libc::MAP_PRIVATE } else { libc::MAP_SHARED };
    let map = |at, len, flags| {
        // SAFETY: with `MAP_FIXED` it replaces only a part of the mapping that was made for that.
        unsafe { libc::mmap(at, len, libc::PROT_READ | libc::PROT_WRITE, kind | flags, -1, 0) }
    };
    let padded = map(std::ptr::null_mut(), len + 2 * MIB, 0);
    let start = map(padded.map_addr(|address| address.next_multiple_of(2 * MIB)), len, libc::MAP_FIXED);
    for _ in 0..2 {
        // SAFETY: the range is mapped, and the advice leaves its contents alone.
        unsafe { libc::madvise(start, len, advice) };
        // SAFETY: the range is mapped, and is this test's.
        unsafe { start.cast::<u8>().write_bytes(1, len) };
    }
    let possible = huge() - before;
    // SAFETY: it is not used again.
    unsafe { libc::munmap(padded, len + 2 * MIB) };
    if possible < len {
        skip("this system has too few huge pages to give");
    }
    let pool = Host::open(source, Pool::builder());
    let _buffer = touched(&pool, len);
    assert!(huge() - before >= len * 3 / 4, "{} of {len} bytes", huge() - before);
}

fn a_quiet_pool_gives_back_by_itself<M: Kind>(source: Source) {
    let pool = M::open(source, Pool::builder().idle_time(Duration::from_millis(100)));
    let before = resident(source);
    // The second round finds the pool's thread asleep.
    for _ in 0..2 {
        drop([100, 100_000, 40 * MIB].map(|len| touched(&pool, len)));
        if source.is_pinned() {
            // Unpinning may wait for the device, so it is left to the program's calls.
            std::thread::sleep(Duration::from_millis(300));
            assert!(pool.trim() >= 40 * MIB);
        }
        eventually("the memory is back", || resident(source) < before + 2 * MIB);
        std::thread::sleep(Duration::from_millis(300));
        eventually("the pool is empty", || pool.stats().memory.current.committed == 0);
    }
}

fn the_last_buffer_takes_the_memory_with_it<M: Kind>(source: Source) {
    let _driver = source.needs_driver().then(|| Pool::builder().device(0).unwrap());
    let before = resident(source);
    let pool = M::open(source, Pool::builder().idle_time(Duration::MAX));
    let (kept, dropped) = (touched(&pool, 16 * MIB), touched(&pool, 32 * MIB));
    drop((dropped, pool));
    assert!((14 * MIB..24 * MIB).contains(&(resident(source) - before)));
    drop(kept);
    assert!(resident(source) < before + 2 * MIB);
}

fn batches_of_changing_size_stay_near_their_live_bytes<M: Kind>(source: Source) {
    for (depth, largest) in [(3, 24), (8, 16), (40, 3)] {
        let (pool, mut random) = (M::open(source, Pool::builder()), fastrand::Rng::with_seed(depth as u64));
        let mut batches = VecDeque::new();
        for _ in 0..400 {
            batches.push_back(pool.take(random.usize(MIB..largest * MIB)).unwrap());
            if batches.len() == depth {
                batches.pop_front();
            }
        }
        let stats = pool.stats();
        let Usage { committed, live, .. } = stats.memory.peak;
        let allowed = match source {
            Source::Host => live * 105 / 100 + 8 * MIB,
            Source::Device => live * 110 / 100 + 64 * MIB,
            _ => live * 140 / 100 + 8 * MIB,
        };

        assert!(committed <= allowed && stats.misses < 150, "{depth} in flight: {stats}");
    }
}

fn a_small_survivor_does_not_hold_a_large_buffers_pages<M: Kind>(source: Source) {
    let pool = M::open(source, Pool::builder());
    drop(pool.take(64 * MIB).unwrap());
    let _survivor = pool.take(100).unwrap();
    pool.trim();
    assert!(pool.stats().memory.current.committed <= 2 * MIB, "{}", pool.stats());
}

fn two_sizes_in_turn_settle_on_the_same_pages<M: Kind>(source: Source) {
    for (small, budget) in [(100, 256 * MIB), (2 * MIB, 256 * MIB), (100, usize::MAX), (2 * MIB, usize::MAX)] {
        let pool = M::with_budget(source, budget);
        (0..20).for_each(|_| [256 * MIB, small].into_iter().for_each(|len| drop(pool.take(len).unwrap())));
        assert!(pool.stats().misses <= 4, "{}", pool.stats());
    }
}

/// The thread that answers workers may not unpin the segments that have become too short.
fn a_workers_growing_batches_do_not_each_get_a_pinned_segment(source: Source) {
    let owner = Host::open(source, Pool::builder().zeroing(false));
    let (worker, mut batches) = (Pool::connect(owner.address().unwrap()).unwrap(), VecDeque::new());
    for len in (MIB..8 * MIB).step_by(20_000) {
        batches.push_back(worker.take(len).unwrap());
        batches.drain(..batches.len().saturating_sub(5));
    }
    let Usage { committed, live, .. } = worker.stats().memory.peak;
    assert!(committed < 4 * live, "{}", worker.stats());
}

fn a_thousand_pools_leave_nothing<M: Kind>(source: Source) {
    let _driver = source.needs_driver().then(|| Pool::builder().device(0).unwrap());
    let cycle = |_| {
        let pool = M::open(source, Pool::builder());
        drop([100, 20_000, MIB].map(|len| touched(&pool, len)));
    };
    let process = Process::myself().unwrap();
    let census = || (process.fd_count().unwrap(), process.tasks().unwrap().count(), process.maps().unwrap().len());
    // glibc keeps the stacks and the arenas of the first threads.
    (0..50).for_each(cycle);
    std::thread::sleep(Duration::from_millis(50));
    let ((descriptors, threads, mappings), bytes) = (census(), resident(Source::Host));
    (0..1000).for_each(cycle);
    eventually("descriptors and threads are as before", || (census().0, census().1) == (descriptors, threads));
    assert!(census().2 <= mappings + 4 && resident(Source::Host) < bytes + 2 * MIB, "{mappings} to {}", census().2);
}

fn threads_that_come_and_go_leave_nothing<M: Kind>(source: Source) {
    let pool = M::open(source, Pool::builder().idle_time(Duration::MAX));
    for _ in 0..500 {
        let pool = pool.clone();
        std::thread::spawn(move || drop([(); 4].map(|()| pool.take(200_000).unwrap()))).join().unwrap();
    }
    assert!(pool.stats().memory.peak.committed < 24 * MIB, "{}", pool.stats());
}

/// Runs a pattern of sizes on a device pool. Its argument takes a buffer of about that many bytes.
fn fits_a_device(trace: impl FnOnce(&mut dyn FnMut(f64) -> millpond::DeviceBuffer, &mut fastrand::Rng)) {
    let pool = Device::open(Source::Device, Pool::builder());
    let (before, mut peak) = (resident(Source::Device), 0);
    let mut take = |len: f64| {
        let buffer = pool.take(len as usize).unwrap();
        let (free, total) = pool.stream().context().mem_get_info().unwrap();
        peak = peak.max(total - free - before);
        buffer
    };
    trace(&mut take, &mut fastrand::Rng::with_seed(4));
    let stats = pool.stats();
    eprintln!("the driver counted {:.3} x live", peak as f64 / stats.memory.peak.live as f64);
    assert!(peak <= stats.memory.peak.live * 110 / 100 + 64 * MIB, "{peak} bytes: {stats}");
}

fn between(random: &mut fastrand::Rng, low: f64, high: f64) -> f64 {
    low + (high - low) * random.f64()
}

/// Decoded images that die at once, a rescaled batch that lives for two steps, and a few survivors.
fn rescaled_batches_fit_a_device(_: Source) {
    fits_a_device(|take, random| {
        let (mut batches, mut survivors) = (VecDeque::new(), VecDeque::new());
        for step in 0..150 {
            let images: Vec<_> = (0..24).map(|_| take(between(random, 2.2e6, 6.3e6))).collect();
            let scaled = images.iter().map(|image| 4.0 * image.len() as f64 * between(random, 0.5, 2.0).powi(2));
            let rescaled = take(scaled.sum());
            drop(images);
            batches.push_back([rescaled, take(72e6)]);
            survivors.push_back(take(between(random, 1e6, 3e6)));
            drop(((step >= 2).then(|| batches.pop_front()), (step >= 40).then(|| survivors.pop_front())));
        }
    });
}

/// Activations that are linear and quadratic in a length which rises over time.
fn growing_sequences_fit_a_device(_: Source) {
    fits_a_device(|take, random| {
        let mut survivors = Vec::new();
        for step in 0..120 {
            let (length, mut saved) = (between(random, 128.0, 400.0 + 10.0 * f64::from(step)), Vec::new());
            for _ in 0..12 {
                let _scores = take(192.0 * length * length);
                saved.extend([36e3, 12e3, 48e3, 192.0 * length].map(|factor| take(factor * length)));
            }
            survivors.push(take(2e3 * length));
        }
    });
}

/// Gigabytes of about one size at a time, of which one in twenty stays.
fn phases_of_one_size_fit_a_device(_: Source) {
    fits_a_device(|take, random| {
        let mut survivors = Vec::new();
        for size in [3e6, 50e6, 7e6, 200e6, 12e6, 90e6, 1.5e6, 400e6] {
            let all: Vec<_> = (0..(4.3e9 / size) as usize).map(|_| take(size * between(random, 0.8, 1.2))).collect();
            survivors.extend(all.into_iter().step_by(20));
        }
    });
}
