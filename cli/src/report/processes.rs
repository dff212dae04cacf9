//! Each process of the job on the page, with a chart of its own terms.

use super::Report;
use super::chart::{self, Series};
use crate::recording::{Frame, Gauge};
use crate::verdict::{Process, words};
use bytesize::ByteSize;
use maud::{Markup, html};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A loader that starts new workers for each epoch has thousands.
const MOST_LISTED: usize = 200;
/// About how many times all their charts have together, which keeps the page small.
const MOST_POINTS: usize = 2400;
/// The palette's grey.
const GREY: usize = 8;

/// What was seen of one process.
struct Life {
    id: i32,
    /// The last that it ran.
    program: u32,
    /// The first and the last frame that have it.
    frames: [usize; 2],
    peak_bytes: u64,
    last_bytes: u64,
}

/// The largest come first.
fn lives(frames: &[Frame]) -> Vec<Life> {
    let mut lives = BTreeMap::new();
    for (index, row) in
        frames.iter().enumerate().flat_map(|(index, frame)| frame.processes.iter().map(move |row| (index, row)))
    {
        let (id, program, bytes) = (row.0, row.1, row.2.get(Gauge::Resident));
        let life = lives.entry(id).or_insert(Life { id, program, frames: [index; 2], peak_bytes: 0, last_bytes: 0 });
        *life = Life {
            id,
            program,
            frames: [life.frames[0], index],
            peak_bytes: life.peak_bytes.max(bytes),
            last_bytes: bytes,
        };
    }
    let mut lives: Vec<_> = lives.into_values().collect();
    lives.sort_by_key(|life| Reverse(life.peak_bytes));
    lives
}

impl Report<'_> {
    pub(super) fn each_process(&self) -> Markup {
        let (frames, lives) = (&self.recording.frames, lives(&self.recording.frames));
        let lengths = lives.iter().take(MOST_LISTED).map(|life| life.frames[1] - life.frames[0] + 1);
        let step = lengths.sum::<usize>().div_ceil(MOST_POINTS);
        html! {
            @for life in lives.iter().take(MOST_LISTED) {
                @let process = Process::new(self.recording, life.id, life.program);
                @let [from, to] = life.frames.map(|index| words::duration(frames[index].seconds()));
                details .process {
                    summary {
                        b { (process.title()) } " " code { (process.command) } " "
                        span .aside {
                            "peak " (ByteSize(life.peak_bytes)) " · last " (ByteSize(life.last_bytes)) " · from " (from) " to " (to)
                        }
                    }
                    (self.terms_of(life, &process.title(), step))
                }
            }
            @if lives.len() > MOST_LISTED {
                p .aside { (lives.len() - MOST_LISTED) " smaller processes are not listed." }
            }
        }
    }

    /// Of each `step` frames, the one in which the process was largest is drawn.
    fn terms_of(&self, life: &Life, title: &str, step: usize) -> Markup {
        let (all, [first, last]) = (&self.recording.frames, life.frames);
        let resident = |frame: &&Frame| frame.row(life.id).map(|row| row.2.get(Gauge::Resident));
        let largest = all[first..=last].chunks(step).filter_map(|frames| frames.iter().max_by_key(resident));
        // The run's last frame gives the chart the same times as all others.
        let (before, after) = (&all[first.saturating_sub(1)..=first], all[last..].iter().take(2).chain(all.last()));
        let mut frames: Vec<_> = before.iter().chain(largest).chain(after).collect();
        frames.dedup_by_key(|frame| frame.ms);
        let series = |colour, (gauge, name, about): (Gauge, &str, &str)| {
            let values = frames.iter().map(|frame| frame.row(life.id).map_or(0.0, |row| row.2.get(gauge) as f64));
            Series { name: name.to_owned(), about: about.to_owned(), colour, values: values.collect() }
        };
        let terms = Gauge::TERMS.into_iter().enumerate().map(|(colour, term)| match term {
            (gauge @ Gauge::OutsideHeap, ..) if self.recording.header.attached => {
                series(colour, (gauge, "anonymous", "on any allocator"))
            }
            _ => series(colour, term),
        });
        let terms: Vec<_> = terms.filter(|term| term.values.iter().any(|&value| value > 0.0)).collect();
        let resident = series(GREY, (Gauge::Resident, "resident", "as the kernel counts it"));
        let times: Vec<_> = frames.iter().map(|frame| frame.seconds()).collect();
        chart::plain(&format!("Memory of {title} over time"), &times, &terms, &resident)
    }
}
