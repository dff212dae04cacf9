//! The verdict on recordings of real programs, whose answers are known from how the programs were written.
//!
//! `scripts/record-verdicts` makes them, on a quiet machine and on a busy one. A change to a rule is judged against all at once.

use crate::recording;
use crate::report::Report;
use flate2::read::GzDecoder;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::BufReader;
use std::path::Path;

/// The labels are model-labelled.
#[derive(Deserialize)]
struct Label {
    /// The verdict's kind is one of these.
    kinds: Vec<String>,
    /// Its text has each of these, and none of those.
    #[serde(default)]
    says: Vec<String>,
    #[serde(default)]
    never: Vec<String>,
}

#[test]
fn every_labelled_recording_gets_its_verdict() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/verdicts");
    let labels: BTreeMap<String, Label> =
        serde_json::from_slice(&fs::read(folder.join("labels.json")).unwrap()).unwrap();
    let mut wrong = Vec::new();
    for ((name, label), machine) in labels.iter().flat_map(|case| ["quiet", "busy"].map(|machine| (case, machine))) {
        let file = File::open(folder.join(format!("{name}.{machine}.jsonl.gz"))).unwrap();
        let recording = recording::read(BufReader::new(GzDecoder::new(file))).unwrap();
        let report = Report::new(&recording);
        let (kind, text) = (report.verdict.first.kind.to_string(), report.lines().join("\n"));
        let has = |part: &String| text.contains(part);
        if !(label.kinds.contains(&kind) && label.says.iter().all(has) && !label.never.iter().any(has)) {
            wrong.push(format!("{name} on a {machine} machine:\n{text}"));
        }
    }
    assert!(wrong.is_empty(), "{} of {} are wrong:\n\n{}", wrong.len(), 2 * labels.len(), wrong.join("\n\n"));
}
