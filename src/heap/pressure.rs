//! The heap's view of the job's memory limit: the last measurement, and the heap's own growth since.

use super::pages::Pages;
use super::policy::{self, LIMIT_FROM, WORTH_RELEASING};
use crate::limit::{Gauge, Level};
use crate::os::now_ms;
use crate::settings;
use crate::sync::Relaxed;
use crate::sync::plain::{AtomicBool, AtomicU64, AtomicUsize};

/// The tests' heaps are given their levels.
const IS_MEASURED: bool = !cfg!(any(test, fuzzing));

/// Valid when zeroed, which means that no limit is known.
pub(super) struct Pressure {
    gauge: Gauge,
    may_spill: AtomicBool,
    limit: AtomicUsize,
    is_stated: AtomicBool,
    /// The job's bytes less this heap's, at the last measurement. They wrap.
    others_resident: AtomicUsize,
    others_promised: AtomicUsize,
    /// The heap's size and the time from which it is measured again.
    measure_from: AtomicUsize,
    measure_at_ms: AtomicU64,
    /// `!max_idle` for each arena, so that zero means no cap. Above the cap, `free` checks the limit again.
    not_max_idle: AtomicUsize,
    /// The bytes that threads are about to commit.
    promised: AtomicUsize,
}

/// Growth that counts before it is committed.
pub(super) struct Promise<'a>(Limit<'a>, usize);

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        self.0.pressure.promised.fetch_sub(self.1, Relaxed);
        self.0.report_size();
    }
}

impl Pressure {
    pub(super) const fn new() -> Self {
        Self {
            gauge: Gauge::new(),
            may_spill: AtomicBool::new(false),
            limit: AtomicUsize::new(0),
            is_stated: AtomicBool::new(false),
            others_resident: AtomicUsize::new(0),
            others_promised: AtomicUsize::new(0),
            measure_from: AtomicUsize::new(0),
            measure_at_ms: AtomicU64::new(0),
            not_max_idle: AtomicUsize::new(0),
            promised: AtomicUsize::new(0),
        }
    }

    /// From now on the machine's memory counts as a limit, and a small heap looks for one too.
    pub(super) fn allow_spilling(&self) {
        self.may_spill.store(true, Relaxed);
    }

    /// Makes the next growth measure, and the next free that leaves much idle.
    pub(super) fn expire(&self) {
        self.not_max_idle.fetch_max(!LIMIT_FROM, Relaxed);
        self.measure_from.store(0, Relaxed);
        self.measure_at_ms.store(0, Relaxed);
    }
}

/// The pages, as measured against the limit.
#[derive(Clone, Copy)]
pub(super) struct Limit<'a> {
    pub(super) pressure: &'a Pressure,
    pub(super) pages: &'a Pages,
}

