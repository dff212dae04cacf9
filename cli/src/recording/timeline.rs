//! A run of any length in a bounded number of frames. Each time the run doubles, neighbours are merged.

use super::format::{Frame, Row};

const FIRST_WIDTH_MS: u64 = 100;
const MAX_FRAMES: u64 = 512;
pub const MAX_PROCESSES: usize = 80;
pub const MAX_SITES: usize = 128;

/// The width of a frame in a run of this length.
pub(super) fn width(ms: u64) -> u64 {
    FIRST_WIDTH_MS * (ms / (FIRST_WIDTH_MS * MAX_FRAMES) + 1).next_power_of_two()
}

impl Frame {
    /// Whether `later` falls in this frame, once the run has reached `now_ms`.
    pub fn has_room_for(&self, later: &Self, now_ms: u64) -> bool {
        self.ms / width(now_ms) == later.ms / width(now_ms)
    }

    pub fn absorb(&mut self, mut later: Self) {
        let share = f64::from(later.samples) / (f64::from(self.samples) + f64::from(later.samples)).max(1.0);
        let mean = |old, new| (f64::from(old) * (1.0 - share) + f64::from(new) * share).round() as u32;
        later.mean = self.mean.combine(later.mean, mean);
        later.low = self.low.combine(later.low, u32::min);
        later.samples = later.samples.saturating_add(self.samples);
        later.peak_kib = later.peak_kib.max(self.peak_kib);
        for Row(process, _, low) in &mut later.processes {
            *low = self.row(*process).map_or(*low, |Row(_, _, earlier)| low.combine(*earlier, u32::min));
        }
        later.sites.retain_mut(|(site, kib)| {
            *kib = self.site_kib(*site).min(*kib);
            *kib > 0
        });
        *self = later;
    }

    pub fn row(&self, process: i32) -> Option<&Row> {
        self.processes.get(self.processes.binary_search_by_key(&process, |row| row.0).ok()?)
    }

    pub fn site_kib(&self, site: u32) -> u32 {
        self.sites.binary_search_by_key(&site, |row| row.0).map_or(0, |index| self.sites[index].1)
    }

    pub fn seconds(&self) -> f64 {
        self.ms as f64 / 1000.0
    }
}

/// `frame` is no earlier than the last of `frames`.
pub fn append(frames: &mut Vec<Frame>, frame: Frame) {
    let now_ms = frame.ms;
    let has_doubled = frames.last().is_some_and(|last| width(last.ms) != width(now_ms));
    let earlier = if has_doubled { std::mem::take(frames) } else { Vec::new() };
    for frame in earlier.into_iter().chain([frame]) {
        match frames.last_mut() {
            Some(last) if last.has_room_for(&frame, now_ms) => last.absorb(frame),
            _ => frames.push(frame),
        }
    }
}
