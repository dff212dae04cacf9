//! Giving memory back: to make room for growth, with time, on request, and when the kernel has no more.
//!
//! One pass goes over every cache, owner and arena. It is made in short steps, so that a slow path which stands in for the
//! helper thread can do a few and return.

use super::caches::{Cache, Caches};
use super::large::Large;
use super::pages::{Growth, Pages, Released, ZoneId, ZoneKind};
use super::policy::{AGE, MAX_FRUITLESS, UNMAP_FROM};
use super::small::{Classes, Fenced, SLABS_PER_STEP};
use super::store::Store;
use super::upkeep::Reclaimer;
use crate::os::backing::CHUNK;
use crate::os::thread;
use crate::space::{State, Sweep, Tour};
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
    Owner(u16),
    Slabs { owner: u16, left: usize },
    IdlePages { zone: u8, sweep: Sweep },
    HugePages { arena: u8 },
    Addresses { zone: u8, tour: Tour },
    SpillFiles(Sweep),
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

/// All that memory can be taken back from.
#[derive(Clone, Copy)]
pub(super) struct Reclaim<'a> {
    store: &'a Store,
    classes: &'a Classes,
    large: Large<'a>,
    caches: &'a Caches,
}

impl<'a> Reclaim<'a> {
    pub(super) fn new(classes: &'a Classes, large: Large<'a>, caches: &'a Caches) -> Self {
        Self { store: large.store, classes, large, caches }
    }

    fn pages(&self) -> &Pages {
        self.store.pages()
    }

    /// Follows growth, before the new pages are written: purges idle ones for them, and then accepts the new size. Returns
    /// whether the peaks are due to be sampled.
    pub(super) fn admit(&self, growth: &Growth) -> bool {
        let (pages, limit, admission) = (self.pages(), self.store.limit(), self.pages().admission());
        // What stays unwritten takes no memory, so only the pages that such blocks have left go for it.
        let purge = |wanted| match growth.untouched_in {
            Some(kind) => {
                let mut kinds = [ZoneKind::Sparse, ZoneKind::NearlyEmpty];
                kinds.rotate_left(usize::from(kind == ZoneKind::NearlyEmpty));
                pages.purge_chunks(&kinds, wanted, false).or_else(|| pages.purge_gaps(&kinds[..1], wanted, false))
            }
            None => self.purge_some(wanted),
        };
        admission.raise_ceiling(self.purge_for(growth.bytes, &purge));
        if pages.upkeep().reclaimer() == Reclaimer::Nobody && admission.deserves_helper() {
            pages.upkeep().ask_for_helper();
        }
        limit.report_size();
        if limit.measure_if_grown() {
            limit.shed_idle_pages();
        }
        admission.take_sample() || growth.is_new_peak
    }

    /// Has `purge` release as much of `owed` as lies above the ceiling, and returns for how much it found nothing.
    fn purge_for(&self, mut owed: usize, purge: &dyn Fn(usize) -> Option<Released>) -> usize {
        let (admission, mut fruitless) = (self.pages().admission(), 0);
        loop {
            owed = owed.min(admission.excess());
            let may_go_on = owed > 0 && fruitless < MAX_FRUITLESS;
            let Some(Released { bytes, vacant }) = may_go_on.then(|| purge(owed)).flatten() else { return owed };
            admission.lower_ceiling(vacant);
            admission.note_purged(bytes);
            fruitless += usize::from(bytes - vacant < bytes / 2);
            owed = owed.saturating_sub(bytes - vacant);
        }
    }

    /// Releases about `wanted` bytes, from where it hurts least.
    fn purge_some(&self, wanted: usize) -> Option<Released> {
        let (pages, owners) = (self.pages(), self.classes.owners());
        let from_slabs = || {
            // Slabs may have many free blocks and no vacant page, so the search is bounded.
            let loose =
                core::iter::from_fn(|| owners.loosest(pages.slack() + pages.admission().earned())).take(MAX_FRUITLESS);
            let bytes = loose
                .map(|id| owners.release_holes(self.store, id, SLABS_PER_STEP, 0, false))
                .find(|&bytes| bytes > 0)?;
            Some(Released { bytes, vacant: 0 })
        };
        pages
            .purge_chunks(&ZoneKind::ALL, wanted, true)
            .or_else(from_slabs)
            .or_else(|| pages.purge_gaps(&ZoneKind::ALL, wanted, true))
    }

    fn new_pass(&self, age: u8, unmap_from: Option<usize>) -> Pass {
        Pass {
            stage: Stage::CloseBins { cache: self.caches.newest(), is_any_due: false },
            age,
            unmap_from,
            ..Pass::DONE
        }
    }

