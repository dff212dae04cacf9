//! The report in a few lines.

use super::Report;
use crate::recording::{Exit, Memory, Place, authors};
use crate::verdict::holders::Held;
use crate::verdict::lines::{self, Line};
use crate::verdict::{Fate, Finding, Kind, words};
use bytesize::ByteSize;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

const LINES: usize = 3;
/// A line after the first is shown from this share.
const LEAST_SHARE: f64 = 0.05;
/// From this share, a line is divided by its inner frames.
const SPLIT_SHARE: f64 = 0.8;
const CALLERS: usize = 2;
const MAX_NAME_CHARS: usize = 110;
/// A smaller job's peak is not worth explaining.
const LARGE_BYTES: u64 = 100 << 20;

type Row = (&'static str, String);

pub(super) fn function(place: &Place) -> String {
    let name = place.function.as_deref().unwrap_or("?");
    name.char_indices().nth(MAX_NAME_CHARS).map_or(name.to_owned(), |(end, _)| format!("{}…", &name[..end]))
}

/// Without the arguments of its templates and its parameters.
fn bare_name(place: &Place) -> String {
    let mut depth = 0;
    let is_outside = |&one: &char| {
        let was_outside = depth == 0;
        depth += i32::from("<(".contains(one)) - i32::from(">)".contains(one));
        was_outside && depth == 0
    };
    let name: String =
        place.function.iter().flat_map(|name| name.chars()).filter(is_outside).take(MAX_NAME_CHARS).collect();
    name.replace("::::", "::").trim_start_matches(':').to_owned()
}

/// With the whole path only for the user's own files.
pub(super) fn frame_line(place: &Place) -> String {
    let location = words::location(place);
    let parting = if place.line.is_some() { "-packages/" } else { "/" };
    format!("{} at {}", function(place), location.rsplit(parting).next().unwrap_or_default())
}

/// As in "+1.1 GiB (100 MiB/s), 97% of the growth".
pub(super) fn amount(line: &Line, whole: &str) -> String {
    let bytes = format!(
        "{}{}",
        ByteSize(line.bytes),
        if line.memory == Memory::OutsideHeap { " outside the heap" } else { "" }
    );
    let share = format!("{:.0}% of {whole}", 100.0 * line.share);
    match line.threads {
        Some(count) => format!("+{count} threads, {:.0}% of the new ones", 100.0 * line.share),
        None if line.bytes_per_second > 0.0 => {
            format!("+{bytes} ({}), {share}", words::speed(line.bytes_per_second))
        }
        None => format!("{bytes}, {share}"),
    }
}

/// What a finding's shares are shares of.
pub(super) fn whole(finding: &Finding) -> &'static str {
    match finding.kind {
        Kind::Spike => "the spike",
        Kind::Blocked => "the buffers",
        _ => "the growth",
    }
}

/// The user's line, or else the innermost frame that says anything.
pub(super) fn title(line: &Line) -> String {
    let place = line.line.as_ref().or_else(|| lines::meaningful(&line.frames).next());
    let title = place.map_or("code with no stack".to_owned(), frame_line);
    if line.is_import { format!("imports, most in {title}") } else { title }
}

