//! Which allocations a thread samples.
//!
//! Each byte is equally likely to make its block a candidate, and a sample's weight is its size over its chance, so
//! the weights of a site add up to its live bytes. When sampling takes more than its share of a thread's time, only
//! some candidates are taken for the sizes that cause it, and a leak of another size stays in full view.

use crate::tls::Tls;
use core::cell::Cell;
use core::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use heap::__private::{self as raw, Pick, Slot, board};
use std::time::Instant;

/// The mean bytes between candidates.
const INTERVAL: usize = 512 << 10;
/// At level `n`, one candidate in `2^n` is taken.
const MAX_LEVEL: u8 = 12;
/// The samples of a larger heap are further apart, so that their number stays bounded.
const FULL_RATE_BYTES: u64 = 2 << 30;
/// A row's level rises only if its samples come closer than this, and falls by one for each such time without any.
/// Large blocks are all taken unless they come much faster than they could be filled.
const CALM_MS: u32 = 100;
const CALM_MS_OF_LARGE: u32 = 8;
const LARGE: usize = 1 << 20;

/// Sampling earns a nanosecond for this many on the processor. A thread that mostly waits still gets a sample in each
/// period.
const WORK_PER_CREDIT: u64 = 128;
const FREE_PERIOD_MS: u64 = 20;
/// A sample that takes longer has met a cost that comes once, such as a page fault, or was preempted.
const MAX_COST_NS: u64 = 100_000;
const MAX_DEBT_NS: i64 = 500_000;
/// What is not timed: reading the clock, and the slow paths of a sampled block.
const UNTIMED_NS: u64 = 3000;
/// Nor is it timed that a block from a cache would have been in the processor's too.
const COLD_BYTES_PER_NS: u64 = 4;

/// Rows for the size classes, then for the powers of two. No class has the number 0, so threads have that row.
const CLASS_ROWS: usize = 96;
const ROWS: usize = CLASS_ROWS + usize::BITS as usize;
const THREAD_ROW: usize = 0;

/// The least level of every row but that of threads.
static LEAST_LEVEL: AtomicU8 = AtomicU8::new(0);

/// Whether the first block of each row is sampled for certain.
static IS_EAGER: AtomicBool = AtomicBool::new(false);

/// Valid when zeroed.
#[repr(C)]
pub(crate) struct Pace {
    bytes_left: [Cell<i32>; ROWS],
    /// When a row was last sampled or relaxed. It is 0 until the row's first allocation.
    last_ms: [Cell<u32>; ROWS],
    levels: [Cell<u8>; ROWS],
    random: Cell<u64>,
    debt_ns: Cell<i64>,
    worked_ns: Cell<u64>,
    clock_ms: Cell<u64>,
    /// Of the block that was picked last.
    size: Cell<usize>,
    /// Set during a sample, which may allocate.
    is_busy: Cell<bool>,
}

/// Tells all threads how many sampled bytes are live.
pub(super) fn scale_to(total: u64) {
    let level = (total / FULL_RATE_BYTES).checked_ilog2().map_or(0, |doublings| doublings as u8 + 1);
    LEAST_LEVEL.store(level.min(MAX_LEVEL), Relaxed);
}

pub(super) fn set_eager(is_eager: bool) {
    IS_EAGER.store(is_eager, Relaxed);
}

fn calm_ms(row: usize) -> u32 {
    if row >= CLASS_ROWS + LARGE.ilog2() as usize { CALM_MS_OF_LARGE } else { CALM_MS }
}

/// Never 0. It wraps after 49 days.
fn clock_ms() -> u32 {
    (raw::now_ms() as u32).max(1)
}

/// This thread's processor time, as of the last tick. Reading its exact clock makes the scheduler switch sooner, which
/// slowed 64 workers on two cores by a fifth.
fn worked_ns() -> u64 {
    // SAFETY: it is all integers, and is valid for writing.
    let usage = unsafe {
        let mut usage = core::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime].iter().map(|time| (time.tv_sec * 1_000_000 + time.tv_usec) as u64 * 1000).sum()
}

