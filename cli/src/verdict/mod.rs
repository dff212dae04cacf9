//! Why memory grows, as a pure function of a recording.

mod causes;
mod cycles;
mod fate;
mod finding;
pub mod lines;
mod remedies;
mod span;
mod spike;
mod spilling;
#[cfg(test)]
mod tests;
mod trend;
pub mod words;

use crate::recording::{Frame, Gauge, Limit, Limiter, Memory, Recording};
use causes::{Cause, Evidence};
use cycles::Cycles;
pub use fate::{Fate, OutOfMemory};
pub use finding::{Finding, Kind, Process};
use lines::{Holder, Lines};
use serde::Serialize;
use spike::{Height, Spike};
pub use trend::median;

/// A job that ran out of memory did so at its peak if that came within this many seconds of the end.
const FATAL_SECONDS: f64 = 3.0;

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
    pub growing: Vec<Holder>,
    #[serde(skip)]
    pub at_peak: Vec<Holder>,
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

fn count_notes(frames: &[Frame], cycles: &Cycles, causes: &[Cause]) -> impl Iterator<Item = String> {
    [(Gauge::Threads, "threads"), (Gauge::Descriptors, "open descriptors")].into_iter().filter_map(|(gauge, name)| {
        let rate =
            causes::count_rate(frames, cycles, gauge).filter(|_| causes.iter().all(|cause| cause.term != gauge))?;
        Some(words::count_summary(name, rate, "", frames.last()?.low.get(gauge)))
    })
}

fn cycle_note(finding: &Finding, cycles: &Cycles) -> Option<String> {
    let bytes = finding.bytes_per_second.filter(|&rate| rate > 0.0)? * cycles.length()?;
    Some(format!("The growth is {} from one mark \"{}\" to the next.", words::size(bytes), cycles.name))
}

fn circumstances(recording: &Recording, fate: Option<Fate>) -> impl Iterator<Item = String> {
    let kills = recording.end.as_ref().map_or(0, |end| end.oom_kills);
    let killed = format!("The kernel ran out of memory for this cgroup, and killed {kills} of its processes.");
    let blind = "This is the kernel's view only. It cannot see live heap bytes, fragmentation, memory outside malloc \
                 or call sites.";
    let is_cut_off = recording.end.is_none() && !recording.is_running;
    let notes = [
        spilling::what_cannot_spill(recording),
        matches!(fate, Some(Fate::OomKill | Fate::LikelyOomKill))
            .then(|| spilling::what_could_spill(recording))
            .flatten(),
        (kills > 0 && fate != Some(Fate::OomKill)).then_some(killed),
        is_cut_off.then(|| "The recording is cut off, so the run may have gone on.".into()),
        recording.is_running.then(|| "The job is still running.".into()),
        recording.header.attached.then(|| blind.into()),
    ];
    notes.into_iter().flatten().chain(recording.notes.iter().cloned())
}

/// Totals are the surest evidence, so the others are asked only if the totals show no harm.
fn find_causes<'a>(
    recording: &Recording,
    all: &'a [Frame],
    cycles: &Cycles,
    lines: &Lines,
    is_out_of_memory: bool,
) -> Vec<Cause<'a>> {
    let (working, loaded) = (span::working(all), span::after_loading(all));
    let last = if is_out_of_memory { Some(all) } else { spilling::climb_past_limit(all) }.map(span::after_last_load);
    let is_harmful = |causes: &Vec<Cause>| causes.iter().any(|cause| cause.term != Gauge::FileCache);
    let causes = working.map(|frames| causes::find(frames, cycles)).unwrap_or_default();
    let released = working.and(span::before_release(loaded));
    let is_leak = |causes: &Vec<Cause>| causes.iter().any(|cause| cause.term == Gauge::Live);
    // What is freed at the end leaves stranded space behind, which is then no cause.
    let before_release = released.filter(|_| !is_leak(&causes)).map(|frames| causes::find(frames, cycles));
    let mut causes = before_release.filter(is_harmful).unwrap_or(causes);
    if !is_harmful(&causes) {
        let hidden = [working, released].into_iter().flatten().find_map(|frames| causes::in_lines(frames, lines));
        let hidden = hidden.or_else(|| causes::in_workers(working.and(Some(loaded))?, &recording.programs));
        causes.splice(..0, hidden.or_else(|| causes::in_haste(last?)));
    }
    // What ran the job out of memory in one last rush is a spike, however even the rush was.
    let is_rush = |cause: &Cause| {
        let is_private = matches!(cause.term, Gauge::Live | Gauge::OutsideHeap);
        let is_large =
            |frames: &[Frame]| cause.bytes > frames[0].low.held().max(frames[frames.len() - 1].low.held() / 2);
        is_private && last.is_some_and(|frames| is_large(frames) && causes::is_sudden(frames, cause.term))
    };
    causes.retain(|cause| !is_rush(cause));
    // So is a rush past the limit that the job outlived, however long the disk then made it last.
    if let Some(visit) = spilling::only_visit_past_limit(all)
        && causes::is_sudden(span::after_last_load(visit.approach), Gauge::Live)
    {
        causes.retain(|cause| cause.term != Gauge::Live || cause.bytes < visit.bytes / 2);
    }
    causes
}

