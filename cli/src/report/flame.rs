//! Flame graphs, drawn by `inferno`.

use super::dispatch;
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
/// Of more frames below the user's line, the middle ones are left out.
const MOST_CALLED: usize = 20;
/// For the user's code, other Python code, and other native code.
const COLOURS: [Color; 3] = [Color::new(244, 180, 80), Color::new(150, 205, 195), Color::new(175, 195, 225)];

/// The folded format parts frames with semicolons, and takes a number at the end for a count.
fn label(place: &Place) -> String {
    let location = words::location(place);
    let label = format!("{} ({})", function(place), location.rsplit('/').next().unwrap_or_default());
    label.replace(|one: char| one == ';' || one.is_control(), " ").trim_start_matches([' ', '#']).to_owned()
}

/// Outermost first: all the user's frames, and what the innermost of them has called.
fn shortened(frames: &[Place]) -> Vec<Place> {
    let (called, outer) = frames.split_at(frames.iter().position(authors::is_users).unwrap_or(frames.len()));
    let mut kept = dispatch::fold(called);
    if kept.len() > MOST_CALLED {
        kept.drain(MOST_CALLED / 2..kept.len() - MOST_CALLED / 2);
    }
    kept.extend(outer.iter().filter(|place| authors::is_users(place)).cloned());
    kept.reverse();
    kept
}

/// `None` if there is nothing to draw.
pub(super) fn graph(title: &str, samples: &[Sample]) -> Option<Markup> {
    let (mut palette, mut lines, mut depth) = (PaletteMap::default(), Vec::new(), 0);
    palette.insert("", COLOURS[2]);
    for (frames, bytes) in samples {
        let mut labels = Vec::new();
        for place in &shortened(frames) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deep_stack_keeps_every_frame_of_the_users() {
        let place = |file: &str, line| Place { file: Some(file.into()), line: Some(line), ..Place::default() };
        let library = (0..40).map(|line| place("/v/site-packages/lib/a.py", line));
        let frames: Vec<_> = library.chain((100..150).map(|line| place("/job/net.py", line))).collect();
        let lines: Vec<_> = shortened(&frames).iter().rev().filter_map(|place| place.line).collect();
        assert_eq!(lines, (0..10).chain(30..40).chain(100..150).collect::<Vec<_>>());
    }
}
