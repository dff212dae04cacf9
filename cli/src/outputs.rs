//! The files that a command was asked for. They are opened first, so that a wrong path does not cost a whole run.

use crate::recording::{FORMAT, Recording};
use crate::report::Report;
use crate::terminal::{self, say};
use crate::{gate, pprof, projects};
use anyhow::{Context, Result, ensure};
use std::ffi::c_int;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

/// How much of a file tells whether it is one of our reports.
const START_BYTES: u64 = 512;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Write the verdict and the timeline as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the report as one page that needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the stacks of the peak and of the growth for pprof
    #[arg(long, value_name = "FILE")]
    pprof: Option<PathBuf>,
    #[command(flatten)]
    pub projects: projects::Options,
    #[command(flatten)]
    gate: gate::Options,
}

#[derive(Clone, Copy, strum::Display)]
pub enum Format {
    #[strum(to_string = "recording")]
    Recording,
    #[strum(to_string = "JSON report")]
    Json,
    #[strum(to_string = "page")]
    Html,
    #[strum(to_string = "profile")]
    Pprof,
}

impl Format {
    /// Whether some release has written `file` in this format.
    fn is_ours(self, file: File) -> bool {
        let start = || {
            let mut bytes = Vec::new();
            let _ = (&file).take(START_BYTES).read_to_end(&mut bytes);
            String::from_utf8_lossy(&bytes).into_owned()
        };
        match self {
            Self::Recording => start().starts_with(&format!(r#"{{"format":"{FORMAT}""#)),
            Self::Json => start().starts_with("{\n  \"version\": 1,\n  \"command\": ["),
            Self::Html => {
                start().strip_prefix("<!DOCTYPE html>").is_some_and(|page| page.contains("<title>millpond: "))
            }
            Self::Pprof => pprof::is_ours(&file),
        }
    }
}

/// A file that keeps what it holds until there is something to put in its place.
pub struct Output {
    path: PathBuf,
    file: Option<File>,
    was_created: bool,
}

impl Output {
    /// `others` are the command's other files, which it must not be. A file that holds anything but this format is refused:
    /// `--json job.py` is one forgotten word away from `--json out.json job.py`.
    pub fn open(path: &Path, format: Format, others: &[Option<&Path>]) -> Result<Self> {
        let was_created = fs::symlink_metadata(path).is_err();
        let file =
            File::options().append(true).create(true).open(path).with_context(|| format!("cannot write {path:?}"))?;
        let output = Self { path: path.to_owned(), file: Some(file), was_created };
        let identity =
            |path: &Path| fs::metadata(path).ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()));
        let is_repeated =
            others.iter().flatten().any(|other| identity(other).is_some() && identity(other) == identity(path));
        ensure!(!is_repeated, "{path:?} is named twice, and would be overwritten");
        let has_contents = !output.is_stream() && fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0);
        ensure!(
            !has_contents || File::open(path).is_ok_and(|file| format.is_ours(file)),
            "{path:?} is no {format} of millpond's, and would be overwritten; remove it, or name another file"
        );
        Ok(output)
    }

    /// Whether it is reached through a descriptor, such as `/dev/stdout`, that others write to as well.
    fn is_stream(&self) -> bool {
        ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|stream| self.path.starts_with(stream))
    }

    /// Empties it, unless it is a stream.
    pub fn begin(mut self) -> File {
        let file = self.file.take().expect("it is taken once");
        if !self.is_stream() {
            let _ = file.set_len(0);
        }
        file
    }

    fn fill(self, bytes: &[u8]) -> Result<()> {
        let path = self.path.clone();
        terminal::write(self.begin(), bytes).with_context(|| format!("cannot write {path:?}"))
    }
}

/// Writes a recording's lines from a thread of its own, so that a slow file does not hold up sampling. The thread ends
/// with the sender. Only a file that the user has asked for is worth a warning.
pub fn write_behind(
    open: impl FnOnce() -> Option<File> + Send + 'static,
    warns: bool,
) -> Option<(Sender<Vec<u8>>, JoinHandle<()>)> {
    let warn = move |error| {
        if warns {
            say(format_args!("warning: the recording ends here, and the program goes on: {error}"));
        }
    };
    let (sender, lines) = mpsc::channel::<Vec<u8>>();
    let work = move || {
        if let Some(file) = open() {
            lines.iter().try_for_each(|line| terminal::write(&file, &line)).unwrap_or_else(warn);
        }
    };
    Some((sender, thread::Builder::new().spawn(work).map_err(warn).ok()?))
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
    pprof: Option<Output>,
    gate: gate::Gate,
}

impl Options {
    pub fn is_any(&self) -> bool {
        self.json.is_some() || self.html.is_some() || self.pprof.is_some() || self.gate.is_any()
    }

    pub fn open(&self, recording: Option<&Path>) -> Result<Outputs> {
        let paths = [recording, self.json.as_deref(), self.html.as_deref(), self.pprof.as_deref()];
        let open =
            |index: usize, format| paths[index].map(|path| Output::open(path, format, &paths[..index])).transpose();
        Ok(Outputs {
            gate: self.gate.open()?,
            json: open(1, Format::Json)?,
            html: open(2, Format::Html)?,
            pprof: open(3, Format::Pprof)?,
        })
    }
}

impl Outputs {
    /// Gives the report's lines to `show`, writes the files, and returns the gate's exit status.
    pub fn deliver(self, recording: &Recording, show: impl FnOnce(Vec<String>)) -> Result<c_int> {
        let report = Report::new(recording);
        show(report.lines());
        let status = self.gate.check(&report);
        let json = self.json.map_or(Ok(()), |output| output.fill(report.json().as_bytes()));
        let html = self.html.map_or(Ok(()), |output| output.fill(report.html().as_bytes()));
        let pprof = self.pprof.map_or(Ok(()), |output| output.fill(&pprof::encode(&report)?));
        json.and(html).and(pprof).map(|()| status)
    }
}
