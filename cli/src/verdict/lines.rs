//! The user's lines: the sites that share one are merged, and each is given its share of the growth or of the peak.

use super::remedies::{self, Remedy};
use super::span;
use super::trend::{self, Point};
use crate::recording::{Frame, Gauge, Memory, Place, Recording, authors};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

const LEAST_BYTES: f64 = (1 << 20) as f64;
const LEAST_THREADS: f64 = 4.0;
/// How many sites are looked at, besides those of the peak, and how many lines are reported.
const CANDIDATES: usize = 160;
const REPORTED: usize = 10;
/// The most stacks of one line.
const MAX_STACKS: usize = 32;
/// Stacks with no line of the user's are one site if this many of their innermost calls agree.
const TELLING_CALLS: usize = 5;
/// A remedy has to fit this share of a line's stacks.
const LEAST_REMEDY_SHARE: f64 = 0.25;

/// What one line holds, or has gained.
#[derive(Clone, Serialize)]
pub struct Holder {
    pub memory: Memory,
    /// For threads, 0.
    pub bytes: u64,
    pub bytes_per_second: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threads: Option<u64>,
    /// From 0 to 1.
    pub share: f64,
    pub line: Option<Place>,
    /// Of its largest stack. Innermost first, here and in `python`.
    pub frames: Vec<Place>,
    pub python: Vec<Place>,
    /// Whether another thread allocated while the line waited.
    pub is_waiting: bool,
    #[serde(serialize_with = "advice")]
    pub remedy: Option<&'static Remedy>,
    /// Its largest stacks, each with its share of the line.
    #[serde(skip)]
    pub stacks: Vec<(u32, f64)>,
}

fn advice<S: serde::Serializer>(remedy: &Option<&Remedy>, serializer: S) -> Result<S::Ok, S::Error> {
    remedy.map(|remedy| remedy.advice).serialize(serializer)
}

struct Line {
    memory: Memory,
    sites: Vec<u32>,
}

pub struct Lines<'a> {
    recording: &'a Recording,
    lines: Vec<Line>,
}

/// The sites that held most over the run, largest first, and then those of the peak.
pub fn candidates(recording: &Recording) -> Vec<u32> {
    let mut sums = BTreeMap::<u32, u64>::new();
    for &(site, kib) in recording.frames.iter().flat_map(|frame| &frame.sites) {
        let is_threads = recording.sites[site as usize].memory == Memory::Threads;
        *sums.entry(site).or_default() += u64::from(kib) * if is_threads { 256 } else { 1 };
    }
    let mut sites: Vec<_> = sums.keys().copied().collect();
    sites.sort_by_key(|site| Reverse(sums[site]));
    sites.truncate(CANDIDATES);
    let at_peak: BTreeSet<_> = recording.peak.iter().flat_map(|peak| &peak.sites).map(|row| row.0).collect();
    let more: Vec<_> = at_peak.into_iter().filter(|site| !sites.contains(site)).collect();
    [sites, more].concat()
}

/// The native frames of a site. Those that have not been given names have their addresses.
pub fn native_frames(recording: &Recording, site: u32) -> Vec<Place> {
    recording.names.get(&site).cloned().unwrap_or_else(|| {
        let unnamed = |&call| Place { address: Some(recording.address(call)), ..Place::default() };
        recording.sites[site as usize].calls.iter().map(unnamed).collect()
    })
}

/// The innermost native frames that say something about the program.
pub fn telling(frames: &[Place]) -> impl Iterator<Item = &Place> {
    let has_names = frames.iter().any(|place| place.function.is_some() && !authors::is_plumbing(place));
    let is_telling = move |place: &&Place| !authors::is_plumbing(place) && (place.function.is_some() || !has_names);
    // A caller without a name still has an address to look up.
    let mut frames = frames.iter().skip_while(|place| authors::is_plumbing(place));
    frames.next().into_iter().chain(frames.filter(is_telling)).take(TELLING_CALLS)
}

fn python_line(recording: &Recording, site: u32) -> Option<&Place> {
    let frames = recording.python(site);
    Some(frames[authors::python_line(&frames)?])
}

