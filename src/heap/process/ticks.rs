//! Letting time pass without a helper thread: the slow paths then make reclaim's passes, a few steps each.

use super::{HEAP, helper};
use crate::heap::policy::{AGE, TIME_FOR_STEPS_NS};
use crate::heap::reclaim::Pass;
use crate::heap::stats::Effort;
use crate::heap::upkeep::Reclaimer;
use crate::sync::plain::{AtomicBool, AtomicU64};
use crate::sync::{Relaxed, TryLock};
use crate::{os, settings};

const MIN_TICK_MS: u64 = 10;

struct StandIn {
    /// When the slow paths last let time pass, or 0 while the heap has been too small for that.
    last_tick_ms: AtomicU64,
    has_steps_left: AtomicBool,
    /// Whether each tick asks for a helper again.
    retries_helper: AtomicBool,
    pass: TryLock<Pass>,
}

static STAND_IN: StandIn = StandIn {
    last_tick_ms: AtomicU64::new(0),
    has_steps_left: AtomicBool::new(false),
    retries_helper: AtomicBool::new(false),
    pass: TryLock::new(Pass::DONE),
};

pub(super) fn tick_ms() -> u64 {
    (u64::from(settings::idle_ms()) / u64::from(AGE)).max(MIN_TICK_MS)
}

#[inline(always)]
pub(super) fn around_slow_path<T>(work: impl FnOnce() -> T) -> T {
    if HEAP.upkeep().reclaimer() != Reclaimer::Helper && STAND_IN.last_tick_ms.load(Relaxed) != 0 {
        stand_in();
    }
    let result = work();
    helper::ACTIVITY.report();
    result
}

/// From now on the slow paths let time pass whenever no helper runs.
pub(super) fn start_standing_in() {
    let _ = STAND_IN.last_tick_ms.compare_exchange(0, os::now_ms().max(1), Relaxed, Relaxed);
}

pub(super) fn retry_helper(should_retry: bool) {
    STAND_IN.retries_helper.store(should_retry, Relaxed);
}

#[inline(never)]
fn stand_in() {
    let now = os::now_ms();
    let ticks = || (now.saturating_sub(STAND_IN.last_tick_ms.load(Relaxed)) / tick_ms()).min(AGE.into()) as u32;
    let work = |pass: &mut Pass| {
        if pass.is_done() && ticks() > 0 {
            // A helper that was ending may have been left some.
            HEAP.pages().work_ahead();
            HEAP.store.files().page_out();
            HEAP.store.files().look_after_files();
            *pass = HEAP.reclaim().pass_time(ticks());
            STAND_IN.last_tick_ms.store(now, Relaxed);
            if STAND_IN.retries_helper.load(Relaxed) {
                HEAP.upkeep().ask_for_helper();
            }
        }
        let end = os::now_ns() + TIME_FOR_STEPS_NS;
        while !pass.is_done() && os::now_ns() < end {
            HEAP.reclaim().step(pass);
        }
        STAND_IN.has_steps_left.store(!pass.is_done(), Relaxed);
    };
    if STAND_IN.has_steps_left.load(Relaxed) || ticks() > 0 {
        STAND_IN.pass.try_with(work);
    }
    HEAP.watched.post_if_due(HEAP.accounts(), now, Effort::Bounded);
}

/// Drops the parent's pass, which may point to a cache that the child has unmapped.
///
/// # Safety
/// The caller is the only thread, and is not standing in.
pub(super) unsafe fn restart_in_child() {
    // SAFETY: the caller's promise.
    unsafe { STAND_IN.pass.reopen(|pass, _| *pass = Pass::DONE) };
    if STAND_IN.last_tick_ms.load(Relaxed) != 0 {
        STAND_IN.last_tick_ms.store(os::now_ms().max(1), Relaxed);
    }
}
