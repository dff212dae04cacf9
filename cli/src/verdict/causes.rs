//! Which terms grow, and in which process.

use super::cycles::Cycles;
use super::lines::Lines;
use super::phases::Phases;
use super::series::{self, total};
use super::trend::{self, Point};
use crate::recording::{Frame, Gauge, Program, Recording, Row};
use std::collections::BTreeMap;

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
/// The least rise in threads that is a cause. A pool that starts its threads on demand stays below it.
const LEAST_THREADS: f64 = 24.0;
/// Memory that grows by less than this for each new thread is put down to the threads.
const BYTES_PER_THREAD: f64 = MIB;
/// Workers' copies are a cause from this size, if they are a quarter of the job, and from the second if they are a twentieth.
const LARGE_COPIES: [f64; 2] = [32.0 * MIB, 128.0 * MIB];
/// A call is the last of a job if that ends within this time.
const LAST_CALL_MS: u64 = 500;
/// A worker that lives for less says nothing.
const LEAST_WORKER_SECONDS: f64 = 1.0;

/// What shows that a term grows.
#[derive(Clone, Copy, PartialEq)]
pub enum Evidence {
    /// Its total, or that of the processes that lasted.
    Total,
    /// One line's part of it, under swings that hide it in the total.
    Line,
    /// This many processes that have ended, each of which grew until then.
    Workers(usize),
    /// It grew during one call, with which the job ended.
    Call,
}

pub struct Cause<'a> {
    pub term: Gauge,
    pub evidence: Evidence,
    /// Where it was seen to grow.
    pub frames: &'a [Frame],
    /// In bytes or threads a second. `None` for copies that are large and no longer growing.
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
    rate(series::before_teardown(frames, |frame| frame.low.get(gauge)), cycles, gauge, LEAST_COUNT)
}

/// `gain` scores the processes of `frame`.
fn cause<'a>(
    term: Gauge,
    rate: Option<f64>,
    frames: &'a [Frame],
    frame: &Frame,
    gain: impl Fn(&Row) -> f64,
) -> Cause<'a> {
    let gains: Vec<_> = frame.processes.iter().map(|row| (row, gain(row))).filter(|&(_, gain)| gain > 0.0).collect();
    let most = gains.iter().max_by(|a, b| a.1.total_cmp(&b.1));
    let others = most.map_or(0, |most| gains.iter().filter(|(_, gain)| *gain >= most.1 / 10.0).count() - 1);
    let process = most.map(|(row, _)| (row.0, row.1));
    Cause { term, evidence: Evidence::Total, frames, rate, bytes: frame.low.get(term), process, others }
}

/// A cause in the processes whose `gauge` gained most.
fn gaining(term: Gauge, gauge: Gauge, rate: f64, frames: &[Frame]) -> Option<Cause<'_>> {
    let gain =
        |&Row(id, ..): &Row| trend::gain(&series::of(frames, |frame| frame.row(id).map_or(0, |row| row.2.get(gauge))));
    Some(cause(term, Some(rate), frames, frames.last()?, gain))
}

fn growing<'a>(frames: &'a [Frame], cycles: &Cycles, term: Gauge) -> Option<Cause<'a>> {
    // A program keeps touching new pages of its own code for a long time.
    let least_rise = least_rise(frames) * if term == Gauge::FileCache { 4.0 } else { 1.0 };
    let by_bytes = rate(frames, cycles, term, least_rise).map(|rate| (term, rate));
    let by_count = || {
        count_rate(frames, cycles, Gauge::SharedDescriptors).filter(|_| term == Gauge::SharedMemory)?;
        let bytes = total(frames, term);
        Some((Gauge::SharedDescriptors, trend::gain(&bytes).max(0.0) / trend::seconds(&bytes)))
    };
    let (gauge, rate) = by_bytes.or_else(by_count)?;
    let bytes = trend::last_floor(&total(frames, term), rate)? as u64;
    Some(Cause { bytes, ..gaining(term, gauge, rate, frames)? })
}

/// Workers stop copying when they have copied all, or are replaced each epoch. The memory is spent all the same.
fn large_copies(frames: &[Frame]) -> Option<Cause<'_>> {
    let copied = |frame: &Frame| frame.low.get(Gauge::CopyOnWrite);
    let frame = frames.iter().max_by_key(|frame| copied(frame))?;
    let most_held = frames.iter().map(|frame| frame.low.held() - frame.low.get(Gauge::Device)).max()?;
    let least = (LARGE_COPIES[0].max(most_held as f64 / 4.0)).min(LARGE_COPIES[1].max(most_held as f64 / 20.0));
    let is_large = copied(frame) as f64 >= least;
    is_large.then(|| cause(Gauge::CopyOnWrite, None, frames, frame, |row| row.2.get(Gauge::CopyOnWrite) as f64))
}

