//! One result, as text, as JSON and as a page.

mod chart;
mod page;
mod text;

use crate::recording::{Class, End, Gauge, Mark, Recording};
use crate::verdict::sites::{self, GrowingSite};
use crate::verdict::{self, Kind, Verdict};
use serde::Serialize;
use serde_json::{Map, Value};

/// Fields may be added to a version, and none is changed or taken away.
const JSON_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report<'a> {
    version: u32,
    command: &'a [String],
    #[serde(flatten)]
    end: End,
    /// False if the recording was cut off.
    complete: bool,
    verdict: Verdict,
    sites: Vec<GrowingSite>,
    classes: &'a [Class],
    timeline: Vec<Map<String, Value>>,
    marks: Vec<Label<'a>>,
    #[serde(skip)]
    recording: &'a Recording,
}

#[derive(Serialize)]
struct Label<'a> {
    seconds: f64,
    pid: i32,
    label: &'a str,
}

impl<'a> Report<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let timeline = recording.frames.iter().map(|frame| {
            let sizes = Gauge::TERMS.iter().map(|&(term, name, _)| (term, name));
            let sizes = sizes.chain([(Gauge::Resident, "resident"), (Gauge::Device, "device")]);
            let sizes = sizes.map(|(gauge, name)| (gauge, format!("{name}_bytes")));
            let counts = [(Gauge::Threads, "threads".into()), (Gauge::Descriptors, "descriptors".into())];
            let values = sizes.chain(counts).map(|(gauge, name)| (name, frame.mean.get(gauge).into()));
            values.chain([("seconds".to_owned(), frame.seconds().into())]).collect()
        });
        let (mut verdict, sites) = (verdict::judge(recording), sites::growing(recording));
        if recording.header.stacks && verdict.first.kind == Kind::Leak && sites.is_empty() {
            let note =
                "No call site grew: --stacks sees malloc and new, but not pools or a Rust program's own Millpond.";
            verdict.notes.push(note.to_owned());
        }
        let label = |mark: &'a Mark| Label { seconds: mark.seconds(), pid: mark.pid, label: &mark.label };
        let mut marks: Vec<_> = recording.marks.iter().map(label).collect();
        marks.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Self {
            version: JSON_VERSION,
            command: &recording.header.command,
            end: recording.ending(),
            complete: recording.end.is_some(),
            verdict,
            sites,
            classes: &recording.classes,
            timeline: timeline.collect(),
            marks,
            recording,
        }
    }

    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("all keys are strings") + "\n"
    }
}
