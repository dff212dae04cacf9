//! Batches of 1 to 64 MiB, filled on one thread and dropped on another.

use crate::{compare, without_zeroing};
use millpond::Pool;
use rustix::{fs, mm};
use std::hint::black_box;
use std::ops::DerefMut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Instant;

const MIB: usize = 1 << 20;
const LARGEST: usize = 64 * MIB;
/// The consumer keeps this many, as a prefetch queue does. One more is being filled, and one is on its way.
const KEPT: usize = 4;
const IN_FLIGHT: usize = KEPT + 2;
const BATCHES: usize = 1000;
/// Every rival has all its pages by then, so the ring's allocation is not timed.
const WARM_UP: usize = 40;

/// Resident memory that is not a file's, by the kernel's count.
fn resident() -> usize {
    let status = procfs::process::Process::myself().and_then(|own| own.status()).expect("/proc is mounted");
    (status.rssanon.unwrap_or(0) + status.rssshmem.unwrap_or(0)) as usize * 1024
}

/// `make` gives a buffer of at least that length. Returns milliseconds for a batch, and the memory.
fn pipeline<B: DerefMut<Target = [u8]> + Send>(
    base: usize,
    batches: usize,
    mut make: impl FnMut(usize) -> B,
    mut retire: impl FnMut(B) + Send,
) -> (f64, String) {
    let (live, (sender, receiver)) = (&AtomicUsize::new(0), mpsc::sync_channel::<(B, usize)>(0));
    let (mut random, mut peak, mut peak_live, mut started) = (fastrand::Rng::with_seed(1), 0, 0, Instant::now());
    let seconds = std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut kept = std::collections::VecDeque::new();
            for (batch, len) in receiver {
                black_box(batch[len - 1]);
                kept.push_back((batch, len));
                if let Some((batch, len)) = (kept.len() > KEPT).then(|| kept.pop_front()).flatten() {
                    retire(batch);
                    live.fetch_sub(len, Relaxed);
                }
            }
        });
        for number in 0..WARM_UP + batches {
            if number == WARM_UP {
                started = Instant::now();
            }
            let len = random.usize(MIB..=LARGEST);
            peak_live = peak_live.max(live.fetch_add(len, Relaxed) + len);
            let mut batch = make(len);
            batch[..len].fill(number as u8 | 1);
            peak = peak.max(resident().saturating_sub(base));
            sender.send((batch, len)).expect("the consumer");
        }
        drop(sender);
        started.elapsed().as_secs_f64()
    });
    let ratio = peak as f64 / peak_live as f64;
    (seconds * 1e3 / batches as f64, format!("peak {} MiB, {ratio:.2} x the live {}", peak / MIB, peak_live / MIB))
}

fn pooled(pool: Result<Pool, millpond::Error>) -> (f64, String) {
    let pool = pool.expect("a pool");
    let (time, memory) = pipeline(resident(), BATCHES, |len| pool.take(len).expect("a buffer"), drop);
    (time, format!("{memory}, {} misses", pool.stats().misses))
}

fn ring<B: DerefMut<Target = [u8]> + Send>(make: fn(usize) -> B) -> (f64, String) {
    let (base, (sender, free)) = (resident(), mpsc::channel());
    for _ in 0..IN_FLIGHT {
        let mut buffer = make(LARGEST);
        buffer.fill(1);
        sender.send(buffer).expect("the ring");
    }
    pipeline(base, BATCHES, |_| free.recv().expect("the ring"), move |buffer| _ = sender.send(buffer))
}

/// A memfd of its own, and its mapping.
struct Segment(&'static mut [u8]);

impl Segment {
    fn new(len: usize) -> Self {
        let file = fs::memfd_create("batch", fs::MemfdFlags::CLOEXEC).expect("a memfd");
        fs::ftruncate(&file, len as u64).expect("a length");
        let access = mm::ProtFlags::READ | mm::ProtFlags::WRITE;
        // SAFETY: a new mapping replaces nothing.
        let start = unsafe { mm::mmap(std::ptr::null_mut(), len, access, mm::MapFlags::SHARED, &file, 0) };
        // SAFETY: the mapping is ours alone, and is unmapped only on drop.
        Self(unsafe { std::slice::from_raw_parts_mut(start.expect("a mapping").cast(), len) })
    }
}

impl std::ops::Deref for Segment {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0
    }
}

impl DerefMut for Segment {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: the mapping is not used again.
        unsafe { mm::munmap(self.0.as_mut_ptr().cast(), self.0.len()) }.expect("a mapping");
    }
}

/// It holds the batches that the consumer keeps, and one more, whatever their sizes.
const TIGHT: usize = (KEPT + 1) * LARGEST;

pub fn host(rounds: usize) {
    let zeroed = |len| vec![0u8; len];
    compare(
        "host batches",
        "ms",
        rounds,
        &[
            ("millpond", &|| pooled(without_zeroing().host())),
            ("millpond, tight budget", &|| pooled(without_zeroing().budget(TIGHT).host())),
            ("millpond, zeroing", &|| pooled(Pool::builder().host())),
            ("ring of Vec", &|| ring(zeroed)),
            ("Vec for each batch", &|| pipeline(resident(), BATCHES / 10, zeroed, drop)),
        ],
    );
}

pub fn shared(rounds: usize) {
    let as_worker = || {
        let owner = without_zeroing().shared().expect("a pool");
        let (time, _) = pooled(Pool::connect(owner.address().expect("an address")));
        // Its pages are mapped twice here, so the kernel's count says nothing.
        (time, format!("{} misses", owner.stats().misses))
    };
    compare(
        "shared batches",
        "ms",
        rounds,
        &[
            ("millpond", &|| pooled(without_zeroing().shared())),
            ("millpond, tight budget", &|| pooled(without_zeroing().budget(TIGHT).shared())),
            ("millpond, as a worker", &as_worker),
            ("ring of memfds", &|| ring(Segment::new)),
            ("ring of Vec", &|| ring(|len| vec![0u8; len])),
            ("memfd for each batch", &|| pipeline(resident(), BATCHES / 10, Segment::new, drop)),
        ],
    );
}
