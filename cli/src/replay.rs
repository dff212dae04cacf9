//! `millpond report`.

use crate::live::{self, Request};
use crate::observe::Stretch;
use crate::recording::Recording;
use crate::report::stretch::Usage;
use crate::verdict::{self, words};
use crate::{outputs, projects, sources, store, stored, symbols, terminal};
use anyhow::{Context, Result};
use bytesize::ByteSize;
use std::collections::HashMap;
use std::ffi::c_int;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// A recording, from --record, or a number from --list [default: the latest run]
    file: Option<PathBuf>,
    /// Show the recent runs, each with its number
    #[arg(long, exclusive = true)]
    list: bool,
    /// The verdict so far of a job that is running under `millpond run`, by any of its processes
    #[arg(long, conflicts_with = "file", value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// For the Python package: a notebook's cells as JSON, each file's name with the cell's title and text
    #[arg(long, hide = true)]
    cells: Option<PathBuf>,
    /// For the Python package: print as JSON what the process allocated, from the first time to the last, with its peak at the second
    #[arg(long, hide = true, requires = "pid", num_args = 3)]
    stretch: Option<Vec<u64>>,
    /// And look for what holds the blocks that it has kept
    #[arg(long, hide = true, requires = "stretch")]
    holders: bool,
    #[command(flatten)]
    outputs: outputs::Options,
}

fn name_cells(recording: &mut Recording, path: &Path) -> Result<()> {
    let cells: HashMap<String, (String, String)> = serde_json::from_reader(BufReader::new(File::open(path)?))?;
    for place in &mut recording.places {
        if let Some((title, text)) = place.file.as_ref().and_then(|file| cells.get(file)) {
            place.file = Some(title.clone());
            sources::annotate(place, text);
        }
    }
    Ok(())
}

fn list() -> Vec<String> {
    let row = |[number, began, time, peak, kind, command]: [String; 6]| {
        format!("{number:>3}  {began:>12}  {time:>8}  {peak:>10}  {kind:14} {command}")
    };
    let runs = store::recent().into_iter().zip(1..).map(|(path, number): (_, u32)| {
        let began =
            store::age(&path).map(|age| format!("{} ago", words::duration(age.as_secs_f64()))).unwrap_or_default();
        let [time, peak, kind, command] = stored::read(&path).map_or([""; 4].map(|_| "?".to_owned()), |recording| {
            let (end, kind) = (recording.ending(), verdict::judge(&recording).first.kind);
            [
                words::duration(end.seconds),
                ByteSize(end.peak_bytes).to_string(),
                kind.to_string(),
                recording.header.command.join(" "),
            ]
        });
        row([number.to_string(), began, time, peak, kind, command])
    });
    [row(["run", "began", "time", "peak", "verdict", "command"].map(str::to_owned))].into_iter().chain(runs).collect()
}

pub fn report(options: &Options) -> Result<c_int> {
    let Options { file, pid, cells, stretch, outputs, .. } = options;
    if options.list {
        terminal::print(list());
        return Ok(0);
    }
    let latest = || {
        store::recent().into_iter().next().context("no run has been recorded yet; `millpond run -- CMD` records one")
    };
    let path = pid.is_none().then(|| file.as_deref().map_or_else(latest, stored::locate)).transpose()?;
    let mut recording = match (*pid, stretch.as_deref(), &path) {
        (Some(process), Some(&[from_ns, peak_ns, until_ns]), _) => {
            let stretch = Stretch { process, from_ns, peak_ns, until_ns };
            live::fetch(process, Request::Stretch { stretch, wants_holders: options.holders })?
        }
        (Some(process), ..) => live::fetch(process, Request::Run)?,
        (None, _, path) => stored::read(path.as_deref().expect("there is one without a process"))?,
    };
    let opened = outputs.open(path.as_deref())?;
    if let Some(path) = cells {
        name_cells(&mut recording, path).with_context(|| format!("cannot read {path:?}"))?;
    }
    if stretch.is_some() {
        symbols::for_lines(&recording).into_iter().for_each(|names| recording.apply(names));
        terminal::write(std::io::stdout(), &serde_json::to_vec(&Usage::new(&recording))?)?;
        return Ok(0);
    }
    projects::claim(&mut recording, &outputs.projects);
    opened.deliver(&stored::with_names(recording), terminal::print)
}
