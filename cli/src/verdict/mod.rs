//! Why memory grows, as a pure function of a recording.

mod causes;
mod cycles;
pub mod sites;
mod span;
#[cfg(test)]
mod tests;
mod trend;
pub mod words;

use crate::recording::{Frame, Gauge, Limit, Limiter, Recording};
use causes::Cause;
use cycles::Cycles;
use serde::Serialize;
use trend::Shape;
pub use trend::median;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    Steady,
    Converged,
    Leak,
    Fragmentation,
    CopyOnWrite,
    SharedMemory,
    OutsideHeap,
    FileCache,
    Device,
    TooShort,
}

#[derive(Debug, Serialize)]
pub struct Process {
    pub pid: i32,
    pub command: String,
    pub forked: bool,
    pub rank: Option<u32>,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub summary: String,
    pub advice: Option<&'static str>,
    pub bytes: Option<u64>,
    pub bytes_per_second: Option<f64>,
    pub process: Option<Process>,
    pub owner: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    #[serde(flatten)]
    pub first: Finding,
    pub second: Option<Finding>,
    pub limit: Option<Limit>,
    pub seconds_to_limit: Option<f64>,
    pub notes: Vec<String>,
}

impl Process {
    pub fn new(recording: &Recording, pid: i32, program: u32) -> Self {
        let program = &recording.programs[program as usize];
        Self { pid, command: program.command.clone(), forked: program.forked, rank: program.rank }
    }

    pub fn title(&self) -> String {
        let rank = self.rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
        format!("{rank}{} {}", if self.forked { "worker" } else { "process" }, self.pid)
    }
}

impl Finding {
    fn plain(kind: Kind, summary: String, bytes: Option<u64>) -> Self {
        Self { kind, summary, advice: None, bytes, bytes_per_second: None, process: None, owner: None }
    }

    fn of(cause: &Cause, recording: &Recording) -> Self {
        let header = &recording.header;
        let process = cause.process.map(|(pid, program)| Process::new(recording, pid, program));
        let owner = cause.process.and_then(|(_, program)| recording.owners.get(&(program, cause.term)));
        let place = process.as_ref().map(|process| {
            let command = match process.command.char_indices().nth(60) {
                Some((end, _)) => format!("{}…", &process.command[..end]),
                None => process.command.clone(),
            };
            let others = if cause.others > 0 { format!(" and {} more", cause.others) } else { String::new() };
            format!(" in {} ({command}){others}", process.title())
        });
        Self {
            kind: words::kind(cause.term, header),
            summary: words::summary(cause, header, &place.unwrap_or_default(), owner),
            advice: Some(words::advice(cause.term, header, owner)),
            bytes: Some(cause.bytes),
            bytes_per_second: cause.rate,
            process,
            owner: owner
                .filter(|_| !header.attached || cause.term != Gauge::OutsideHeap)
                .map(|owner| words::owner(owner).into()),
        }
    }

    /// For a run in which no term keeps growing.
    fn without_cause(frames: &[Frame], cycles: &Cycles) -> Self {
        let least_rise = causes::least_rise(frames);
        let written = span::series(frames, |frame| frame.low.held().saturating_sub(frame.low.get(Gauge::Unwritten)));
        let unwritten = frames.last().map_or(0, |frame| frame.low.get(Gauge::Unwritten));
        let resident = span::series(frames, |frame| u64::from(frame.peak_kib) * 1024);
        let level = |from| trend::highest(trend::part(&resident, from, 1.0)).unwrap_or(0.0);
        let (kind, level, summary) = match (cycles.growth(&written, least_rise), trend::shape(&written, least_rise)) {
            (Some(rate), _) if unwritten as f64 > least_rise => {
                let (rate, left) = (words::speed(rate), words::size(unwritten as f64));
                let what = "as the program fills blocks that it allocated earlier";
                (
                    Kind::TooShort,
                    None,
                    format!("Memory grows by {rate} {what}. That is no leak, and ends after {left} more."),
                )
            }
            (Some(_), _) | (_, Shape::Unsettled) => (
                Kind::TooShort,
                None,
                "Memory has grown, and has not yet settled or kept one rate. Run it for longer.".into(),
            ),
            (_, Shape::Levelled) => (
                Kind::Converged,
                Some(level(0.75)),
                format!("Memory grew, then levelled off at {}.", words::size(level(0.75))),
            ),
            (_, Shape::Flat) => (
                Kind::Steady,
                Some(level(0.0)),
                format!("Memory is not growing. It stays within {}.", words::size(level(0.0))),
            ),
        };
        Self::plain(kind, summary, level.map(|level| level as u64))
    }
}

