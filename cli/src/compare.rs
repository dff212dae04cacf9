//! `millpond compare`.

use crate::governor::Status;
use crate::kernel::segments;
use crate::observe::{Job, Observer};
use crate::recording::{End, Header, Recorder};
use crate::signals::{Inherited, Set};
use crate::supervise::{self, Running};
use crate::terminal::{self, say};
use crate::verdict::words;
use crate::{library, preloadable};
use anyhow::{Context, Result, bail, ensure};
use std::ffi::{OsString, c_int};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};

const SIDES: [&str; 2] = ["system", "millpond"];

#[derive(clap::Args)]
pub struct Options {
    /// How many times to run it on each allocator
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// The program and its arguments. It gets no input, and its output is discarded
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn compare(Options { runs, command: words }: &Options) -> Result<c_int> {
    if let Some((path, obstacle)) = preloadable::check(&words[0]) {
        bail!("{path:?} {obstacle}, so it cannot be preloaded and there is nothing to compare");
    }
    let (library, inherited) = (library::locate()?, Inherited::capture());
    let mut results = [Vec::new(), Vec::new()];
    for round in 0..usize::from(*runs) {
        // Each side goes first in turn, since the first run warms the caches for the second.
        for side in [round % 2, 1 - round % 2] {
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]).stdin(Stdio::null()).stdout(Stdio::null());
            library::preload(&mut command, [None, Some(&*library)][side]);
            inherited.restore_in(&mut command);
            let staged = segments::existing();
            let running = Running::start(command, || ()).with_context(|| format!("cannot run {:?}", words[0]))?;
            let recorder = Recorder::new(Header::new(Vec::new(), true, false), Vec::new());
            let (root, started) = (running.id, running.started);
            let job = Job {
                root,
                started,
                boards: None,
                spill: None,
                staged,
                keeps_arguments: false,
                projects: Default::default(),
            };
            let observer = Observer::start(job, recorder, Arc::default(), mpsc::channel(), None, Box::new(drop));
            let outcome = running.wait(|| false);
            let end = observer.finish(None, outcome.high_water, Status::default()).recording.ending();
            if matches!(outcome.status.signal(), Some(libc::SIGINT | libc::SIGTERM)) {
                return Ok(supervise::end_like(outcome.status));
            }
            // No program is running that they would be passed on to.
            Set::of(&[libc::SIGINT, libc::SIGTERM]).mask(libc::SIG_UNBLOCK);
            ensure!(
                outcome.status.success(),
                "the program failed on the {} allocator, with {}",
                SIDES[side],
                outcome.status
            );
            say(format_args!("run {} of {runs} on {}: {:.2} s", round + 1, SIDES[side], end.seconds));
            results[side].push(end);
        }
    }
    terminal::print(table(&results));
    Ok(0)
}

/// The median, and the lowest and highest.
fn spread(values: impl Iterator<Item = f64>) -> Option<[f64; 3]> {
    let values: Vec<_> = values.collect();
    let [lowest, highest] = [f64::min, f64::max].map(|choose| values.iter().copied().reduce(choose));
    Some([crate::verdict::median(values)?, lowest?, highest?])
}

fn table(results: &[Vec<End>; 2]) -> Vec<String> {
    let row = |label: &str, value: fn(&End) -> Option<f64>, show: fn(f64) -> String| {
        let sides = results.each_ref().map(|ends| spread(ends.iter().filter_map(value)));
        let [system, ours] = sides.map(|side| match side {
            Some([median, lowest, highest]) if lowest < highest => {
                format!("{} ±{:.0}%", show(median), 50.0 * (highest - lowest) / median)
            }
            Some([median, ..]) => show(median),
            None => "not sampled".to_owned(),
        });
        let ratio = sides[0].zip(sides[1]).map(|(system, ours)| format!("{:.2}", ours[0] / system[0]));
        format!("{label:14}{system:>18}{ours:>18}{:>8}", ratio.unwrap_or_default())
    };
    let size = |bytes: f64| words::size(bytes).to_string();
    vec![
        format!("{:14}{:>18}{:>18}{:>8}", "", SIDES[0], SIDES[1], "ratio"),
        row("time", |end| Some(end.seconds), |seconds| format!("{seconds:.2} s")),
        row("peak memory", |end| Some(end.peak_bytes as f64), size),
        row("final memory", |end| Some(end.final_bytes? as f64), size),
    ]
}
