//! The part of a run that is judged: after it has loaded its libraries, and before it winds down.

use super::trend::{LEAST_SECONDS, Point};
use crate::recording::{Frame, Gauge};

const MAX_LOADING_MS: u64 = 120_000;
/// Loads that follow each other within this time are one bout of loading.
const LOADING_PAUSE_MS: u64 = 2000;
/// More resident pages of files than this are data, not code.
const MOST_CODE_BYTES: u64 = 64 << 20;
/// A limit is used up when less than one part in this many is free.
const FULL_SHARE: u64 = 16;
const MAX_STALL_SECONDS: f64 = 120.0;
const LARGE_LOAD_KIB: u32 = 4 << 10;
/// A rest at the end counts as winding down if it is this long, and if the program worked for this share of the run.
const LEAST_REST_MS: u64 = 1000;
const LEAST_WORKING_SHARE: f64 = 0.55;

pub fn series(frames: &[Frame], value: impl Fn(&Frame) -> u64) -> Vec<Point> {
    frames.iter().map(|frame| (frame.seconds(), value(frame) as f64)).collect()
}

pub fn seconds(frames: &[Frame]) -> f64 {
    frames.first().zip(frames.last()).map_or(0.0, |(first, last)| last.seconds() - first.seconds())
}

/// The frames at even steps of time, since samples come more often near a limit and less often on a busy machine.
pub fn evenly(frames: &[Frame]) -> impl Iterator<Item = &Frame> {
    (0..=200).filter_map(|step| frames.get(count_until(frames, f64::from(step) / 200.0).checked_sub(1)?))
}

/// The frames up to a share of the time.
fn count_until(frames: &[Frame], share: f64) -> usize {
    let end = frames.first().map_or(0.0, Frame::seconds) + share * seconds(frames);
    frames.partition_point(|frame| frame.seconds() <= end)
}

/// The frames in which a process had more library code than any before. A small load on its own is passed over.
fn loads(frames: &[Frame]) -> Vec<usize> {
    let (mut most, mut last_ms) = (0, 0);
    let is_load = |&index: &usize| {
        let Frame { ms, code_kib, .. } = frames[index];
        let added = code_kib.saturating_sub(most);
        let counts = added >= LARGE_LOAD_KIB || (added > 0 && ms <= last_ms + LOADING_PAUSE_MS);
        (most, last_ms) = (most + added, if counts { ms } else { last_ms });
        counts
    };
    (0..frames.partition_point(|frame| frame.ms <= MAX_LOADING_MS)).filter(is_load).collect()
}

/// For a run that was cut short, and may have spent most of its time loading. An interpreter that is starting loads
/// nothing, but keeps touching new pages of its code.
pub fn after_last_load(frames: &[Frame]) -> &[Frame] {
    let (enough, files) = (frames.len().saturating_sub(3), |frame: &Frame| frame.low.get(Gauge::FileCache));
    let most = frames.iter().map(files).max().filter(|&most| most < MOST_CODE_BYTES).unwrap_or(0);
    let started = frames.iter().position(|frame| files(frame) >= most / 20 * 19);
    &frames[loads(frames).into_iter().chain(started).filter(|&load| load < enough).max().unwrap_or(0)..]
}

/// A job that has used up its limit stalls there, while the kernel drops its code and reads it again.
pub fn before_stall(frames: &[Frame]) -> &[Frame] {
    let is_full =
        |frame: &&Frame| frame.limits.first().is_some_and(|limit| limit.free_bytes < limit.bytes / FULL_SHARE);
    let first = frames.len() - frames.iter().rev().take_while(is_full).count();
    let is_stall = seconds(&frames[first..]) <= MAX_STALL_SECONDS.max(0.5 * seconds(frames));
    frames.get(..=first).filter(|_| is_stall).unwrap_or(frames)
}

/// Importing a framework grows the heap as evenly as any leak, and loads a library every so often.
pub fn after_loading(frames: &[Frame]) -> &[Frame] {
    let loads = loads(frames);
    // A late bout is the program's own business, such as plotting its results, unless loading never paused.
    let has_load = |fifth: u8| {
        let [from, to] = [fifth, fifth + 1].map(|edge| count_until(frames, f64::from(edge) / 5.0));
        loads.iter().any(|load| (from..to).contains(load))
    };
    let end = if (1..5).all(has_load) { frames.len() } else { count_until(frames, 0.7) };
    let mut bouts =
        loads.chunk_by(|&a, &b| frames[b].ms - frames[a].ms <= LOADING_PAUSE_MS.min((200.0 * seconds(frames)) as u64));
    &frames[bouts.rfind(|bout| bout[0] < end).map_or(0, |bout| bout[bout.len() - 1])..]
}

/// How many cores the job kept busy.
fn load(from: &Frame, to: &Frame) -> f64 {
    to.work_ms.saturating_sub(from.work_ms) as f64 / (to.ms - from.ms) as f64
}

/// Memory stays flat while a program sleeps, which says nothing of what its work does.
fn before_rest(frames: &[Frame]) -> &[Frame] {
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

/// A program frees its memory as it ends, and loses its threads and descriptors, in any order. These are the frames up to
/// where one such `value` was last at its highest.
pub fn before_teardown(frames: &[Frame], value: impl Fn(&Frame) -> u64) -> &[Frame] {
    let last = (count_until(frames, 0.88).saturating_sub(1)..frames.len()).max_by_key(|&index| value(&frames[index]));
    last.map_or(frames, |last| &frames[..=last])
}

/// The run up to where it freed for good what it had gathered from early on, as when `main` returns.
pub fn before_release(frames: &[Frame]) -> Option<&[Frame]> {
    let kept = |frame: &Frame| frame.low.held().saturating_sub(frame.low.get(Gauge::Stranded)) as f64;
    let (first, most) = (kept(frames.first()?), frames.iter().map(kept).fold(0.0, f64::max));
    let share = |frame: &Frame| (kept(frame) - first) / (most - first);
    let head = &frames[..=frames.iter().rposition(|frame| share(frame) >= 0.98)?];
    let is_long = seconds(head) >= LEAST_SECONDS.max(0.5 * seconds(frames));
    (is_long && share(frames.last()?) < 0.5 && share(&head[count_until(head, 0.35) - 1]) > 0.1).then_some(head)
}

/// The frames up to where a busy job went to sleep until its exit.
pub fn before_idle_end(frames: &[Frame]) -> &[Frame] {
    let Some(exit) = frames.get(count_until(frames, 0.9).wrapping_sub(1)) else { return frames };
    let is_idle_after = |frame: &Frame| {
        let earlier = load(&frames[0], frame);
        exit.ms >= frame.ms + LEAST_REST_MS && earlier > 0.25 && load(frame, exit) < 0.1 * earlier
    };
    frames.iter().position(is_idle_after).map_or(frames, |end| &frames[..=end])
}

/// `None` if too little is left to judge.
pub fn working(frames: &[Frame]) -> Option<&[Frame]> {
    let is_enough = |frames: &&[Frame]| seconds(frames) >= LEAST_SECONDS && frames.len() >= 8;
    let loaded = Some(after_loading(frames)).filter(is_enough)?;
    let busy = Some(before_rest(loaded)).filter(is_enough).unwrap_or(loaded);
    Some(before_teardown(busy, |frame| frame.low.held()))
}
