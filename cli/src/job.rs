//! What `run` and `watch` share: following a job, and delivering what was found.

use crate::observe::{Boards, Observer, OnNearLimit, Rules};
use crate::outputs::{self, Output, Outputs};
use crate::recording::{Exit, Header, Recorder, Recording};
use crate::report::Report;
use crate::{live, metrics, store, symbols, terminal};
use anyhow::Result;
use std::ffi::c_int;
use std::net::TcpListener;
use std::path::PathBuf;
use std::thread::JoinHandle;
use std::time::Instant;

/// A job that stays near its limit is warned again only if the cause has changed, and no more often than this.
const MAX_WARNINGS: usize = 3;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Also save the run in this file, for `millpond report FILE`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Do not keep the run among the recent ones that `millpond report` opens
    #[arg(long)]
    no_record: bool,
    #[command(flatten)]
    outputs: outputs::Options,
    /// Serve Prometheus metrics on HOST:PORT, or on a bare PORT of loopback
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
}

/// Everything that could fail before the job starts has been done.
pub struct Prepared {
    record: Option<Output>,
    is_stored: bool,
    outputs: Outputs,
    listener: Option<TcpListener>,
}

pub struct Followed {
    observer: Observer,
    writers: Vec<JoinHandle<()>>,
    outputs: Outputs,
}

impl Options {
    pub fn is_any(&self) -> bool {
        self.record.is_some() || self.outputs.is_any() || self.metrics.is_some()
    }

    pub fn prepare(&self) -> Result<Prepared> {
        Ok(Prepared {
            record: self.record.as_deref().map(|path| Output::open(path, &[])).transpose()?,
            is_stored: !self.no_record,
            outputs: self.outputs.open(self.record.as_deref())?,
            listener: self.metrics.as_deref().map(metrics::listen).transpose()?,
        })
    }
}

/// The job may be killed, and this command with it, at any moment. So only the names that lines need are looked up.
fn warner() -> OnNearLimit {
    let mut told = Vec::new();
    Box::new(move |mut recording: Recording| {
        symbols::for_lines(&recording).into_iter().for_each(|names| recording.apply(names));
        let report = Report::new(&recording);
        let cause = (report.verdict.first.kind, report.verdict.first.line.clone());
        if told.len() < MAX_WARNINGS && !told.contains(&cause) {
            told.push(cause);
            terminal::say_all(report.warning());
        }
    })
}

impl Prepared {
    /// Starts threads, so the signals that they must not take are blocked by now.
    pub fn follow(
        self,
        root: i32,
        started: Instant,
        header: Header,
        boards: Option<Boards>,
        rules: Rules,
        warns: bool,
    ) -> Followed {
        let asked = self.record.and_then(|output| {
            let file = output.begin();
            // It tells a reader that the run goes on.
            let _ = file.metadata().is_ok_and(|found| found.is_file()).then(|| file.try_lock());
            outputs::write_behind(|| Some(file), true)
        });
        let stored = self.is_stored.then(|| outputs::write_behind(store::create, false)).flatten();
        let (senders, writers) = stored.into_iter().chain(asked).unzip();
        let (recorder, latest) = (Recorder::new(header, senders), self.listener.map(metrics::serve));
        let observer = Observer::start(
            root,
            started,
            recorder,
            boards,
            rules,
            latest,
            if warns { warner() } else { Box::new(drop) },
        );
        let _ = live::serve(observer.progress());
        Followed { observer, writers, outputs: self.outputs }
    }
}

impl Followed {
    /// `high_water` is the kernel's peak of one process, in bytes. Returns the gate's exit status.
    pub fn finish(self, exit: Option<Exit>, high_water: u64, show: impl FnOnce(Vec<String>)) -> Result<c_int> {
        let mut recorder = self.observer.finish(exit, high_water);
        for find_names in [symbols::for_lines, symbols::for_report] {
            find_names(&recorder.recording).into_iter().for_each(|names| _ = recorder.push(names));
        }
        let status = self.outputs.deliver(&recorder.recording, show);
        drop(recorder);
        self.writers.into_iter().for_each(|writer| _ = writer.join());
        status
    }
}
