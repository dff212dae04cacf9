//! Flame graphs, drawn by `inferno`.

use super::profile::Sample;
use super::text::function;
use crate::recording::{Place, authors};
use crate::verdict::words;
use inferno::flamegraph::color::{Color, PaletteMap};
use inferno::flamegraph::{self, Direction, Options, TextTruncateDirection};
use maud::{Markup, PreEscaped, html};

const WIDTH: usize = 928;
const ROW_HEIGHT: usize = 20;
const FONT_SIZE: usize = 13;
/// A stack's outer frames are cut off above this depth, where they are not the user's.
const MAX_DEPTH: usize = 28;
/// For the user's code, other Python code, and other native code.
const COLOURS: [Color; 3] = [Color::new(244, 180, 80), Color::new(150, 205, 195), Color::new(175, 195, 225)];

/// The folded format parts frames with semicolons, and takes a number at the end for a count.
fn label(place: &Place) -> String {
    let location = words::location(place);
    let label = format!("{} ({})", function(place), location.rsplit('/').next().unwrap_or_default());
    label.replace(|one: char| one == ';' || one.is_control(), " ").trim_start_matches([' ', '#']).to_owned()
}

/// The user's frames and those next to them, and the innermost ones.
fn shortened(frames: &[Place]) -> impl Iterator<Item = &Place> {
    let line = frames.iter().position(authors::is_users).unwrap_or(frames.len());
    let (inner, outer) = frames.split_at(line);
    let outer: Vec<_> = outer.iter().filter(|place| authors::is_users(place)).take(MAX_DEPTH / 2).collect();
    let room = MAX_DEPTH - outer.len();
    let is_kept = move |index: usize| index < room / 2 || index + room / 2 >= inner.len();
    outer
        .into_iter()
        .rev()
        .chain(inner.iter().enumerate().rev().filter(move |&(index, _)| is_kept(index)).map(|(_, place)| place))
}

/// `None` if there is nothing to draw.
pub(super) fn graph(title: &str, samples: &[Sample]) -> Option<Markup> {
    let (mut palette, mut lines, mut depth) = (PaletteMap::default(), Vec::new(), 0);
    palette.insert("", COLOURS[2]);
    for (frames, bytes) in samples {
        let mut labels = Vec::new();
        for place in shortened(frames) {
            let kind = if authors::is_users(place) { 0 } else { 1 + usize::from(place.address.is_some()) };
            palette.insert(label(place), COLOURS[kind]);
            labels.push(label(place));
        }
        depth = depth.max(labels.len());
        lines.push(format!("{} {}", labels.join(";"), (bytes / 1024).min(1 << 40)));
    }
    let mut options = Options::default();
    (options.palette_map, options.direction, options.count_name) =
        (Some(&mut palette), Direction::Inverted, "KiB".into());
    (options.image_width, options.frame_height, options.font_size) = (Some(WIDTH), ROW_HEIGHT, FONT_SIZE);
    (options.text_truncate_direction, options.min_width) = (TextTruncateDirection::Right, 0.0);
    let mut image = Vec::new();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut image).ok()?;
    // Only the frames are taken: the rest is a script and its controls. inferno has escaped their text.
    let image = String::from_utf8(image).ok()?;
    let frames = image.split_once("<svg id=\"frames\"")?.1.split_once('>')?.1.split_once("</svg>")?.0;
    let top: usize = frames.split(" y=\"").filter_map(|rest| rest.split_once('"')?.0.parse().ok()).min()?;
    let height = ROW_HEIGHT * (depth + 1);
    Some(html! {
        .flame tabindex="0" {
            svg role="img" aria-label=(title) width=(WIDTH) height=(height) viewBox={ "0 " (top) " " (WIDTH) " " (height) } {
                svg width=(WIDTH) height=(top + height) { (PreEscaped(frames)) }
            }
        }
    })
}
