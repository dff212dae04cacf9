//! The helper thread: starting it, its loop, and ending it before the program does what a second thread would spoil.

use super::{HEAP, first_use, ticks};
use crate::heap::activity::Activity;
use crate::heap::policy::{self, AGE, UNMAP_FROM};
use crate::heap::spill::CHECK_PERIOD_MS;
use crate::heap::stats::Effort;
use crate::heap::upkeep::Reclaimer;
use crate::heap::watched;
use crate::os::thread::{self, ThreadId};
use crate::os::{self, schedule};
use crate::settings;
use crate::sync::plain::AtomicU64;
use crate::sync::{Relaxed, Status};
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
static IS_ANCHORED: Status = Status::new();
/// The process in which a helper was started last, and that thread once it runs.
static PROCESS: AtomicU64 = AtomicU64::new(0);
static THREAD: AtomicU64 = AtomicU64::new(0);
static MUST_END: Status = Status::new();
static NOT_BEFORE_MS: AtomicU64 = AtomicU64::new(0);

/// Never from `free`, which glibc calls under a lock that starting a thread needs.
#[cold]
#[inline(never)]
pub(super) fn start() {
    ticks::start_standing_in();
    if HEAP.pages().is_frozen_here()
        || os::now_ms() < NOT_BEFORE_MS.load(Relaxed)
        || !HEAP.upkeep().take_request()
        || !HEAP.upkeep().claim_helper()
    {
        return;
    }
    PROCESS.store(std::process::id().into(), Relaxed);
    MUST_END.set(0);
    // A helper of low priority would keep other threads waiting for its locks, so that is left to another thread.
    let is_postponed = settings::helper_thread() && schedule::is_stuck_below_main_thread();
    ticks::retry_helper(is_postponed);
    if is_postponed || !settings::helper_thread() || !thread::spawn(run) {
        HEAP.upkeep().set_reclaimer(Reclaimer::Callers);
        HEAP.pages().cancel_work_ahead();
    }
}

/// Ends the helper thread, if there is one, and waits until the kernel no longer counts it. A new one starts when the heap
/// has grown again.
pub fn stop_helper() {
    // After `vfork`, or a `clone` that ran no handlers, it is another process's.
    if HEAP.upkeep().reclaimer() != Reclaimer::Helper
        || PROCESS.load(Relaxed) != u64::from(std::process::id())
        || HEAP.pages().is_frozen_here()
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
        MUST_END.set(1);
        wake();
        HEAP.upkeep().reclaimer() == Reclaimer::Helper
    });
    wait_while(&|| ThreadId(THREAD.load(Relaxed)).is_alive() == Some(true));
}

/// Ends the helper if it is the only reason that the process has two threads.
pub(super) fn before_fork() {
    if HEAP.upkeep().reclaimer() == Reclaimer::Helper && thread::thread_count_is(2) {
        stop_helper();
    }
}

pub(super) fn after_fork() {
    if HEAP.store.files().spill.needs_helper() && HEAP.upkeep().reclaimer() == Reclaimer::Nobody {
        HEAP.upkeep().ask_for_helper();
    }
    NOT_BEFORE_MS.store(os::now_ms() + PAUSE_AFTER_FORK_MS, Relaxed);
}

fn wake() {
    HEAP.upkeep().work_waiting.wake();
    ACTIVITY.wake();
}

