//! Which of a thread's allocations are candidates for a sample.
//!
//! Each byte is equally likely to make its block a candidate, and a sample's weight is its size over its chance, so the
//! weights of a site add up to its live bytes. Each row of sizes has its own count.

use super::budget::{self, CLASS_ROWS, ROWS, THREAD_ROW};
use super::growth::GROWTH;
use crate::board::THREAD_WEIGHT;
use core::cell::Cell;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use millpond::__private::heap::{index_for, live_bytes};
use millpond::__private::sampling::Pick;
use millpond::__private::system::now_ms;

/// The mean bytes between candidates.
const INTERVAL: usize = 512 << 10;

/// A thread can allocate only a few gigabytes a second in blocks up to this size. So those are thinned less, and none of
/// their samples stands for more than 32 MiB.
const TINY: usize = 512;
const MAX_TINY_LEVEL: u8 = 6;

/// Whether each thread's first block of each row is sampled for certain.
static IS_EAGER: AtomicBool = AtomicBool::new(false);

pub(super) fn set_eager(is_eager: bool) {
    IS_EAGER.store(is_eager, Relaxed);
}

/// One thread's state. It is valid when zeroed.
#[repr(C)]
pub struct Countdown {
    bytes_left: [Cell<i32>; ROWS],
    /// False until the row's first allocation.
    has_begun: [Cell<bool>; ROWS],
    random: Cell<u64>,
    /// The thread's processor time at its last sample.
    pub(super) worked_ns: Cell<u64>,
    /// Of the block that was picked last.
    pub(super) size: Cell<usize>,
    /// Whether it was picked on the allowance for growth.
    pub(super) is_for_growth: Cell<bool>,
    /// Set during a sample, which may allocate.
    pub(super) is_busy: Cell<bool>,
}

impl Countdown {
    /// Counts an allocation of at most 1 GiB, and returns whether [`Self::pick`] has to look at it.
    #[inline(always)]
    pub fn count(&self, row: usize, size: usize) -> bool {
        let Some(left) = self.bytes_left.get(row) else { return false };
        left.set(left.get().wrapping_sub(size as i32));
        left.get() < 0
    }

    /// For a request that has been counted if it has a size class.
    #[inline(always)]
    pub fn pick(&self, size: usize, align: usize) -> Option<Pick> {
        let row = index_for(size, align).map_or_else(
            || {
                let row = CLASS_ROWS + size.max(1).ilog2() as usize;
                self.count(row, size.min(1 << 30));
                row
            },
            usize::from,
        );
        if self.bytes_left[row].get() < 0 { self.consider(row, size) } else { None }
    }

    /// For a request that has not been counted.
    #[inline(always)]
    pub fn count_and_pick(&self, size: usize, align: usize) -> Option<Pick> {
        if let Some(class) = index_for(size, align) {
            self.count(class.into(), size);
        }
        self.pick(size, align)
    }

    /// The size of the block that was picked last.
    pub fn picked_size(&self) -> usize {
        self.size.get()
    }

    /// Every new thread is a candidate.
    pub fn pick_thread(&self) -> Option<Pick> {
        self.size.set(0);
        self.thin(budget::level(THREAD_ROW)).map(|level| Pick { weight: THREAD_WEIGHT << level, row: THREAD_ROW })
    }

    #[cold]
    fn consider(&self, row: usize, size: usize) -> Option<Pick> {
        self.restart(row);
        // A row's first count starts from 0, not from a drawn distance.
        if !self.has_begun[row].replace(true) {
            if IS_EAGER.load(Relaxed) && !self.is_busy.get() {
                self.size.set(size);
                return Some(Pick { weight: size.clamp(1, 1 << 48) as u64, row });
            }
            if !self.count(row, size.min(1 << 30)) {
                return None;
            }
            self.restart(row);
        }
        let least = budget::least_level().saturating_sub((size / INTERVAL + 1).ilog2() as u8);
        let (usual, live) = (budget::level(row), || live_bytes() as u64);
        let for_growth =
            (usual > 0 && !self.is_busy.get()).then(|| GROWTH.most_level(size.max(INTERVAL) as u64, now_ms(), live));
        let for_growth = for_growth.flatten().filter(|&most| most < usual);
        let level =
            self.thin(for_growth.unwrap_or(usual).min(if size <= TINY { MAX_TINY_LEVEL } else { u8::MAX }).max(least))?;
        self.is_for_growth.set(for_growth.is_some());
        self.size.set(size);
        let weight = size as f64 / chance_of_a_hit(size as f64 / INTERVAL as f64);
        Some(Pick { weight: (weight as u64).min(1 << 48) << level, row })
    }

    /// Returns `level` for one candidate in `2^level`.
    fn thin(&self, level: u8) -> Option<u8> {
        (!self.is_busy.get() && self.next_random().trailing_zeros() >= level.into()).then_some(level)
    }

    fn next_random(&self) -> u64 {
        if self.random.get() == 0 {
            self.reseed();
        }
        let state = self.random.get().wrapping_add(0x9e37_79b9_7f4a_7c15);
        self.random.set(state);
        let product = u128::from(state) * u128::from(state ^ 0xd1b5_4a32_d192_ed03);
        ((product >> 64) ^ product) as u64
    }

    /// Draws the bytes until the row's next candidate, from an exponential distribution.
    fn restart(&self, row: usize) {
        let uniform = ((self.next_random() >> 11) + 1) as f64 / (1u64 << 53) as f64;
        self.bytes_left[row].set((-logarithm(uniform) * INTERVAL as f64) as i32);
    }

    fn reseed(&self) {
        static THREADS: AtomicU64 = AtomicU64::new(0);
        let thread = THREADS.fetch_add(0xd1b5_4a32_d192_ed03, Relaxed);
        self.random.set(thread ^ now_ms() ^ u64::from(std::process::id()) << 40);
    }

    /// A forked child would otherwise pick what its siblings pick.
    pub(super) fn restart_in_child(&self) {
        self.random.set(0);
        self.worked_ns.set(0);
    }
}

// The standard library's `ln` and `exp` would load libm into every process.

/// The natural logarithm of a normal positive number, to five digits.
fn logarithm(value: f64) -> f64 {
    let exponent = (value.to_bits() >> 52) as i32 - 1023;
    let mantissa = f64::from_bits(value.to_bits() << 12 >> 12 | 1f64.to_bits());
    let z = (mantissa - 1.0) / (mantissa + 1.0);
    let series = [7.0, 5.0, 3.0, 1.0].iter().fold(0.0, |sum, odd| sum * z * z + 1.0 / odd);
    f64::from(exponent) * core::f64::consts::LN_2 + 2.0 * z * series
}

/// `1 - exp(-mean)`, to three digits.
fn chance_of_a_hit(mean: f64) -> f64 {
    (0..10).fold((mean / 1024.0).min(1.0), |chance, _| chance * (2.0 - chance))
}
