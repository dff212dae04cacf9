//! Who lets time pass: a helper thread once the heap is worth one, or else the slow paths.

use super::{HEAP, thread};
use crate::heap::activity::Activity;
use crate::heap::reclaim::AGE;
use crate::heap::watched;
use crate::sync::plain::{AtomicBool, AtomicU64};
use crate::sync::{Acquire, Relaxed, Release};
use crate::{os, settings};
use core::ffi::c_void;
use core::time::Duration;

const MIN_TICK_MS: u64 = 10;
/// The ticks after the last slow path by which all that it freed has gone back.
const TICKS_TO_FINISH: u8 = AGE + 3;
/// How often the helper looks for living threads when nothing would tell it that the last has ended.
const CENSUS: Duration = Duration::from_secs(1);

static ACTIVITY: Activity = Activity::new();
static IS_RUNNING: AtomicBool = AtomicBool::new(false);
/// Whether the main thread is alive and will tell us when it ends. A process ends with its last thread, so without
/// that anchor the helper has to watch out that it is not the one that stays.
static IS_ANCHORED: AtomicBool = AtomicBool::new(false);
/// When the slow paths last let time pass, or 0 while that is not their job.
static LAST_TICK_MS: AtomicU64 = AtomicU64::new(0);

fn tick_ms() -> u64 {
    (u64::from(settings::idle_ms()) / u64::from(AGE)).max(MIN_TICK_MS)
}

#[inline(always)]
pub(super) fn around_slow_path<T>(work: impl FnOnce() -> T) -> T {
    if LAST_TICK_MS.load(Relaxed) != 0 {
        stand_in();
    }
    let result = work();
    ACTIVITY.report();
    result
}

/// Does the helper's work, if it is due and no other thread is first.
#[inline(never)]
fn stand_in() {
    let (last, now) = (LAST_TICK_MS.load(Relaxed), os::now_ms());
    if last != 0 && now >= last + tick_ms() && LAST_TICK_MS.compare_exchange(last, now, Relaxed, Relaxed).is_ok() {
        HEAP.pass_time(((now - last) / tick_ms()).min(AGE.into()) as u32);
    }
    HEAP.post_if_due(now, false);
}

/// Never from `free`, which glibc calls under a lock that starting a thread needs.
#[inline(always)]
pub(super) fn start_if_wanted() {
    if HEAP.wants_helper.load(Relaxed) {
        start();
    }
}

#[cold]
fn start() {
    // A thread whose cache is not registered may be inside the `calloc` that registers it, called from `free`.
    if HEAP.is_frozen_here() || thread::own_cache().is_none() {
        if LAST_TICK_MS.load(Relaxed) == 0 && HEAP.wants_helper.load(Relaxed) {
            hand_over();
        }
        return;
    }
    if !HEAP.wants_helper.swap(false, Relaxed) {
        return;
    }
    LAST_TICK_MS.store(0, Relaxed);
    IS_RUNNING.store(true, Relaxed);
    if !(settings::helper_thread() && os::thread::spawn(run)) {
        hand_over();
    }
}

/// Leaves the work to the slow paths.
fn hand_over() {
    IS_RUNNING.store(false, Relaxed);
    LAST_TICK_MS.store(os::now_ms().max(1), Relaxed);
}

/// A forked child has no helper, and gets one only if it grows.
pub(super) fn forget_in_child() {
    if IS_RUNNING.load(Relaxed) {
        hand_over();
    }
}

pub(super) fn set_anchored(is_anchored: bool) {
    IS_ANCHORED.store(is_anchored, Release);
    HEAP.bell.wake();
    ACTIVITY.wake();
}

fn is_alone() -> bool {
    !IS_ANCHORED.load(Acquire) && !HEAP.caches.lock().has_living_owner()
}

/// Lets a tick go by, working ahead of growth when asked. False as soon as the helper finds itself alone.
fn wait_for_tick() -> bool {
    let end = os::now_ms() + tick_ms();
    let longest_sleep = settings::watcher().map_or(CENSUS, |_| Duration::from_millis(watched::PERIOD_MS));
    while !is_alone() {
        HEAP.bell.take();
        HEAP.work_ahead();
        let now = os::now_ms();
        HEAP.post_if_due(now, true);
        match end.saturating_sub(now) {
            0 => return true,
            left => HEAP.bell.sleep(Some(Duration::from_millis(left).min(longest_sleep))),
        }
    }
    false
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    os::thread::set_name(c"millpond");
    // The first one takes milliseconds, so it is made here, with no lock held.
    crate::sync::heavy_fence();
    HEAP.set_has_helper(true);
    let mut ticks_left = TICKS_TO_FINISH;
    loop {
        if ACTIVITY.take() {
            ticks_left = TICKS_TO_FINISH;
        }
        if ticks_left > 0 && wait_for_tick() {
            HEAP.pass_time(1);
            ticks_left -= 1;
        } else if is_alone() {
            break;
        } else if HEAP.has_unwritten() {
            ACTIVITY.sleep(Some(Duration::from_millis(watched::PERIOD_MS)));
            HEAP.post_if_due(os::now_ms(), true);
        } else {
            ACTIVITY.sleep((!IS_ANCHORED.load(Acquire)).then_some(CENSUS));
        }
    }
    // Threads that we do not know of may go on. What the others freed goes back now, and theirs gets a new helper.
    HEAP.set_has_helper(false);
    HEAP.trim(None);
    hand_over();
    HEAP.wants_helper.store(true, Relaxed);
    core::ptr::null_mut()
}