pub(super) fn set_anchored(is_anchored: bool) {
    IS_ANCHORED.set(is_anchored.into());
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
        IS_ANCHORED.get() == 0 && os::now_ms() >= self.seen_ms + UNANCHORED_MS
    }

    fn is_over(&self) -> bool {
        MUST_END.get() != 0 || self.is_abandoned()
    }

    /// How long it may sleep without looking, if there is a limit.
    fn longest_sleep(&self, must_post: bool) -> Option<Duration> {
        let posting = (must_post || IS_ANCHORED.get() == 0).then_some(watched::PERIOD_MS);
        let following = self.follow_at_ms.map(|at| at.saturating_sub(os::now_ms()).max(1));
        let checking = HEAP.store.files().spill.has_files().then_some(CHECK_PERIOD_MS);
        posting.into_iter().chain(following).chain(checking).min().map(Duration::from_millis)
    }

    /// Does what the limit asks for while the program makes no call: another process may be growing into the room that
    /// our idle pages take, and this one may be filling its spilled blocks.
    fn follow_limit(&mut self) {
        HEAP.store.files().look_after_files();
        let (level, must_page) = (HEAP.store.limit().level(), HEAP.store.files().must_page());
        let must_shed =
            level.limit > 0 && HEAP.pages().idle() > level.limit / 64 && HEAP.store.limit().helper_may_measure();
        if !must_shed && !must_page {
            self.follow_at_ms = None;
        } else if self.follow_at_ms.is_none_or(|at| os::now_ms() >= at) {
            HEAP.store.limit().measure_if_stale();
            HEAP.store.limit().shed_idle_pages();
            let paging = must_page
                .then(|| PAGING_MS[usize::from(!(HEAP.store.files().page_out() | HEAP.store.files().write_out()))]);
            self.follow_at_ms =
                Some(os::now_ms() + paging.unwrap_or_else(|| policy::limit_pause_ms(&HEAP.store.limit().level())));
        }
    }

    /// Lets a tick go by, working ahead of growth when asked, and then makes its pass.
    fn tick(&mut self) {
        let end = os::now_ms() + ticks::tick_ms();
        loop {
            HEAP.upkeep().work_waiting.take();
            self.note_activity();
            if self.is_over() {
                return;
            }
            HEAP.pages().work_ahead();
            self.follow_limit();
            let now = os::now_ms();
            HEAP.watched.post_if_due(HEAP.accounts(), now, Effort::Exact);
            let left = Duration::from_millis(end.saturating_sub(now));
            if left.is_zero() {
                break;
            }
            HEAP.upkeep()
                .work_waiting
                .sleep(Some(self.longest_sleep(settings::watcher().is_some()).map_or(left, |most| most.min(left))));
        }
        HEAP.accounts().usage(Effort::Exact);
        let mut pass = HEAP.reclaim().pass_time(1);
        while !pass.is_done() && MUST_END.get() == 0 {
            HEAP.reclaim().step(&mut pass);
            if HEAP.upkeep().work_waiting.take() {
                HEAP.pages().work_ahead();
            }
            if self.follow_at_ms.is_some() {
                self.follow_limit();
            }
        }
        if pass.has_open_cache || HEAP.store.files().waits_for_children() {
            ACTIVITY.report();
        }
        self.ticks_left -= 1;
    }
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    THREAD.store(ThreadId::current().0, Relaxed);
    schedule::become_ordinary();
    thread::set_name(c"millpond");
    let mut work = Work { seen_ms: os::now_ms(), ticks_left: TICKS_TO_FINISH, follow_at_ms: None };
    while !work.is_over() {
        if work.ticks_left > 0 {
            work.tick();
        } else {
            work.follow_limit();
            ACTIVITY.sleep(work.longest_sleep(HEAP.watched.has_unwritten()));
            HEAP.watched.post_if_due(HEAP.accounts(), os::now_ms(), Effort::Exact);
        }
        work.note_activity();
    }
    HEAP.pages().cancel_work_ahead();
    for _ in (0..HEAP.classes.owners().count()).take_while(|_| HEAP.classes.owners().has_much_spare()) {
        HEAP.classes.owners().take_back_spare(&HEAP.store);
    }
    HEAP.pages().keep_few_idle_pages();
    HEAP.store.limit().report_size();
    if work.is_abandoned() {
        HEAP.trim(None, UNMAP_FROM);
    }
    HEAP.pages().admission().reset_low_water();
    HEAP.upkeep().take_request();
    HEAP.upkeep().set_reclaimer(Reclaimer::Nobody);
    core::ptr::null_mut()
}
