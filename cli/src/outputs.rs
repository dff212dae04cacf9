//! The files that a command was asked for. They are opened first, so that a wrong path does not cost a whole run.

use crate::recording::Recording;
use crate::report::Report;
use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Write the verdict and the timeline as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the report as one page that needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// A file that keeps what it holds until there is something to put in its place.
pub struct Output {
    path: PathBuf,
    file: Option<File>,
    was_created: bool,
}

impl Output {
    /// `others` are the command's other files, which it must not be.
    pub fn open(path: &Path, others: &[Option<&Path>]) -> Result<Self> {
        let was_created = fs::symlink_metadata(path).is_err();
        let file =
            File::options().append(true).create(true).open(path).with_context(|| format!("cannot write {path:?}"))?;
        let output = Self { path: path.to_owned(), file: Some(file), was_created };
        let identity =
            |path: &Path| fs::metadata(path).ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()));
        let is_repeated =
            others.iter().flatten().any(|other| identity(other).is_some() && identity(other) == identity(path));
        ensure!(!is_repeated, "{path:?} is named twice, and would be overwritten");
        Ok(output)
    }

    /// Empties it, unless it is reached through a descriptor, such as `/dev/stdout`, that others write to as well.
    pub fn begin(mut self) -> File {
        let file = self.file.take().expect("it is taken once");
        if !["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|stream| self.path.starts_with(stream)) {
            let _ = file.set_len(0);
        }
        file
    }

    fn fill(self, text: &str) -> Result<()> {
        let path = self.path.clone();
        self.begin().write_all(text.as_bytes()).with_context(|| format!("cannot write {path:?}"))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if self.was_created && self.file.is_some() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub struct Outputs {
    json: Option<Output>,
    html: Option<Output>,
}

impl Options {
    pub fn is_any(&self) -> bool {
        self.json.is_some() || self.html.is_some()
    }

    pub fn open(&self, recording: Option<&Path>) -> Result<Outputs> {
        let json = self.json.as_deref().map(|path| Output::open(path, &[recording])).transpose()?;
        let html =
            self.html.as_deref().map(|path| Output::open(path, &[recording, self.json.as_deref()])).transpose()?;
        Ok(Outputs { json, html })
    }
}

impl Outputs {
    /// Writes the files, and gives the report's lines to `show`.
    pub fn deliver(self, recording: &Recording, show: impl FnOnce(Vec<String>)) -> Result<()> {
        let report = Report::new(recording);
        let json = self.json.map_or(Ok(()), |output| output.fill(&report.json()));
        let html = self.html.map_or(Ok(()), |output| output.fill(&report.html()));
        show(report.lines());
        json.and(html)
    }
}
