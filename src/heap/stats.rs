//! Adding up the heap's accounts.

use super::Heap;
use super::map::BYTES_PER_GRANULE;
use crate::metrics::{ClassStats, Stats, Usage};
use crate::space::{GRANULE, classes};

/// An allocating thread counts the blocks in no more caches than this. With more, the last count stands.
const FEW_CACHES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    Exact,
    /// In a time that does not depend on the number of threads.
    Bounded,
}

impl Heap {
    /// Returns the terms now and at their peaks, which it raises. `each_class` gets every class's row with its position.
    #[inline(never)]
    pub(super) fn usage(&self, effort: Effort, each_class: &mut dyn FnMut(usize, ClassStats)) -> [Usage; 2] {
        let counts_caches = effort == Effort::Exact || self.caches.count() <= FEW_CACHES;
        let mut current = Usage { metadata: self.caches.footprint(), ..Usage::ZERO };
        for (position, class) in classes::all().iter().enumerate() {
            let in_bins = counts_caches.then(|| self.caches.iter().map(|cache| cache.bins.bin(class).len()).sum());
            let mut central = self.classes[class.index].central.lock();
            let row = central.stats(class, in_bins);
            current.metadata += central.footprint();
            drop(central);
            current.live += row.live;
            current.cached += row.cached;
            current.stranded += row.stranded;
            each_class(position, row);
        }

        let (mut large, mut peak_idle) = (0, 0);
        for index in 0..self.arenas.count() {
            self.with_arena(index, |arena| {
                large += arena.large();
                current.idle += arena.idle();
                peak_idle = peak_idle.max(arena.peak_idle);
                // The page map is counted for the dense zone only. Sparse blocks touch little of it.
                let [dense, sparse] = arena.zones();
                let described = (dense.used + dense.extents.bytes(crate::space::State::Idle)) / GRANULE;
                current.metadata +=
                    dense.extents.footprint() + sparse.extents.footprint() + described * BYTES_PER_GRANULE;
            });
        }
        if self.spill.has_files() {
            self.spill.with_space(|space| {
                large += space.large();
                (current.spilled, current.idle) = (space.held(), current.idle + space.idle());
                current.metadata += space.footprint() + space.held() / GRANULE * BYTES_PER_GRANULE;
            });
        }
        let in_caches =
            self.caches.iter().take(if counts_caches { usize::MAX } else { 0 }).map(|cache| cache.cached_large_bytes());
        let cached_large = (in_caches.sum::<usize>() + self.large_stacks.lock().bytes()).min(large);
        current.live += large - cached_large;
        current.cached += cached_large;
        current.committed = current.live + current.cached + current.stranded + current.idle + current.metadata;
        current.spilled = current.spilled.min(current.committed);

        let mut peak = self.peak.lock();
        *peak = peak.max(current).max(Usage { idle: peak_idle, ..Usage::ZERO });
        [current, *peak]
    }

    /// Takes a snapshot in place, which also counts towards the peaks.
    pub(super) fn fill_stats(&self, effort: Effort, stats: &mut Stats) {
        let rows = stats.rows_mut(classes::all().len());
        [stats.current, stats.peak] = self.usage(effort, &mut |position, row| rows[position] = row);
    }

    pub(super) fn stats(&self) -> Stats {
        let mut stats = Stats::EMPTY;
        self.fill_stats(Effort::Exact, &mut stats);
        stats
    }
}
