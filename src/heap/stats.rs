//! Adding up the heap's accounts.

use super::caches::Caches;
use super::large::SharedLarge;
use super::map::BYTES_PER_GRANULE;
use super::small::Classes;
use super::store::Store;
use crate::metrics::{Stats, Usage};
use crate::os::Span;
use crate::space::GRANULE;
use crate::space::classes::{self, Class};
use crate::sync::{Lock, const_fn};

/// An allocating thread counts the blocks in no more caches than this. With more, the last count stands.
const FEW_CACHES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    Exact,
    /// With no look at each thread's cache or slabs, if there are many.
    Bounded,
}

/// The highest terms so far, and the bytes that were in bins when those were last counted.
pub(super) struct Peaks(pub(super) Lock<(Usage, usize)>);

impl Peaks {
    const_fn! {
        pub(super) fn new() -> Self {
            Self(Lock::new((Usage::ZERO, 0)))
        }
    }
}

/// All that holds memory.
#[derive(Clone, Copy)]
pub(super) struct Accounts<'a> {
    pub(super) store: &'a Store,
    pub(super) classes: &'a Classes,
    pub(super) large: &'a SharedLarge,
    pub(super) caches: &'a Caches,
    pub(super) peaks: &'a Peaks,
}

impl Accounts<'_> {
    fn counts_caches(&self, effort: Effort) -> bool {
        effort == Effort::Exact || self.caches.count() <= FEW_CACHES
    }

    fn in_bins(&self, class: &Class) -> usize {
        self.caches.iter().map(|cache| cache.bins.bin(class).len() * class.size).sum()
    }

    /// Returns the terms now and at their peaks, which it raises.
    #[inline(never)]
    pub(super) fn usage(&self, effort: Effort) -> [Usage; 2] {
        let counts_caches = self.counts_caches(effort);
        let in_bins = counts_caches.then(|| classes::all().iter().map(|class| self.in_bins(class)).sum());
        let ((small, records), pages) = (self.classes.owners().totals(), self.store.pages().totals());
        let abandoned =
            classes::all().iter().map(|class| self.classes.abandoned(class) * class.size).sum::<usize>().min(small.out);
        let metadata = self.caches.footprint() + records + pages.metadata;
        let mut current = Usage { metadata, stranded: small.stranded + abandoned, idle: pages.idle, ..Usage::ZERO };
        let (mut large, spill) = (pages.large, self.store.files().spill);
        if spill.has_files() {
            spill.with_space(|space| {
                large += space.large();
                (current.spilled, current.idle) = (space.held(), current.idle + space.idle());
                current.metadata += space.footprint() + space.held() / GRANULE * BYTES_PER_GRANULE;
            });
        }
        let in_caches = self
            .caches
            .iter()
            .take(if counts_caches { usize::MAX } else { 0 })
            .flat_map(|cache| cache.large.blocks().map(Span::len));
        let cached_large = (in_caches.sum::<usize>() + self.large.stacks.lock().bytes()).min(large);

        let mut peaks = self.peaks.0.lock();
        peaks.1 = in_bins.unwrap_or(peaks.1);
        let cached = peaks.1.min(small.out - abandoned) + cached_large;
        (current.live, current.cached) = (small.out - abandoned + large - cached, cached + small.spare);
        current.committed = current.live + current.cached + current.stranded + current.idle + current.metadata;
        current.spilled = current.spilled.min(current.committed);
        peaks.0 = peaks.0.max(current).max(Usage { idle: pages.peak_idle, ..Usage::ZERO });
        [current, peaks.0]
    }

    /// Takes a snapshot in place, which also counts towards the peaks. Without the time for them, its rows stay as they are.
    pub(super) fn fill_stats(&self, effort: Effort, stats: &mut Stats) {
        if self.counts_caches(effort) {
            let rows = stats.rows_mut(classes::all().len());
            self.classes.owners().fill_rows(rows);
            for (row, class) in rows.iter_mut().zip(classes::all()) {
                let abandoned = (self.classes.abandoned(class) * class.size).min(row.live);
                let cached = self.in_bins(class).min(row.live - abandoned);
                (row.live, row.cached, row.stranded) =
                    (row.live - abandoned - cached, row.cached + cached, row.stranded + abandoned);
            }
        }
        [stats.current, stats.peak] = self.usage(effort);
    }

    /// How many bytes below their present value the live ones have been since the last call.
    pub(super) fn take_low_water_gap(&self) -> usize {
        let spill = self.store.files().spill;
        let spilled = if spill.has_files() { spill.with_space(|space| space.take_low_water_gap()) } else { 0 };
        self.classes.owners().take_low_water_gap() + self.store.pages().take_low_water_gap() + spilled
    }

    /// The committed bytes that are not resident. Without this, filling a block that was allocated long ago would look like
    /// growth outside the heap.
    #[inline(never)]
    pub(super) fn count_unwritten(&self) -> usize {
        let accounted = || {
            let [current, _] = self.usage(Effort::Bounded);
            (current.committed - current.metadata).saturating_sub(current.spilled)
        };
        let (before, resident) = (accounted(), self.store.pages().count_resident());
        before.min(accounted()).saturating_sub(resident)
    }
}
