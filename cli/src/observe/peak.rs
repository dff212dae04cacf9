//! The job's highest size, and the sites that were live then.
//!
//! The two are not seen at one moment. A block is live before it is filled, and the heap keeps its pages for a while
//! after it is freed. So a peak is explained by the fullest set of sites of the moments before it.

use crate::recording::{Gauge, Gauges, Peak, Record, Recorder};
use std::collections::VecDeque;

/// How long a set of sites can explain a peak.
const RECENT_MS: u64 = 1500;
/// While memory keeps growing, a peak is written when it is this share above the last.
const WRITE_STEP: f64 = 0.03;
/// A job that is ending gives up its memory within this time, and a short one with no longer pause than the second.
const EXIT_MS: [u64; 2] = [10_000, 700];

/// Sites with their KiB, and the time and the sum of their bytes as a [`Peak`] has them.
type Snapshot = Peak;

#[derive(Clone, Copy)]
struct Size {
    ms: u64,
    resident: u64,
    /// What the program itself holds. It falls as soon as an exit begins, while the heap still has the pages.
    kept: u64,
}

#[derive(Default)]
pub struct Peaks {
    highest: Peak,
    is_unwritten: bool,
    written_bytes: u64,
    most_spilled: u64,
    recent: Snapshot,
    fullest: Snapshot,
    /// The last samples.
    sizes: VecDeque<Size>,
}

impl Peaks {
    /// Whether sites that hold this much would be kept.
    pub fn wants(&self, ms: u64, bytes: u64) -> bool {
        bytes >= self.recent.bytes || ms > self.recent.ms + RECENT_MS
    }

    pub fn offer_sites(&mut self, snapshot: Snapshot) {
        if snapshot.bytes > self.fullest.bytes {
            self.fullest = snapshot.clone();
        }
        self.recent = snapshot;
    }

    /// `peak` is the highest resident size since the last sample.
    pub fn offer_size(&mut self, ms: u64, peak: u64, now: &Gauges, recorder: &mut Recorder) {
        self.sizes.retain(|size| size.ms + EXIT_MS[0] > ms);
        let resident = now.get(Gauge::Resident);
        let kept = now.get(Gauge::Live);
        self.sizes.push_back(Size { ms, resident, kept });
        // A size that creeps up long after the blocks behind it were freed is still theirs.
        let is_new = peak > self.highest.bytes + self.highest.bytes / 100;
        // A job that spills has its peak where it has spilled most.
        let has_spilled_more = now.get(Gauge::Spilled) > self.most_spilled + self.most_spilled / 100;
        if has_spilled_more {
            self.most_spilled = now.get(Gauge::Spilled);
        }
        if is_new || has_spilled_more {
            let bytes = peak.max(self.highest.bytes);
            (self.highest, self.is_unwritten) = (Peak { ms, bytes, sites: self.recent.sites.clone() }, true);
        }
        let has_stopped = ms > self.highest.ms + RECENT_MS;
        if self.highest.bytes as f64 > (1.0 + WRITE_STEP) * self.written_bytes as f64 || has_stopped {
            self.write(recorder);
        }
    }

    pub fn write(&mut self, recorder: &mut Recorder) {
        if std::mem::take(&mut self.is_unwritten) {
            self.written_bytes = self.highest.bytes;
            recorder.push(Record::Peak(self.highest.clone()));
        }
    }

    /// `high_water` is the kernel's peak of one process, which a sample may have missed. A job that was killed may
    /// have been filling a block that it allocated after the last sample.
    pub fn finish(&mut self, high_water: u64, was_killed: bool, recorder: &mut Recorder) {
        let is_missed = high_water as f64 > (1.0 + WRITE_STEP) * self.highest.bytes as f64;
        let last_ms = self.sizes.back().map_or(0, |size| size.ms);
        let ends_high = self.sizes.back().is_some_and(|size| size.resident >= self.highest.bytes / 10 * 9);
        let sites = if was_killed && (ends_high || is_missed) { &self.recent } else { &self.fullest };
        if is_missed || (was_killed && ends_high) {
            let ms = if was_killed { last_ms.max(sites.ms) } else { sites.ms };
            self.highest = Peak { ms, bytes: high_water.max(self.highest.bytes), sites: sites.sites.clone() };
            self.is_unwritten = true;
        }
        self.write(recorder);
    }

    /// The size before the fall with which the job ended, if it ended with one.
    pub fn final_bytes(&self) -> Option<u64> {
        let mut top = *self.sizes.back()?;
        let (mut highest, pause) = (top.resident, (top.ms / 32).clamp(EXIT_MS[1], EXIT_MS[0] / 2));
        for &size in self.sizes.iter().rev() {
            if size.ms + pause < top.ms || size.resident < highest / 10 * 9 {
                break;
            } else if size.kept > top.kept + top.kept / 20 || size.resident > highest + highest / 20 {
                (top, highest) = (size, highest.max(size.resident));
            }
        }
        Some(highest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_final_size_is_from_before_the_exit() {
        let last = |sizes: &[(u64, u64)]| {
            let sizes = (0..).step_by(300).zip(sizes).map(|(ms, &(resident, kept))| Size { ms, resident, kept });
            Peaks { sizes: sizes.collect(), ..Peaks::default() }.final_bytes()
        };
        let exit = [(1400, 1400), (1563, 1563), (1563, 900), (1100, 700), (1100, 500), (1100, 400), (327, 300)];
        assert_eq!(last(&exit), Some(1563));
        assert_eq!(last(&[(2000, 2000), (500, 500), (500, 500), (500, 500), (500, 500)]), Some(500));
        assert_eq!([last(&[(900, 900), (100, 100), (200, 200)]), last(&[])], [Some(200), None]);
    }
}