/// The largest comes first. Mapped files, which do no harm, count for a tenth.
fn in_totals<'a>(frames: &'a [Frame], cycles: &Cycles) -> Vec<Cause<'a>> {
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
    // The terms are differences of estimates, so a little of one's growth can show in another.
    let error = causes.first().map_or(0.0, |first| weight(first) / 25.0);
    let is_sure = |cause: &Cause| {
        cause.term == Gauge::Device || (cause.term == Gauge::CopyOnWrite && cause.bytes as f64 >= LARGE_COPIES[1])
    };
    causes.retain(|cause| weight(cause) >= error || is_sure(cause));

    if let Some(threads) = growing_threads(frames, cycles) {
        let is_private = |cause: &&Cause| matches!(cause.term, Gauge::Live | Gauge::OutsideHeap | Gauge::Stranded);
        let rate: f64 = causes.iter().filter(is_private).filter_map(|cause| cause.rate).sum();
        if Some(rate / BYTES_PER_THREAD) <= threads.rate {
            causes.retain(|cause| !is_private(&cause));
        }
        causes.insert(causes.iter().take_while(|cause| cause.term != Gauge::FileCache).count(), threads);
    }
    causes
}

fn growing_threads<'a>(frames: &'a [Frame], cycles: &Cycles) -> Option<Cause<'a>> {
    let frames = series::before_teardown(frames, |frame| frame.low.get(Gauge::Threads));
    gaining(Gauge::Threads, Gauge::Threads, rate(frames, cycles, Gauge::Threads, LEAST_THREADS)?, frames)
}

/// Lines whose live bytes keep growing, by more than others keep shrinking: a job may turn one thing into another.
fn in_lines<'a>(frames: &'a [Frame], lines: &Lines) -> Option<Cause<'a>> {
    let least_rise = 2.0 * least_rise(frames);
    let (mut rate, mut bytes, mut falling) = (0.0, 0.0, 0.0);
    for mut points in lines.heap_series(frames) {
        points.truncate(trend::before_last_fall(&points).len());
        if let Some(own) = trend::steady_growth(&points, least_rise) {
            (rate, bytes) = (rate + own, bytes + trend::last_floor(&points, own)?);
        } else if trend::gain(&points) < 0.0 {
            let mirrored: Vec<_> = points.iter().map(|&(time, value)| (time, -value)).collect();
            let fall = trend::gain(&mirrored).max(0.0) / trend::seconds(&points);
            falling += if trend::never_falls(&mirrored) { fall } else { 0.0 };
        }
    }
    (rate > 2.0 * falling).then_some(())?;
    Some(Cause { evidence: Evidence::Line, bytes: bytes as u64, ..gaining(Gauge::Live, Gauge::Live, rate, frames)? })
}

/// The part of a process's life up to its highest, its rate and the term that grew most, if it grew until its end.
/// A young heap posts its counters seldom, so the kernel's figure is asked first. That one stalls while the heap gives
/// back spare pages, and then live bytes still show the growth.
fn lifelong_growth(life: &[Frame], process: i32) -> Option<(&[Frame], f64, Gauge)> {
    let private = |frame: &Frame| {
        let gauges = frame.row(process)?.2;
        let others: u64 =
            [Gauge::FileCache, Gauge::SharedMemory, Gauge::CopyOnWrite].map(|term| gauges.get(term)).iter().sum();
        Some((frame.seconds(), gauges.get(Gauge::Resident).saturating_sub(others) as f64))
    };
    let series = [life.iter().filter_map(private).collect(), own(life, process, Gauge::Live)];
    series.iter().find_map(|points| growth_to_the_end(life, process, points))
}

fn growth_to_the_end<'a>(life: &'a [Frame], process: i32, points: &[Point]) -> Option<(&'a [Frame], f64, Gauge)> {
    let top = trend::highest(points)?;
    let rising = &points[..=points.iter().position(|point| point.1 == top)?];
    let seconds = trend::seconds(rising);
    (seconds >= LEAST_WORKER_SECONDS.max(0.8 * trend::seconds(points))).then_some(())?;
    // A short life is judged as if it had been just long enough.
    let stretch = (trend::LEAST_SECONDS / seconds).max(1.0);
    let stretched: Vec<_> = rising.iter().map(|(time, value)| (time * stretch, *value)).collect();
    let life = &life[..life.partition_point(|frame| frame.seconds() <= rising[rising.len() - 1].0)];
    let rate = trend::growth(&stretched, 3.0 * least_rise(life))? * stretch;
    let gains = [Gauge::Live, Gauge::OutsideHeap].map(|term| (term, trend::gain(&own(life, process, term))));
    let (term, gain) = gains.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    (gain > 0.25 * rate * seconds).then_some((life, rate, term))
}

