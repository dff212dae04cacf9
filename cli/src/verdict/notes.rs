//! What a reader should know besides the findings.

use super::causes::{self, Cause};
use super::cycles::Cycles;
use super::{Fate, Finding, spilling, words};
use crate::recording::{Frame, Gauge, Recording};

pub fn counts(frames: &[Frame], cycles: &Cycles, causes: &[Cause]) -> impl Iterator<Item = String> {
    [(Gauge::Threads, "threads"), (Gauge::Descriptors, "open descriptors")].into_iter().filter_map(|(gauge, name)| {
        let rate =
            causes::count_rate(frames, cycles, gauge).filter(|_| causes.iter().all(|cause| cause.term != gauge))?;
        Some(words::count_summary(name, rate, "", frames.last()?.low.get(gauge)))
    })
}

pub fn cycle(finding: &Finding, cycles: &Cycles) -> Option<String> {
    let bytes = finding.bytes_per_second.filter(|&rate| rate > 0.0)? * cycles.length()?;
    Some(format!("The growth is {} from one mark \"{}\" to the next.", words::size(bytes), cycles.name))
}

pub fn circumstances(recording: &Recording, fate: Option<Fate>) -> impl Iterator<Item = String> {
    let kills = recording.end.as_ref().map_or(0, |end| end.oom_kills);
    let killed = format!("The kernel ran out of memory for this cgroup, and killed {kills} of its processes.");
    let blind = "This is the kernel's view only. It cannot see live heap bytes, fragmentation, memory outside malloc \
                 or holders, and its lines are those that ran while memory grew.";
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
