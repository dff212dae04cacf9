//! Which terms grow, and in which process.

use super::cycles::Cycles;
use super::span::series;
use super::trend::{self, Point};
use crate::recording::{Frame, Gauge, Row};

const MIB: f64 = (1 << 20) as f64;
const TERMS: [Gauge; 7] = [
    Gauge::Live,
    Gauge::Stranded,
    Gauge::CopyOnWrite,
    Gauge::SharedMemory,
    Gauge::OutsideHeap,
    Gauge::FileCache,
    Gauge::Device,
];
/// The least rise of a count that is mentioned.
const LEAST_COUNT: f64 = 10.0;

pub struct Cause {
    pub term: Gauge,
    /// In bytes a second. `None` for copies that are large and no longer growing.
    pub rate: Option<f64>,
    /// The term's floor at the end, or its highest if it has no rate.
    pub bytes: u64,
    /// The process that gained most, with its program, and how many others gained a tenth as much.
    pub process: Option<(i32, u32)>,
    pub others: usize,
}

/// Growth below this is within what caches and rounding do.
pub fn least_rise(frames: &[Frame]) -> f64 {
    let held = frames.last().map_or(0.0, |frame| frame.low.held() as f64);
    (held / 100.0).clamp(4.0 * MIB, 12.0 * MIB).max(held / 1000.0)
}

fn total(frames: &[Frame], gauge: Gauge) -> Vec<Point> {
    series(frames, |frame| frame.low.get(gauge))
}

fn own(frames: &[Frame], process: i32, gauge: Gauge) -> Vec<Point> {
    frames.iter().filter_map(|frame| Some((frame.seconds(), frame.row(process)?.2.get(gauge) as f64))).collect()
}

/// The growth of the tree, or else of the processes that lasted, which others that come and go may hide.
fn rate(frames: &[Frame], cycles: &Cycles, gauge: Gauge, least_rise: f64) -> Option<f64> {
    let whole = total(frames, gauge);
    cycles.growth(&whole, least_rise).or_else(|| {
        let each = frames.last()?.processes.iter().map(|row| own(frames, row.0, gauge));
        let lasting = each.filter(|points| trend::seconds(points) >= 0.75 * trend::seconds(&whole));
        lasting.filter_map(|points| cycles.growth(&points, least_rise)).reduce(|sum, rate| sum + rate)
    })
}

/// The rate of a count that grows.
pub fn count_rate(frames: &[Frame], cycles: &Cycles, gauge: Gauge) -> Option<f64> {
    rate(frames, cycles, gauge, LEAST_COUNT)
}

/// `gain` scores the processes of `frame`.
fn cause(term: Gauge, rate: Option<f64>, frame: &Frame, gain: impl Fn(&Row) -> f64) -> Cause {
    let gains: Vec<_> = frame.processes.iter().map(|row| (row, gain(row))).filter(|&(_, gain)| gain > 0.0).collect();
    let most = gains.iter().max_by(|a, b| a.1.total_cmp(&b.1));
    let others = most.map_or(0, |most| gains.iter().filter(|(_, gain)| *gain >= most.1 / 10.0).count() - 1);
    Cause { term, rate, bytes: frame.low.get(term), process: most.map(|(row, _)| (row.0, row.1)), others }
}

fn growing(frames: &[Frame], cycles: &Cycles, term: Gauge) -> Option<Cause> {
    // A program keeps touching new pages of its own code for a long time.
    let least_rise = least_rise(frames) * if term == Gauge::FileCache { 4.0 } else { 1.0 };
    let by_bytes = rate(frames, cycles, term, least_rise).map(|rate| (term, rate));
    let by_count = || {
        count_rate(frames, cycles, Gauge::SharedDescriptors).filter(|_| term == Gauge::SharedMemory)?;
        let bytes = total(frames, term);
        Some((Gauge::SharedDescriptors, trend::gain(&bytes).max(0.0) / trend::seconds(&bytes)))
    };
    let (evidence, rate) = by_bytes.or_else(by_count)?;
    let gain =
        |&Row(id, ..): &Row| trend::gain(&series(frames, |frame| frame.row(id).map_or(0, |row| row.2.get(evidence))));
    let bytes = trend::last_floor(&total(frames, term), rate)? as u64;
    Some(Cause { bytes, ..cause(term, Some(rate), frames.last()?, gain) })
}

/// Workers stop copying when they have copied all, or are replaced each epoch. The memory is spent all the same.
fn large_copies(frames: &[Frame]) -> Option<Cause> {
    let copied = |frame: &Frame| frame.low.get(Gauge::CopyOnWrite);
    let frame = frames.iter().max_by_key(|frame| copied(frame))?;
    let most_held = frames.iter().map(|frame| frame.low.held() - frame.low.get(Gauge::Device)).max()?;
    let is_large = copied(frame) as f64 >= (32.0 * MIB).max(most_held as f64 / 4.0);
    is_large.then(|| cause(Gauge::CopyOnWrite, None, frame, |row| row.2.get(Gauge::CopyOnWrite) as f64))
}

/// The largest comes first. Mapped files, which do no harm, count for a tenth.
pub fn find(frames: &[Frame], cycles: &Cycles) -> Vec<Cause> {
    let mut causes: Vec<_> = TERMS.into_iter().filter_map(|term| growing(frames, cycles, term)).collect();
    let rate_of = |term| causes.iter().find(|cause| cause.term == term).map(|cause| cause.rate.unwrap_or(0.0));
    // A growing heap strands some space on the side, and a shrinking one strands what it no longer uses.
    let live = total(frames, Gauge::Live);
    let live_rate = rate_of(Gauge::Live).unwrap_or_else(|| (trend::gain(&live) / trend::seconds(&live)).min(0.0));
    let is_side_effect = rate_of(Gauge::Stranded).is_some_and(|rate| rate < live_rate.max(-1.5 * live_rate));
    if rate_of(Gauge::CopyOnWrite).is_none() {
        causes.extend(large_copies(frames));
    }
    causes.retain(|cause| !(cause.term == Gauge::Stranded && is_side_effect));

    let seconds = trend::seconds(&live);
    let weight = |cause: &Cause| {
        let bytes = cause.rate.map_or(cause.bytes as f64, |rate| rate * seconds);
        if cause.term == Gauge::FileCache { bytes / 10.0 } else { bytes }
    };
    causes.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
    // The terms are differences of estimates, so a little of one's growth can spill into another.
    let spill = causes.first().map_or(0.0, |first| weight(first) / 25.0);
    causes.retain(|cause| weight(cause) >= spill || cause.term == Gauge::Device);
    causes
}
