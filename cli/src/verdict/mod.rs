//! Why memory grows, as a pure function of a recording.
//!
//! The run is cut into phases, each series is measured in those, and [`explain`] decides what that amounts to.

// The layers, bottom up. Each imports only from those before it.
mod trend;

mod series;

mod cycles;
mod phases;
mod remedies;

pub mod lines;
pub mod questions;
mod spike;

mod causes;
pub mod holders;

mod holder_words;
pub mod words;

mod advice;
mod fate;
mod spilling;

mod finding;

mod manner;
mod notes;

#[cfg(test)]
mod labelled;
#[cfg(test)]
mod tests;

use crate::recording::{Gauge, Limit, Limiter, Recording, Sought, Wait};
use causes::{Cause, Evidence};
use cycles::Cycles;
pub use fate::{Fate, OutOfMemory};
pub use finding::{Finding, Kind, Process};
use holders::Held;
use lines::{Line, Lines};
use manner::Manner;
use phases::Phases;
use serde::Serialize;
use spike::{Height, Spike};
pub use trend::median;

/// A job that ran out of memory did so at its peak if that came within this many seconds of the end.
const FATAL_SECONDS: f64 = 3.0;
/// A wait for a pool is the verdict once it has lasted for a quarter of the run, or for this many seconds.
const BLOCKED_SECONDS: f64 = 60.0;
/// Memory counts as freed if the job went on without it for this many seconds.
const RELEASED_SECONDS: f64 = 0.5;
/// The terms that lines are known for.
const LINE_TERMS: [Gauge; 5] = [Gauge::Live, Gauge::SharedMemory, Gauge::Device, Gauge::OutsideHeap, Gauge::Threads];

#[derive(Serialize)]
pub struct Verdict {
    #[serde(flatten)]
    pub first: Finding,
    pub second: Option<Finding>,
    pub limit: Option<Limit>,
    pub seconds_to_limit: Option<f64>,
    pub notes: Vec<String>,
    pub out_of_memory: Option<OutOfMemory>,
    /// Of all findings, also those that have only a note.
    #[serde(skip)]
    pub kinds: Vec<Kind>,
    /// The lines that grew, and those that held the peak.
    #[serde(skip)]
    pub growing: Vec<Line>,
    #[serde(skip)]
    pub at_peak: Vec<Line>,
    /// What holds the largest lines of a job that is not growing, if the user has asked or it came near its limit.
    #[serde(skip)]
    pub largest_held_by: Vec<Held>,
}

/// How growth, or a peak, is reported.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Explanation {
    /// As the kind of its term.
    Cause,
    /// As a spike, with this sentence.
    Spike(&'static str),
    /// As growth that has yet to show what it is.
    Unsettled,
}

/// The one place that tells a leak from a spike. `is_over_limit` also holds for a job that only spilling kept alive.
fn explain(manner: Manner, is_over_limit: bool) -> Explanation {
    match (manner, is_over_limit) {
        (Manner::Lasting, _) => Explanation::Cause,
        (Manner::Rush, _) => Explanation::Spike(""),
        // A call that is still running far from a limit may be the whole program.
        (Manner::OneCall { has_returned: false }, false) => Explanation::Cause,
        (Manner::OneCall { .. }, _) => Explanation::Spike("One call needs all of that while it runs."),
        (Manner::Stages, true) => Explanation::Spike("Each of several lines added its part, and none keeps growing."),
        (Manner::Stages, false) => Explanation::Unsettled,
    }
}

/// The limit that the causes reach first, and in how many seconds from the end of their frames.
fn outlook(causes: &[&Cause]) -> Option<(Limit, f64)> {
    let frames = causes.first()?.frames;
    let last = frames.last()?;
    let each = last.limits.iter().filter_map(|&limit| {
        let counts = |cause: &&&Cause| match cause.term {
            Gauge::FileCache | Gauge::Threads => false,
            Gauge::Device => limit.of == Limiter::Device,
            term if spilling::goes_to_disk(last, term) => limit.of == Limiter::Disk,
            _ => limit.of.is_host_memory(),
        };
        let rate: f64 = causes.iter().filter(counts).filter_map(|cause| cause.rate).sum();
        (rate > 0.0).then(|| (limit, limit.free_bytes as f64 / rate))
    });
    each.min_by(|a, b| a.1.total_cmp(&b.1))
}

/// A peak that stands out from the job's usual size, and whether the job ran out of memory there.
fn find_spike(
    recording: &Recording,
    phases: &Phases,
    causes: &[&Cause],
    is_out_of_memory: bool,
) -> (Option<Spike>, bool) {
    let highest = phases.run.iter().max_by_key(|frame| frame.peak_kib).map_or(0, |frame| frame.ms);
    let seconds = recording.peak.as_ref().map_or(highest, |peak| peak.ms) as f64 / 1000.0;
    let growing = || causes.iter().filter(|cause| !matches!(cause.term, Gauge::Threads | Gauge::Device));
    let until = growing().filter_map(|cause| Some(cause.frames.last()?.seconds())).fold(0.0, f64::max);
    let since = phases.run.last().map_or(0.0, |last| last.seconds() - seconds);
    let is_fatal = is_out_of_memory && since <= FATAL_SECONDS.max(0.02 * recording.ending().seconds);
    // Beside steady growth, only a large spike is a cause of its own.
    let peak = Height {
        bytes: spike::height(recording) as f64,
        is_fatal: is_fatal && growing().all(|cause| cause.term == Gauge::FileCache),
        growth: (growing().filter_map(|cause| cause.rate).sum(), until),
    };
    (spike::find(phases, &peak), is_fatal)
}

