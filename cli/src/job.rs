//! What `run` and `watch` share: following a job, and delivering what was found.

use crate::governor::{Governor, Link, Plan};
use crate::kernel::segments::{self, Key};
use crate::observe::{Boards, Call, Job, Observer, Progress};
use crate::outputs::{self, Format, Output, Outputs};
use crate::projects::Projects;
use crate::recording::{Exit, Header, Recorder, Recording};
use crate::report::Report;
use crate::searches::{self, Searches};
use crate::{live, metrics, secrets, store, symbols, terminal};
use anyhow::Result;
use millpond::__private::limit::LOST_DATA_STATUS;
use std::collections::HashMap;
use std::ffi::c_int;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

/// A job that stays near its limit is warned again only if the cause has changed, and no more often than this.
const MAX_WARNINGS: usize = 3;
/// A holder that is found within this time of a warning is worth another.
const FOLLOW_UP_MS: u64 = 60_000;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Also save the run in this file, for `millpond report FILE`
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Do not keep the run among the recent ones that `millpond report` opens
    #[arg(long)]
    no_record: bool,
    /// Keep whole command lines in reports, recordings and metrics, with any secrets in them
    #[arg(long)]
    keep_arguments: bool,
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
    keeps_arguments: bool,
    projects: Projects,
    staged: HashMap<Key, u64>,
}

/// A job that has just started, or that is followed from now on.
pub struct Start {
    pub root: i32,
    pub started: Instant,
    pub boards: Option<Boards>,
    pub has_stacks: bool,
}

pub struct Followed {
    governor: Governor,
    observer: Observer,
    writers: Vec<JoinHandle<()>>,
    outputs: Outputs,
}

impl Options {
    pub fn is_any(&self) -> bool {
        self.record.is_some() || self.outputs.is_any() || self.metrics.is_some()
    }

    /// `is_new` is false for a job that is running already, whose segments cannot be told from those that it found.
    pub fn prepare(&self, is_new: bool) -> Result<Prepared> {
        Ok(Prepared {
            record: self.record.as_deref().map(|path| Output::open(path, Format::Recording, &[])).transpose()?,
            is_stored: !self.no_record,
            outputs: self.outputs.open(self.record.as_deref())?,
            listener: self.metrics.as_deref().map(metrics::listen).transpose()?,
            keeps_arguments: self.keep_arguments,
            projects: Projects::new(&self.outputs.projects),
            staged: if is_new { segments::existing() } else { HashMap::new() },
        })
    }
}

/// Warns from a thread of its own, since names take long to look up. The job may be killed, and this command with it, at any
/// moment, so only those that lines need are.
fn warner(governor: Arc<Link>) -> mpsc::SyncSender<Recording> {
    let (sender, recordings) = mpsc::sync_channel::<Recording>(1);
    let work = move || {
        let mut told = Vec::new();
        for mut recording in recordings {
            symbols::for_lines(&recording).into_iter().for_each(|names| recording.apply(names));
            let report = Report::new(&recording);
            let first = &report.verdict.first;
            let cause =
                (first.kind, first.line.clone(), first.held_by.is_empty() && report.verdict.largest_held_by.is_empty());
            if told.len() < MAX_WARNINGS && !told.contains(&cause) {
                told.push(cause);
                terminal::warn(report.warning());
            }
            governor.is_warned.store(true, Release);
        }
    };
    let _ = thread::Builder::new().name("warner".into()).spawn(work);
    sender
}

impl Prepared {
    /// Starts threads, so the signals that they must not take are blocked by now. `command` is the whole command line.
    pub fn follow(self, start: Start, command: Vec<String>, plan: Plan, warns: bool) -> Followed {
        let Start { root, started, boards, has_stacks } = start;
        let (calls, spill) = (mpsc::channel(), plan.rules.spill.clone());
        let (caller, is_enforcing) = (calls.0.clone(), plan.rules.stated.is_some());
        let wake = move || _ = caller.send(Call::SampleNow);
        let governor = Governor::start(root, plan, self.staged.keys().copied().collect(), wake);
        if let Some(error) = governor.failure().filter(|_| is_enforcing) {
            terminal::say(format_args!("warning: the limit cannot be enforced: {error}"));
        }

        let asked = self.record.and_then(|output| {
            let file = output.begin();
            // It tells a reader that the run goes on.
            let _ = file.metadata().is_ok_and(|found| found.is_file()).then(|| file.try_lock());
            outputs::write_behind(|| Some(file), true)
        });
        let stored = self.is_stored.then(|| outputs::write_behind(store::create, false)).flatten();
        let (senders, writers) = stored.into_iter().chain(asked).unzip();
        // A job that this command has started began in its folder, and may have left it or ended by now.
        let owner = if boards.is_some() { std::process::id() as i32 } else { root };
        let command = if self.keeps_arguments { command } else { secrets::without_arguments(&command, owner) };
        let recorder = Recorder::new(Header::new(command, boards.is_none(), has_stacks), senders);
        let Self { staged, keeps_arguments, projects, .. } = self;
        let job = Job { root, started, boards, spill, staged, keeps_arguments, projects };
        let warnings = warns.then(|| warner(governor.link.clone()));
        let warn = move |recording| {
            if let Some(warnings) = &warnings {
                let _ = warnings.try_send(recording);
            }
        };
        let latest = self.listener.is_some().then(Default::default);
        let observer =
            Observer::start(job, recorder, governor.link.clone(), calls, latest.clone(), Box::new(warn.clone()));
        self.listener
            .zip(latest)
            .into_iter()
            .for_each(|(listener, latest)| metrics::serve(listener, latest, observer.progress()));
        let (searches, progress) = (Searches::new(observer.progress()), observer.progress());
        let _ = live::serve(observer.progress(), searches.clone());
        let is_near_limit = |recording: &Recording| {
            recording.near_limit.zip(recording.frames.last()).is_some_and(|((ms, _), last)| last.ms < ms + FOLLOW_UP_MS)
        };
        if has_stacks {
            searches::start(searches, move || progress.recording().filter(is_near_limit).into_iter().for_each(&warn));
        }
        Followed { governor, observer, writers, outputs: self.outputs }
    }
}

impl Followed {
    pub fn progress(&self) -> Progress {
        self.observer.progress()
    }

    /// Whether the governor has stopped the job, in order to kill it.
    pub fn is_being_killed(&self) -> bool {
        self.governor.link.status().killed_at.is_some()
    }

    /// `high_water` is the kernel's peak of one process, in bytes. Returns the exit status for a job that has succeeded.
    pub fn finish(self, exit: Option<Exit>, high_water: u64, show: impl FnOnce(Vec<String>)) -> Result<c_int> {
        let governed = self.governor.finish();
        let mut recorder = self.observer.finish(exit, high_water, governed);
        terminal::end_warnings();
        for find_names in [symbols::for_lines, symbols::for_report] {
            find_names(&recorder.recording).into_iter().for_each(|names| _ = recorder.push(names));
        }
        let status = self.outputs.deliver(&recorder.recording, show);
        drop(recorder);
        self.writers.into_iter().for_each(|writer| _ = writer.join());
        if governed.has_lost_data { Ok(LOST_DATA_STATUS) } else { status }
    }
}
