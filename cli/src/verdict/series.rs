//! Frames as series of points.

use super::trend::Point;
use crate::recording::{Frame, Gauge};

pub fn of(frames: &[Frame], value: impl Fn(&Frame) -> u64) -> Vec<Point> {
    frames.iter().map(|frame| (frame.seconds(), value(frame) as f64)).collect()
}

/// The tree's floor of one gauge.
pub fn total(frames: &[Frame], gauge: Gauge) -> Vec<Point> {
    of(frames, |frame| frame.low.get(gauge))
}

pub fn seconds(frames: &[Frame]) -> f64 {
    frames.first().zip(frames.last()).map_or(0.0, |(first, last)| last.seconds() - first.seconds())
}

/// How many frames there are up to a share of the time.
pub fn count_until(frames: &[Frame], share: f64) -> usize {
    let end = frames.first().map_or(0.0, Frame::seconds) + share * seconds(frames);
    frames.partition_point(|frame| frame.seconds() <= end)
}

/// The frames at even steps of time, since samples come more often near a limit and less often on a busy machine.
pub fn evenly(frames: &[Frame]) -> impl Iterator<Item = &Frame> {
    (0..=200).filter_map(|step| frames.get(count_until(frames, f64::from(step) / 200.0).checked_sub(1)?))
}

/// The series up to where `value` was last at its highest near the end. A program frees its memory as it ends, and loses its
/// threads and descriptors, in any order.
pub fn before_teardown(frames: &[Frame], value: impl Fn(&Frame) -> u64) -> &[Frame] {
    let last = (count_until(frames, 0.88).saturating_sub(1)..frames.len()).max_by_key(|&index| value(&frames[index]));
    last.map_or(frames, |last| &frames[..=last])
}