/// A job that has ended well was not held up by its pool, whatever thread was left waiting.
fn is_blocked(recording: &Recording, wait: &Wait) -> bool {
    let end = recording.ending();
    let seconds = end.seconds - wait.since_ms as f64 / 1000.0;
    end.exit.is_none_or(|exit| exit.code != Some(0)) && seconds >= BLOCKED_SECONDS.min(end.seconds / 4.0)
}

pub fn judge(recording: &Recording) -> Verdict {
    let out_of_memory = fate::find(recording);
    let (phases, lines) = (Phases::cut(recording, out_of_memory.is_some()), Lines::new(recording));
    let cycles = Cycles::find(&recording.marks, phases.work.unwrap_or_default());
    let (all_causes, is_over_limit) = (causes::find(recording, &phases, &cycles, &lines), phases.climb.is_some());
    let (mut causes, mut findings, mut passing) = (Vec::new(), Vec::new(), None);
    for cause in &all_causes {
        let finding = Finding::of(cause, recording, &lines);
        let manner = manner::of(cause, &finding, is_released(cause, &phases), recording, &phases, &lines);
        match explain(manner, is_over_limit) {
            Explanation::Cause => (causes.push(cause), findings.push(finding)).0,
            other => passing = passing.or(Some(other)),
        }
    }

    // What has been freed, or has a bound, or goes with its worker, never reaches a limit.
    let is_freed = |cause: &Cause| is_released(cause, &phases);
    let lasts = |(cause, finding): &(&&Cause, &Finding)| {
        !finding.is_bounded && !matches!(cause.evidence, Evidence::Workers(_)) && !is_freed(cause)
    };
    let lasting: Vec<_> = causes.iter().zip(&findings).filter(lasts).map(|(cause, _)| *cause).collect();
    let has_ended = out_of_memory.as_ref().is_some_and(|end| matches!(end.how, Fate::OomKill | Fate::LikelyOomKill));
    let (limit, seconds_to_limit) = outlook(&lasting).filter(|_| !has_ended).unzip();

    let judged = all_causes.first().map(|cause| cause.frames).or(phases.work).unwrap_or(phases.run);
    let mut growing = lines.growing(judged, &LINE_TERMS);
    let calm = phases.work.filter(|_| passing.is_none()).map(|frames| Finding::without_cause(frames, &cycles));
    let (spike, is_fatal) = find_spike(recording, &phases, &causes, out_of_memory.is_some());
    let is_unexplained = findings.is_empty()
        && is_over_limit
        && (phases.has_come_back || calm.as_ref().is_none_or(|calm| calm.kind == Kind::TooShort));
    let why = match passing {
        Some(Explanation::Spike(why)) => Some(why),
        _ => (spike.is_some() || is_unexplained).then_some(""),
    };
    if let Some(why) = why {
        let is_first =
            is_fatal || passing.is_some() || causes.first().is_none_or(|cause| cause.term == Gauge::FileCache);
        let usual = spike.map(|spike| (spike.usual_bytes, phases.loaded));
        findings.insert(usize::from(!is_first), Finding::of_spike(usual, why, recording, &lines));
    }
    if let Some(wait) = recording.wait.as_ref().filter(|wait| is_blocked(recording, wait)) {
        findings.insert(0, Finding::of_wait(wait, recording, &lines));
    }
    if findings.is_empty() {
        let summary = match passing {
            Some(_) => "Memory has grown in stages, each at another line. None of them keeps growing.".to_owned(),
            None => format!("It takes {} s of work, after the libraries have loaded, to tell.", trend::LEAST_SECONDS),
        };
        let calm = calm.unwrap_or(Finding::plain(Kind::TooShort, summary, None));
        let blamed: Vec<_> =
            growing.iter().filter(|line| line.threads.is_none() && calm.kind != Kind::Steady).cloned().collect();
        let held_by = holders::of_lines(recording, &blamed);
        findings.push(calm.blaming(blamed, held_by));
    }
    // A line has one rate, wherever it is shown.
    for line in &mut growing {
        let mut blamed =
            findings.iter().filter(|finding| finding.kind != Kind::Spike).flat_map(|finding| &finding.lines);
        blamed.find(|other| other.sites == line.sites).inspect(|other| line.bytes_per_second = other.bytes_per_second);
    }

    let kinds = findings.iter().map(|finding| finding.kind).collect();
    let mut findings = findings.into_iter();
    let (first, second) = (findings.next().expect("there is one by now"), findings.next());
    let no_forecast = match causes.first().filter(|_| first.bytes_per_second.is_some()) {
        Some(_) if first.is_bounded => Some("This cache has a bound, so no time to the limit is given."),
        Some(cause) if is_freed(cause) => {
            Some("The job has freed this memory since, so no time to the limit is given.")
        }
        _ => None,
    };
    let counts = phases.work.into_iter().flat_map(|frames| notes::counts(frames, &cycles, &all_causes));
    let notes = notes::cycle(&first, &cycles).into_iter().chain(no_forecast.map(str::to_owned));
    let notes = notes.chain(findings.map(|finding| finding.summary)).chain(counts);
    let notes = notes.chain(notes::circumstances(recording, out_of_memory.as_ref().map(|end| end.how))).collect();
    let largest_held_by = if first.held_by.is_empty() { holders::of(recording, Sought::Largest) } else { Vec::new() };
    let at_peak = lines.at_peak(None);
    Verdict { first, second, limit, seconds_to_limit, notes, out_of_memory, kinds, growing, at_peak, largest_held_by }
}

/// Whether the job went on for a while with less than half of what had grown. Every job frees its memory as it exits.
fn is_released(cause: &Cause, phases: &Phases) -> bool {
    let low = phases.run.iter().rev().take_while(|frame| frame.low.get(cause.term) < cause.bytes / 2).count();
    series::seconds(&phases.run[phases.run.len() - low..]) >= RELEASED_SECONDS
}
