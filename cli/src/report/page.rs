//! The report as one page, which has nothing to fetch and is complete without its script. `maud` escapes all text.

use super::Report;
use super::chart::{self, Event, Series};
use super::{flame, script, text};
use crate::recording::{Class, Frame, Gauge, Place};
use crate::terminal;
use crate::verdict::holders::Held;
use crate::verdict::lines::Line;
use crate::verdict::{Fate, Finding, Process, words};
use bytesize::ByteSize;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use std::cmp::Reverse;
use std::collections::BTreeMap;

const PROCESSES: usize = 8;
const CLASSES: usize = 12;
/// The palette's grey.
const REST: usize = 8;

impl Report<'_> {
    pub fn html(&self) -> String {
        let (command, verdict) = (self.command.join(" "), &self.verdict);
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(script::policy());
                    title { "millpond: " (verdict.first.kind) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    section #verdict {
                        @if let Some(end) = &verdict.out_of_memory { p .alarm { (end.summary) } }
                        h1 { (heading(&verdict.first)) }
                        (finding(&verdict.first))
                        @if let Some(outlook) = self.outlook() { p { (outlook) } }
                        @if let Some(second) = &verdict.second {
                            h2 { "Second cause: " (heading(second)) }
                            (finding(second))
                        }
                        (held_by(&verdict.largest_held_by))
                        @for note in &verdict.notes { p .aside { (note) } }
                    }
                    header {
                        code { (command) }
                        p {
                            (words::duration(self.end.seconds)) " · peak " (ByteSize(self.end.peak_bytes))
                            @if let Some(bytes) = self.end.final_bytes { " · final " (ByteSize(bytes)) }
                            @if let Some(spilled) = self.spilled() { " · spilled " (spilled) }
                            @if let Some(ending) = self.ending() { " · " (ending) }
                        }
                    }
                    (script::tools(&self.marks))
                    (self.charts_and_sites())
                    section #classes { h2 { "Fragmentation by size class" } (classes(self.classes)) }
                    (script::element())
                }
            }
        };
        // No markup has such characters, and the style sheet and the script only newlines, so all others are the user's.
        page.into_string().split('\n').map(terminal::plain).collect::<Vec<_>>().join("\n")
    }

    fn series(&self, name: &str, about: &str, colour: usize, value: impl Fn(&Frame) -> u64) -> Series {
        let values = self.recording.frames.iter().map(|frame| value(frame) as f64).collect();
        Series { name: name.to_owned(), about: about.to_owned(), colour, values }
    }

    fn events(&self) -> Vec<Event> {
        let peak = self.peak.as_ref().map(|peak| Event {
            seconds: peak.seconds,
            bytes: peak.bytes as f64,
            label: format!("peak, {}", ByteSize(peak.bytes)),
            class: "peak",
        });
        let end = self.verdict.out_of_memory.as_ref().filter(|end| end.how != Fate::NearLimit);
        let kill = end.map(|end| Event {
            seconds: self.end.seconds,
            bytes: end.limit.map_or(self.end.final_bytes.unwrap_or(0), |limit| limit.bytes.min(self.end.peak_bytes))
                as f64,
            label: "killed".to_owned(),
            class: "kill",
        });
        peak.into_iter().chain(kill).collect()
    }

    fn charts_and_sites(&self) -> Markup {
        let times: Vec<_> = self.recording.frames.iter().map(Frame::seconds).collect();
        let mean = |name, about, colour, gauge| self.series(name, about, colour, |frame| frame.mean.get(gauge));
        let has_values = |series: &Series| series.values.iter().any(|&value| value > 0.0);
        let terms = Gauge::TERMS.into_iter().enumerate().map(|(colour, (term, name, about))| match term {
            Gauge::OutsideHeap if self.recording.header.attached => mean("anonymous", "on any allocator", colour, term),
            _ => mean(name, about, colour, term),
        });
        let terms: Vec<_> = terms.filter(has_values).collect();
        let resident = mean("resident", "as the kernel counts it", REST, Gauge::Resident);
        let device = [mean("device", "in use by the job", 0, Gauge::Device)];
        let (gauge, name, about) = Gauge::SPILLED;
        let spilled = [mean(name, about, 0, gauge)];
        html! {
            section #terms {
                h2 { "Memory by term" }
                (chart::stacked("Memory over time, by term", &times, &self.marks, &self.events(), &terms, Some(&resident)))
            }
            @if has_values(&spilled[0]) {
                section #spilled {
                    h2 { "Spilled to disk" }
                    (chart::stacked("Spilled memory over time", &times, &self.marks, &[], &spilled, None))
                }
            }
            section #sites {
                h2 { "What grew" }
                (self.holders(&self.sites, "the growth", "No call site's live bytes grew."))
                (flame::graph("Flame graph of the growth", &self.growth_samples()).unwrap_or_default())
            }
            section #peak {
                h2 { "What held the peak" }
                (self.holders(self.at_peak(), "the peak", "No call site was seen at the peak."))
                (flame::graph("Flame graph of the peak", &self.peak_samples()).unwrap_or_default())
            }
            section #processes {
                h2 { "Memory by process" }
                (chart::stacked("Memory over time, by process", &times, &self.marks, &[], &self.processes(), None))
                (self.each_process())
            }
            @if has_values(&device[0]) {
                section #device {
                    h2 { "GPU memory" }
                    (chart::stacked("GPU memory over time", &times, &self.marks, &[], &device, None))
                }
            }
        }
    }

    /// The processes that weigh most over the run, and then the rest as one.
    fn processes(&self) -> Vec<Series> {
        let mut weights = BTreeMap::new();
        for row in self.recording.frames.iter().flat_map(|frame| &frame.processes) {
            let (weight, program) = weights.entry(row.0).or_insert((0, 0));
            (*weight, *program) = (*weight + row.2.get(Gauge::Resident), row.1);
        }
        let mut largest: Vec<_> = weights.into_iter().collect();
        largest.sort_by_key(|&(_, (weight, _))| Reverse(weight));
        let has_more = largest.len() > PROCESSES;
        largest.truncate(PROCESSES);
        let own = |frame: &Frame, id| frame.row(id).map_or(0, |row| row.2.get(Gauge::Resident));
        let named = largest.iter().enumerate().map(|(colour, &(id, (_, program)))| {
            let process = Process::new(self.recording, id, program);
            self.series(&process.title(), &process.command, colour, |frame| own(frame, id))
        });
        let rest = |frame: &Frame| {
            frame.low.get(Gauge::Resident).saturating_sub(largest.iter().map(|&(id, _)| own(frame, id)).sum())
        };
        named.chain(has_more.then(|| self.series("all others", "", REST, rest))).collect()
    }

    fn holders(&self, holders: &[Line], whole: &str, if_none: &str) -> Markup {
        html! {
            @if !self.recording.header.stacks && holders.is_empty() {
                p .aside { "Call sites were not sampled in this run. A plain " code { "millpond run" } " does that." }
            } @else if holders.is_empty() {
                p .aside { (if_none) }
            }
            @for holder in holders { (call_site(holder, whole)) }
        }
    }
}

