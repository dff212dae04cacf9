//! Dividing one process's memory into terms, from the kernel's view and its heaps' and pools' own.

use super::sharing::Charge;
use crate::kernel::tree::Member;
use crate::recording::{Gauge, Gauges};
use millpond::__private::watch::{Counters, Origin};
use std::collections::VecDeque;

/// The two views are taken at different moments, so their difference is the median of this many samples.
const SMOOTHING: usize = 7;
/// The last is a part of the others.
const HEAP_TERMS: [Gauge; 6] =
    [Gauge::Live, Gauge::Cached, Gauge::Stranded, Gauge::Idle, Gauge::Metadata, Gauge::Spilled];

#[derive(Default)]
pub struct ProcessTerms {
    /// `None` until its command line has been read.
    pub program: Option<u32>,
    /// For each board and term: how much of what a forked child inherited is left. Its parent accounts for that.
    inherited: Vec<(u64, [usize; 6])>,
    /// What its heaps have in spill files, inherited or not, and its other files' resident bytes from before that.
    pub spilled: u64,
    other_files: u64,
    outside: VecDeque<u64>,
    /// Which count of the heaps' unwritten pages was the last, and what was outside the heaps then.
    counted: (usize, u64),
}

fn heap_terms(usage: millpond::Usage) -> [usize; 6] {
    [usage.live, usage.cached, usage.stranded, usage.idle, usage.metadata, usage.spilled]
}

impl ProcessTerms {
    /// How many samples it has had, up to a few.
    pub fn age(&self) -> usize {
        self.outside.len()
    }

    /// Whether it has had as many samples as are smoothed.
    pub fn is_settled(&self) -> bool {
        self.age() == SMOOTHING
    }

    /// The anonymous bytes outside the heap at the last sample, with no smoothing.
    pub fn last_outside(&self) -> u64 {
        self.outside.back().copied().unwrap_or(0)
    }

    /// The gauges now, and at their recent lowest. `readings` come with the numbers of their boards.
    pub fn gauges(&mut self, member: &Member, charge: Charge, readings: &[(u64, &Counters)]) -> [Gauges; 2] {
        let (mut now, mut low_water_gap, mut count) = (Gauges::default(), 0, 0usize);
        let earlier = std::mem::take(&mut self.inherited);
        for &(board, reading) in readings {
            if !matches!(reading.origin, Origin::Heap | Origin::HostPool) {
                continue;
            }
            let known = earlier.iter().find(|(known, _)| *known == board);
            let mut inherited = known.map_or(heap_terms(reading.inherited), |(_, inherited)| *inherited);
            let current = heap_terms(reading.stats.memory.current);
            for ((term, current), inherited) in HEAP_TERMS.into_iter().zip(current).zip(&mut inherited) {
                *inherited = current.min(*inherited);
                now.add(term, (current - *inherited) as u64);
            }
            self.inherited.push((board, inherited));
            now.add(Gauge::Unwritten, reading.unwritten as u64);
            low_water_gap += reading.low_water_gap as u64;
            count = count.wrapping_add(reading.unwritten).wrapping_add(reading.unwritten_counts);
        }
        // The heap counts a page in swap as one that is not there.
        now.set(Gauge::Unwritten, now.get(Gauge::Unwritten).saturating_sub(member.swapped));
        let committed: u64 = HEAP_TERMS[..5].iter().map(|&term| now.get(term)).sum();
        let committed = committed.saturating_sub(now.get(Gauge::Spilled));
        let rest = charge.anonymous.saturating_sub(committed.saturating_sub(now.get(Gauge::Unwritten)));
        // Counts can be seconds apart. Until the next, growth is taken for the filling of those pages.
        if count != self.counted.0 {
            self.counted = (count, rest);
        }
        let filled = rest.saturating_sub(self.counted.1).min(now.get(Gauge::Unwritten));
        now.set(Gauge::Unwritten, now.get(Gauge::Unwritten) - filled);
        let rest = rest - filled;
        let copied = charge.copied.min(rest);
        if self.outside.len() == SMOOTHING {
            self.outside.pop_front();
        }
        self.outside.push_back(rest - copied);
        let mut recent = Vec::from(self.outside.clone());
        recent.sort_unstable();

        now.set(Gauge::Resident, charge.anonymous + charge.files + charge.shared);
        now.set(Gauge::CopyOnWrite, copied);
        now.set(Gauge::OutsideHeap, recent[recent.len() / 2]);
        now.set(Gauge::SharedMemory, charge.shared);
        // The kernel does not count the spill files' pages apart.
        self.spilled = readings.iter().map(|(_, reading)| reading.stats.memory.current.spilled as u64).sum();
        self.other_files = charge.files.min(self.other_files).max(charge.files.saturating_sub(self.spilled));
        now.set(Gauge::FileCache, self.other_files);
        now.set(Gauge::Threads, member.threads);
        now.set(Gauge::Descriptors, member.descriptors);
        let mut low = now;
        low.set(Gauge::Live, now.get(Gauge::Live).saturating_sub(low_water_gap));
        [now, low]
    }
}
