//! The report in a few lines.

use super::Report;
use crate::recording::{Exit, Memory, Place, authors};
use crate::verdict::lines::{self, Holder};
use crate::verdict::{Fate, Finding, Kind, words};
use bytesize::ByteSize;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

const LINES: usize = 3;
/// A line after the first is shown from this share.
const LEAST_SHARE: f64 = 0.05;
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
pub(super) fn amount(holder: &Holder, whole: &str) -> String {
    let bytes = format!(
        "{}{}",
        ByteSize(holder.bytes),
        if holder.memory == Memory::OutsideHeap { " outside the heap" } else { "" }
    );
    let share = format!("{:.0}% of {whole}", 100.0 * holder.share);
    match holder.threads {
        Some(count) => format!("+{count} threads, {share}"),
        None if holder.bytes_per_second > 0.0 => {
            format!("+{bytes} ({}), {share}", words::speed(holder.bytes_per_second))
        }
        None => format!("{bytes}, {share}"),
    }
}

/// What a finding's shares are shares of.
pub(super) fn whole(finding: &Finding) -> &'static str {
    if finding.kind == Kind::Spike { "the spike" } else { "the growth" }
}

/// The user's line, or else the innermost frame that says anything.
pub(super) fn title(holder: &Holder) -> String {
    let place = holder.line.as_ref().or_else(|| lines::telling(&holder.frames).next());
    place.map_or("code with no stack".to_owned(), frame_line)
}

/// Who called the line, and what it called.
pub(super) fn surroundings(holder: &Holder) -> Vec<String> {
    let Some(line) = &holder.line else {
        return lines::telling(&holder.frames)
            .skip(1)
            .map(|place| format!("called from {}", frame_line(place)))
            .collect();
    };
    let frames: Vec<_> = holder.frames.iter().chain(&holder.python).collect();
    let (inner, outer) = frames.split_at(frames.iter().position(|&place| place == line).unwrap_or(0));
    let is_other = |place: &&&Place| (&place.file, place.line) != (&line.file, line.line);
    let callers = outer.iter().filter(is_other).filter(|place| authors::is_users(place)).take(CALLERS);
    let is_library = |place: &&&Place| !place.file.as_deref().is_some_and(|file| file.starts_with('<'));
    let called = inner.iter().filter(is_library).rfind(|place| place.address.is_none());
    let is_allocator = |place: &&&Place| {
        let is_native = place.address.as_deref().is_some_and(|path| !authors::is_interpreter(path));
        is_native && place.function.is_some() && !authors::is_plumbing(place)
    };
    let how = [
        (holder.memory == Memory::OutsideHeap).then(|| "ran while that memory grew".to_owned()),
        holder.is_waiting.then(|| "waited for another thread".to_owned()),
        called.map(|place| format!("inside {}", frame_line(place))),
        inner.iter().find(is_allocator).map(|place| format!("allocated by {}", bare_name(place))),
    ];
    let how = Some(how.into_iter().flatten().collect::<Vec<_>>().join(", ")).filter(|how| !how.is_empty());
    callers.map(|place| format!("called from {}", frame_line(place))).chain(how).collect()
}

/// Only the first has more than its source text.
fn holder_rows(label: &'static str, holders: &[Holder], whole: &str, is_brief: bool) -> Vec<Row> {
    let mut rows = Vec::new();
    for (rank, holder) in holders.iter().take(LINES).enumerate() {
        if rank == 0 || holder.share >= LEAST_SHARE {
            rows.push((label, format!("{}: {}", title(holder), amount(holder, whole))));
            let source = holder.line.as_ref().and_then(|line| line.source.clone());
            let more = if rank == 0 && !is_brief { surroundings(holder) } else { Vec::new() };
            rows.extend(source.map(|source| ("", format!("> {source}"))));
            rows.extend(more.into_iter().map(|line| ("", format!("  {line}"))));
        }
    }
    rows
}

fn finding_rows(label: &'static str, finding: &Finding) -> Vec<Row> {
    let mut rows = vec![(label, format!("{}: {}", finding.kind, finding.summary))];
    let label = if finding.line.as_ref().is_some_and(authors::is_users) { "your line" } else { "call site" };
    rows.extend(holder_rows(label, &finding.holders, whole(finding), false));
    rows.extend(finding.advice.map(|advice| ("what to do", advice.to_owned())));
    rows
}

fn aligned(rows: Vec<Row>) -> impl Iterator<Item = String> {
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
        let at = first.holders.first().map(|holder| format!(", in {}", title(holder))).unwrap_or_default();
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
        let mut rows = holder_rows("at the peak", self.at_peak(), "the peak", true);
        let shown: Vec<_> = findings().flat_map(|finding| finding_rows("", finding)).collect();
        rows.retain(|row| !shown.contains(row));
        let remedy = self.at_peak().iter().filter(|holder| holder.share >= 0.25).find_map(|holder| holder.remedy);
        let is_new = |advice: &&str| findings().all(|finding| finding.advice != Some(advice));
        let advice = remedy.filter(|remedy| remedy.shrinks_peak).map(|remedy| remedy.advice).filter(is_new);
        rows.extend(advice.map(|advice| ("to lower it", advice.to_owned())));
        rows
    }

    /// For a job that is near its limit: the verdict so far.
    pub fn warning(&self) -> Vec<String> {
        let mut rows = finding_rows("so far", &self.verdict.first);
        if self.verdict.first.holders.is_empty() {
            rows.extend(self.peak_rows());
        }
        self.alarm().map(|alarm| format!("warning: {alarm}")).into_iter().chain(aligned(rows)).collect()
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
        rows.extend(verdict.notes.iter().map(|note| ("note", note.clone())));
        aligned(rows).collect()
    }
}
