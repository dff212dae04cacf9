//! The helper thread, which takes back blocks that streams have finished with and releases pages that stay idle.

use super::Engine;
use super::grow::release_all;
use crate::error::Error;
use crate::os::Span;
use crate::os::thread::Thread;
use crate::pool::source::Style;
use crate::sync::{Relaxed, heavy_fence};
#[cfg(native)]
use crate::watch::{self, Counters};
use core::time::Duration;
use std::sync::Arc;
use std::time::Instant;

/// The ticks in a pool's idle time.
const AGE: u32 = 5;
/// A pool that is in use keeps pages longer: its next peak may be many slow steps away.
const BUSY_AGE: u32 = 10 * AGE;
const MIN_TICK: Duration = Duration::from_millis(10);
const MAX_TICK: Duration = Duration::from_secs(1 << 30);
/// How often unfinished blocks are looked at while a request waits for them.
const POLL: Duration = Duration::from_micros(200);
/// The same for those that may linger, and for those that only keep a closed pool from ending.
const LINGERING_POLL: Duration = Duration::from_millis(50);
/// How long after a request has begun or ceased to wait the counters are posted. Many changes share one post.
const POST_DELAY: Duration = Duration::from_millis(100);

/// Work that still uses a block which its holder has dropped.
pub trait Unfinished: Send {
    /// Does not block.
    fn has_finished(&mut self) -> bool;

    /// Whether it may take far longer than a device's queue does.
    fn may_linger(&self) -> bool {
        false
    }
}