/// What remedies are looked for in.
fn clues(recording: &Recording, site: u32) -> String {
    let native = native_frames(recording, site);
    let text = |place: &Place| {
        let [address, file, function, source, context] =
            [&place.address, &place.file, &place.function, &place.source, &place.context]
                .map(|part| part.as_deref().unwrap_or_default());
        format!("{address}{file} {function}\n{source}\n{context}")
    };
    native.iter().chain(recording.python(site)).map(text).collect()
}

impl Line {
    fn bytes(&self, rows: &[(u32, u32)]) -> u64 {
        let kib = |site| rows.binary_search_by_key(site, |row| row.0).map_or(0, |index| u64::from(rows[index].1));
        self.sites.iter().map(kib).sum::<u64>() * 1024
    }

    fn series(&self, frames: &[Frame]) -> Vec<Point> {
        span::series(frames, |frame| self.bytes(&frame.sites))
    }
}

impl<'a> Lines<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let (mut lines, mut indices) = (Vec::new(), HashMap::new());
        for site in candidates(recording) {
            let (memory, native) = (recording.sites[site as usize].memory, native_frames(recording, site));
            let line = python_line(recording, site).or_else(|| native.iter().find(|place| authors::is_users(place)));
            let line = line.map(|place| Place { file: place.file.clone(), line: place.line, ..Place::default() });
            let key = line.map_or_else(|| telling(&native).cloned().collect(), |line| vec![line]);
            let index = *indices.entry((memory, key)).or_insert(lines.len());
            lines.extend((index == lines.len()).then_some(Line { memory, sites: Vec::new() }));
            lines[index].sites.push(site);
        }
        Self { recording, lines }
    }

    /// The live bytes of each line on the heap.
    pub fn heap_series(&self, frames: &[Frame]) -> impl Iterator<Item = Vec<Point>> {
        self.lines.iter().filter(|line| line.memory == Memory::Heap).map(|line| line.series(frames))
    }

    /// The lines that grew, largest first.
    pub fn growing(&self, frames: &[Frame]) -> Vec<Holder> {
        // What a program builds at its start is no growth.
        let gain =
            |points: &[Point]| trend::sure_gain(trend::part(trend::before_last_fall(points), 0.12, 1.0)).max(0.0);
        let seconds = 0.88 * span::seconds(frames);
        let gains =
            self.lines.iter().map(|line| (line, gain(&line.series(frames)))).filter(|_| seconds > 0.0).collect();
        let whole = |memory| gain(&span::series(frames, |frame| frame.low.get(gauge(memory))));
        let late = frames.last().map_or(&[][..], |frame| &frame.sites);
        let holders = self.largest(gains, late, |memory| (Some(memory), whole(memory)));
        holders.into_iter().map(|holder| Holder { bytes_per_second: holder.bytes as f64 / seconds, ..holder }).collect()
    }

    /// What held the peak, largest first. With the job's `usual` size, only what each line held beyond its own.
    pub fn at_peak(&self, usual: Option<u64>) -> Vec<Holder> {
        let Some(peak) = &self.recording.peak else { return Vec::new() };
        let frames = span::after_loading(&self.recording.frames);
        let usual_of = |line: &Line| {
            let mut sizes: Vec<_> = span::evenly(frames).map(|frame| line.bytes(&frame.sites)).collect();
            sizes.sort_unstable();
            sizes.get(sizes.len() / 3).copied().filter(|_| usual.is_some()).unwrap_or(0)
        };
        let lines = self.lines.iter().filter(|line| line.memory.is_on_host());
        let sizes = lines.map(|line| (line, line.bytes(&peak.sites).saturating_sub(usual_of(line)) as f64));
        let whole = peak.bytes.saturating_sub(usual.unwrap_or(0)) as f64;
        self.largest(sizes.collect(), &peak.sites, |_| (None, whole))
    }

    /// `whole` gives the kind of memory that a line's share is of, or `None` for all, and how much of that there is.
    /// `rows` say how a line is divided between its sites.
    fn largest(
        &self,
        mut sizes: Vec<(&Line, f64)>,
        rows: &[(u32, u32)],
        whole: impl Fn(Memory) -> (Option<Memory>, f64),
    ) -> Vec<Holder> {
        sizes.sort_by(|a, b| b.1.total_cmp(&a.1));
        let least = |memory| match memory {
            Memory::Threads => LEAST_THREADS * 1024.0,
            _ => LEAST_BYTES.max(sizes[0].1 / 50.0),
        };
        let holder = |&(line, bytes): &(&Line, f64)| {
            let (kind, whole) = whole(line.memory);
            let sum: f64 =
                sizes.iter().filter(|other| kind.is_none_or(|kind| kind == other.0.memory)).map(|other| other.1).sum();
            self.holder(line, bytes as u64, bytes / sum.max(whole), rows)
        };
        let shown = |is_threads: bool| {
            let sizes = sizes.iter().filter(move |(line, bytes)| {
                (line.memory == Memory::Threads) == is_threads && *bytes >= least(line.memory)
            });
            sizes.take(REPORTED).map(holder)
        };
        let mut holders: Vec<_> = shown(false).collect();
        let threads: Vec<_> = shown(true).take(3).collect();
        holders.truncate(REPORTED - threads.len());
        holders.into_iter().chain(threads).collect()
    }

    fn stacks(&self, line: &Line, rows: &[(u32, u32)]) -> Vec<(u32, f64)> {
        let weight = |&site: &u32| 1.0 + Line { memory: line.memory, sites: vec![site] }.bytes(rows) as f64;
        let (whole, mut shares) = (line.sites.iter().map(weight).sum::<f64>(), BTreeMap::<u32, f64>::new());
        for site in &line.sites {
            let own = (1, vec![(*site, 1)]);
            let (kib, parts) = self.recording.parts.get(site).filter(|(_, parts)| !parts.is_empty()).unwrap_or(&own);
            let kib = parts.iter().map(|part| f64::from(part.1)).sum::<f64>().max(f64::from(*kib)).max(1.0);
            for &(stack, part) in parts {
                *shares.entry(stack).or_default() += weight(site) / whole * f64::from(part) / kib;
            }
        }
        let mut stacks: Vec<_> = shares.into_iter().collect();
        stacks.sort_by(|a, b| b.1.total_cmp(&a.1));
        stacks.truncate(MAX_STACKS);
        stacks
    }

    fn holder(&self, line: &Line, bytes: u64, share: f64, rows: &[(u32, u32)]) -> Holder {
        let (recording, stacks) = (self.recording, self.stacks(line, rows));
        let may_have_remedy =
            |stack: &&(u32, f64)| line.memory != Memory::Threads && !authors::is_import(&recording.python(stack.0));
        let mut votes = BTreeMap::<usize, f64>::new();
        for &(stack, share) in stacks.iter().filter(may_have_remedy) {
            remedies::find(&clues(recording, stack)).inspect(|&remedy| *votes.entry(remedy).or_default() += share);
        }
        let least = LEAST_REMEDY_SHARE * stacks.iter().map(|stack| stack.1).sum::<f64>();
        let remedy = votes.into_iter().find(|&(_, share)| share >= least).map(|(remedy, _)| remedies::get(remedy));

        let largest = stacks[0].0;
        let (frames, site) = (native_frames(recording, largest), &recording.sites[largest as usize]);
        let place = frames.iter().find(|place| authors::is_users(place)).or(python_line(recording, largest)).cloned();
        let threads = (line.memory == Memory::Threads).then_some(bytes / 1024);
        Holder {
            memory: line.memory,
            bytes: if threads.is_some() { 0 } else { bytes },
            bytes_per_second: 0.0,
            threads,
            share,
            line: place.map(|place| Place { context: None, ..place }),
            frames,
            python: recording
                .python(largest)
                .into_iter()
                .map(|place| Place { context: None, ..place.clone() })
                .collect(),
            is_waiting: site.waiting > 0,
            remedy,
            stacks,
        }
    }
}

/// The term that sites of this kind are a part of.
pub fn gauge(memory: Memory) -> Gauge {
    match memory {
        Memory::Heap => Gauge::Live,
        Memory::Shared => Gauge::SharedMemory,
        Memory::Device => Gauge::Device,
        Memory::OutsideHeap => Gauge::OutsideHeap,
        Memory::Threads => Gauge::Threads,
    }
}