fn find_spike(recording: &Recording, all: &[Frame], causes: &[Cause], is_out_of_memory: bool) -> Option<(Spike, bool)> {
    let end = recording.ending();
    let highest = all.iter().max_by_key(|frame| frame.peak_kib)?;
    let seconds = recording.peak.as_ref().map_or(highest.ms, |peak| peak.ms) as f64 / 1000.0;
    let growing = || causes.iter().filter(|cause| !matches!(cause.term, Gauge::Threads | Gauge::Device));
    let until = growing().filter_map(|cause| Some(cause.frames.last()?.seconds())).fold(0.0, f64::max);
    let is_fatal = is_out_of_memory && all.last()?.seconds() - seconds <= FATAL_SECONDS.max(0.02 * end.seconds);
    // Beside steady growth, only a large spike is a cause of its own.
    let peak = Height {
        bytes: spike::height(recording) as f64,
        is_fatal: is_fatal && growing().all(|cause| cause.term == Gauge::FileCache),
        growth: (growing().filter_map(|cause| cause.rate).sum(), until),
    };
    Some((spike::find(all, &peak)?, is_fatal))
}

pub fn judge(recording: &Recording) -> Verdict {
    let out_of_memory = fate::find(recording);
    let all = if out_of_memory.is_some() { span::before_stall(&recording.frames) } else { &recording.frames };
    let (frames, lines) = (span::working(all), Lines::new(recording));
    let cycles = Cycles::find(&recording.marks, frames.unwrap_or_default());
    let causes = find_causes(recording, all, &cycles, &lines, out_of_memory.is_some());
    let mut findings: Vec<_> = causes.iter().map(|cause| Finding::of(cause, recording, &lines)).collect();
    let lasts =
        |(cause, finding): &(&Cause, &Finding)| !finding.is_bounded && !matches!(cause.evidence, Evidence::Workers(_));
    let lasting: Vec<_> = causes.iter().zip(&findings).filter(lasts).map(|(cause, _)| cause).collect();
    let has_ended = out_of_memory.as_ref().is_some_and(|end| matches!(end.how, Fate::OomKill | Fate::LikelyOomKill));
    let (limit, seconds_to_limit) = outlook(&lasting).filter(|_| !has_ended).unzip();

    if let Some((spike, is_fatal)) = find_spike(recording, all, &causes, out_of_memory.is_some()) {
        let is_first = is_fatal || causes.first().is_none_or(|cause| cause.term == Gauge::FileCache);
        findings.insert(usize::from(!is_first), Finding::of_spike(Some(spike), recording, &lines));
    }
    let judged = causes.first().map(|cause| cause.frames).or(frames).unwrap_or(all);
    let (growing, at_peak) = (lines.growing(judged), lines.at_peak(None));
    if findings.is_empty() {
        let summary = format!("It takes {} s of work, after the libraries have loaded, to tell.", trend::LEAST_SECONDS);
        let calm = frames
            .map_or(Finding::plain(Kind::TooShort, summary, None), |frames| Finding::without_cause(frames, &cycles));
        findings.push(match calm.kind {
            Kind::TooShort if out_of_memory.is_some() || spilling::climb_past_limit(all).is_some() => {
                Finding::of_spike(None, recording, &lines)
            }
            _ if spilling::only_visit_past_limit(all).is_some() => Finding::of_spike(None, recording, &lines),
            Kind::Steady => calm,
            _ => calm.blaming(growing.iter().filter(|holder| holder.memory != Memory::Threads).cloned().collect()),
        });
    }

    let kinds = findings.iter().map(|finding| finding.kind).collect();
    let mut findings = findings.into_iter();
    let (first, second) = (findings.next().expect("there is one by now"), findings.next());
    let bounded = first.is_bounded && first.bytes_per_second.is_some();
    let bounded = bounded.then(|| "This cache has a bound, so no time to the limit is given.".to_owned());
    let counts = frames.into_iter().flat_map(|frames| count_notes(frames, &cycles, &causes));
    let notes = cycle_note(&first, &cycles)
        .into_iter()
        .chain(bounded)
        .chain(findings.map(|finding| finding.summary))
        .chain(counts);
    let notes = notes.chain(circumstances(recording, out_of_memory.as_ref().map(|end| end.how))).collect();
    Verdict { first, second, limit, seconds_to_limit, notes, out_of_memory, kinds, growing, at_peak }
}
