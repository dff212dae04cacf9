//! The user's lines: the sites that share one are merged, and each is given its share of the growth or of the peak.

use super::remedies::{self, Remedy};
use super::series;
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
const COMPARED_CALLS: usize = 5;
/// A line is divided between this many places in the package that it calls, from this share of it.
const INNER_PLACES: usize = 3;
const LEAST_INNER_SHARE: f64 = 0.1;
/// A remedy has to fit this share of a line's stacks.
const LEAST_REMEDY_SHARE: f64 = 0.25;

/// What one line holds, or has gained.
#[derive(Clone, Serialize)]
pub struct Line {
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
    /// The sites that it stands for.
    #[serde(skip)]
    pub sites: Vec<u32>,
    /// Whether it stands for all lines that import libraries.
    #[serde(skip)]
    pub is_import: bool,
    /// Where its bytes were allocated inside the package that it calls, each with its share.
    #[serde(skip)]
    pub inside: Vec<(Place, f64)>,
}

fn advice<S: serde::Serializer>(remedy: &Option<&Remedy>, serializer: S) -> Result<S::Ok, S::Error> {
    remedy.map(|remedy| remedy.advice).serialize(serializer)
}

/// The sites that share a line.
struct Group {
    memory: Memory,
    is_import: bool,
    sites: Vec<u32>,
}

pub struct Lines<'a> {
    recording: &'a Recording,
    lines: Vec<Group>,
}

