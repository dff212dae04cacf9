//! What was seen of a run. A live run and a saved one are both built from records, so they give the same verdict.

mod file;
mod format;
mod gauges;
mod recorder;
#[cfg(test)]
mod tests;
mod timeline;

pub use file::read;
pub use format::*;
pub use gauges::{Gauge, Gauges, kib};
pub use recorder::Recorder;
pub use timeline::{MAX_PROCESSES, MAX_SITES};

use std::collections::HashMap;

pub struct Recording {
    pub header: Header,
    pub frames: Vec<Frame>,
    pub programs: Vec<Program>,
    pub modules: Vec<Module>,
    pub sites: Vec<Site>,
    pub names: HashMap<u32, Vec<Place>>,
    pub owners: HashMap<(u32, Gauge), Owner>,
    pub classes: Vec<Class>,
    pub notes: Vec<String>,
    pub marks: Vec<Mark>,
    /// `None` if it was cut off.
    pub end: Option<End>,
}

impl Recording {
    fn new(header: Header) -> Self {
        Self {
            header,
            frames: Vec::new(),
            programs: Vec::new(),
            modules: Vec::new(),
            sites: Vec::new(),
            names: HashMap::new(),
            owners: HashMap::new(),
            classes: Vec::new(),
            notes: Vec::new(),
            marks: Vec::new(),
            end: None,
        }
    }

    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Frame(frame) => timeline::append(&mut self.frames, frame),
            Record::Program(program) => self.programs.push(program),
            Record::Module(module) => self.modules.push(module),
            Record::Site(site) => self.sites.push(site),
            Record::Names { site, frames } => _ = self.names.insert(site, frames),
            Record::Owner { program, term, owner } => _ = self.owners.insert((program, term), owner),
            Record::Classes(classes) => self.classes = classes,
            Record::Note(note) => self.notes.push(note),
            Record::Mark(mark) => self.marks.push(mark),
            Record::End(end) => self.end = Some(end),
        }
    }

    /// The recorded end, or the same figures from the frames.
    pub fn ending(&self) -> End {
        self.end.clone().unwrap_or_else(|| End {
            seconds: self.frames.last().map_or(0.0, Frame::seconds),
            peak_bytes: self.frames.iter().map(|frame| u64::from(frame.peak_kib) * 1024).max().unwrap_or(0),
            final_bytes: self.frames.last().map(|frame| frame.mean.get(Gauge::Resident)),
            ..End::default()
        })
    }
}