/// Who called the line, and what it called.
pub(super) fn surroundings(line: &Line) -> Vec<String> {
    let Some(own) = &line.line else {
        return lines::meaningful(&line.frames)
            .skip(1)
            .map(|place| format!("called from {}", frame_line(place)))
            .collect();
    };
    let frames: Vec<_> = line.frames.iter().chain(&line.python).collect();
    let (inner, outer) = frames.split_at(frames.iter().position(|&place| place == own).unwrap_or(0));
    let is_other = |place: &&&Place| (&place.file, place.line) != (&own.file, own.line);
    let callers = outer.iter().filter(is_other).filter(|place| authors::is_users(place)).take(CALLERS);
    let is_library = |place: &&&Place| !place.file.as_deref().is_some_and(|file| file.starts_with('<'));
    let called = inner.iter().filter(is_library).rfind(|place| place.address.is_none());
    let is_allocator = |place: &&&Place| {
        let is_native = place.address.as_deref().is_some_and(|path| !authors::is_interpreter(path));
        is_native && place.function.is_some() && !authors::is_plumbing(place)
    };
    // A line that explains nearly everything says little if it only starts a package.
    let is_split = line.share >= SPLIT_SHARE && !line.inside.is_empty() && !line.is_import;
    let parts = line.inside.iter().filter(|_| is_split);
    let parts = parts.map(|(place, share)| match share {
        0.95.. => format!("inside {}", frame_line(place)),
        _ => format!("{:.0}% inside {}", 100.0 * share, frame_line(place)),
    });
    let how = [
        (line.memory == Memory::OutsideHeap).then(|| "ran while that memory grew".to_owned()),
        line.is_waiting.then(|| "waited for another thread".to_owned()),
        called.filter(|_| !is_split).map(|place| format!("inside {}", frame_line(place))),
        inner.iter().find(is_allocator).map(|place| format!("allocated by {}", bare_name(place))),
    ];
    let how = Some(how.into_iter().flatten().collect::<Vec<_>>().join(", ")).filter(|how| !how.is_empty());
    callers.map(|place| format!("called from {}", frame_line(place))).chain(parts).chain(how).collect()
}

/// Only the first has more than its source text.
pub(super) fn line_rows(label: &'static str, lines: &[Line], whole: &str, is_brief: bool) -> Vec<Row> {
    let mut rows = Vec::new();
    for (rank, line) in lines.iter().take(LINES).enumerate() {
        if rank == 0 || line.share >= LEAST_SHARE {
            rows.push((label, format!("{}: {}", title(line), amount(line, whole))));
            let source = line.line.as_ref().and_then(|line| line.source.clone());
            let more = if rank == 0 && !is_brief { surroundings(line) } else { Vec::new() };
            rows.extend(source.map(|source| ("", format!("> {source}"))));
            rows.extend(more.into_iter().map(|line| ("", format!("  {line}"))));
        }
    }
    rows
}

/// One holder in a line, and a detail.
pub(super) fn held_text(held: &Held) -> (String, Option<String>) {
    let (summary, detail) = held.holder.lines();
    (format!("{summary} ({:.0}%)", 100.0 * held.share), detail)
}

pub(super) fn held_rows(held_by: &[Held]) -> Vec<Row> {
    let rows = |(summary, detail): (String, Option<String>)| {
        [("held by", summary)].into_iter().chain(detail.map(|detail| ("", format!("  {detail}"))))
    };
    held_by.iter().map(held_text).flat_map(rows).collect()
}

fn finding_rows(label: &'static str, finding: &Finding) -> Vec<Row> {
    let mut rows = vec![(label, format!("{}: {}", finding.kind, finding.summary))];
    let label = if finding.line.as_ref().is_some_and(authors::is_users) { "your line" } else { "call site" };
    rows.extend(line_rows(label, &finding.lines, whole(finding), false));
    rows.extend(held_rows(&finding.held_by));
    rows.extend(finding.advice.clone().map(|advice| ("what to do", advice)));
    rows
}

pub(super) fn aligned(rows: Vec<Row>) -> impl Iterator<Item = String> {
    rows.into_iter().map(|(label, text)| format!("{label:14}{text}"))
}

