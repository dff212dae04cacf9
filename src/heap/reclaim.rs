//! Giving memory back: in trade for growth, with time, on request, and when the kernel has no more.

use super::map::CHUNK;
use super::pages::{Flight, Followup, Pages, Sweep};
use super::{Cache, Heap};
use crate::os::{Span, memory};
use crate::space::classes;
use crate::sync::{Guard, Relaxed};

/// The ticks for which unused pages are kept.
pub(super) const AGE: u8 = 5;
/// Empty addresses are unmapped in runs of this size, since limits on address space and commit count them.
const UNMAP_FROM: usize = 64 << 20;

/// Proof that the `flight` lock is held.
pub(super) type Gate<'a> = Guard<'a, ()>;

impl Heap {
    /// Releases what `choose` detaches, and returns the bytes that went back.
    pub(super) fn fly(
        &self,
        _: &Gate<'_>,
        mut pages: Guard<'_, Pages>,
        choose: impl FnOnce(&mut Pages, &mut Flight),
    ) -> usize {
        let mut flight = Flight::default();
        choose(&mut pages, &mut flight);
        drop(pages);
        if flight.bytes() == 0 {
            return 0;
        }
        flight.release();
        self.pages.lock().land(&flight)
    }

    pub(super) fn unlock_and_follow_up(&self, mut pages: Guard<'_, Pages>, earlier: Followup) {
        let followup = pages.followup(earlier);
        drop(pages);
        self.follow_up(followup);
    }

    #[inline]
    pub(super) fn follow_up(&self, Followup { must_settle, prefault, must_ring }: Followup) {
        if must_settle {
            self.settle();
        }
        // After the trade: each release has to interrupt every other core that is running one of our threads.
        if must_ring {
            self.bell.wake();
        }
        if let Some(prefault) = prefault {
            let nanoseconds = prefault.run();
            self.pages.lock().record_price(prefault, nanoseconds);
        }
    }

    /// For the helper: brings in the chunks that were planned ahead of growth.
    pub(super) fn work_ahead(&self) {
        let _working = self.working_ahead.lock();
        let span = self.pages.lock().ahead;
        if !span.is_empty() {
            memory::populate(span);
            self.pages.lock().ahead = Span::EMPTY;
        }
    }

    pub(super) fn set_has_helper(&self, has_helper: bool) {
        let mut pages = self.pages.lock();
        (pages.has_helper, pages.ahead) = (has_helper, Span::EMPTY);
    }

    /// Follows growth, before the new pages are written: trades idle ones for them, then accepts the new size.
    #[cold]
    fn settle(&self) {
        let unpaid = self.trade_excess();
        let (sample, helper) = self.pages.lock().settle(unpaid);
        if helper {
            self.wants_helper.store(true, Relaxed);
        }
        if sample {
            self.note_growth();
        }
    }

    /// Releases idle pages for the bytes above the ceiling, and returns for how many there were none.
    pub(super) fn trade_excess(&self) -> usize {
        let mut unpaid = self.pages.lock().excess();
        while unpaid > 0 {
            match self.trade(unpaid) {
                Some(0) => break,
                paid => unpaid = paid.map_or(0, |paid| unpaid.saturating_sub(paid)),
            }
        }
        unpaid
    }

    /// Releases some of the excess, from where it hurts least. `None` if another thread has left none.
    fn trade(&self, budget: usize) -> Option<usize> {
        let gate = self.flight.lock();
        let pages = self.pages.lock();
        let (wanted, slack) = (pages.excess().min(budget), pages.slack());
        if wanted == 0 {
            return None;
        }
        let mut released = self.fly(&gate, pages, |pages, flight| pages.choose_chunks(wanted, flight));
        if released == 0 {
            released = self.trade_holes(&gate, wanted, slack);
        }
        if released == 0 {
            released = self.fly(&gate, self.pages.lock(), |pages, flight| pages.choose_gaps(wanted, flight));
        }
        Some(released)
    }

    /// Releases the idle pages of a sweep, and returns their bytes.
    pub(super) fn sweep(&self, mut sweep: Sweep) -> usize {
        let mut released = 0;
        while !sweep.is_done {
            let gate = self.flight.lock();
            released += self.fly(&gate, self.pages.lock(), |pages, flight| pages.choose_old(&mut sweep, flight));
        }
        released
    }

    /// Releases the slabs' pages and the idle pages that have been unused for `age` ticks.
    fn release_unused(&self, age: u8) -> usize {
        let holes: usize = classes::all().iter().map(|class| self.release_holes(class, age)).sum();
        let released = holes + self.sweep(Sweep::new(age, 0));
        self.pages.lock().lower_ceiling(released);
        // Also those that trades have broken since the last tick, which spares the allocating threads the work.
        core::iter::from_fn(|| self.pages.lock().next_broken_chunk()).for_each(memory::split_huge_page);
        released
    }

    /// Lets `ticks` pass, and gives back what has now been unused for long enough.
    pub(super) fn pass_time(&self, ticks: u32) {
        let mut pages = self.pages.lock();
        let now = pages.pass_time(ticks);
        self.tick.store(now, Relaxed);
        drop(pages);
        self.stats();
        self.drain_quiet_bins(false);
        classes::all().iter().for_each(|class| self.drain_store(class, false));
        self.release_unused(AGE);
        if now % u32::from(AGE) < ticks {
            self.pages.lock().unmap_released(UNMAP_FROM);
        }
    }

    /// Gives back everything that is free, and returns the bytes.
    pub(super) fn trim(&self, cache: Option<&Cache>) -> usize {
        let working = self.working_ahead.lock();
        self.pages.lock().ahead = Span::EMPTY;
        drop(working);
        if let Some(cache) = cache {
            self.empty_cache(cache);
        }
        self.drain_quiet_bins(true);
        classes::all().iter().for_each(|class| self.drain_store(class, true));
        let released = self.release_unused(0);
        self.pages.lock().unmap_released(UNMAP_FROM);
        released
    }

    /// Runs `attempt`. If it fails, gives back all free memory and addresses, and runs it again.
    #[inline]
    pub(super) fn with_room<T>(&self, cache: Option<&Cache>, attempt: impl Fn() -> Option<T>) -> Option<T> {
        attempt().or_else(|| {
            self.make_room(cache);
            attempt()
        })
    }

    #[cold]
    fn make_room(&self, cache: Option<&Cache>) {
        self.trim(cache);
        let _gate = self.flight.lock();
        self.pages.lock().unmap_released(CHUNK);
    }
}
