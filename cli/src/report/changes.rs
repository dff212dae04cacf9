//! What has changed from one run to another.

use super::{Report, text};
use crate::verdict::lines::Line;
use crate::verdict::{Finding, words};
use bytesize::ByteSize;

/// A smaller change of a peak, or of a line, is within what two runs of one program differ by.
const LEAST_BYTES: u64 = 8 << 20;
const SHOWN_LINES: usize = 5;

pub struct Changes<'a> {
    pub before: &'a Report<'a>,
    pub after: &'a Report<'a>,
}

/// Stays the same when lines are added above it, or the project moves to another folder.
fn identity(line: &Line) -> String {
    match &line.line {
        _ if line.is_import => "imports".to_owned(),
        Some(place) if place.source.is_some() => format!("{:?} {:?}", place.function, place.source),
        _ => text::title(line),
    }
}

fn difference(before: u64, after: u64) -> String {
    format!(
        "{} → {} ({}{})",
        ByteSize(before),
        ByteSize(after),
        if after < before { '-' } else { '+' },
        ByteSize(after.abs_diff(before))
    )
}

/// The lines whose sizes differ, the largest change first.
fn changed_lines(label: &'static str, before: &[Line], after: &[Line]) -> Vec<(&'static str, String)> {
    let bytes = |lines: &[Line], like: &Line| {
        lines.iter().filter(|line| identity(line) == identity(like)).map(|line| line.bytes).sum::<u64>()
    };
    let is_gone = |line: &&Line| after.iter().all(|other| identity(other) != identity(line));
    let lines = after.iter().chain(before.iter().filter(is_gone));
    let mut lines: Vec<_> = lines.map(|line| (line, bytes(before, line), bytes(after, line))).collect();
    lines.retain(|&(_, before, after)| before.abs_diff(after) >= LEAST_BYTES.max(before.min(after) / 10));
    lines.sort_by_key(|&(_, before, after)| std::cmp::Reverse(before.abs_diff(after)));
    let rows = lines.into_iter().take(SHOWN_LINES).flat_map(|(line, before, after)| {
        let source =
            line.line.as_ref().and_then(|place| place.source.as_ref()).map(|source| ("", format!("> {source}")));
        [(label, format!("{}: {}", text::title(line), difference(before, after)))].into_iter().chain(source)
    });
    rows.collect()
}

impl Report<'_> {
    fn findings(&self) -> impl Iterator<Item = &Finding> {
        [&self.verdict.first].into_iter().chain(&self.verdict.second)
    }

    /// In bytes a second, of all that is a fault.
    pub fn growth(&self) -> f64 {
        self.findings()
            .filter(|finding| finding.kind.is_fault())
            .filter_map(|finding| finding.bytes_per_second)
            .fold(0.0, |sum, rate| sum + rate)
    }
}

impl Changes<'_> {
    pub fn lines(&self) -> Vec<String> {
        let Self { before, after } = *self;
        let both = |show: &dyn Fn(&Report) -> String| format!("{} → {}", show(before), show(after));
        let kinds =
            |report: &Report| report.verdict.kinds.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ");
        let growth =
            |report: &Report| if report.growth() > 0.0 { words::speed(report.growth()) } else { "none".to_owned() };
        let mut rows = vec![
            ("verdict", both(&kinds)),
            ("time", both(&|report| words::duration(report.end.seconds))),
            ("peak memory", difference(before.end.peak_bytes, after.end.peak_bytes)),
            ("growth", both(&growth)),
        ];
        rows.extend(changed_lines("growing line", &before.sites, &after.sites));
        rows.extend(changed_lines("at the peak", before.at_peak(), after.at_peak()));
        let holders = |report: &Report| {
            report
                .findings()
                .flat_map(|finding| &finding.held_by)
                .map(|held| held.holder.expression())
                .collect::<Vec<_>>()
        };
        let (old, new) = (holders(before), holders(after));
        rows.extend(
            new.iter().map(|holder| (if old.contains(holder) { "same holder" } else { "new holder" }, holder.clone())),
        );
        rows.extend(old.iter().filter(|holder| !new.contains(holder)).map(|holder| ("holder gone", holder.clone())));
        text::aligned(rows).collect()
    }

    /// What is worse than before. `margin` is the share by which a figure may rise.
    pub fn regressions(&self, margin: f64) -> Vec<String> {
        let Self { before, after } = *self;
        let (old, new) = (before.end.peak_bytes, after.end.peak_bytes);
        let peak = (new > old + LEAST_BYTES.max((old as f64 * margin) as u64))
            .then(|| format!("the peak has risen, {}", difference(old, new)));
        let kinds = after.verdict.kinds.iter().filter(|kind| kind.is_fault() && !before.verdict.kinds.contains(kind));
        peak.into_iter()
            .chain(kinds.map(|kind| format!("{kind} was found, which the baseline does not have")))
            .collect()
    }
}
