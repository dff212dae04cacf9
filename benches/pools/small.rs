//! What a take and a drop cost.

use crate::{compare, time_each, without_zeroing};
use millpond::Pool;
use std::hint::black_box;
use std::sync::{Arc, mpsc};

const CALLS: usize = 4_000_000;
/// Buffers cross to the other thread this many at a time, so that the channel is not what is timed.
const BUNDLE: usize = 32;
const BUNDLES_IN_FLIGHT: usize = 8;
/// Enough for the peers never to allocate.
const CAPACITY: usize = BUNDLE * (BUNDLES_IN_FLIGHT + 4);

struct Buffers(usize);

impl opool::PoolAllocator<Vec<u8>> for Buffers {
    fn allocate(&self) -> Vec<u8> {
        vec![0; self.0]
    }
}

fn cycle<B: Send>(is_across: bool, take: impl Fn() -> B) -> (f64, String) {
    if !is_across {
        return time_each(CALLS, |_| _ = black_box(&mut take()));
    }
    let (sender, receiver) = mpsc::sync_channel::<[B; BUNDLE]>(BUNDLES_IN_FLIGHT);
    std::thread::scope(|scope| {
        // Both sides spin, or the time would be that of waking a thread.
        scope.spawn(move || while !matches!(receiver.try_recv(), Err(mpsc::TryRecvError::Disconnected)) {});
        let send = move |_| {
            let mut bundle = [(); _].map(|()| take());
            while let Err(mpsc::TrySendError::Full(refused)) = sender.try_send(bundle) {
                bundle = refused;
            }
        };
        let (time, remark) = time_each(CALLS / BUNDLE, send);
        (time / BUNDLE as f64, remark)
    })
}

pub fn take_and_drop(rounds: usize) {
    for (is_across, len) in [false, true].into_iter().flat_map(|across| [256, 4096, 65536].map(|len| (across, len))) {
        let [own, zeroing] = [without_zeroing(), Pool::builder()].map(|builder| builder.host().expect("a pool"));
        let object_pool = Arc::new(object_pool::Pool::new(CAPACITY, || vec![0u8; len]));
        let opool = opool::Pool::new_prefilled(CAPACITY, Buffers(len)).to_rc();
        let zeropool = zeropool::ZeroPool::new().min_buffer_size(0).max_buffers_per_class(CAPACITY);
        let title =
            format!("take and drop {len} bytes, {}", if is_across { "across two threads" } else { "on one thread" });
        compare(
            &title,
            "ns",
            rounds,
            &[
                ("millpond", &|| cycle(is_across, || own.take(black_box(len)).expect("a buffer"))),
                ("millpond, zeroing", &|| cycle(is_across, || zeroing.take(black_box(len)).expect("a buffer"))),
                ("object-pool", &|| cycle(is_across, || object_pool.pull_owned(|| vec![0; len]))),
                ("opool", &|| cycle(is_across, || opool.clone().get_rc())),
                // It has no owned handle that goes back, so this one borrows the pool. It does not zero.
                ("zeropool", &|| cycle(is_across, || zeropool.alloc_uninit(black_box(len)))),
            ],
        );
    }
}

pub fn in_a_worker(rounds: usize) {
    let owner = without_zeroing().shared().expect("a pool");
    let worker = Pool::connect(owner.address().expect("an address")).expect("a worker");
    let cycle = |pool: &Pool| time_each(20_000, |_| drop(pool.take(1 << 20).expect("a buffer")));
    let rivals: [crate::Rival; _] = [("in the owner", &|| cycle(&owner)), ("in a worker", &|| cycle(&worker))];
    compare("take and drop 1 MiB of a shared pool", "ns", rounds, &rivals);
}

/// Replaces one of the live buffers at a time, in the order of their age.
fn with_live(count: usize, lens: std::ops::Range<usize>) -> (f64, String) {
    let (pool, mut random) = (without_zeroing().host().expect("a pool"), fastrand::Rng::with_seed(1));
    let mut take = || pool.take(random.usize(lens.clone())).expect("a buffer");
    let mut live: Vec<_> = (0..count).map(|_| take()).collect();
    time_each(200_000, |index| live[index % count] = take());
    time_each(500_000, |index| live[index % count] = take())
}

pub fn crowded(rounds: usize) {
    for lens in [1..2048, 2048..64 << 10, 256 << 10..512 << 10] {
        compare(
            &format!("replace a buffer of {lens:?} bytes"),
            "ns",
            rounds,
            &[("100 live", &|| with_live(100, lens.clone())), ("100,000 live", &|| with_live(100_000, lens.clone()))],
        );
    }
}