fn heading(finding: &Finding) -> String {
    finding.kind.to_string().replace('_', " ")
}

fn source(holder: &Line) -> Markup {
    html! { @if let Some(source) = holder.line.as_ref().and_then(|line| line.source.as_ref()) { code .source { (source) } } }
}

fn finding(finding: &Finding) -> Markup {
    html! {
        @if let Some(holder) = finding.lines.first() {
            .line {
                p { code { (text::title(holder)) } " " span .aside { (text::amount(holder, text::whole(finding))) } }
                (source(holder))
            }
        }
        p .summary { (finding.summary) }
        (held_by(&finding.held_by))
        @if let Some(advice) = &finding.advice { p { (advice) } }
    }
}

fn held_by(all: &[Held]) -> Markup {
    html! {
        @for (summary, detail) in all.iter().map(text::held_text) {
            p .held { "Held by " code { (summary) } @if let Some(detail) = detail { br; span .aside { (detail) } } }
        }
    }
}

fn place(place: &Place) -> Markup {
    html! { code { (place.function.as_deref().unwrap_or("?")) } " " span .aside { (words::location(place)) } }
}

fn call_site(holder: &Line, whole: &str) -> Markup {
    html! {
        details {
            summary { code { (text::title(holder)) } " " span .aside { (text::amount(holder, whole)) } (source(holder)) }
            @for line in text::surroundings(holder) { p .aside { (line) } }
            @if let Some(remedy) = holder.remedy { p { (remedy.advice) } }
            @for frames in [&holder.python, &holder.frames].into_iter().filter(|frames| !frames.is_empty()) {
                ol { @for frame in frames { li { (place(frame)) } } }
            }
        }
    }
}

fn classes(classes: &[Class]) -> Markup {
    let parts = |class: &Class| [(4, class.live_bytes), (6, class.cached_bytes), (5, class.stranded_bytes)];
    let mut worst = classes.to_vec();
    worst.sort_by_key(|class| Reverse(class.stranded_bytes));
    worst.truncate(CLASSES);
    let widest = worst.iter().map(|class| parts(class).iter().map(|part| part.1 as f64).sum()).fold(1.0, f64::max);
    html! {
        @if worst.is_empty() {
            p .aside { "No heap reported its size classes." }
        } @else {
            p .aside { "The classes with the most stranded bytes, when the tree had the most." }
            table {
                tr { th { "Block" } th { i .c4 {} " Live" } th { i .c5 {} " Stranded" } th .bar {} }
                @for class in &worst {
                    tr {
                        @for bytes in [class.size, class.live_bytes, class.stranded_bytes] { td { (ByteSize(bytes)) } }
                        td .bar {
                            @for (colour, bytes) in parts(class) {
                                @let width = format!("width:{:.1}%", 99.0 * bytes as f64 / widest);
                                i .{ "c" (colour) } style=(width) {}
                            }
                        }
                    }
                }
            }
        }
    }
}