    /// Lets `ticks` pass, and starts the pass that gives back what has now been unused for long enough.
    pub(super) fn pass_time(&self, ticks: u32) -> Pass {
        self.pages().pass_time(ticks);
        let (level, now) = (self.store.limit().level(), self.pages().upkeep().now());
        if level.limit > 0 {
            // Other processes may have grown.
            self.store.limit().pressure.expire();
        }
        self.new_pass(if level.is_tight() { 1 } else { AGE }, (now % u32::from(AGE) < ticks).then_some(UNMAP_FROM))
    }

    /// Makes the next step of a pass. Each takes a bounded time.
    #[inline(never)]
    pub(super) fn step(&self, pass: &mut Pass) {
        let (pages, owners, all, before) = (self.pages(), self.classes.owners(), pass.age == 0, pass.released);
        let (sweep, tour, zones) =
            (Sweep::new(pass.age, 0), Tour::over(State::Released, CHUNK), ZoneKind::COUNT * pages.arena_count());
        pass.stage = match pass.stage {
            Stage::CloseBins { cache: Some(cache), is_any_due } => {
                self.large.drain_cache(&cache.large, all);
                pass.has_open_cache |= cache.large.is_open();
                let is_due = self.classes.close_bins(&cache.bins, pages.upkeep().now(), all);
                Stage::CloseBins { cache: cache.older(), is_any_due: is_any_due || is_due }
            }
            Stage::CloseBins { cache: None, is_any_due } => {
                self.large.drain_stacks(all);
                let fenced = is_any_due.then(|| self.classes.fence_closed_bins()).flatten();
                fenced.map_or(Stage::Owner(0), |fenced| Stage::EmptyBins { cache: self.caches.newest(), fenced })
            }
            Stage::EmptyBins { cache: Some(cache), fenced } => {
                self.classes.empty_closed_bins(self.store, &cache.bins, fenced, all);
                Stage::EmptyBins { cache: cache.older(), fenced }
            }
            Stage::EmptyBins { cache: None, .. } => Stage::Owner(0),
            Stage::Owner(owner) if owner == owners.count() => Stage::IdlePages { zone: 0, sweep },
            Stage::Owner(owner) => {
                owners.empty_inbox(self.store, owner);
                Stage::Slabs { owner, left: owners.touched_slabs(owner) }
            }
            Stage::Slabs { owner, left: 0 } => Stage::Owner(owner + 1),
            Stage::Slabs { owner, left } => {
                pass.released += owners.release_holes(self.store, owner, left, pass.age, all);
                Stage::Slabs { owner, left: left.saturating_sub(SLABS_PER_STEP) }
            }
            Stage::IdlePages { zone, .. } if zone == zones => Stage::HugePages { arena: 0 },
            Stage::IdlePages { zone, sweep: old } if old.is_done() => Stage::IdlePages { zone: zone + 1, sweep },
            Stage::IdlePages { zone, mut sweep } => {
                pass.released += pages.sweep_once(ZoneId::from_index(zone), &mut sweep);
                Stage::IdlePages { zone, sweep }
            }
            Stage::HugePages { arena } if arena == pages.arena_count() => Stage::Addresses { zone: 0, tour },
            Stage::HugePages { arena } if pages.split_next(arena) => Stage::HugePages { arena },
            Stage::HugePages { arena } => {
                pages.take_back_unwritten(arena);
                Stage::HugePages { arena: arena + 1 }
            }
            Stage::Addresses { zone, tour: mut current } => match pass.unmap_from.filter(|_| zone < zones) {
                Some(len) if pages.tidy_once(ZoneId::from_index(zone), &mut current, len) => {
                    Stage::Addresses { zone, tour: current }
                }
                Some(_) => Stage::Addresses { zone: zone + 1, tour },
                None => Stage::SpillFiles(sweep),
            },
            Stage::SpillFiles(mut sweep) => {
                if self.store.files().release_spilled(&mut sweep) {
                    Stage::SpillFiles(sweep)
                } else {
                    Stage::Done
                }
            }
            Stage::Done => Stage::Done,
        };
        if pass.released > before {
            pages.admission().lower_ceiling(pass.released - before);
            self.store.limit().report_size();
        }
    }

    /// Makes the rest of a pass, and returns the bytes that it has released.
    pub(super) fn finish_pass(&self, mut pass: Pass) -> usize {
        while !pass.is_done() {
            self.step(&mut pass);
        }
        pass.released
    }

    /// Gives back everything that is free, and unmaps runs of `unmap_from` addresses. Returns the bytes.
    pub(super) fn trim(&self, unmap_from: usize) -> usize {
        self.wait_for_other_threads();
        self.finish_pass(self.new_pass(0, Some(unmap_from)))
    }

    /// Waits a bounded time until no other thread is releasing pages, or bringing them in ahead.
    pub(super) fn wait_for_other_threads(&self) {
        let is_busy = |_: &()| !self.pages().is_frozen_here() && self.pages().is_busy();
        core::iter::repeat_n((), WAITS_FOR_RELEASES).take_while(is_busy).for_each(|()| thread::nap(WAIT));
    }
}