/// The sites that held most over the run, largest first, and then those of the peak and of the latest search.
pub fn candidates(recording: &Recording) -> Vec<u32> {
    let mut sums = BTreeMap::<u32, u64>::new();
    for &(site, kib) in recording.frames.iter().flat_map(|frame| &frame.sites) {
        let is_threads = recording.sites[site as usize].memory == Memory::Threads;
        *sums.entry(site).or_default() += u64::from(kib) * if is_threads { 256 } else { 1 };
    }
    let mut sites: Vec<_> = sums.keys().copied().collect();
    sites.sort_by_key(|site| Reverse(sums[site]));
    sites.truncate(CANDIDATES);
    let sought = recording.searches.last().into_iter().flat_map(|search| &search.sites);
    let at_peak: BTreeSet<_> =
        recording.peak.iter().flat_map(|peak| &peak.sites).chain(sought).map(|row| row.0).collect();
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
pub fn meaningful(frames: &[Place]) -> impl Iterator<Item = &Place> {
    let has_names = frames.iter().any(|place| place.function.is_some() && !authors::is_plumbing(place));
    let is_meaningful = move |place: &&Place| !authors::is_plumbing(place) && (place.function.is_some() || !has_names);
    // A caller without a name still has an address to look up.
    let mut frames = frames.iter().skip_while(|place| authors::is_plumbing(place));
    frames.next().into_iter().chain(frames.filter(is_meaningful)).take(COMPARED_CALLS)
}

pub fn python_line(recording: &Recording, site: u32) -> Option<&Place> {
    let frames = recording.python(site);
    Some(frames[authors::python_line(&frames)?])
}

/// What remedies are looked for in: the files and functions of a stack.
fn clues(recording: &Recording, site: u32) -> String {
    let native = native_frames(recording, site);
    let text = |place: &Place| {
        let [address, file, function] =
            [&place.address, &place.file, &place.function].map(|part| part.as_deref().unwrap_or_default());
        format!("{address}{file} {function}\n")
    };
    let waiting = (recording.sites[site as usize].waiting > 0).then(|| remedies::ON_ANOTHER_THREAD.to_owned());
    native.iter().chain(recording.python(site)).map(text).chain(waiting).collect()
}

/// The innermost frame of the package that a stack's line calls.
fn inner_frame(recording: &Recording, site: u32) -> Option<&Place> {
    let frames = recording.python(site);
    let mut inner = frames[..authors::python_line(&frames)?].iter().copied();
    fn package(place: &Place) -> Option<&str> {
        authors::package(place.file.as_deref()?)
    }
    let called = inner.clone().rev().find_map(package)?;
    inner.find(|place| package(place) == Some(called))
}

fn bytes_of(sites: &[u32], rows: &[(u32, u32)]) -> u64 {
    let kib = |site| rows.binary_search_by_key(site, |row| row.0).map_or(0, |index| u64::from(rows[index].1));
    sites.iter().map(kib).sum::<u64>() * 1024
}

impl Group {
    fn bytes(&self, rows: &[(u32, u32)]) -> u64 {
        bytes_of(&self.sites, rows)
    }

    fn series(&self, frames: &[Frame]) -> Vec<Point> {
        series::of(frames, |frame| self.bytes(&frame.sites))
    }
}

impl<'a> Lines<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let (mut lines, mut indices) = (Vec::new(), HashMap::new());
        for site in candidates(recording) {
            let (memory, native) = (recording.sites[site as usize].memory, native_frames(recording, site));
            let line = python_line(recording, site).or_else(|| native.iter().find(|place| authors::is_users(place)));
            let line = line.map(|place| Place { file: place.file.clone(), line: place.line, ..Place::default() });
            let key = line.map_or_else(|| meaningful(&native).cloned().collect(), |line| vec![line]);
            let is_import = authors::is_import(&recording.python(site));
            let index = *indices.entry((memory, Some(key).filter(|_| !is_import))).or_insert(lines.len());
            lines.extend((index == lines.len()).then_some(Group { memory, is_import, sites: Vec::new() }));
            lines[index].sites.push(site);
        }
        Self { recording, lines }
    }

    /// The live bytes of each line on the heap.
    pub fn heap_series(&self, frames: &[Frame]) -> impl Iterator<Item = Vec<Point>> {
        self.lines.iter().filter(|line| line.memory == Memory::Heap).map(|line| line.series(frames))
    }

    /// The lines that grew, largest first. Their bytes are shares of the growth of all `terms` together.
    pub fn growing(&self, frames: &[Frame], terms: &[Gauge]) -> Vec<Line> {
        // What a program builds at its start is no growth.
        let gain =
            |points: &[Point]| trend::sure_gain(trend::part(trend::before_last_fall(points), 0.12, 1.0)).max(0.0);
        let seconds = 0.88 * series::seconds(frames);
        let groups = self.lines.iter().filter(|line| seconds > 0.0 && terms.contains(&gauge(line.memory)));
        let gains: Vec<_> = groups.map(|line| (line, gain(&line.series(frames)))).collect();
        let whole = |are_threads: bool| {
            let terms = terms.iter().filter(|&&term| (term == Gauge::Threads) == are_threads);
            terms.map(|&term| gain(&series::total(frames, term))).sum()
        };
        let mut lines =
            self.largest(gains, frames.last().map_or(&[], |frame| &frame.sites), [whole(false), whole(true)]);
        lines.iter_mut().for_each(|line| line.bytes_per_second = line.bytes as f64 / seconds);
        lines
    }

    /// The lines of `rows`, largest first, as shares of `whole` bytes.
    pub fn in_rows(&self, rows: &[(u32, u32)], whole: u64) -> Vec<Line> {
        let sizes =
            self.lines.iter().filter(|line| line.memory != Memory::Threads).map(|line| (line, line.bytes(rows) as f64));
        self.largest(sizes.collect(), rows, [whole as f64, 0.0])
    }

    /// What held the peak, largest first. With the job's `usual` size in some frames, only what each line held beyond its own.
    pub fn at_peak(&self, usual: Option<(u64, &[Frame])>) -> Vec<Line> {
        let Some(peak) = &self.recording.peak else { return Vec::new() };
        let (usual, frames) = usual.unwrap_or_default();
        let usual_of = |line: &Group| {
            let mut sizes: Vec<_> = series::evenly(frames).map(|frame| line.bytes(&frame.sites)).collect();
            sizes.sort_unstable();
            sizes.get(sizes.len() / 3).copied().unwrap_or(0)
        };
        let lines = self.lines.iter().filter(|line| line.memory.is_on_host());
        let sizes = lines.map(|line| (line, line.bytes(&peak.sites).saturating_sub(usual_of(line)) as f64));
        // All that imports hold is one row, on the heap or outside it.
        let (mut imports, mut sizes): (Vec<_>, Vec<_>) = sizes.partition(|(line, _)| line.is_import);
        imports.sort_by_key(|(line, _)| line.memory != Memory::Heap);
        sizes.extend(imports.first().map(|(line, _)| (*line, imports.iter().map(|import| import.1).sum())));
        let whole = peak.bytes.saturating_sub(usual) as f64;
        self.largest(sizes, &peak.sites, [whole, 0.0])
    }

    /// `wholes` are the bytes and the threads that shares are shares of. `rows` say how a line is divided between its sites.
    fn largest(&self, mut sizes: Vec<(&Group, f64)>, rows: &[(u32, u32)], wholes: [f64; 2]) -> Vec<Line> {
        sizes.sort_by(|a, b| b.1.total_cmp(&a.1));
        let least = |memory| match memory {
            Memory::Threads => LEAST_THREADS * 1024.0,
            _ => LEAST_BYTES.max(sizes[0].1 / 50.0),
        };
        let line = |&(line, bytes): &(&Group, f64)| {
            let is_threads = |line: &Group| line.memory == Memory::Threads;
            let sum: f64 =
                sizes.iter().filter(|other| is_threads(other.0) == is_threads(line)).map(|other| other.1).sum();
            self.line(line, bytes as u64, bytes / sum.max(wholes[usize::from(is_threads(line))]), rows)
        };
        let shown = |is_threads: bool| {
            let sizes = sizes.iter().filter(move |(line, bytes)| {
                (line.memory == Memory::Threads) == is_threads && *bytes >= least(line.memory)
            });
            sizes.take(REPORTED).map(line)
        };
        let mut lines: Vec<_> = shown(false).collect();
        let threads: Vec<_> = shown(true).take(3).collect();
        lines.truncate(REPORTED - threads.len());
        lines.into_iter().chain(threads).collect()
    }

    fn stacks(&self, line: &Group, rows: &[(u32, u32)]) -> Vec<(u32, f64)> {
        let weight = |&site: &u32| 1.0 + bytes_of(&[site], rows) as f64;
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

    fn inside(&self, stacks: &[(u32, f64)]) -> Vec<(Place, f64)> {
        let mut places = Vec::<(Place, f64)>::new();
        for (place, share) in
            stacks.iter().filter_map(|&(stack, share)| Some((inner_frame(self.recording, stack)?, share)))
        {
            match places.iter_mut().find(|known| known.0 == *place) {
                Some(known) => known.1 += share,
                None => places.push((place.clone(), share)),
            }
        }
        places.sort_by(|a, b| b.1.total_cmp(&a.1));
        places.retain(|place| place.1 >= LEAST_INNER_SHARE);
        places.truncate(INNER_PLACES);
        places
    }

    fn line(&self, line: &Group, bytes: u64, share: f64, rows: &[(u32, u32)]) -> Line {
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
        Line {
            memory: line.memory,
            bytes: if threads.is_some() { 0 } else { bytes },
            bytes_per_second: 0.0,
            threads,
            share,
            line: place,
            frames,
            python: recording.python(largest).into_iter().cloned().collect(),
            is_waiting: site.waiting > 0,
            remedy,
            inside: self.inside(&stacks),
            stacks,
            sites: line.sites.clone(),
            is_import: line.is_import,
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
