//! Building a recording as the run goes, and sending it out a whole line at a time.

use super::{Frame, Header, Mark, Module, Place, Program, Record, Recording, Search, Site, timeline};
use serde::Serialize;
use std::collections::HashMap;
use std::sync::mpsc::Sender;

/// The bytes of the file that each kind of description may take. The frames are bounded by being merged.
const PROGRAM_BYTES: usize = 1 << 20;
const SITE_BYTES: usize = 4 << 20;
const REMARK_BYTES: usize = 1 << 20;
const SEARCH_BYTES: usize = 1 << 20;
const MARK_BYTES: usize = 1 << 20;
/// After this many marks, those of one kind and process are kept only several frames apart.
const DENSE_MARKS: usize = 1000;
const FRAMES_BETWEEN_MARKS: u64 = 16;

pub struct Recorder {
    pub recording: Recording,
    /// Each line goes to all of these.
    outputs: Vec<Sender<Vec<u8>>>,
    /// Samples that are not written yet, because the next may fall in the same frame.
    pending: Option<Frame>,
    programs: HashMap<(Program, u64), u32>,
    modules: HashMap<Module, u32>,
    places: HashMap<Place, u32>,
    program_bytes: usize,
    site_bytes: usize,
    remark_bytes: usize,
    search_bytes: usize,
    mark_bytes: usize,
    /// By kind and process: the time of the last that was kept.
    last_marks: HashMap<(String, i32), u64>,
}

impl Recorder {
    pub fn new(header: Header, outputs: Vec<Sender<Vec<u8>>>) -> Self {
        let mut recorder = Self {
            recording: Recording::new(header.clone()),
            outputs,
            pending: None,
            programs: HashMap::new(),
            modules: HashMap::new(),
            places: HashMap::new(),
            program_bytes: 0,
            site_bytes: 0,
            remark_bytes: 0,
            search_bytes: 0,
            mark_bytes: 0,
            last_marks: HashMap::new(),
        };
        recorder.write(&header);
        recorder
    }

    /// Returns the length of the line.
    fn write(&mut self, value: &impl Serialize) -> usize {
        let mut line = serde_json::to_vec(value).expect("records have no maps");
        line.push(b'\n');
        self.outputs.retain(|output| output.send(line.clone()).is_ok());
        line.len()
    }

    pub fn push(&mut self, record: Record) -> usize {
        let len = self.write(&record);
        self.recording.apply(record);
        len
    }

    pub fn sample(&mut self, sample: Frame) {
        match &mut self.pending {
            Some(frame) if frame.has_room_for(&sample, sample.ms) => frame.absorb(sample),
            _ => {
                self.flush();
                self.pending = Some(sample);
            }
        }
    }

    pub fn flush(&mut self) {
        if let Some(frame) = self.pending.take() {
            self.push(Record::Frame(frame));
        }
    }

    /// A record that the verdict can do without.
    pub fn remark(&mut self, record: Record) {
        if self.remark_bytes < REMARK_BYTES {
            self.remark_bytes += self.push(record);
        }
    }

    /// One that no longer fits takes the place of the latest here, and is not written.
    pub fn search(&mut self, search: Search) {
        if self.search_bytes < SEARCH_BYTES {
            self.search_bytes += self.push(Record::Search(search));
        } else if let Some(latest) = self.recording.searches.last_mut() {
            *latest = search;
        }
    }

    pub fn mark(&mut self, mark: Mark) {
        let (series, gap) = ((mark.kind(), mark.pid), FRAMES_BETWEEN_MARKS * timeline::width(mark.ms));
        let is_due = self.last_marks.get(&series).is_none_or(|last| mark.ms >= last + gap);
        if self.mark_bytes < MARK_BYTES && (is_due || self.recording.marks.len() < DENSE_MARKS) {
            self.last_marks.insert(series, mark.ms);
            self.mark_bytes += self.push(Record::Mark(mark));
        }
    }

    pub fn note(&mut self, note: &str) {
        if !self.recording.notes.iter().any(|known| known == note) {
            self.push(Record::Note(note.to_owned()));
        }
    }

    /// `arguments` is a hash that tells apart programs with one name, and is not recorded. A job with ever new command lines
    /// comes to be named by first words, and then not at all.
    pub fn program(&mut self, program: Program, arguments: u64) -> u32 {
        let mut key = (program, arguments);
        if !self.programs.contains_key(&key) && self.program_bytes > PROGRAM_BYTES / 2 {
            key.0.command.truncate(key.0.command.find(' ').unwrap_or(usize::MAX));
            key.1 = 0;
        }
        if !self.programs.contains_key(&key) && self.program_bytes > PROGRAM_BYTES {
            key.0 = Program::default();
        }
        self.programs.get(&key).copied().unwrap_or_else(|| {
            self.program_bytes += self.push(Record::Program(key.0.clone()));
            *self.programs.entry(key).or_insert(self.recording.programs.len() as u32 - 1)
        })
    }

    /// How much of the room for sites is used, from 0 to 1 or a little more.
    pub fn site_share(&self) -> f64 {
        self.site_bytes as f64 / SITE_BYTES as f64
    }

    pub fn module(&mut self, module: Module) -> u32 {
        self.modules.get(&module).copied().unwrap_or_else(|| {
            self.site_bytes += self.push(Record::Module(module.clone()));
            *self.modules.entry(module).or_insert(self.recording.modules.len() as u32 - 1)
        })
    }

    /// `annotate` adds the source text to a place that is new.
    pub fn place(&mut self, place: &Place, annotate: impl FnOnce(&mut Place)) -> u32 {
        self.places.get(place).copied().unwrap_or_else(|| {
            let mut annotated = place.clone();
            annotate(&mut annotated);
            self.site_bytes += self.push(Record::Place(annotated));
            *self.places.entry(place.clone()).or_insert(self.recording.places.len() as u32 - 1)
        })
    }

    pub fn parts(&mut self, site: u32, kib: u32, parts: Vec<(u32, u32)>) {
        self.site_bytes += self.push(Record::Parts { site, kib, parts });
    }

    pub fn site(&mut self, site: Site) -> u32 {
        self.site_bytes += self.push(Record::Site(site));
        self.recording.sites.len() as u32 - 1
    }
}
