//! Giving memory back: with time, on request, and when the kernel has no more.
//!
//! One pass goes over every cache, class and arena. It is made in short steps, so that a slow path which stands in for the
//! helper thread can do a few and return.

use super::arena::{Sweep, ZoneId};
use super::caches::Cache;
use super::policy::{self, AGE, UNMAP_FROM};
use super::small::{Fenced, SLABS_PER_STEP};
use super::{Heap, OwnCache};
use crate::os::backing::CHUNK;
use crate::os::thread;
use crate::space::classes::{self, CLASS_ROWS, CLASSES};
use crate::space::{State, Tour};
use crate::sync::Relaxed;
use core::time::Duration;

/// How long a request that the kernel has refused waits for other threads' releases, at most. The tests of sequences
/// have no thread that would finish meanwhile.
const WAITS_FOR_RELEASES: usize = if cfg!(any(test, fuzzing)) { 0 } else { 200 };
const WAIT: Duration = Duration::from_millis(1);

/// Zones are counted through all arenas.
#[derive(Clone, Copy)]
enum Stage {
    CloseBins { cache: Option<&'static Cache>, is_any_due: bool },
    EmptyBins { cache: Option<&'static Cache>, fenced: Fenced },
    Slabs { class: usize, slabs_left: usize },
    IdlePages { zone: u8, sweep: Sweep },
    SplitHugePages { arena: u8 },
    Addresses { zone: u8, tour: Tour },
    SpillFiles,
    Done,
}

#[derive(Clone, Copy)]
pub(super) struct Pass {
    stage: Stage,
    /// The ticks for which memory has to have been unused. With 0, all that is free goes.
    age: u8,
    /// The run of released addresses from which it unmaps them, if it looks at addresses.
    unmap_from: Option<usize>,
    released: usize,
    /// Whether a thread is using its cache of large blocks, which it does with no slow path.
    pub(super) has_open_cache: bool,
}

impl Pass {
    pub(super) const DONE: Self =
        Self { stage: Stage::Done, age: 0, unmap_from: None, released: 0, has_open_cache: false };

    pub(super) fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done)
    }
}

impl Heap {
    fn new_pass(&self, age: u8, unmap_from: Option<usize>) -> Pass {
        Pass {
            stage: Stage::CloseBins { cache: self.caches.newest(), is_any_due: false },
            age,
            unmap_from,
            released: 0,
            has_open_cache: false,
        }
    }

    /// Lets `ticks` pass, and starts the pass that gives back what has now been unused for long enough.
    pub(super) fn pass_time(&self, ticks: u32) -> Pass {
        let now = self.tick.fetch_add(ticks, Relaxed).wrapping_add(ticks);
        let refilled = &self.admission.refilled;
        refilled.store(policy::fade(refilled.load(Relaxed), self.in_use(), ticks), Relaxed);
        if self.level().limit > 0 {
            // Other processes may have grown.
            self.pressure.expire();
        }
        self.new_pass(
            if self.level().is_tight() { 1 } else { AGE },
            (now % u32::from(AGE) < ticks).then_some(UNMAP_FROM),
        )
    }

