//! Whose holders are worth a search. It has to be asked while memory grows, long before a verdict is sure: a function's
//! variables are gone at its end, and a job that is killed has none.

use super::series;
use super::trend::{self, Point};
use crate::recording::{Frame, Gauge, Memory, Recording, Sought, authors};

const MIB: f64 = (1 << 20) as f64;
const LEAST_GAIN: f64 = 4.0 * MIB;
const LEAST_COPIES: u64 = 24 << 20;
/// What one sample stands for. An estimate of `n` of those is off by the root of `n`.
const SAMPLE_BYTES: f64 = 0.5 * MIB;
/// Growth counts from this many seconds, and from the second for a job that may not have that long.
const LEAST_SECONDS: [f64; 2] = [1.2, 0.3];
const HURRY_SECONDS: f64 = 4.0;
const LARGEST_SITES: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    pub sought: Sought,
    /// The largest first. Empty where sites play no part.
    pub sites: Vec<u32>,
    /// Older blocks are no part of it.
    pub from_ms: u64,
    /// How large it is now.
    pub bytes: u64,
    /// The process, if that is known already.
    pub process: Option<i32>,
}

fn third(points: &[Point], index: f64) -> &[Point] {
    trend::part(points, index / 3.0, (index + 1.0) / 3.0)
}

/// How much the floor rose from the first third to the last, if it rose in both steps and by more than sampling errs.
fn gain(points: &[Point]) -> Option<f64> {
    let floor = |index| trend::lowest(third(points, index));
    let (first, middle, last) = (floor(0.0)?, floor(1.0)?, floor(2.0)?);
    let keeps_pace = middle > first && last - middle >= (middle - first) / 4.0;
    (keeps_pace && last - first >= 4.0 * (first * SAMPLE_BYTES).sqrt()).then_some(last - first)
}

/// The same for a series that is falling at the end, without rising again. It may have been built in the first third.
fn loss(points: &[Point]) -> Option<f64> {
    let (middle, last) = (trend::highest(third(points, 1.0))?, trend::highest(third(points, 2.0))?);
    let is_falling = trend::part(points, 1.0 / 3.0, 1.0).windows(2).all(|pair| pair[1].1 <= pair[0].1 + SAMPLE_BYTES);
    is_falling.then_some(2.0 * (middle - last).max(0.0))
}

/// Nearly the whole run, for growth in a few large steps, and its later half, for growth that began late.
fn stretches(frames: &[Frame], least_seconds: f64) -> impl Iterator<Item = &[Frame]> {
    let seconds = series::seconds(frames);
    let last = move |length: f64| &frames[series::count_until(frames, 1.0 - length / seconds).saturating_sub(1)..];
    [0.9 * seconds, 0.5 * seconds, least_seconds]
        .into_iter()
        .filter(move |&length| (least_seconds.max(seconds / 8.0)..=seconds).contains(&length))
        .map(last)
}

fn has_holders(recording: &Recording, site: u32) -> bool {
    !matches!(recording.sites[site as usize].memory, Memory::Threads | Memory::OutsideHeap)
        && !authors::is_import(&recording.python(site))
}

fn of_sites(sought: Sought, mut sites: Vec<(u32, f64)>, from_ms: u64, last: &Frame) -> Question {
    sites.sort_by(|a, b| b.1.total_cmp(&a.1));
    let bytes = sites.iter().map(|&(site, _)| u64::from(last.site_kib(site)) * 1024).sum();
    Question { sought, sites: sites.into_iter().map(|(site, _)| site).collect(), from_ms, bytes, process: None }
}

fn growth(recording: &Recording, least_seconds: f64) -> Option<Question> {
    let last = recording.frames.last()?;
    let each = stretches(&recording.frames, least_seconds).filter_map(|frames| {
        let points = |site| series::of(frames, |frame| u64::from(frame.site_kib(site)) * 1024);
        let gains = last.sites.iter().filter_map(|row| Some((row.0, gain(&points(row.0))?)));
        let gains: Vec<_> = gains.filter(|&(site, _)| has_holders(recording, site)).collect();
        let sum: f64 = gains.iter().map(|gain| gain.1).sum();
        let earlier = frames[frames.len() / 2].sites.iter().filter(|_| sum >= LEAST_GAIN);
        let lost: f64 = earlier.filter_map(|row| loss(&points(row.0))).sum();
        // A job may turn one thing into another.
        if sum < LEAST_GAIN + 1.5 * lost {
            return None;
        }
        Some((sum, of_sites(Sought::Growth, gains, frames[0].ms, last)))
    });
    each.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, question)| question)
}

fn largest(recording: &Recording) -> Option<Question> {
    let last = recording.frames.last()?;
    let rows = last.sites.iter().filter(|row| row.1 >= 1024 && has_holders(recording, row.0));
    let mut question = of_sites(Sought::Largest, rows.map(|&(site, kib)| (site, kib.into())).collect(), 0, last);
    question.sites.truncate(LARGEST_SITES);
    (question.bytes as f64 >= LEAST_GAIN).then_some(question)
}

/// Whether the job would reach a limit within a few seconds, at its latest rate.
fn is_closing_in(frames: &[Frame]) -> Option<bool> {
    let last = frames.last()?;
    let earlier = frames.iter().rfind(|frame| last.seconds() - frame.seconds() >= LEAST_SECONDS[1])?;
    let rate = (last.low.held() as f64 - earlier.low.held() as f64) / (last.seconds() - earlier.seconds());
    Some(last.limits.iter().any(|limit| limit.of.is_host_memory() && (limit.free_bytes as f64) < rate * HURRY_SECONDS))
}

/// `is_urgent` if the user has asked, or the job is near its limit. Then memory that is only large is sought too.
pub fn open(recording: &Recording, is_urgent: bool) -> Vec<Question> {
    let Some(last) = recording.frames.last() else { return Vec::new() };
    let least_seconds = LEAST_SECONDS[usize::from(is_urgent || is_closing_in(&recording.frames) == Some(true))];
    let whole = |sought, bytes, process| Question { sought, sites: Vec::new(), from_ms: 0, bytes, process };
    let (copied, shared) = (last.low.get(Gauge::CopyOnWrite), last.low.get(Gauge::SharedMemory));
    let has_grown = |frames| gain(&series::total(frames, Gauge::SharedMemory)).is_some_and(|gain| gain >= LEAST_GAIN);
    let sharer = last.processes.iter().max_by_key(|row| row.2.get(Gauge::SharedMemory)).map(|row| row.0);
    let questions = [
        recording.wait.as_ref().map(|wait| whole(Sought::Buffers, wait.budget_bytes, Some(wait.pid))),
        growth(recording, least_seconds).or_else(|| is_urgent.then(|| largest(recording)).flatten()),
        (copied >= LEAST_COPIES.max(last.low.held() / 20)).then(|| whole(Sought::Copies, copied, None)),
        stretches(&recording.frames, least_seconds).any(has_grown).then(|| whole(Sought::Segments, shared, sharer)),
    ];
    questions.into_iter().flatten().collect()
}
