//! One thing that was found, in words and with the lines behind it.

use super::advice;
use super::causes::{self, Cause, Evidence};
use super::cycles::Cycles;
use super::holders::{self, Held};
use super::lines::{Line, Lines};
use super::trend::{self, Shape};
use super::{series, words};
use crate::recording::{Frame, Gauge, Place, Recording, Sought, Wait};
use serde::Serialize;

/// If lines explain less of a spike beyond their usual sizes, it is put down to their whole sizes.
const LEAST_SPIKE_SHARE: f64 = 0.15;
/// If all lines together explain less, the memory is where sampling does not see it, and none of them is named.
const LEAST_NAMED_SHARE: f64 = 0.02;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString, strum::VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    Steady,
    Converged,
    Leak,
    Spike,
    Threads,
    Fragmentation,
    CopyOnWrite,
    SharedMemory,
    OutsideHeap,
    FileCache,
    Device,
    Blocked,
    TooShort,
}

impl Kind {
    /// Whether it is something to mend.
    pub fn is_fault(self) -> bool {
        !matches!(self, Self::Steady | Self::Converged | Self::FileCache | Self::TooShort)
    }
}

#[derive(Debug, Serialize)]
pub struct Process {
    pub pid: i32,
    pub command: String,
    pub forked: bool,
    pub rank: Option<u32>,
}

#[derive(Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub summary: String,
    pub advice: Option<String>,
    pub bytes: Option<u64>,
    pub bytes_per_second: Option<f64>,
    pub process: Option<Process>,
    pub owner: Option<String>,
    /// The user's line that explains most of it.
    pub line: Option<Place>,
    /// What holds its memory, largest first.
    pub held_by: Vec<Held>,
    /// The lines behind it, largest first.
    #[serde(skip)]
    pub lines: Vec<Line>,
    /// Whether it is a cache that stops growing by itself.
    #[serde(skip)]
    pub(super) is_bounded: bool,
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

fn explaining(least_share: f64, lines: Vec<Line>) -> Option<Vec<Line>> {
    (lines.iter().map(|line| line.share).sum::<f64>() >= least_share).then_some(lines)
}

impl Finding {
    pub(super) fn plain(kind: Kind, summary: String, bytes: Option<u64>) -> Self {
        let (advice, bytes_per_second, process, owner, line, held_by, lines) = Default::default();
        Self { kind, summary, advice, bytes, bytes_per_second, process, owner, line, held_by, lines, is_bounded: false }
    }

    /// Names the first of `lines`. Advice that fits the holder or a line takes the place of the general one.
    pub(super) fn blaming(self, lines: Vec<Line>, held_by: Vec<Held>) -> Self {
        let advice = advice::choose(held_by.first(), &lines, self.bytes_per_second.is_some());
        Self {
            is_bounded: advice.as_ref().is_some_and(|advice| advice.is_bounded),
            advice: advice.map(|advice| advice.text).or(self.advice),
            line: lines.first().and_then(|line| line.line.clone()),
            lines,
            held_by,
            ..self
        }
    }

    /// `usual` is the job's usual size, with the frames that it is usual in. `why` says how it came to be so large.
    pub(super) fn of_spike(usual: Option<(u64, &[Frame])>, why: &str, recording: &Recording, lines: &Lines) -> Self {
        let bytes = super::spike::height(recording);
        let when = recording.peak.as_ref().map(|peak| format!(" after {}", words::duration(peak.ms as f64 / 1000.0)));
        let from = usual.map(|(usual, _)| format!(", from a usual {}", words::size(usual as f64)));
        let (size, when, from) = (words::size(bytes as f64), when.unwrap_or_default(), from.unwrap_or_default());
        let summary = format!("Memory shot up to {size}{when}{from}. {why}").trim_end().to_owned();
        // A block that was allocated long before it was filled held no more at the peak than usual.
        let blamed = explaining(LEAST_SPIKE_SHARE, lines.at_peak(usual));
        let blamed = blamed.or_else(|| explaining(LEAST_NAMED_SHARE, lines.at_peak(None))).unwrap_or_default();
        let held_by = holders::of_lines(recording, &blamed);
        Self { advice: Some(words::SPIKE_ADVICE.to_owned()), ..Self::plain(Kind::Spike, summary, Some(bytes)) }
            .blaming(blamed, held_by)
    }

    pub(super) fn of_wait(wait: &Wait, recording: &Recording, lines: &Lines) -> Self {
        let process = Process::new(recording, wait.pid, wait.program);
        let waiting = wait.site.and_then(|site| super::lines::python_line(recording, site));
        let summary = words::wait_summary(wait, &process.title(), waiting, recording.ending().seconds);
        let search = recording.searches.iter().rfind(|search| search.sought == Sought::Buffers);
        let lines = search.map(|search| lines.in_rows(&search.sites, u64::from(search.kib) * 1024)).unwrap_or_default();
        Self {
            advice: Some(words::WAIT_ADVICE.to_owned()),
            process: Some(process),
            line: lines.first().and_then(|line| line.line.clone()),
            lines,
            held_by: holders::of(recording, Sought::Buffers),
            ..Self::plain(Kind::Blocked, summary, Some(wait.budget_bytes))
        }
    }

    pub(super) fn of(cause: &Cause, recording: &Recording, lines: &Lines) -> Self {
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
        let term = if cause.term == Gauge::Stranded { Gauge::Live } else { cause.term };
        let mut blamed = explaining(LEAST_NAMED_SHARE, lines.growing(cause.frames, &[term])).unwrap_or_default();
        let (is_size, is_own_rate) =
            (cause.term != Gauge::Threads, term == cause.term && cause.evidence != Evidence::Line);
        if let Some(rate) = cause.rate.filter(|_| is_size && is_own_rate) {
            blamed.iter_mut().for_each(|line| line.bytes_per_second = line.share * rate);
        }
        let finding = Self {
            advice: Some(
                words::advice(cause.term, header, owner, blamed.first().and_then(|line| line.line.as_ref())).to_owned(),
            ),
            bytes_per_second: cause.rate.filter(|_| is_size),
            process,
            owner: owner
                .filter(|_| !header.attached || cause.term != Gauge::OutsideHeap)
                .map(|owner| words::owner(owner).into()),
            ..Self::plain(
                words::kind(cause.term, header),
                words::summary(cause, header, &place.unwrap_or_default(), owner),
                is_size.then_some(cause.bytes),
            )
        };
        let held_by = holders::of_lines(recording, &blamed);
        // These terms have their own advice, whatever the holder is.
        match cause.term {
            Gauge::CopyOnWrite => Self { held_by: holders::of(recording, Sought::Copies), ..finding },
            Gauge::SharedMemory if held_by.is_empty() => {
                Self { held_by: holders::of(recording, Sought::Segments), ..finding.blaming(blamed, held_by) }
            }
            Gauge::Stranded => Self { held_by, ..finding.blaming(blamed, Vec::new()) },
            _ => finding.blaming(blamed, held_by),
        }
    }

    /// For a run in which no term keeps growing.
    pub(super) fn without_cause(frames: &[Frame], cycles: &Cycles) -> Self {
        let least_rise = causes::least_rise(frames);
        let written = series::of(frames, |frame| frame.low.held().saturating_sub(frame.low.get(Gauge::Unwritten)));
        let unwritten = frames.last().map_or(0, |frame| frame.low.get(Gauge::Unwritten));
        let resident = series::of(frames, |frame| super::spike::highest(frame) as u64);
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
