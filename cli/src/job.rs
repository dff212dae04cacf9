//! What `run` and `watch` share: following a job, and delivering what was found.

use crate::observe::{Boards, Observer};
use crate::outputs::{self, Output, Outputs};
use crate::recording::{Exit, Header, Recorder};
use crate::{metrics, symbols};
use anyhow::Result;
use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Save the run as it goes, for `millpond report`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    #[command(flatten)]
    outputs: outputs::Options,
    /// Serve Prometheus metrics on HOST:PORT, or on a bare PORT of loopback
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
}

/// Everything that could fail before the job starts has been done.
pub struct Prepared {
    record: Option<Output>,
    outputs: Outputs,
    listener: Option<TcpListener>,
}

pub struct Followed {
    observer: Observer,
    outputs: Outputs,
}

impl Options {
    pub fn is_any(&self) -> bool {
        self.record.is_some() || self.outputs.is_any() || self.metrics.is_some()
    }

    pub fn prepare(&self) -> Result<Prepared> {
        Ok(Prepared {
            record: self.record.as_deref().map(|path| Output::open(path, &[])).transpose()?,
            outputs: self.outputs.open(self.record.as_deref())?,
            listener: self.metrics.as_deref().map(metrics::listen).transpose()?,
        })
    }
}

impl Prepared {
    /// Starts threads, so the signals that they must not take are blocked by now.
    pub fn follow(self, root: i32, started: Instant, header: Header, boards: Option<Boards>) -> Followed {
        let recorder = Recorder::new(header, self.record.map(Output::begin));
        let observer = Observer::start(root, started, recorder, boards, self.listener.map(metrics::serve));
        Followed { observer, outputs: self.outputs }
    }
}

impl Followed {
    /// `high_water` is the kernel's peak of one process, in bytes.
    pub fn finish(self, exit: Option<Exit>, high_water: u64, show: impl FnOnce(Vec<String>)) -> Result<()> {
        let mut recorder = self.observer.finish(exit, high_water);
        for names in symbols::resolve(&recorder.recording) {
            recorder.push(names);
        }
        self.outputs.deliver(&recorder.recording, show)
    }
}