impl<'a> Limit<'a> {
    pub(super) fn gauge(&self) -> &'a Gauge {
        &self.pressure.gauge
    }

    fn size_with_promises(&self) -> usize {
        self.pages.admission().committed() + self.pressure.promised.load(Relaxed)
    }

    /// Releases the idle pages that the job cannot afford so near its limit.
    #[inline(never)]
    pub(super) fn shed_idle_pages(&self) {
        self.pages.shed(self.level().idle_excess(self.pages.idle()));
        self.report_size();
    }

    /// Follows a free, after which its arena has `idle` bytes.
    #[inline]
    pub(super) fn after_free(&self, idle: usize) {
        self.report_size();
        if idle > !self.pressure.not_max_idle.load(Relaxed) {
            self.measure_if_stale();
            self.shed_idle_pages();
        }
    }

    pub(super) fn level(&self) -> Level {
        let Pressure { limit, is_stated, others_resident, others_promised, .. } = self.pressure;
        let with = |others: &AtomicUsize, own: usize| others.load(Relaxed).wrapping_add(own).cast_signed().max(0);
        Level {
            limit: limit.load(Relaxed),
            resident: with(others_resident, self.pages.admission().committed()).cast_unsigned(),
            promised: with(others_promised, self.size_with_promises()).cast_unsigned(),
            is_stated: is_stated.load(Relaxed),
        }
    }

    /// Tells the job's other processes of this heap's size.
    #[inline]
    pub(super) fn report_size(&self) {
        self.pressure.gauge.job.report(self.size_with_promises(), policy::HEADROOM);
    }

    /// Measures again if the heap has grown by much since the last time. Returns whether it did.
    #[inline]
    pub(super) fn measure_if_grown(&self) -> bool {
        let size = self.size_with_promises();
        let is_due = size >= self.pressure.measure_from.load(Relaxed)
            && (size >= LIMIT_FROM || self.pressure.may_spill.load(Relaxed));
        if is_due {
            self.measure();
            self.pressure.gauge.job.wait_if_paused();
        }
        is_due
    }

    pub(super) fn measure_if_stale(&self) {
        if !self.measure_if_grown() && now_ms() >= self.pressure.measure_at_ms.load(Relaxed) {
            self.measure();
        }
    }

    #[inline(never)]
    fn measure(&self) {
        let (gauge, size) = (&self.pressure.gauge, self.size_with_promises());
        if IS_MEASURED {
            gauge.job.join();
            // First, so that of two processes that grow at once at least one sees the other.
            gauge.job.report(size, 1);
            gauge.measure(size, self.pressure.may_spill.load(Relaxed)).inspect(|&level| self.set_level(level, size));
        }
    }

    /// `size` is the heap's part of the level's promised bytes.
    pub(super) fn set_level(&self, level: Level, size: usize) {
        let pressure = &self.pressure;
        pressure.others_resident.store(level.resident.wrapping_sub(self.pages.admission().committed()), Relaxed);
        pressure.others_promised.store(level.promised.wrapping_sub(size), Relaxed);
        pressure.is_stated.store(level.is_stated, Relaxed);
        pressure.limit.store(level.limit, Relaxed);
        let (bytes, ms) = policy::next_measurement(&level);
        pressure.measure_from.store(size.saturating_add(bytes), Relaxed);
        pressure.measure_at_ms.store(now_ms().saturating_add(ms), Relaxed);
        let spare = level.spare(level.promised.saturating_add(bytes)).max(0).cast_unsigned();
        let max_idle = (spare / usize::from(self.pages.arena_count())).max(WORTH_RELEASING);
        pressure.not_max_idle.store(if level.limit == 0 { 0 } else { !max_idle }, Relaxed);
    }

    /// For a request of `growth` bytes. Returns its promise, the level, and what the job needs without the request and
    /// without this heap's idle pages.
    pub(super) fn promise(&self, growth: usize) -> (Option<Promise<'a>>, Level, usize) {
        let idle = self.pages.idle();
        // Short ones are left out, since every thread would write this word for each.
        let promise = Some(growth.saturating_sub(idle)).filter(|&bytes| bytes >= policy::PROMISED_FROM).map(|bytes| {
            self.pressure.promised.fetch_add(bytes, Relaxed);
            Promise(*self, bytes)
        });
        self.measure_if_stale();
        let (level, own) = (self.level(), promise.as_ref().map_or(0, |promise| promise.1));
        (promise, level, level.promised.saturating_sub(idle + own))
    }

    /// # Safety
    /// The caller is the only thread of a forked child.
    pub(super) unsafe fn restart(&self) {
        self.pressure.promised.store(0, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.pressure.gauge.restart_in_child(self.pages.admission().committed()) };
        self.pressure.expire();
    }

    /// Whether the helper thread may measure too.
    pub(super) fn helper_may_measure(&self) -> bool {
        self.pressure.may_spill.load(Relaxed) || settings::memory_limit() > 0 || self.pressure.gauge.is_unobtrusive()
    }
}