/// The limit that the causes reach first, and in how many seconds from the end of `frames`.
fn outlook(causes: &[Cause], frames: &[Frame]) -> Option<(Limit, f64)> {
    let each = frames.last()?.limits.iter().filter_map(|&limit| {
        let counts = |cause: &&Cause| match cause.term {
            Gauge::FileCache => false,
            term => (term == Gauge::Device) == (limit.of == Limiter::Device),
        };
        let rate: f64 = causes.iter().filter(counts).filter_map(|cause| cause.rate).sum();
        (rate > 0.0).then(|| (limit, limit.free_bytes as f64 / rate))
    });
    each.min_by(|a, b| a.1.total_cmp(&b.1))
}

fn count_notes(frames: &[Frame], cycles: &Cycles) -> impl Iterator<Item = String> {
    [(Gauge::Threads, "threads"), (Gauge::Descriptors, "open descriptors")].into_iter().filter_map(|(gauge, name)| {
        let (rate, count) = (causes::count_rate(frames, cycles, gauge)?, frames.last()?.low.get(gauge));
        let (rate, unit) = if rate < 1.0 / 6.0 { (rate * 3600.0, "an hour") } else { (rate * 60.0, "a minute") };
        Some(format!("The number of {name} grows by {rate:.1} {unit}, to {count} so far."))
    })
}

fn cycle_note(finding: &Finding, cycles: &Cycles) -> Option<String> {
    let bytes = finding.bytes_per_second.filter(|&rate| rate > 0.0)? * cycles.length()?;
    Some(format!("The growth is {} from one mark \"{}\" to the next.", words::size(bytes), cycles.name))
}

fn circumstances(recording: &Recording) -> impl Iterator<Item = String> {
    let kills = recording.end.as_ref().map_or(0, |end| end.oom_kills);
    let killed = format!("The kernel ran out of memory for this cgroup, and killed {kills} of its processes.");
    let blind = "This is the kernel's view only. It cannot see live heap bytes, fragmentation, memory outside malloc \
                 or call sites.";
    let notes = [
        (kills > 0).then_some(killed),
        recording.end.is_none().then(|| "The recording is cut off, so the run may have gone on.".into()),
        recording.header.attached.then(|| blind.into()),
    ];
    notes.into_iter().flatten().chain(recording.notes.iter().cloned())
}

pub fn judge(recording: &Recording) -> Verdict {
    let frames = span::working(&recording.frames);
    let cycles = Cycles::find(&recording.marks, frames.unwrap_or_default());
    let causes = frames.map(|frames| causes::find(frames, &cycles)).unwrap_or_default();
    let mut findings = causes.iter().map(|cause| Finding::of(cause, recording));
    let first = findings.next().or(frames.map(|frames| Finding::without_cause(frames, &cycles))).unwrap_or_else(|| {
        let summary = format!("It takes {} s of work, after the libraries have loaded, to tell.", trend::LEAST_SECONDS);
        Finding::plain(Kind::TooShort, summary, None)
    });
    let (limit, seconds_to_limit) = frames.and_then(|frames| outlook(&causes, frames)).unzip();
    let second = findings.next();
    let rest = findings.map(|finding| finding.summary);
    let counts = frames.into_iter().flat_map(|frames| count_notes(frames, &cycles));
    let notes = cycle_note(&first, &cycles).into_iter().chain(rest).chain(counts).chain(circumstances(recording));
    let notes = notes.collect();
    Verdict { first, second, limit, seconds_to_limit, notes }
}
