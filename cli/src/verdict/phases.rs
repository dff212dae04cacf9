//! Cutting a run into its phases: loading, work, and the end. All that follows takes its frames from here.
//!
//! The recording says when libraries and packages were loaded, how much work was done, how much of the limit was left,
//! and when Python code ended.

use super::series::{before_teardown, count_until, seconds};
use super::trend::LEAST_SECONDS;
use crate::recording::{Frame, Gauge, Limit, Recording};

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

/// A job that spilled past its limit has climbed there if that took this share of its run.
const LEAST_CLIMBING_SHARE: f64 = 0.6;

pub struct Phases<'a> {
    /// The whole run, up to where it stalled at its limit or its interpreter began to exit.
    pub run: &'a [Frame],
    /// From where it had loaded its libraries.
    pub loaded: &'a [Frame],
    /// That, up to where it went to sleep until its exit.
    pub awake: &'a [Frame],
    /// That, without its teardown. `None` if too little is left to judge.
    pub work: Option<&'a [Frame]>,
    /// The work up to where it freed for good what it had gathered, as when `main` returns.
    pub gathering: Option<&'a [Frame]>,
    /// For a job that ran out of memory, or passed its limit by spilling: its way there.
    pub climb: Option<&'a [Frame]>,
    /// Whether it passed its limit only once, and then freed most of its memory and went on.
    pub has_come_back: bool,
}

impl<'a> Phases<'a> {
    pub fn cut(Recording { frames, exiting_ms, .. }: &'a Recording, is_out_of_memory: bool) -> Self {
        // A program that has left Python for most of its run has only embedded it.
        let running = exiting_ms.map(|ms| &frames[..frames.partition_point(|frame| frame.ms < ms)]);
        let frames =
            running.filter(|running| !is_out_of_memory && seconds(running) >= 0.5 * seconds(frames)).unwrap_or(frames);
        let run = if is_out_of_memory { before_stall(frames) } else { frames };
        let loaded = after_loading(run);
        let awake = before_rest(loaded);
        let is_enough = |frames: &&[Frame]| seconds(frames) >= LEAST_SECONDS && frames.len() >= 8;
        let busy =
            Some(awake).filter(|awake| is_enough(awake) && seconds(awake) >= LEAST_WORKING_SHARE * seconds(loaded));
        let work =
            Some(busy.unwrap_or(loaded)).filter(is_enough).map(|busy| before_teardown(busy, |frame| frame.low.held()));
        let visit = only_visit_past_limit(run);
        let climb = if is_out_of_memory { Some(run) } else { visit.or_else(|| climb_past_limit(run)) };
        let gathering = work.and_then(|_| before_release(loaded));
        Self { run, loaded, awake, work, gathering, climb: climb.map(after_last_load), has_come_back: visit.is_some() }
    }
}

/// Without the space that freed blocks leave stranded.
fn kept(frame: &Frame) -> u64 {
    frame.low.held().saturating_sub(frame.low.get(Gauge::Stranded))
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

/// Importing a framework grows the heap as evenly as any leak, and loads a library every so often.
fn after_loading(frames: &[Frame]) -> &[Frame] {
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

/// For a run that was cut short, and may have spent most of its time loading. An interpreter that is starting loads
/// nothing, but keeps touching new pages of its code.
fn after_last_load(frames: &[Frame]) -> &[Frame] {
    let (enough, files) = (frames.len().saturating_sub(3), |frame: &Frame| frame.low.get(Gauge::FileCache));
    let most = frames.iter().map(files).max().filter(|&most| most < MOST_CODE_BYTES).unwrap_or(0);
    let started = frames.iter().position(|frame| files(frame) >= most / 20 * 19);
    &frames[loads(frames).into_iter().chain(started).filter(|&load| load < enough).max().unwrap_or(0)..]
}

/// A job that has used up its limit stalls there, while the kernel drops its code and reads it again.
fn before_stall(frames: &[Frame]) -> &[Frame] {
    let is_full =
        |frame: &&Frame| frame.limits.first().is_some_and(|limit| limit.free_bytes < limit.bytes / FULL_SHARE);
    let first = frames.len() - frames.iter().rev().take_while(is_full).count();
    let is_stall = seconds(&frames[first..]) <= MAX_STALL_SECONDS.max(0.5 * seconds(frames));
    frames.get(..=first).filter(|_| is_stall).unwrap_or(frames)
}

/// How many cores the job kept busy.
fn load(from: &Frame, to: &Frame) -> f64 {
    to.work_ms.saturating_sub(from.work_ms) as f64 / (to.ms - from.ms) as f64
}

/// Memory stays flat while a program sleeps, which says nothing of what its work does. Exit itself takes some work.
fn before_rest(frames: &[Frame]) -> &[Frame] {
    let Some(exit) = frames.get(count_until(frames, 0.9).wrapping_sub(1)) else { return frames };
    let is_idle_after = |frame: &Frame| {
        let earlier = load(&frames[0], frame);
        exit.ms >= frame.ms + LEAST_REST_MS && earlier > 0.25 && load(frame, exit) < 0.1 * earlier
    };
    frames.iter().position(is_idle_after).map_or(frames, |end| &frames[..=end])
}

fn before_release(frames: &[Frame]) -> Option<&[Frame]> {
    let (first, most) = (kept(frames.first()?) as f64, frames.iter().map(kept).max()? as f64);
    let share = |frame: &Frame| (kept(frame) as f64 - first) / (most - first);
    let head = &frames[..=frames.iter().rposition(|frame| share(frame) >= 0.98)?];
    let is_long = seconds(head) >= LEAST_SECONDS.max(0.5 * seconds(frames));
    (is_long && share(frames.last()?) < 0.5 && share(&head[count_until(head, 0.35) - 1]) > 0.1).then_some(head)
}

fn is_past_limit(frame: &Frame) -> bool {
    let is_passed = |limit: &Limit| limit.of.is_host_memory() && kept(frame) > limit.bytes;
    frame.low.get(Gauge::Spilled) > 0 && frame.limits.iter().any(is_passed)
}

/// The run up to its top, if only spilling took the job there and it did not stay for long. Its end may be slow, so that
/// it seems to have levelled off.
fn climb_past_limit(frames: &[Frame]) -> Option<&[Frame]> {
    let most = frames.iter().map(kept).max()?;
    let climb = &frames[..=frames.iter().position(|frame| kept(frame) >= most - most / 50)?];
    (is_past_limit(climb.last()?) && seconds(climb) >= LEAST_CLIMBING_SHARE * seconds(frames)).then_some(climb)
}

/// The run up to where it passed its limit for the only time. The disk makes such a peak last much longer than it would in
/// RAM, so its length says nothing.
fn only_visit_past_limit(frames: &[Frame]) -> Option<&[Frame]> {
    let (first, last) = (frames.iter().position(is_past_limit)?, frames.iter().rposition(is_past_limit)?);
    let (visit, after) = (&frames[first..=last], &frames[last + 1..]);
    let bytes = visit.iter().map(kept).max()?;
    // A job that is on its way out does not stay level.
    let stays_low = |frame: &Frame| {
        let later = after.get(after.partition_point(|later| later.ms < frame.ms + LEAST_REST_MS));
        kept(frame) < bytes / 2 && later.is_some_and(|later| kept(later).abs_diff(kept(frame)) < bytes / 50)
    };
    let is_one_visit = visit.iter().all(|frame| kept(frame) >= kept(&visit[0]) / 2);
    (is_one_visit && after.iter().any(stays_low)).then_some(&frames[..=first])
}