impl Report<'_> {
    pub(super) fn ending(&self) -> Option<String> {
        Some(format!(
            "ended by {}",
            ExitStatus::from_raw(self.end.exit?.signal.filter(|signal| (1..127).contains(signal))?)
        ))
    }

    pub(super) fn spilled(&self) -> Option<String> {
        (self.peak_spilled_bytes > 0).then(|| format!("{} at most", ByteSize(self.peak_spilled_bytes)))
    }

    pub(super) fn outlook(&self) -> Option<String> {
        Some(words::outlook(self.verdict.limit?, self.verdict.seconds_to_limit?))
    }

    /// That the job ran out of memory or is about to, and why.
    pub(super) fn alarm(&self) -> Option<String> {
        let (first, summary) = (&self.verdict.first, &self.verdict.out_of_memory.as_ref()?.summary);
        let at = first.lines.first().map(|line| format!(", in {}", title(line))).unwrap_or_default();
        Some(match first.kind {
            Kind::Steady | Kind::Converged => format!("{summary} Its usual size leaves no room."),
            kind => format!("{summary} Cause: {kind}{at}."),
        })
    }

    /// What holds the peak of a large job, unless a finding has said so.
    fn peak_rows(&self) -> Vec<Row> {
        let findings = || [&self.verdict.first].into_iter().chain(&self.verdict.second);
        let is_large = self.end.peak_bytes >= LARGE_BYTES || self.verdict.out_of_memory.is_some();
        if !is_large || findings().any(|finding| finding.kind == Kind::Spike) {
            return Vec::new();
        }
        let mut rows = line_rows("at the peak", self.at_peak(), "the peak", true);
        let shown: Vec<_> = findings().flat_map(|finding| finding_rows("", finding)).collect();
        rows.retain(|row| !shown.contains(row));
        let remedy = self.at_peak().iter().filter(|line| line.share >= 0.25).find_map(|line| line.remedy);
        let is_new = |advice: &&str| findings().all(|finding| finding.advice.as_deref() != Some(advice));
        let advice = remedy.filter(|remedy| remedy.shrinks_peak).map(|remedy| remedy.advice).filter(is_new);
        rows.extend(advice.map(|advice| ("to lower it", advice.to_owned())));
        rows
    }

    /// For a job that is near its limit: the verdict so far.
    pub fn warning(&self) -> Vec<String> {
        let mut rows = finding_rows("so far", &self.verdict.first);
        if self.verdict.first.lines.is_empty() {
            rows.extend(self.peak_rows());
        }
        rows.extend(held_rows(&self.verdict.largest_held_by));
        self.alarm().map(|alarm| format!("warning: {alarm}")).into_iter().chain(aligned(rows)).collect()
    }

    /// The verdict so far in one line.
    pub fn status(&self) -> String {
        let (first, bytes) = (&self.verdict.first, ByteSize(self.end.final_bytes.unwrap_or(0)));
        let rate = first.bytes_per_second.map(|rate| format!(" +{}", words::speed(rate))).unwrap_or_default();
        let left = self.verdict.seconds_to_limit.map(|seconds| format!(", limit in {}", words::duration(seconds)));
        let line = first.lines.first().map(|line| format!(", {}", title(line))).unwrap_or_default();
        format!(
            "{}: {bytes}, {}{rate}{}{line}",
            words::duration(self.end.seconds),
            first.kind,
            left.unwrap_or_default()
        )
    }

    /// They may hold any of the user's text.
    pub fn lines(&self) -> Vec<String> {
        let (end, verdict) = (&self.end, &self.verdict);
        let work = end.exit.map(|Exit { user_seconds: user, system_seconds: system, .. }| {
            format!(" (user {user:.2} s, system {system:.2} s)")
        });
        let last = end.final_bytes.map(|bytes| ByteSize(bytes).to_string());
        let is_alive = verdict.out_of_memory.as_ref().is_some_and(|end| end.how == Fate::NearLimit);
        let mut rows: Vec<_> =
            self.alarm().map(|alarm| (if is_alive { "warning" } else { "killed" }, alarm)).into_iter().collect();
        let ending = self.ending().map(|ending| format!(", {ending}")).unwrap_or_default();
        rows.extend([
            ("time", format!("{:.2} s{}{ending}", end.seconds, work.unwrap_or_default())),
            ("peak memory", ByteSize(end.peak_bytes).to_string()),
            (
                if self.recording.is_running { "memory now" } else { "final memory" },
                last.unwrap_or("not sampled: the program ended too soon".into()),
            ),
        ]);
        rows.extend(self.spilled().map(|spilled| ("spilled", spilled)));
        rows.extend(finding_rows("verdict", &verdict.first));
        rows.extend(verdict.second.iter().flat_map(|second| finding_rows("second cause", second)));
        rows.extend(self.outlook().map(|outlook| ("limit", outlook)));
        rows.extend(self.peak_rows());
        rows.extend(held_rows(&verdict.largest_held_by));
        rows.extend(verdict.notes.iter().map(|note| ("note", note.clone())));
        aligned(rows).collect()
    }
}
