//! Adding up the heap's accounts.

use super::Heap;
use crate::metrics::{ClassStats, Stats, Usage};
use crate::space::classes::{self, ROWS};

impl Heap {
    /// Takes a snapshot, which also counts towards the peaks.
    pub(super) fn stats(&self) -> Stats {
        let mut current = Usage::ZERO;
        let mut in_bins = [0; ROWS];
        let caches = self.caches.lock();
        caches.count_blocks(&mut in_bins);
        current.metadata = caches.footprint();
        drop(caches);

        let mut rows = [ClassStats::default(); ROWS - 1];
        for (class, row) in classes::all().iter().zip(&mut rows) {
            let central = self.classes[class.index].central.lock();
            *row = central.stats(class, in_bins[class.index]);
            current.metadata += central.footprint();
            current.live += row.live;
            current.cached += row.cached;
            current.stranded += row.stranded;
        }

        let pages = self.pages.lock();
        current.live += pages.large();
        current.idle = pages.idle();
        current.metadata += pages.metadata();
        let between_samples = Usage { idle: pages.peak_idle, ..Usage::ZERO };
        drop(pages);
        current.committed = current.live + current.cached + current.stranded + current.idle + current.metadata;

        let mut peak = self.peak.lock();
        *peak = peak.max(current).max(between_samples);
        Stats::new(current, *peak, &rows)
    }
}
