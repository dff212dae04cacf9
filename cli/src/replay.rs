//! `millpond report`.

use crate::recording::{self, Recording};
use crate::{live, outputs, sources, store, symbols, terminal};
use anyhow::{Context, Result};
use std::collections::HashMap;
use std::ffi::c_int;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// A recording, from --record [default: the latest run]
    file: Option<PathBuf>,
    /// The verdict so far of a job that is running under `millpond run`, by any of its processes
    #[arg(long, conflicts_with = "file", value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// For the Python package: a notebook's cells as JSON, each file's name with the cell's title and text
    #[arg(long, hide = true)]
    cells: Option<PathBuf>,
    #[command(flatten)]
    outputs: outputs::Options,
}

fn open(path: &Path) -> Result<Recording> {
    let file = File::open(path)?;
    let (is_in_use, recording) = (store::is_in_use(&file), recording::read(BufReader::new(file))?);
    Ok(Recording { is_running: is_in_use && recording.end.is_none(), ..recording })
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

pub fn report(Options { file, pid, cells, outputs }: &Options) -> Result<c_int> {
    let path = file.clone().or_else(|| pid.is_none().then(store::latest).flatten());
    let mut recording = match (pid, &path) {
        (Some(pid), _) => live::fetch(*pid)?,
        (_, Some(path)) => open(path).with_context(|| format!("cannot read {path:?}"))?,
        _ => anyhow::bail!("no run has been recorded yet; `millpond run -- CMD` records one"),
    };
    let outputs = outputs.open(path.as_deref())?;
    if let Some(path) = cells {
        name_cells(&mut recording, path).with_context(|| format!("cannot read {path:?}"))?;
    }
    // A recording that was cut off has only addresses.
    for find_names in [symbols::for_lines, symbols::for_report] {
        find_names(&recording).into_iter().for_each(|names| recording.apply(names));
    }
    outputs.deliver(&recording, terminal::print)
}
