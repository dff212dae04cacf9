//! A peak that stands far above the job's usual size.

use super::phases::Phases;
use super::series;
use super::trend::{self, Point};
use crate::recording::{Frame, Gauge, Recording};

const MIB: f64 = (1 << 20) as f64;
/// A peak counts from this many times the usual size, and from this many bytes above it. The second pair is for a job
/// that has run out of memory at its peak, where a smaller rise was enough to matter.
const LEAST_RISE: [(f64, f64); 2] = [(1.6, 64.0 * MIB), (1.1, 8.0 * MIB)];
/// The most of its time that a job may spend high up, on one visit and on several.
const MOST_SHARE: [f64; 2] = [0.35, 0.2];
/// The same, with a rest at the end of the run counted in.
const MOST_SHARE_WITH_REST: f64 = 0.15;
/// A job has a usual size if it spends the first share of its time near it: within the second share of the peak's rise.
const LEAST_USUAL_SHARE: f64 = 0.4;
const USUAL_BAND: f64 = 0.2;
/// Visits come evenly if no gap is this many times the usual one.
const EVEN_GAPS: f64 = 2.5;
/// A job is filling its blocks if its resident size has risen within this time.
const FILL_MS: u64 = 300;
const LEAST_SECONDS: f64 = 1.0;

pub struct Spike {
    pub usual_bytes: u64,
}

/// The job's peak, and what else is known about it.
pub struct Height {
    pub bytes: f64,
    /// Whether the job ran out of memory there.
    pub is_fatal: bool,
    /// The bytes a second by which its usual size grows, and until when.
    pub growth: (f64, f64),
}

pub fn highest(frame: &Frame) -> f64 {
    f64::from(frame.peak_kib) * 1024.0 + on_disk(frame) as f64
}

/// About what has spilled and is not resident.
fn on_disk(frame: &Frame) -> u64 {
    let terms: u64 = Gauge::TERMS.iter().map(|&(term, ..)| frame.mean.get(term)).sum();
    let absent = terms.saturating_sub(frame.mean.get(Gauge::Resident) + frame.mean.get(Gauge::Unwritten));
    absent.min(frame.mean.get(Gauge::Spilled))
}

/// The job's peak, with what had spilled then.
pub fn height(recording: &Recording) -> u64 {
    recording.frames.iter().map(|frame| highest(frame) as u64).fold(recording.ending().peak_bytes, u64::max)
}

/// Whether visits that start at these times recur through a run, as epochs do.
fn is_even(starts: &[f64], run: [f64; 2]) -> bool {
    let gaps: Vec<_> = starts.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let (Some(usual), [first, .., last]) = (trend::median(gaps.clone()), starts) else { return false };
    starts.len() > 8
        || (starts.len() >= 3
            && gaps.into_iter().chain([first - run[0], run[1] - last]).all(|gap| gap <= EVEN_GAPS * usual))
}

/// The frames at even steps of time, less those in which a job that later came back down was only filling blocks that it had
/// already allocated. How long that takes depends on the machine, and on a busy one it can be most of the run.
fn settled(frames: &[Frame], peak: f64) -> Vec<&Frame> {
    let all: Vec<_> = series::evenly(frames).collect();
    let is_filling = |frame: &Frame| {
        let earlier = frames[..frames.partition_point(|other| other.ms + FILL_MS <= frame.ms)].last();
        frame.low.held() as f64 > highest(frame) + 0.05 * peak
            && earlier.is_some_and(|earlier| highest(frame) > highest(earlier) + 0.002 * peak)
    };
    let rest: Vec<_> = all.iter().copied().filter(|frame| !is_filling(frame)).collect();
    let has_come_down = frames.last().is_some_and(|last| (last.low.held() as f64) < peak / 2.0);
    if has_come_down && 5 * rest.len() >= all.len() { rest } else { all }
}

/// `frames` give the usual size, and `all` the visits to the peak.
fn stands_out(all: &[Frame], frames: &[Frame], peak: &Height, most_share: [f64; 2]) -> Option<Spike> {
    let ((rate, until), settled) = (peak.growth, settled(frames, peak.bytes));
    let evenly = || settled.iter().copied();
    let level = |frame: &Frame| highest(frame) + rate * (until - frame.seconds()).max(0.0);
    let usual = trend::median(evenly().map(level).collect())?;
    let (times, bytes) = LEAST_RISE[usize::from(peak.is_fatal)];
    (series::seconds(frames) >= LEAST_SECONDS && peak.bytes >= (times * usual).max(usual + bytes)).then_some(())?;

    let levels = || evenly().map(level);
    let usual_share = levels().filter(|level| (level - usual).abs() <= USUAL_BAND * (peak.bytes - usual)).count()
        as f64
        / levels().count() as f64;
    (peak.is_fatal || usual_share >= LEAST_USUAL_SHARE).then_some(())?;

    let high = usual + 0.5 * (peak.bytes - usual);
    let sizes: Vec<Point> = all.iter().map(|frame| (frame.seconds(), highest(frame))).collect();
    // A size that has climbed for much of the run is growth, however short the run.
    trend::climb(&series::of(frames, |frame| frame.low.held()), 0.5 * (peak.bytes - usual)).is_none().then_some(())?;
    let visits = sizes.chunk_by(|a, b| (a.1 > high) == (b.1 > high)).filter(|run| run[0].1 > high);
    let starts: Vec<_> = visits.map(|run| run[0].0).collect();
    // The heap keeps freed pages for a second, which would make every visit seem long.
    let is_busy_high = |frame: &&Frame| {
        (frame.mean.get(Gauge::Resident) + on_disk(frame)).saturating_sub(frame.mean.get(Gauge::Idle)) as f64 > high
    };
    let share = evenly().filter(is_busy_high).count() as f64 / evenly().count() as f64;
    let run = [frames.first()?.seconds(), frames.last()?.seconds()];
    (share <= most_share[usize::from(starts.len() > 1)] && !is_even(&starts, run))
        .then_some(Spike { usual_bytes: usual as u64 })
}

pub fn find(&Phases { run: all, loaded, awake: busy, .. }: &Phases, peak: &Height) -> Option<Spike> {
    let at_work = stands_out(all, loaded, peak, [1.0; 2]).and(stands_out(all, busy, peak, MOST_SHARE));
    let is_rest_usual = series::seconds(loaded) - series::seconds(busy) >= trend::LEAST_SECONDS;
    at_work.or_else(|| stands_out(all, loaded, peak, [MOST_SHARE_WITH_REST; 2]).filter(|_| is_rest_usual))
}
