//! What was seen of a run. A live run and a saved one are both built from records, so they give the same verdict.

pub mod authors;
mod checks;
mod file;
mod format;
mod gauges;
mod holders;
mod recorder;
#[cfg(test)]
mod tests;
mod timeline;

pub use file::{read, write};
pub use format::*;
pub use gauges::{Gauge, Gauges, kib};
pub use holders::*;
pub use recorder::Recorder;
pub use timeline::{MAX_PROCESSES, MAX_SITES};

use std::collections::HashMap;

/// The KiB of all the stacks that a site stands for, and the largest of them.
pub type Parts = (u32, Vec<(u32, u32)>);

#[derive(Clone)]
pub struct Recording {
    pub header: Header,
    pub frames: Vec<Frame>,
    pub programs: Vec<Program>,
    pub modules: Vec<Module>,
    pub places: Vec<Place>,
    pub sites: Vec<Site>,
    /// By site: the latest, and those before them.
    pub parts: HashMap<u32, Parts>,
    pub earlier_parts: HashMap<u32, Parts>,
    pub searches: Vec<Search>,
    pub calls: Vec<LongCall>,
    pub wait: Option<Wait>,
    pub exiting_ms: Option<u64>,
    pub names: HashMap<u32, Vec<Place>>,
    pub owners: HashMap<(u32, Gauge), Owner>,
    pub classes: Vec<Class>,
    pub notes: Vec<String>,
    pub marks: Vec<Mark>,
    pub peak: Option<Peak>,
    /// When the job last came close to a limit.
    pub near_limit: Option<(u64, Limit)>,
    /// `None` if it was cut off, or is not over.
    pub end: Option<End>,
    /// Known only to a reader that can see the run go on.
    pub is_running: bool,
}

impl Recording {
    fn new(header: Header) -> Self {
        Self {
            header,
            frames: Vec::new(),
            programs: Vec::new(),
            modules: Vec::new(),
            places: Vec::new(),
            sites: Vec::new(),
            parts: HashMap::new(),
            earlier_parts: HashMap::new(),
            searches: Vec::new(),
            calls: Vec::new(),
            wait: None,
            exiting_ms: None,
            names: HashMap::new(),
            owners: HashMap::new(),
            classes: Vec::new(),
            notes: Vec::new(),
            marks: Vec::new(),
            peak: None,
            near_limit: None,
            end: None,
            is_running: false,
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
            Record::Place(place) => self.places.push(place),
            Record::Parts { site, kib, parts } => {
                self.earlier_parts.extend(self.parts.insert(site, (kib, parts)).map(|earlier| (site, earlier)));
            }
            Record::Call(call) => {
                self.calls.pop_if(|last| last.from_ms == call.from_ms);
                self.calls.push(call);
            }
            Record::Exiting(ms) => self.exiting_ms = ms,
            Record::Search(search) => self.searches.push(search),
            Record::Wait(wait) => self.wait = Some(wait).filter(|wait| wait.requests > 0),
            Record::Peak(peak) => self.peak = Some(peak),
            Record::NearLimit { ms, limit } => self.near_limit = Some((ms, limit)),
            Record::End(end) => self.end = Some(end),
        }
    }

    /// Records that would build it again.
    fn into_records(self) -> Vec<Record> {
        let mut records: Vec<_> = self.programs.into_iter().map(Record::Program).collect();
        records.extend(self.modules.into_iter().map(Record::Module));
        records.extend(self.places.into_iter().map(Record::Place));
        records.extend(self.sites.into_iter().map(Record::Site));
        records.extend(self.searches.into_iter().map(Record::Search));
        records.push(Record::Exiting(self.exiting_ms));
        records.extend(self.calls.into_iter().map(Record::Call));
        records.extend(self.wait.map(Record::Wait));
        records.extend(self.earlier_parts.into_iter().chain(self.parts).map(|(site, (kib, parts))| Record::Parts {
            site,
            kib,
            parts,
        }));
        records.extend(self.names.into_iter().map(|(site, frames)| Record::Names { site, frames }));
        records.extend(self.frames.into_iter().map(Record::Frame));
        records.extend(self.owners.into_iter().map(|((program, term), owner)| Record::Owner { program, term, owner }));
        records.push(Record::Classes(self.classes));
        records.extend(self.notes.into_iter().map(Record::Note));
        records.extend(self.marks.into_iter().map(Record::Mark));
        records.extend(self.peak.map(Record::Peak));
        records.extend(self.near_limit.map(|(ms, limit)| Record::NearLimit { ms, limit }));
        records.extend(self.end.map(Record::End));
        records
    }

    /// The Python frames of a site, innermost first.
    pub fn python(&self, site: u32) -> Vec<&Place> {
        let Site { python, places, .. } = &self.sites[site as usize];
        python.iter().chain(places.iter().map(|&place| &self.places[place as usize])).collect()
    }

    /// A call in a module, as [`Place::address`] gives it.
    pub fn address(&self, (module, offset): (u32, u64)) -> String {
        format!("{}+{offset:#x}", self.modules[module as usize].path)
    }

    pub fn most_spilled(&self) -> u64 {
        self.frames.iter().map(|frame| frame.mean.get(Gauge::Spilled)).max().unwrap_or(0)
    }

    /// The recorded end, or the same figures from the frames.
    pub fn ending(&self) -> End {
        self.end.clone().unwrap_or_else(|| End {
            seconds: self.frames.last().map_or(0.0, Frame::seconds),
            peak_bytes: (self.frames.iter().map(|frame| u64::from(frame.peak_kib) * 1024))
                .chain(self.peak.as_ref().map(|peak| peak.bytes))
                .max()
                .unwrap_or(0),
            final_bytes: self.frames.last().map(|frame| frame.mean.get(Gauge::Resident)),
            ..End::default()
        })
    }
}
