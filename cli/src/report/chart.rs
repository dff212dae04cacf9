//! Charts over time. The shapes are SVG that stretches, and the labels are HTML, which stays legible on a phone.
//!
//! `page.js` reads the values back from the shapes, and zooms by stretching them.

use super::Label;
use crate::verdict::words;
use maud::{Markup, html};

const SIDE: f64 = 1000.0;
const GRID_LINES: usize = 4;
/// How many strips of a chart have a tooltip.
const STRIPS: usize = 64;
/// The share of a chart's width that a mark's label has.
const CAPTION: f64 = 0.1;

pub struct Series {
    pub name: String,
    pub about: String,
    /// A number from the style sheet's palette.
    pub colour: usize,
    /// In bytes, one for each time.
    pub values: Vec<f64>,
}

/// A moment that is pointed out, such as the peak.
pub struct Event {
    pub seconds: f64,
    pub bytes: f64,
    pub label: String,
    pub class: &'static str,
}

/// A round size at or above `bytes`.
fn ceiling(bytes: f64) -> f64 {
    let power = bytes.max(4096.0).log2().floor().exp2();
    [1.0, 1.25, 1.5, 2.0].into_iter().map(|factor| factor * power).find(|&top| top >= bytes).unwrap_or(bytes)
}

/// `layers` are stacked from the bottom up, and `line` is drawn over them. A strip shows the first of its `marks`.
pub(super) fn stacked(
    label: &str,
    times: &[f64],
    marks: &[Label],
    events: &[Event],
    layers: &[Series],
    line: Option<&Series>,
) -> Markup {
    draw(label, times, marks, events, layers, line, true)
}

/// One of many, which leaves marks and tooltips to the script.
pub(super) fn plain(label: &str, times: &[f64], layers: &[Series], line: &Series) -> Markup {
    draw(label, times, &[], &[], layers, Some(line), false)
}

fn draw(
    label: &str,
    times: &[f64],
    marks: &[Label],
    events: &[Event],
    layers: &[Series],
    line: Option<&Series>,
    has_tooltips: bool,
) -> Markup {
    let heights: Vec<Vec<f64>> = (0..=layers.len())
        .map(|count| {
            (0..times.len()).map(|index| layers[..count].iter().map(|layer| layer.values[index]).sum()).collect()
        })
        .collect();
    let all =
        heights.iter().chain(line.map(|line| &line.values)).flatten().chain(events.iter().map(|event| &event.bytes));
    let (top, end) = (ceiling(all.copied().fold(0.0, f64::max)), times.last().map_or(1.0, |end| end.max(0.001)));
    let points = |values: &[f64]| -> Vec<String> {
        let point = |(time, value): (&f64, &f64)| format!("{:.2},{:.3}", SIDE * time / end, SIDE * (1.0 - value / top));
        times.iter().zip(values).map(point).collect()
    };
    // Each reaches down to the floor, and the layers below it are drawn later.
    let corner = |time: Option<&f64>| format!("{:.2},{SIDE}", SIDE * time.unwrap_or(&0.0) / end);
    let area = |edge: &[f64]| format!("{} {} {}", corner(times.first()), points(edge).join(" "), corner(times.last()));
    let mut flags = [None; STRIPS];
    for mark in marks {
        flags[((STRIPS as f64 * mark.seconds / end) as usize).min(STRIPS - 1)].get_or_insert(mark);
    }
    let place = |mark: &Label| (mark.seconds / end).min(1.0);
    let mut captions: Vec<_> = flags.into_iter().flatten().filter(|mark| place(mark) <= 1.0 - CAPTION).collect();
    captions.dedup_by(|later, earlier| place(later) - place(earlier) < CAPTION);
    let tooltip = |strip: usize| {
        let time = end * (strip as f64 + 0.5) / STRIPS as f64;
        let index = times.partition_point(|&known| known < time).min(times.len() - 1);
        let rows = line.into_iter().chain(layers.iter().rev()).filter(|series| series.values[index] > 0.0);
        let rows = rows.map(|series| format!("\n{}: {}", series.name, words::size(series.values[index])));
        let flag = flags[strip].map(|mark| format!(" · {}", mark.label)).unwrap_or_default();
        let text = flag + &rows.collect::<String>();
        (!text.is_empty()).then(|| words::duration(times[index]) + &text)
    };
    let shares = || (0..=GRID_LINES).map(|step| step as f64 / GRID_LINES as f64);
    let swatches = layers.iter().rev().map(|layer| (layer, format!("c{}", layer.colour)));
    let keys = line.map(|line| (line, "dashed".to_owned())).into_iter().chain(swatches);
    html! {
        figure data-seconds=(end) data-bytes=(top) {
            @if !events.is_empty() {
                .events {
                    @for event in events {
                        @let share = 100.0 * (event.seconds / end).clamp(0.0, 1.0);
                        @let side = if share < 50.0 { format!("margin-left: {share:.1}%") } else { format!("margin-right: {:.1}%; text-align: right", 100.0 - share) };
                        div .(event.class) style=(side) data-seconds=(event.seconds) data-bytes=(event.bytes) { (event.label) }
                    }
                }
            }
            .sizes { @for share in shares().rev() { span { (words::size(top * share)) } } }
            svg role="img" aria-label=(label) viewBox="0 0 1000 1000" preserveAspectRatio="none" {
                @for share in shares() { line .grid x1="0" x2=(SIDE) y1=(SIDE * share) y2=(SIDE * share) {} }
                g .shapes {
                    @for (layer, edge) in layers.iter().zip(&heights[1..]).rev() {
                        polygon class={ "c" (layer.colour) } points=(area(edge)) {}
                    }
                    @if let Some(line) = line { polyline points=(points(&line.values).join(" ")) {} }
                    @for event in events {
                        @let x = format!("{:.2}", SIDE * (event.seconds / end).clamp(0.0, 1.0));
                        @let y = format!("{:.2}", SIDE * (1.0 - event.bytes / top));
                        line .event.(event.class) x1=(x) x2=(x) y1="0" y2=(SIDE) {}
                        line .dot.(event.class) x1=(x) x2=(x) y1=(y) y2=(y) {}
                    }
                }
                @for x in flags.into_iter().flatten().map(|mark| format!("{:.1}", SIDE * place(mark))) {
                    line .mark x1=(x) x2=(x) y1="0" y2=(SIDE) {}
                }
                @for strip in (0..STRIPS).filter(|_| has_tooltips && !times.is_empty()) {
                    @let width = SIDE / STRIPS as f64;
                    @if let Some(text) = tooltip(strip) {
                        rect .strip x=(width * strip as f64) width=(width) height=(SIDE) { title { (text) } }
                    }
                }
            }
            @if !marks.is_empty() {
                .marks {
                    @for mark in &captions {
                        @let style = format!("left: {:.1}%; width: {:.0}%", 100.0 * place(mark), 100.0 * CAPTION);
                        span style=(style) title=(mark.label) { (mark.label) }
                    }
                }
            }
            .times { @for share in shares() { span { (words::duration(end * share)) } } }
        }
        ul .legend {
            @for (series, class) in keys {
                li {
                    i .(class) {}
                    span { b { (series.name) } " " (series.about) }
                    data { "peak " (words::size(series.values.iter().copied().fold(0.0, f64::max))) }
                }
            }
        }
    }
}
