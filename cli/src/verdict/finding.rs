//! One thing that was found, in words and with the lines behind it.

use super::causes::{self, Cause};
use super::cycles::Cycles;
use super::lines::{self, Holder, Lines};
use super::spike::Spike;
use super::trend::{self, Shape};
use super::{span, words};
use crate::recording::{Frame, Gauge, Place, Recording};
use serde::Serialize;

/// A line that explains less of a finding does not speak for it.
const LEAST_SHARE: f64 = 0.15;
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
    TooShort,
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
    pub advice: Option<&'static str>,
    pub bytes: Option<u64>,
    pub bytes_per_second: Option<f64>,
    pub process: Option<Process>,
    pub owner: Option<String>,
    /// The user's line that explains most of it.
    pub line: Option<Place>,
    /// The lines behind it, largest first.
    #[serde(skip)]
    pub holders: Vec<Holder>,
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

fn explaining(least_share: f64, holders: Vec<Holder>) -> Option<Vec<Holder>> {
    (holders.iter().map(|holder| holder.share).sum::<f64>() >= least_share).then_some(holders)
}

impl Finding {
    pub(super) fn plain(kind: Kind, summary: String, bytes: Option<u64>) -> Self {
        let (bytes_per_second, process, owner, line, holders) = Default::default();
        Self { kind, summary, advice: None, bytes, bytes_per_second, process, owner, line, holders, is_bounded: false }
    }

    /// Names the first of `holders`, and takes the advice from a remedy that fits one of them.
    pub(super) fn blaming(self, holders: Vec<Holder>) -> Self {
        let is_growing = self.bytes_per_second.is_some();
        let telling = || holders.iter().filter(|holder| holder.share >= LEAST_SHARE);
        let remedy = telling()
            .find_map(|holder| Some((holder.remedy.filter(|remedy| is_growing || remedy.shrinks_peak)?, holder.share)));
        Self {
            advice: remedy.map(|(remedy, _)| remedy.advice).or(self.advice),
            is_bounded: remedy.is_some_and(|(remedy, share)| remedy.is_bounded && share >= 0.5),
            line: holders.first().and_then(|holder| holder.line.clone()),
            holders,
            ..self
        }
    }

    pub(super) fn of_spike(usual: Option<Spike>, recording: &Recording, lines: &Lines) -> Self {
        let (bytes, usual) = (super::spike::height(recording), usual.map(|spike| spike.usual_bytes));
        let when = recording.peak.as_ref().map(|peak| format!(" after {}", words::duration(peak.ms as f64 / 1000.0)));
        let from = usual.map(|usual| format!(", from a usual {}", words::size(usual as f64)));
        let summary = format!(
            "Memory shot up to {}{}{}.",
            words::size(bytes as f64),
            when.unwrap_or_default(),
            from.unwrap_or_default()
        );
        // A block that was allocated long before it was filled held no more at the peak than usual.
        let holders = explaining(LEAST_SHARE, lines.at_peak(usual));
        let holders = holders.or_else(|| explaining(LEAST_NAMED_SHARE, lines.at_peak(None))).unwrap_or_default();
        Self { advice: Some(words::SPIKE_ADVICE), ..Self::plain(Kind::Spike, summary, Some(bytes)) }.blaming(holders)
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
        let mut holders = lines.growing(cause.frames);
        let term = if cause.term == Gauge::Stranded { Gauge::Live } else { cause.term };
        holders.retain(|holder| lines::gauge(holder.memory) == term);
        let holders = explaining(LEAST_NAMED_SHARE, holders).unwrap_or_default();
        let is_size = cause.term != Gauge::Threads;
        let summary = words::summary(cause, header, &place.unwrap_or_default(), owner);
        Self {
            advice: Some(words::advice(
                cause.term,
                header,
                owner,
                holders.first().and_then(|holder| holder.line.as_ref()),
            )),
            bytes_per_second: cause.rate.filter(|_| is_size),
            process,
            owner: owner
                .filter(|_| !header.attached || cause.term != Gauge::OutsideHeap)
                .map(|owner| words::owner(owner).into()),
            ..Self::plain(words::kind(cause.term, header), summary, is_size.then_some(cause.bytes))
        }
        .blaming(holders)
    }

    /// For a run in which no term keeps growing.
    pub(super) fn without_cause(frames: &[Frame], cycles: &Cycles) -> Self {
        let least_rise = causes::least_rise(frames);
        let written = span::series(frames, |frame| frame.low.held().saturating_sub(frame.low.get(Gauge::Unwritten)));
        let unwritten = frames.last().map_or(0, |frame| frame.low.get(Gauge::Unwritten));
        let resident = span::series(frames, |frame| super::spike::highest(frame) as u64);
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
