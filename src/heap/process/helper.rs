//! The helper thread: starting it, its loop, and ending it before the program does what a second thread would spoil.

use super::{HEAP, first_use, ticks};
use crate::heap::activity::Activity;
use crate::heap::policy::{self, AGE, HELPER_FROM};
use crate::heap::stats::Effort;
use crate::heap::{Reclaimer, watched};
use crate::os::thread::{self, ThreadId};
use crate::os::{self, schedule};
use crate::settings;
use crate::sync::plain::{AtomicBool, AtomicU64};
use crate::sync::{AcqRel, Acquire, Relaxed, Release};
use core::ffi::c_void;
use core::time::Duration;

/// The ticks after the last slow path by which all that it freed has gone back.
const TICKS_TO_FINISH: u8 = AGE + 3;
/// A helper that nothing would tell of the last thread's end leaves when the heap has been quiet for this long.
const UNANCHORED_MS: u64 = 1500;
/// No helper starts for this long after one was stopped for a `fork`. Python counts the threads just after it.
const PAUSE_AFTER_FORK_MS: u64 = 50;
/// How long a thread waits for the helper to end. It may itself have been interrupted while it held one of the locks.
const MAX_WAIT_MS: u64 = 5000;
/// The pause between looks at the spill files' resident pages: near their allowance, and well below it.
const PAGING_MS: [u64; 2] = [4, 20];
const POLL: Duration = Duration::from_micros(50);

/// Reported to by every slow path.
pub(super) static ACTIVITY: Activity = Activity::new();
/// Whether the main thread is alive and will tell us when it ends. A process ends with its last thread, so without that
/// anchor the helper must not stay.
static IS_ANCHORED: AtomicBool = AtomicBool::new(false);
/// The process in which a helper was started last, and that thread once it runs.
static PROCESS: AtomicU64 = AtomicU64::new(0);
static THREAD: AtomicU64 = AtomicU64::new(0);
static MUST_END: AtomicBool = AtomicBool::new(false);
static NOT_BEFORE_MS: AtomicU64 = AtomicU64::new(0);

fn set_reclaimer(reclaimer: Reclaimer) {
    HEAP.reclaimer.store(reclaimer as u8, Release);
}

/// Never from `free`, which glibc calls under a lock that starting a thread needs.
#[cold]
#[inline(never)]
pub(super) fn start() {
    ticks::start_standing_in();
    if HEAP.is_frozen_here() || os::now_ms() < NOT_BEFORE_MS.load(Relaxed) || !HEAP.wants_helper.swap(false, Relaxed) {
        return;
    }
    let old = HEAP.reclaimer();
    let claim = || HEAP.reclaimer.compare_exchange(old as u8, Reclaimer::Helper as u8, AcqRel, Relaxed).is_ok();
    if old == Reclaimer::Helper || !claim() {
        return;
    }
    PROCESS.store(std::process::id().into(), Relaxed);
    MUST_END.store(false, Relaxed);
    // A helper of low priority would keep other threads waiting for its locks, so that is left to another thread.
    let is_postponed = settings::helper_thread() && schedule::is_stuck_below_main_thread();
    ticks::retry_helper(is_postponed);
    if is_postponed || !settings::helper_thread() || !thread::spawn(run) {
        set_reclaimer(Reclaimer::Callers);
        (0..HEAP.arenas.count()).for_each(|index| HEAP.with_arena(index, |arena| arena.ahead = os::Span::EMPTY));
    }
}

/// Ends the helper thread, if there is one, and waits until the kernel no longer counts it. A new one starts when the heap
/// has grown again.
pub fn stop_helper() {
    // After `vfork`, or a `clone` that ran no handlers, it is another process's.
    if HEAP.reclaimer() != Reclaimer::Helper
        || PROCESS.load(Relaxed) != u64::from(std::process::id())
        || HEAP.is_frozen_here()
    {
        return;
    }
    let deadline = os::now_ms() + MAX_WAIT_MS;
    let wait_while = |is_waiting: &dyn Fn() -> bool| {
        while is_waiting() && os::now_ms() < deadline {
            thread::nap(POLL);
        }
    };
    wait_while(&|| {
        MUST_END.store(true, Release);
        wake();
        HEAP.reclaimer.load(Acquire) == Reclaimer::Helper as u8
    });
    wait_while(&|| ThreadId(THREAD.load(Acquire)).is_alive() == Some(true));
}

/// Ends the helper if it is the only reason that the process has two threads.
pub(super) fn before_fork() {
    if HEAP.reclaimer() == Reclaimer::Helper && thread::thread_count_is(2) {
        stop_helper();
    }
}

pub(super) fn after_fork() {
    HEAP.wants_helper.fetch_or(HEAP.spill.needs_helper() && HEAP.reclaimer() == Reclaimer::Nobody, Relaxed);
    NOT_BEFORE_MS.store(os::now_ms() + PAUSE_AFTER_FORK_MS, Relaxed);
}