    /// Makes the next step of a pass. Each takes a bounded time.
    #[inline(never)]
    pub(super) fn step(&self, pass: &mut Pass) {
        let (all, zones, before) = (pass.age == 0, 2 * self.arenas.count(), pass.released);
        let (sweep, tour) = (Sweep::new(pass.age, 0), Tour::over(State::Released, CHUNK));
        pass.stage = match pass.stage {
            Stage::CloseBins { cache: Some(cache), is_any_due } => {
                self.drain_large_cache(cache, all);
                pass.has_open_cache |= cache.large.is_open();
                let due = classes::all().iter().filter(|class| self.close_bin(&cache.bins, class, all)).count();
                Stage::CloseBins { cache: cache.older(), is_any_due: is_any_due || due > 0 }
            }
            Stage::CloseBins { cache: None, is_any_due } => {
                self.drain_large_stacks(all);
                match is_any_due.then(|| self.fence_closed_bins()).flatten() {
                    Some(fenced) => Stage::EmptyBins { cache: self.caches.newest(), fenced },
                    None => Stage::Slabs { class: 0, slabs_left: 0 },
                }
            }
            Stage::EmptyBins { cache: Some(cache), fenced } => {
                classes::all().iter().for_each(|class| self.empty_closed_bin(&cache.bins, class, fenced, all));
                Stage::EmptyBins { cache: cache.older(), fenced }
            }
            Stage::EmptyBins { cache: None, .. } => Stage::Slabs { class: 0, slabs_left: 0 },
            Stage::Slabs { class, slabs_left: 0 } if class + 1 == CLASS_ROWS => Stage::IdlePages { zone: 0, sweep },
            Stage::Slabs { class, slabs_left: 0 } => {
                self.drain_transfer_caches(&CLASSES[class + 1], all);
                Stage::Slabs { class: class + 1, slabs_left: self.touched_slabs(&CLASSES[class + 1]) }
            }
            Stage::Slabs { class, slabs_left } => {
                pass.released += self.release_holes(&CLASSES[class], slabs_left, pass.age, all);
                Stage::Slabs { class, slabs_left: slabs_left.saturating_sub(SLABS_PER_STEP) }
            }
            Stage::IdlePages { zone, .. } if zone == zones => Stage::SplitHugePages { arena: 0 },
            Stage::IdlePages { zone, sweep: Sweep { is_done: true, .. } } => Stage::IdlePages { zone: zone + 1, sweep },
            Stage::IdlePages { zone, mut sweep } => {
                pass.released += self.sweep_once(ZoneId::from_index(zone), &mut sweep);
                Stage::IdlePages { zone, sweep }
            }
            Stage::SplitHugePages { arena } if arena == self.arenas.count() => Stage::Addresses { zone: 0, tour },
            Stage::SplitHugePages { arena } => {
                Stage::SplitHugePages { arena: arena + u8::from(!self.split_next(arena)) }
            }
            Stage::Addresses { zone, tour: mut current } => match pass.unmap_from.filter(|_| zone < zones) {
                Some(len) if self.tidy_once(ZoneId::from_index(zone), &mut current, len) => {
                    Stage::Addresses { zone, tour: current }
                }
                Some(_) => Stage::Addresses { zone: zone + 1, tour },
                None => Stage::SpillFiles,
            },
            Stage::SpillFiles if self.release_spilled(pass.age) => Stage::SpillFiles,
            Stage::SpillFiles => Stage::Done,
            Stage::Done => Stage::Done,
        };
        if pass.released > before {
            self.admission.lower_ceiling(pass.released - before);
        }
    }

    /// Makes the rest of a pass, and returns the bytes that it has released.
    pub(super) fn finish_pass(&self, mut pass: Pass) -> usize {
        while !pass.is_done() {
            self.step(&mut pass);
        }
        pass.released
    }

    /// Gives back everything that is free, and returns the bytes.
    pub(super) fn trim(&self, cache: Option<OwnCache>) -> usize {
        self.trim_and_unmap(cache, UNMAP_FROM)
    }

    fn trim_and_unmap(&self, cache: Option<OwnCache>, unmap_from: usize) -> usize {
        cache.inspect(|&cache| self.empty_cache(cache));
        self.wait_for_other_threads();
        self.finish_pass(self.new_pass(0, Some(unmap_from)))
    }

    /// Waits a bounded time until no other thread is releasing pages, or bringing them in ahead.
    fn wait_for_other_threads(&self) {
        let is_busy = |index| {
            self.with_arena(index, |arena| {
                !arena.ahead.is_empty() || arena.zones().iter().any(|zone| zone.releasing > 0)
            })
        };
        for _ in core::iter::repeat_n((), WAITS_FOR_RELEASES) {
            if self.is_frozen_here() || !(0..self.arenas.count()).any(is_busy) {
                return;
            }
            thread::nap(WAIT);
        }
    }

    /// Runs `attempt`. If it fails, gives back all free memory and addresses, and runs it again. Its argument says whether
    /// this is the first try.
    #[inline]
    pub(super) fn with_room<T>(&self, cache: Option<OwnCache>, attempt: impl Fn(bool) -> Option<T>) -> Option<T> {
        [true, false].into_iter().find_map(|is_first_try| {
            if !is_first_try {
                self.make_room(cache);
            }
            attempt(is_first_try)
        })
    }

    #[cold]
    #[inline(never)]
    fn make_room(&self, cache: Option<OwnCache>) {
        self.trim_and_unmap(cache, CHUNK);
        self.wait_for_other_threads();
    }
}
