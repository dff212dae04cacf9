//! Holding all of a process's samples to a share of its time, however much each costs.
//!
//! Samples run up a debt, which the threads' work and the passing time pay off. While there is debt, only some candidates
//! are taken in the rows of sizes that are sampled often, so a leak of another size stays in full view. The higher the debt,
//! the lower the rate that counts as often.
//!
//! Threads update all this without a lock. A lost update only changes how many samples are taken, not their weights.

use core::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use millpond::__private::heap::MAX_SMALL;
use millpond::__private::system::now_ms;

/// Rows for the size classes, then for the powers of two. No class has the number 0, so threads have that row.
pub(super) const CLASS_ROWS: usize = 96;
pub(super) const ROWS: usize = CLASS_ROWS + usize::BITS as usize;
pub(super) const THREAD_ROW: usize = 0;

/// At level `n`, one candidate in `2^n` is taken.
const MAX_LEVEL: u8 = 12;
/// The samples of a larger heap are further apart, so that their number stays bounded.
const FULL_RATE_BYTES: u64 = 2 << 30;

/// With no debt, a row is sampled often if its samples come closer than this.
const OFTEN_MS: u64 = 100;
/// A large block may be the whole cause of a spike. So those are all taken, whatever the debt, unless they come closer than
/// this time and than this many times a sample's cost.
const LARGE: usize = 1 << 20;
const LARGE_OFTEN_MS: u64 = 8;
const LARGE_OFTEN_COSTS: u64 = 200;

/// A nanosecond of debt is paid by this many on a processor, and by this many on the clock: 0.8% for one busy thread.
const WORK_PER_CREDIT: u64 = 200;
const TIME_PER_CREDIT: u64 = 333;
/// Rows are thinned from this debt.
const ALLOWED_DEBT_NS: u64 = 500_000;
/// At this debt, half the rate counts as often. From there it falls with the debt's square.
const DOUBLING_DEBT_NS: u64 = 2_000_000;
const MAX_DEBT_NS: u64 = 16 * DOUBLING_DEBT_NS;

/// A sample that takes this much longer than twice the last was preempted, or has met a cost that comes once.
const MAX_RISE_NS: u64 = 100_000;
/// What is not timed: reading the clock, and the slow paths of a sampled block.
const UNTIMED_NS: u64 = 3000;
/// Nor is it timed that a block from a cache would have been in the processor's too.
const COLD_BYTES_PER_NS: u64 = 4;

struct Row {
    level: AtomicU8,
    /// When it was last sampled or its level fell.
    last_ms: AtomicU64,
}

static ROW_STATES: [Row; ROWS] = [const { Row { level: AtomicU8::new(0), last_ms: AtomicU64::new(0) } }; _];
/// The time on the clock, in nanoseconds, at which the clock alone will have paid the debt.
static PAID_AT: AtomicU64 = AtomicU64::new(0);
static LAST_COST_NS: AtomicU64 = AtomicU64::new(0);
static LEAST_LEVEL: AtomicU8 = AtomicU8::new(0);

/// Tells all threads how many sampled bytes are live.
pub(super) fn scale_to(total: u64) {
    let level = (total / FULL_RATE_BYTES).checked_ilog2().map_or(0, |doublings| doublings as u8 + 1);
    LEAST_LEVEL.store(level.min(MAX_LEVEL), Relaxed);
}

/// What the heap's size calls for.
pub(super) fn least_level() -> u8 {
    LEAST_LEVEL.load(Relaxed)
}

fn debt_ns(now_ms: u64) -> u64 {
    PAID_AT.load(Relaxed).saturating_sub(now_ms * 1_000_000) / TIME_PER_CREDIT
}

/// Samples of `row` that come closer than this come often.
fn often_ms(row: usize, debt: u64) -> u64 {
    if row >= CLASS_ROWS + LARGE.ilog2() as usize {
        LARGE_OFTEN_MS.max(LARGE_OFTEN_COSTS * LAST_COST_NS.load(Relaxed) / 1_000_000)
    } else {
        OFTEN_MS + OFTEN_MS * debt * debt / (DOUBLING_DEBT_NS * DOUBLING_DEBT_NS)
    }
}