fn wake() {
    HEAP.work_waiting.wake();
    ACTIVITY.wake();
}

pub(super) fn set_anchored(is_anchored: bool) {
    IS_ANCHORED.store(is_anchored, Release);
    if first_use::has_happened() {
        wake();
    }
}

/// When the helper last saw a slow path, and how many ticks it still has to make for that.
struct Work {
    seen_ms: u64,
    ticks_left: u8,
    /// When it next has to look at the limit.
    follow_at_ms: Option<u64>,
}

impl Work {
    fn note_activity(&mut self) {
        if ACTIVITY.take() {
            (self.seen_ms, self.ticks_left) = (os::now_ms(), TICKS_TO_FINISH);
        }
    }

    fn is_abandoned(&self) -> bool {
        !IS_ANCHORED.load(Acquire) && os::now_ms() >= self.seen_ms + UNANCHORED_MS
    }

    fn is_over(&self) -> bool {
        MUST_END.load(Acquire) || self.is_abandoned()
    }

    /// How long it may sleep without looking, if there is a limit.
    fn longest_sleep(&self, must_post: bool) -> Option<Duration> {
        let posting = (must_post || !IS_ANCHORED.load(Acquire)).then_some(watched::PERIOD_MS);
        let following = self.follow_at_ms.map(|at| at.saturating_sub(os::now_ms()).max(1));
        posting.into_iter().chain(following).min().map(Duration::from_millis)
    }

    /// Does what the limit asks for while the program makes no call: another process may be growing into the room that
    /// our idle pages take, and this one may be filling its spilled blocks.
    fn follow_limit(&mut self) {
        let (level, must_page) = (HEAP.level(), HEAP.must_page());
        let must_shed = level.limit > 0 && HEAP.all_idle() > level.limit / 64 && HEAP.helper_may_measure();
        if !must_shed && !must_page {
            self.follow_at_ms = None;
        } else if self.follow_at_ms.is_none_or(|at| os::now_ms() >= at) {
            HEAP.measure_if_stale();
            HEAP.shed_idle_pages();
            let paging = must_page.then(|| PAGING_MS[usize::from(!(HEAP.page_out() | HEAP.write_out()))]);
            self.follow_at_ms = Some(os::now_ms() + paging.unwrap_or_else(|| policy::limit_pause_ms(&HEAP.level())));
        }
    }

    /// Lets a tick go by, working ahead of growth when asked, and then makes its pass.
    fn tick(&mut self) {
        let end = os::now_ms() + ticks::tick_ms();
        loop {
            HEAP.work_waiting.take();
            self.note_activity();
            if self.is_over() {
                return;
            }
            HEAP.work_ahead();
            self.follow_limit();
            let now = os::now_ms();
            HEAP.post_if_due(now, Effort::Exact);
            let left = Duration::from_millis(end.saturating_sub(now));
            if left.is_zero() {
                break;
            }
            HEAP.work_waiting
                .sleep(Some(self.longest_sleep(settings::watcher().is_some()).map_or(left, |most| most.min(left))));
        }
        HEAP.usage(Effort::Exact, &mut |_, _| ());
        let mut pass = HEAP.pass_time(1);
        while !pass.is_done() && !MUST_END.load(Acquire) {
            HEAP.step(&mut pass);
            if HEAP.work_waiting.take() {
                HEAP.work_ahead();
            }
            if self.follow_at_ms.is_some() {
                self.follow_limit();
            }
        }
        if pass.has_open_cache || HEAP.waits_for_children() {
            ACTIVITY.report();
        }
        self.ticks_left -= 1;
    }
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    THREAD.store(ThreadId::current().0, Release);
    schedule::become_ordinary();
    thread::set_name(c"millpond");
    let mut work = Work { seen_ms: os::now_ms(), ticks_left: TICKS_TO_FINISH, follow_at_ms: None };
    while !work.is_over() {
        if work.ticks_left > 0 {
            work.tick();
        } else {
            work.follow_limit();
            ACTIVITY.sleep(work.longest_sleep(HEAP.has_unwritten()));
            HEAP.post_if_due(os::now_ms(), Effort::Exact);
        }
        work.note_activity();
    }
    // Nobody will give idle pages back while the program sleeps, so no more stay than a heap without a helper keeps.
    for index in 0..HEAP.arenas.count() {
        let idle = HEAP.with_arena(index, |arena| {
            arena.ahead = os::Span::EMPTY;
            arena.idle()
        });
        if idle > HELPER_FROM {
            HEAP.limit_idle_pages(index, idle);
        }
    }
    if work.is_abandoned() {
        HEAP.trim(None);
    }
    HEAP.admission.reset_low_water();
    HEAP.wants_helper.store(false, Relaxed);
    set_reclaimer(Reclaimer::Nobody);
    core::ptr::null_mut()
}
