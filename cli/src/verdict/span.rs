//! The part of a run that is judged: after it has loaded its libraries, and before it winds down.

use super::trend::{LEAST_SECONDS, Point};
use crate::recording::Frame;

const MAX_LOADING_MS: u64 = 120_000;
/// A rest at the end counts as winding down if it is this long, and if the program worked for this share of the run.
const LEAST_REST_MS: u64 = 1000;
const LEAST_WORKING_SHARE: f64 = 0.55;

pub fn series(frames: &[Frame], value: impl Fn(&Frame) -> u64) -> Vec<Point> {
    frames.iter().map(|frame| (frame.seconds(), value(frame) as f64)).collect()
}

fn seconds(frames: &[Frame]) -> f64 {
    frames.first().zip(frames.last()).map_or(0.0, |(first, last)| last.seconds() - first.seconds())
}

/// The frames up to a share of the time.
fn count_until(frames: &[Frame], share: f64) -> usize {
    let end = frames.first().map_or(0.0, Frame::seconds) + share * seconds(frames);
    frames.partition_point(|frame| frame.seconds() <= end)
}

/// Importing a framework grows the heap as evenly as any leak, and loads a library every so often.
fn after_loading(frames: &[Frame]) -> &[Frame] {
    let mut most = 0;
    let is_load = |&index: &usize| {
        let before = most;
        most = frames[index].code_kib.max(before);
        most > before
    };
    let loads: Vec<_> = (0..frames.partition_point(|frame| frame.ms <= MAX_LOADING_MS)).filter(is_load).collect();
    // A late load is the program's own business, such as plotting its results, unless loading never paused.
    let has_load = |fifth: u8| {
        let [from, to] = [fifth, fifth + 1].map(|edge| count_until(frames, f64::from(edge) / 5.0));
        loads.iter().any(|load| (from..to).contains(load))
    };
    let end = if (1..5).all(has_load) { frames.len() } else { count_until(frames, 0.7) };
    &frames[loads.into_iter().rfind(|&load| load < end).unwrap_or(0)..]
}

/// Memory stays flat while a program sleeps, which says nothing of what its work does.
fn before_rest(frames: &[Frame]) -> &[Frame] {
    let load = |from: &Frame, to: &Frame| to.work_ms.saturating_sub(from.work_ms) as f64 / (to.ms - from.ms) as f64;
    // Exit itself takes some work.
    let exit = count_until(frames, 1.0 - (1.5 / seconds(frames)).clamp(0.02, 0.15)) - 1;
    let is_resting = |&start: &usize| {
        let ends = frames[exit.max(start)..].iter().filter(|end| end.ms - frames[start].ms >= LEAST_REST_MS);
        let earlier = load(&frames[0], &frames[start]);
        earlier > 0.25 && ends.take(1).any(|end| load(&frames[start], end) < 0.04 * earlier)
    };
    let earliest = count_until(frames, LEAST_WORKING_SHARE) - 1;
    (earliest..frames.len())
        .find(is_resting)
        .filter(|&start| start > earliest)
        .map_or(frames, |start| &frames[..=start])
}

/// A program frees its memory as it ends.
fn before_teardown(frames: &[Frame]) -> &[Frame] {
    let last = (count_until(frames, 0.88) - 1..frames.len()).max_by_key(|&index| frames[index].low.held());
    last.map_or(frames, |last| &frames[..=last])
}

/// `None` if too little is left to judge.
pub fn working(frames: &[Frame]) -> Option<&[Frame]> {
    let is_enough = |frames: &&[Frame]| seconds(frames) >= LEAST_SECONDS && frames.len() >= 8;
    let loaded = Some(after_loading(frames)).filter(is_enough)?;
    let busy = Some(before_rest(loaded)).filter(is_enough).unwrap_or(loaded);
    Some(before_teardown(busy))
}