impl Pace {
    /// It lasts as long as the thread, and cannot leave it.
    #[inline(always)]
    pub(super) fn own() -> &'static Self {
        // SAFETY: `tls` leaves zeroed room for it after the thread's word.
        unsafe { &*Tls::address().add(1).cast() }
    }

    /// Counts an allocation of at most 1 GiB, and returns whether [`Self::pick`] has to look at it.
    #[inline(always)]
    pub(super) fn count(&self, row: usize, size: usize) -> bool {
        let Some(left) = self.bytes_left.get(row) else { return false };
        left.set(left.get().wrapping_sub(size as i32));
        left.get() < 0
    }

    /// For a request that has been counted if it has a size class.
    #[inline(always)]
    pub(super) fn pick(&self, size: usize, align: usize) -> Option<Pick> {
        let row = raw::index_for(size, align).map_or_else(
            || {
                let row = CLASS_ROWS + size.max(1).ilog2() as usize;
                self.count(row, size.min(1 << 30));
                row
            },
            usize::from,
        );
        if self.bytes_left[row].get() < 0 { self.consider(row, size) } else { None }
    }

    #[inline(always)]
    pub(super) fn count_and_pick(&self, size: usize, align: usize) -> Option<Pick> {
        if let Some(class) = raw::index_for(size, align) {
            self.count(class.into(), size);
        }
        self.pick(size, align)
    }

    /// Every thread is a candidate.
    pub(super) fn pick_thread(&self) -> Option<Pick> {
        self.size.set(0);
        self.thin(THREAD_ROW, 0).map(|level| Pick { weight: board::THREAD_WEIGHT << level, row: THREAD_ROW })
    }

    #[cold]
    fn consider(&self, row: usize, size: usize) -> Option<Pick> {
        self.restart(row);
        // A row's first count starts from 0, not from a drawn distance.
        if self.last_ms[row].get() == 0 {
            self.last_ms[row].set(clock_ms().wrapping_sub(CALM_MS).max(1));
            if IS_EAGER.load(Relaxed) && !self.is_busy.get() {
                return Some(Pick { weight: size.clamp(1, 1 << 48) as u64, row });
            }
            self.count(row, size.min(1 << 30)).then(|| self.restart(row))?;
        }
        let least = LEAST_LEVEL.load(Relaxed).saturating_sub((size / INTERVAL + 1).ilog2() as u8);
        let level = self.thin(row, least)?;
        self.size.set(size);
        let weight = size as f64 / chance_of_a_hit(size as f64 / INTERVAL as f64);
        Some(Pick { weight: (weight as u64).min(1 << 48) << level, row })
    }

    /// Returns the level at which a candidate is taken, if it is.
    fn thin(&self, row: usize, least: u8) -> Option<u8> {
        let (level, now) = (&self.levels[row], clock_ms());
        let calm_times = now.wrapping_sub(self.last_ms[row].get()) / calm_ms(row);
        if calm_times > 0 && level.get() > 0 {
            level.set(u32::from(level.get()).saturating_sub(calm_times) as u8);
            self.last_ms[row].set(now);
        }
        let level = level.get().max(least);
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

    /// Also for a forked child, which would otherwise pick what its siblings pick.
    pub(super) fn reseed(&self) {
        static THREADS: core::sync::atomic::AtomicU64 = core::sync::atomic::AtomicU64::new(0);
        let thread = THREADS.fetch_add(0xd1b5_4a32_d192_ed03, Relaxed);
        self.random.set(thread ^ raw::now_ms() ^ u64::from(std::process::id()) << 40);
        self.worked_ns.set(0);
    }

    /// Runs `sample`, and sets the row's level by what the thread can afford.
    pub(super) fn pay_for(&self, Pick { row, .. }: Pick, sample: impl FnOnce()) {
        let began = Instant::now();
        self.is_busy.set(true);
        sample();
        self.is_busy.set(false);
        let (took, worked, now) = (began.elapsed().as_nanos() as u64, worked_ns(), raw::now_ms());
        let worked = worked.saturating_sub(self.worked_ns.replace(worked));
        let cold = if self.size.get() <= raw::MAX_MEDIUM { self.size.get() as u64 / COLD_BYTES_PER_NS } else { 0 };
        let cost = (took + UNTIMED_NS + cold).min(MAX_COST_NS);
        let waited = now.saturating_sub(self.clock_ms.replace(now)).min(1000);
        let earned = worked / WORK_PER_CREDIT + waited * cost / FREE_PERIOD_MS;
        let debt = (self.debt_ns.get() - earned as i64).max(0) + cost as i64;
        self.debt_ns.set(debt.min(2 * MAX_DEBT_NS));

        let Some((level, last_ms)) = self.levels.get(row).zip(self.last_ms.get(row)) else { return };
        let is_frequent = clock_ms().wrapping_sub(last_ms.replace(clock_ms())) < calm_ms(row);
        if debt > MAX_DEBT_NS && is_frequent {
            level.set((level.get() + 1).min(MAX_LEVEL));
        } else if debt < MAX_DEBT_NS / 2 {
            level.set(level.get().saturating_sub(1));
        }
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