/// The level for a candidate of `row`. It falls by one for each period in which a sample would not have come often.
pub(super) fn level(row: usize) -> u8 {
    level_at(row, now_ms())
}

fn level_at(row: usize, now: u64) -> u8 {
    let Row { level, last_ms } = &ROW_STATES[row];
    let periods = now.saturating_sub(last_ms.load(Relaxed)) / often_ms(row, debt_ns(now));
    if periods > 0 && level.load(Relaxed) > 0 {
        level.store(u64::from(level.load(Relaxed)).saturating_sub(periods) as u8, Relaxed);
        last_ms.store(now, Relaxed);
    }
    level.load(Relaxed)
}

/// One sample that has been taken.
pub(super) struct Sample {
    pub(super) row: usize,
    /// Of its block.
    pub(super) size: usize,
    pub(super) took_ns: u64,
    /// Its thread's processor time since the one before.
    pub(super) worked_ns: u64,
}

/// Adds a sample to the debt, and sets its row's level by what the process can afford.
pub(super) fn charge(sample: &Sample) {
    charge_at(sample, now_ms());
}

fn charge_at(&Sample { row, size, took_ns, worked_ns }: &Sample, now: u64) {
    let took = took_ns.min(2 * LAST_COST_NS.load(Relaxed) + MAX_RISE_NS);
    LAST_COST_NS.store(took, Relaxed);
    let cost = took + UNTIMED_NS + if size <= MAX_SMALL { size as u64 / COLD_BYTES_PER_NS } else { 0 };
    let debt = (debt_ns(now).saturating_sub(worked_ns / WORK_PER_CREDIT) + cost).min(MAX_DEBT_NS);
    PAID_AT.store(now * 1_000_000 + debt * TIME_PER_CREDIT, Relaxed);

    let Some(Row { level, last_ms }) = ROW_STATES.get(row) else { return };
    let is_often = now.saturating_sub(last_ms.swap(now, Relaxed)) < often_ms(row, debt);
    if debt > ALLOWED_DEBT_NS && is_often {
        let steps = 1 + (debt / DOUBLING_DEBT_NS).checked_ilog2().unwrap_or(0) as u8;
        level.store((level.load(Relaxed) + steps).min(MAX_LEVEL), Relaxed);
    } else if debt < ALLOWED_DEBT_NS / 2 {
        level.store(level.load(Relaxed).saturating_sub(1), Relaxed);
    }
}

/// This thread's processor time, as of the last tick. Reading its exact clock makes the scheduler switch sooner, which
/// slowed 64 workers on two cores by a fifth.
pub(super) fn worked_ns() -> u64 {
    // SAFETY: it is all integers, and is valid for writing.
    let usage = unsafe {
        let mut usage = core::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime].iter().map(|time| (time.tv_sec * 1_000_000 + time.tv_usec) as u64 * 1000).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A simulated minute of one busy thread, with a candidate every 0.25 ms in one of 20 rows, and a slow leak in another.
    #[test]
    fn samples_of_any_cost_keep_to_their_share_and_a_slow_leak_stays_in_view() {
        const LEAK: usize = 50;
        let mut random = fastrand::Rng::with_seed(1);
        let mut now_ns = 1 << 40;
        for cost in [5_000, 50_000, 500_000, 4_000_000] {
            let (mut spent, mut last_ns, mut leak_samples) = (0, now_ns, 0);
            for step in 0..240_000 {
                now_ns += 250_000;
                let row = if step % 4000 == 0 { LEAK } else { random.usize(1..=20) };
                if random.u64(..).trailing_zeros() >= level_at(row, now_ns / 1_000_000).into() {
                    (spent, leak_samples) = (spent + cost, leak_samples + u32::from(row == LEAK));
                    let worked_ns = now_ns - core::mem::replace(&mut last_ns, now_ns);
                    charge_at(&Sample { row, size: 64, took_ns: cost, worked_ns }, now_ns / 1_000_000);
                }
            }
            let share = spent as f64 / 60e9;
            assert!(share < if cost < 1_000_000 { 0.01 } else { 0.02 }, "{share} for samples of {cost} ns");
            assert!(leak_samples >= if cost < 100_000 { 55 } else { 3 }, "{leak_samples} for samples of {cost} ns");
        }
    }
}