/// Workers that are replaced before their growth shows in the total. The steps of a build or of a shell script are
/// no workers: a process counts if it is forked, repeats another's command, or lasts for half the run.
fn in_workers<'a>(frames: &'a [Frame], programs: &[Program]) -> Option<Cause<'a>> {
    let mut lives = BTreeMap::<i32, (usize, usize, u32)>::new();
    for (index, row) in
        frames.iter().enumerate().flat_map(|(index, frame)| frame.processes.iter().map(move |row| (index, row)))
    {
        let life = lives.entry(row.0).or_insert((index, index, row.1));
        (life.1, life.2) = (index, row.1);
    }
    lives.retain(|_, &mut (first, last, _)| series::seconds(&frames[first..=last]) >= LEAST_WORKER_SECONDS);
    let mut runs = BTreeMap::<u32, usize>::new();
    lives.values().for_each(|life| *runs.entry(life.2).or_default() += 1);
    let grown = lives.iter().filter_map(|(&id, &(first, last, number))| {
        let (life, program) = (&frames[first..=last], &programs[number as usize]);
        let is_worker = program.forked || runs[&number] > 1 || program.command.contains("multiprocessing");
        (is_worker || series::seconds(life) >= 0.5 * series::seconds(frames)).then_some(())?;
        Some((id, number, lifelong_growth(life, id)?))
    });
    let grown: Vec<_> = grown.collect();
    let &(id, number, (life, rate, term)) = grown.iter().max_by_key(|(_, _, (life, ..))| life.len())?;
    let ended = lives.values().filter(|life| life.1 + 1 < frames.len() && life.2 == number).count();
    let is_sure = (grown.len() >= 2 || series::seconds(life) >= trend::LEAST_SECONDS) && 3 * grown.len() >= ended;
    (is_sure && ended > 0).then_some(())?;
    let (evidence, bytes) = (Evidence::Workers(grown.len()), life.last()?.row(id)?.2.get(term));
    Some(Cause { term, evidence, frames: life, rate: Some(rate), bytes, process: Some((id, number)), others: 0 })
}

/// For a job that ran out of memory before any trend was sure: the term that climbed most, if it did so gradually.
fn in_climb(frames: &[Frame]) -> Option<Cause<'_>> {
    let rise = |term: &Gauge| {
        frames.last().zip(frames.first()).map(|(last, first)| last.low.get(*term).saturating_sub(first.low.get(*term)))
    };
    let term = TERMS.into_iter().filter(|term| !matches!(term, Gauge::FileCache | Gauge::Device)).max_by_key(rise)?;
    let least_rise = (4.0 * least_rise(frames)).max(0.1 * frames.last()?.low.held() as f64);
    gaining(term, term, trend::climb(&total(frames, term), least_rise)?, frames)
}

/// For a job that is little more than one call, and too short for a trend: that call, if it took most of the job's memory.
fn in_last_call<'a>(recording: &Recording, run: &'a [Frame]) -> Option<Cause<'a>> {
    let (call, end) = (recording.calls.last()?, run.last()?.ms);
    let until_ms = call.until_ms.filter(|&ms| ms + LAST_CALL_MS.max(end / 10) >= end)?;
    let frames = run
        .get(run.partition_point(|frame| frame.ms < call.from_ms)..run.partition_point(|frame| frame.ms < until_ms))?;
    let (points, most) = (total(frames, Gauge::Live), run.iter().map(|frame| frame.low.held()).max()?);
    let rise = Some(trend::highest(&points)? - points.first()?.1).filter(|&rise| rise >= most as f64 / 2.0)?;
    let cause = gaining(Gauge::Live, Gauge::Live, rise / trend::seconds(&points).max(0.1), frames)?;
    Some(Cause { evidence: Evidence::Call, ..cause })
}

/// The surest evidence that shows any harm. Totals come first, and a job's climb to its limit last.
pub fn find<'a>(recording: &Recording, phases: &Phases<'a>, cycles: &Cycles, lines: &Lines) -> Vec<Cause<'a>> {
    let is_harmful = |causes: &Vec<Cause>| causes.iter().any(|cause| cause.term != Gauge::FileCache);
    let at_work = phases.work.map(|frames| in_totals(frames, cycles)).unwrap_or_default();
    // What is freed at the end leaves stranded space behind, which is then no cause.
    let gathering = phases.gathering.filter(|_| at_work.iter().all(|cause| cause.term != Gauge::Live));
    let mut causes = gathering.map(|frames| in_totals(frames, cycles)).filter(is_harmful).unwrap_or(at_work);
    // Copies that are no longer growing hide no leak.
    if causes.iter().all(|cause| cause.term == Gauge::FileCache || cause.rate.is_none()) {
        let hidden = [phases.work, phases.gathering].into_iter().flatten().find_map(|frames| in_lines(frames, lines));
        let hidden = hidden.or_else(|| in_workers(phases.work.and(Some(phases.loaded))?, &recording.programs));
        causes.splice(..0, hidden.or_else(|| in_climb(phases.climb?)).or_else(|| in_last_call(recording, phases.run)));
    }
    causes
}
