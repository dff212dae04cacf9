//! Which allocations a thread samples.
//!
//! Each byte is equally likely to be picked, and a sample's weight is its size over its chance, so the weights of a
//! site add up to its live bytes. When sampling takes more than its share of a thread's time, the chance is halved
//! for the sizes that cause it, and a leak of another size stays in full view.

use crate::tls::Tls;
use core::cell::Cell;
use heap::__private::{self as raw, Slot};
use std::time::Instant;

/// The mean bytes between samples, at the first level.
const INTERVAL: usize = 256 << 10;
/// A row is looked at again after at most about this many bytes, or this many blocks if they are more.
const MAX_INTERVAL: usize = 64 << 20;
const MAX_BLOCKS: usize = 1024;
/// Sampling earns a nanosecond for this many on the processor. A thread that mostly waits still gets a sample in each
/// period.
const WORK_PER_CREDIT: u64 = 128;
const FREE_PERIOD_MS: u64 = 40;
/// A sample that takes longer has met a cost that comes once, such as a page fault, or was preempted.
const MAX_COST_NS: u64 = 100_000;
const MAX_DEBT_NS: i64 = 1_000_000;
/// What is not timed: reading the clock, and the slow paths of a sampled block.
const UNTIMED_NS: u64 = 3000;
/// Nor is it timed that a block from a cache would have been in the processor's too.
const COLD_BYTES_PER_NS: usize = 4;

/// Rows for the size classes, then for the powers of two.
const CLASS_ROWS: usize = 96;
const ROWS: usize = CLASS_ROWS + usize::BITS as usize;

/// Valid when zeroed.
#[repr(C)]
pub(crate) struct Pace {
    bytes_left: [Cell<isize>; ROWS],
    /// 0 until a row's first allocation.
    levels: [Cell<u8>; ROWS],
    random: Cell<u64>,
    debt_ns: Cell<i64>,
    worked_ns: Cell<u64>,
    clock_ms: Cell<u64>,
    /// Set during a sample, which may allocate.
    is_busy: Cell<bool>,
}

/// An allocation that was picked.
#[derive(Clone, Copy)]
pub(super) struct Draw {
    /// The bytes that it stands for.
    pub(super) weight: u64,
    row: usize,
    size: usize,
}

fn interval(level: u8) -> f64 {
    (INTERVAL << (level - 1)) as f64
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

    /// Counts an allocation, and returns whether [`Self::draw`] has to look at it.
    #[inline(always)]
    pub(super) fn count(&self, row: usize, size: usize) -> bool {
        let Some(left) = self.bytes_left.get(row) else { return false };
        left.set(left.get().wrapping_sub_unsigned(size));
        left.get() < 0
    }

    /// A request that has a size class has been counted already.
    #[inline(always)]
    pub(super) fn draw(&self, size: usize, align: usize) -> Option<Draw> {
        let row = raw::index_for(size, align).map_or_else(
            || {
                let row = CLASS_ROWS + size.max(1).ilog2() as usize;
                self.count(row, size.min(isize::MAX as usize));
                row
            },
            usize::from,
        );
        if self.bytes_left[row].get() < 0 { self.pick(row, size) } else { None }
    }

    #[cold]
    fn pick(&self, row: usize, size: usize) -> Option<Draw> {
        let is_first = self.levels[row].get() == 0;
        self.restart(row, self.levels[row].get().max(1));
        if self.is_busy.get() || (is_first && !self.count(row, size.min(isize::MAX as usize))) {
            return None;
        }
        let chance = chance_of_a_hit(size as f64 / interval(self.levels[row].get()));
        Some(Draw { weight: (size as f64 / chance) as u64, row, size })
    }

    /// Draws the bytes until the row's next sample, from an exponential distribution.
    fn restart(&self, row: usize, level: u8) {
        if self.random.get() == 0 {
            self.reseed();
        }
        let state = self.random.get().wrapping_add(0x9e37_79b9_7f4a_7c15);
        self.random.set(state);
        let product = u128::from(state) * u128::from(state ^ 0xd1b5_4a32_d192_ed03);
        let uniform = ((((product >> 64) ^ product) as u64 >> 11) + 1) as f64 / (1u64 << 53) as f64;
        self.levels[row].set(level);
        self.bytes_left[row].set((-logarithm(uniform) * interval(level)) as isize);
    }

    /// Also for a forked child, which would otherwise pick what its siblings pick.
    pub(super) fn reseed(&self) {
        let place = core::ptr::from_ref(self).addr() as u64;
        self.random.set(place.rotate_left(24) ^ raw::now_ms() ^ u64::from(std::process::id()) << 40);
        self.worked_ns.set(0);
    }

    /// Runs `sample`, and sets the row's level by what the thread can afford.
    pub(super) fn pay_for(&self, Draw { row, size, .. }: Draw, sample: impl FnOnce()) {
        let began = Instant::now();
        self.is_busy.set(true);
        sample();
        self.is_busy.set(false);
        let (took, worked, now) = (began.elapsed().as_nanos() as u64, worked_ns(), raw::now_ms());
        let worked = worked.saturating_sub(self.worked_ns.replace(worked));
        let cold = if size <= raw::MAX_MEDIUM { (size / COLD_BYTES_PER_NS) as u64 } else { 0 };
        let cost = (took + UNTIMED_NS + cold).min(MAX_COST_NS);
        let earned = worked / WORK_PER_CREDIT + now.saturating_sub(self.clock_ms.replace(now)) * cost / FREE_PERIOD_MS;
        let debt = (self.debt_ns.get() - earned as i64).max(0) + cost as i64;
        self.debt_ns.set(debt.min(2 * MAX_DEBT_NS));

        let level = self.levels[row].get();
        let may_rise = interval(level) < MAX_INTERVAL.max(MAX_BLOCKS * size.min(1 << 40)) as f64;
        let level = if debt > MAX_DEBT_NS && may_rise { level + 1 } else { level - u8::from(debt < MAX_DEBT_NS / 2) };
        self.restart(row, level.max(1));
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
