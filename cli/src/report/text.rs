//! The report in a few lines.

use super::Report;
use crate::recording::{Exit, Place};
use crate::verdict::sites::GrowingSite;
use crate::verdict::{Finding, Kind, words};
use bytesize::ByteSize;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

const SITES: usize = 3;
const PYTHON_FRAMES: usize = 3;
const MAX_NAME_CHARS: usize = 110;

/// A function, and its file and line or else its address.
pub(super) fn name_and_location(place: &Place) -> (&str, String) {
    let location = match (&place.file, place.line) {
        (Some(file), Some(line)) => format!("{file}:{line}"),
        (file, _) => place.address.as_ref().or(file.as_ref()).cloned().unwrap_or_default(),
    };
    (place.function.as_deref().unwrap_or("?"), location)
}

fn frame_line(place: &Place) -> String {
    let (name, location) = name_and_location(place);
    let short: String = name.chars().take(MAX_NAME_CHARS).collect();
    let location = if place.line.is_some() { &location } else { location.rsplit('/').next().unwrap_or_default() };
    format!("{short}{} at {location}", if short.len() < name.len() { "…" } else { "" })
}

/// The frames that say most.
pub(super) fn site_lines(site: &GrowingSite) -> impl Iterator<Item = String> {
    site.telling().chain(site.python.iter().take(PYTHON_FRAMES)).map(frame_line)
}

impl Report<'_> {
    pub(super) fn ending(&self) -> Option<String> {
        Some(format!(
            "ended by {}",
            ExitStatus::from_raw(self.end.exit?.signal.filter(|signal| (1..127).contains(signal))?)
        ))
    }

    pub(super) fn outlook(&self) -> Option<String> {
        Some(words::outlook(self.verdict.limit?, self.verdict.seconds_to_limit?))
    }

    /// They may hold any of the user's text.
    pub fn lines(&self) -> Vec<String> {
        let (end, verdict) = (&self.end, &self.verdict);
        let work = end.exit.map(|Exit { user_seconds: user, system_seconds: system, .. }| {
            format!(" (user {user:.2} s, system {system:.2} s)")
        });
        let last = end.final_bytes.map(|bytes| ByteSize(bytes).to_string());
        let mut rows = vec![
            ("time", format!("{:.2} s{}", end.seconds, work.unwrap_or_default())),
            ("peak memory", ByteSize(end.peak_bytes).to_string()),
            ("final memory", last.unwrap_or("not sampled: the program ended too soon".into())),
        ];
        let findings = [("verdict", Some(&verdict.first)), ("second cause", verdict.second.as_ref())];
        for (label, finding) in findings {
            let Some(Finding { kind, summary, advice, .. }) = finding else { continue };
            rows.push((label, format!("{kind}: {summary}")));
            rows.extend(advice.map(|advice| ("what to do", advice.to_owned())));
        }
        rows.extend(self.outlook().map(|outlook| ("limit", outlook)));
        let is_about_heap = |finding: &Finding| {
            matches!(finding.kind, Kind::Leak | Kind::Fragmentation | Kind::Converged | Kind::TooShort)
        };
        let shows_sites = is_about_heap(&verdict.first) || verdict.second.as_ref().is_some_and(is_about_heap);
        for site in self.sites.iter().take(SITES).filter(|_| shows_sites) {
            rows.push((
                "call site",
                format!("grew by {} ({})", ByteSize(site.bytes), words::speed(site.bytes_per_second)),
            ));
            rows.extend(site_lines(site).map(|line| ("", format!("  {line}"))));
        }
        rows.extend(verdict.notes.iter().map(|note| ("note", note.clone())));
        self.ending().into_iter().chain(rows.into_iter().map(|(label, text)| format!("{label:14}{text}"))).collect()
    }
}