impl Engine {
    /// Takes back a block once `work` has finished.
    ///
    /// # Safety
    /// The caller gives up `block`, which this engine has handed out.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(in crate::pool) unsafe fn put_after(&self, block: Span, work: Box<dyn Unfinished>) {
        let may_linger = work.may_linger();
        self.update(|state| {
            state.note_activity();
            if may_linger {
                state.lingering.push((block, work));
            } else {
                state.unfinished.push_back((block, work));
            }
            state.unfinished_bytes += block.len();
            state.must_wake_helper |= state.is_closed || !state.queue.is_empty();
            self.has_unfinished.store(true, Relaxed);
        });
    }

    /// Takes back the blocks whose work has finished. Unless it is thorough, it stops at the first that is in use.
    pub(super) fn collect_finished(&self, is_thorough: bool) {
        if !self.has_unfinished.load(Relaxed) {
            return;
        }
        if is_thorough {
            let mut lingering = core::mem::take(&mut self.state.lock().lingering);
            let finished = lingering.extract_if(.., |(_, work)| work.has_finished());
            finished.for_each(|(block, work)| self.put_finished(block, work));
            self.state.lock().lingering.append(&mut lingering);
        }
        let count = self.state.lock().unfinished.len();
        for _ in 0..count {
            let Some((block, mut work)) = self.state.lock().unfinished.pop_front() else { return };
            if !work.has_finished() {
                let unfinished = &mut self.state.lock().unfinished;
                if !is_thorough {
                    return unfinished.push_front((block, work));
                }
                unfinished.push_back((block, work));
                continue;
            }
            self.put_finished(block, work);
        }
    }

    fn put_finished(&self, block: Span, work: Box<dyn Unfinished>) {
        drop(work);
        self.update(|state| {
            state.unfinished_bytes -= block.len();
            self.has_unfinished.store(state.unfinished_bytes > 0, Relaxed);
            state.put(block);
        });
    }

    /// Gives back every free page, and returns how many bytes went.
    pub(in crate::pool) fn trim(&self) -> usize {
        self.collect_finished(true);
        self.update(|state| state.empty_caches() | state.stock.drop_spares(0));
        self.sweep(0)
    }

    /// For the program's calls. A pool of segments can pass its budget, and its own threads cannot unpin the excess.
    pub(in crate::pool) fn shed_excess(&self) {
        if self.traits.style == Style::Segmented && self.state.lock().stock.pages.is_over_budget() {
            self.sweep(0);
        }
    }

    /// Releases the pages that have been idle for `age` ticks.
    pub(super) fn sweep(&self, age: u32) -> usize {
        let mut sweep = self.state.lock().stock.pages.begin_sweep(age);
        let mut released = 0;
        loop {
            let mut source = self.source.lock();
            let Some(source) = source.as_deref_mut().filter(|source| source.may_release()) else { return released };
            let Some(mut spans) = self.state.lock().stock.pages.choose_old(&mut sweep) else { return released };
            // SAFETY: rule 3 (free pages). The spans were idle, and are out of the extents.
            unsafe { release_all(source, &mut spans) };
            released += self.state.lock().stock.pages.finish_sweep(spans);
        }
    }

    pub(in crate::pool) fn tick(&self) {
        let quiet_for = self.update(|state| {
            let pages = &mut state.stock.pages;
            pages.now = pages.now.wrapping_add(1);
            if state.stock.drop_spares(AGE) {
                state.note_activity();
            }
            let quiet_for = state.stock.pages.now.wrapping_sub(state.busy_at);
            state.empty_caches();
            // What the caches held was stamped one tick after the last activity.
            state.is_helper_asleep =
                quiet_for > AGE && state.unfinished_bytes == 0 && state.unreachable_caches.is_empty();
            quiet_for
        });
        self.sweep(self.age_near_limit().unwrap_or(if quiet_for >= AGE { AGE } else { BUSY_AGE }));
    }

    /// The ticks for which idle pages may stay, if the job is too near its memory limit to keep them all.
    #[cfg(native)]
    fn age_near_limit(&self) -> Option<u32> {
        const WORTH_MEASURING: usize = 1 << 20;
        let idle = self.state.lock().stock.pages.idle();
        (idle >= WORTH_MEASURING && self.origin != watch::Origin::DevicePool).then_some(())?;
        Some(crate::limit::idle_excess(idle)).filter(|&excess| excess > 0).map(|excess| u32::from(excess < idle / 2))
    }

    #[cfg(not(native))]
    fn age_near_limit(&self) -> Option<u32> {
        None
    }

    /// The first fence of a process takes milliseconds.
    pub(in crate::pool) fn allow_caches(&self) {
        let has_fence = heavy_fence();
        self.state.lock().can_close_caches = has_fence;
    }

    pub(in crate::pool) fn start_helper(self: &Arc<Self>) -> Result<(), Error> {
        let engine = self.clone();
        let helper = Thread::start(c"millpond-pool", move || engine.help()).map_err(Error::system("start a thread"))?;
        self.state.lock().helper = Some(helper);
        Ok(())
    }

    fn help(&self) {
        crate::pool::own_threads::mark_this_thread();
        self.allow_caches();
        let period = (self.config.idle_time / AGE).clamp(MIN_TICK, MAX_TICK);
        let (mut next_tick, mut next_post) = (None, None);
        #[cfg(native)]
        // SAFETY: only this thread has the board, and a forked child does not have this thread.
        let board =
            watch::open(watch::COUNTERS, watch::COUNTER_WORDS).inspect(|board| unsafe { board.keep_from_children() });
        #[cfg(native)]
        let is_watched = board.is_ok();
        #[cfg(not(native))]
        let is_watched = false;
        loop {
            self.collect_finished(true);
            let now = Instant::now();
            let has_ticked = next_tick.take_if(|due| *due <= now).is_some();
            if has_ticked {
                self.tick();
            }
            if next_post.take_if(|due| *due <= now).is_some() || has_ticked {
                self.state.lock().queue.has_changed = false;
                #[cfg(native)]
                if let Ok(board) = &board {
                    Counters::new(self.origin, self.update(super::State::stats)).post(board);
                }
            }
            // Serves a waiter that has held out for long enough.
            self.update(|_| ());
            let mut state = self.state.lock();
            if state.keep_alive.is_none() {
                return;
            }
            if !state.is_helper_asleep {
                next_tick.get_or_insert(now + period);
            }
            if is_watched && state.queue.has_changed {
                next_post.get_or_insert(now + POST_DELAY);
            }
            state.is_watching_queue = is_watched && next_post.is_none();
            let is_awaited = state.unfinished_bytes > 0 && (state.is_closed || !state.queue.is_empty());
            let is_urgent = !state.queue.is_empty() && (!state.unfinished.is_empty() || state.lingering.is_empty());
            let poll = if is_urgent { POLL } else { LINGERING_POLL };
            let hold_out = state.queue.hold_out_until().filter(|&end| end > now);
            drop(state);
            let due = [next_tick, next_post, hold_out, is_awaited.then(|| now + poll)].into_iter().flatten().min();
            self.helper_signal.wait(due.map(|due| due.saturating_duration_since(Instant::now())));
        }
    }
}
