//! One result, as text, as JSON and as a page.

pub mod changes;
mod chart;
mod dispatch;
mod flame;
mod page;
mod processes;
pub mod profile;
mod script;
pub mod stretch;
mod text;

use crate::recording::{Class, End, Gauge, Mark, Recording};
use crate::terminal;
use crate::verdict::holders::Held;
use crate::verdict::lines::Line;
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
    pub end: End,
    peak_spilled_bytes: u64,
    /// False if the recording was cut off.
    complete: bool,
    pub verdict: Verdict,
    sites: Vec<Line>,
    peak: Option<Peak>,
    classes: &'a [Class],
    timeline: Vec<Map<String, Value>>,
    marks: Vec<Label<'a>>,
    #[serde(skip)]
    recording: &'a Recording,
}

#[derive(Serialize)]
struct Peak {
    seconds: f64,
    bytes: u64,
    sites: Vec<Line>,
    held_by: Vec<Held>,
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
            let sizes = Gauge::TERMS.into_iter().chain([Gauge::SPILLED]).map(|(term, name, _)| (term, name));
            let sizes = sizes.chain([(Gauge::Resident, "resident"), (Gauge::Device, "device")]);
            let sizes = sizes.map(|(gauge, name)| (gauge, format!("{name}_bytes")));
            let counts = [(Gauge::Threads, "threads".into()), (Gauge::Descriptors, "descriptors".into())];
            let values = sizes.chain(counts).map(|(gauge, name)| (name, frame.mean.get(gauge).into()));
            values.chain([("seconds".to_owned(), frame.seconds().into())]).collect()
        });
        let (mut verdict, end) = (verdict::judge(recording), recording.ending());
        if recording.header.stacks && verdict.first.kind == Kind::Leak && verdict.first.lines.is_empty() {
            verdict.notes.push("No call site grew by enough to be told from the others.".to_owned());
        }
        // The sites of the first cause lead.
        let mut sites = std::mem::take(&mut verdict.growing);
        sites.sort_by_key(|site| verdict.first.lines.first().is_some_and(|first| first.memory != site.memory));
        let peak = recording.peak.as_ref().map(|peak| Peak {
            seconds: peak.ms as f64 / 1000.0,
            bytes: end.peak_bytes,
            sites: std::mem::take(&mut verdict.at_peak),
            held_by: verdict.largest_held_by.clone(),
        });
        let label = |mark: &'a Mark| Label { seconds: mark.seconds(), pid: mark.pid, label: &mark.label };
        let mut marks: Vec<_> = recording.marks.iter().map(label).collect();
        marks.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Self {
            version: JSON_VERSION,
            command: &recording.header.command,
            end,
            peak_spilled_bytes: recording.most_spilled(),
            complete: recording.end.is_some(),
            verdict,
            sites,
            peak,
            classes: &recording.classes,
            timeline: timeline.collect(),
            marks,
            recording,
        }
    }

    /// The lines that held the peak.
    fn at_peak(&self) -> &[Line] {
        self.peak.as_ref().map_or(&[], |peak| &peak.sites)
    }

    /// The stacks that it shows.
    pub fn stacks(&self) -> impl Iterator<Item = u32> {
        let findings = [&self.verdict.first].into_iter().chain(&self.verdict.second);
        let holders = findings.flat_map(|finding| &finding.lines).chain(&self.sites).chain(self.at_peak());
        holders.flat_map(|holder| &holder.stacks).map(|stack| stack.0)
    }

    pub fn json(&self) -> String {
        let text = serde_json::to_string_pretty(self).expect("all keys are strings") + "\n";
        // JSON itself asks for escapes only below the space.
        text.chars().fold(String::with_capacity(text.len()), |mut json, one| {
            if one > ' ' && terminal::is_control(one) {
                json += &format!("\\u{:04x}", u32::from(one))
            } else {
                json.push(one)
            }
            json
        })
    }
}
