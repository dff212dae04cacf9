//! Opening a run that was saved, by its file or by its number among the recent ones.

use crate::recording::{self, Recording};
use crate::{store, symbols};
use anyhow::{Context, Result};
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

/// A number that names no file counts the recent runs, from 1 for the latest.
pub fn locate(name: &Path) -> Result<PathBuf> {
    let Some(number) = name.to_str().and_then(|text| text.parse::<usize>().ok()).filter(|_| !name.exists()) else {
        return Ok(name.to_owned());
    };
    let runs = store::recent();
    let path = number.checked_sub(1).and_then(|index| runs.get(index)).cloned();
    path.with_context(|| match runs.len() {
        0 => "no run has been recorded yet; `millpond run -- CMD` records one".to_owned(),
        count => format!("there is no run {number}; `millpond report --list` shows the {count} that are kept"),
    })
}

/// Without the names that a cut-off recording lacks.
pub fn read(path: &Path) -> Result<Recording> {
    let read = || {
        let file = File::open(path)?;
        let (is_in_use, recording) = (store::is_in_use(&file), recording::read(BufReader::new(file))?);
        anyhow::Ok(Recording { is_running: is_in_use && recording.end.is_none(), ..recording })
    };
    read().with_context(|| format!("cannot read {path:?}"))
}

/// A recording that was cut off, or is not over, has only addresses.
pub fn with_names(mut recording: Recording) -> Recording {
    for find_names in [symbols::for_lines, symbols::for_report] {
        find_names(&recording).into_iter().for_each(|names| recording.apply(names));
    }
    recording
}

pub fn open(name: &Path) -> Result<Recording> {
    Ok(with_names(read(&locate(name)?)?))
}
