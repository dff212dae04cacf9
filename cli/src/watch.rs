//! `millpond watch`.

use crate::governor::Plan;
use crate::job::{self, Start};
use crate::kernel::tree;
use crate::report::Report;
use crate::signals::Set;
use crate::supervise;
use crate::terminal::{self, say};
use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use std::ffi::c_int;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

const POLL_TIME: Duration = Duration::from_millis(100);
/// How often the status is shown: in place on a terminal, and elsewhere as a line of its own.
const STATUS_PERIODS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(10)];

#[derive(clap::Args)]
pub struct Options {
    /// The job's first process. Its descendants are watched too
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    pid: i32,
    /// Stop after this long, instead of at the job's end or Ctrl-C
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    duration: Option<Duration>,
    #[command(flatten)]
    job: job::Options,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// A process whose main thread has ended looks like a zombie, but has more threads.
fn is_running(process: &Process) -> bool {
    process.stat().is_ok_and(|stat| stat.state != 'Z' || stat.num_threads > 1)
}

pub fn watch(&Options { pid, duration, ref job }: &Options) -> Result<c_int> {
    let process = Process::new(pid).ok().filter(is_running).with_context(|| format!("there is no process {pid}"))?;
    ensure!(process.stat()?.vsize > 0 || process.stat()?.num_threads > 1, "process {pid} has no memory of its own");
    let prepared = job.prepare(false)?;
    let endings = Set::of(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP]);
    endings.mask(libc::SIG_BLOCK);
    Set::of(&[libc::SIGPIPE, libc::SIGXFSZ]).mask(libc::SIG_BLOCK);
    say(format_args!("watching process {pid}; Ctrl-C gives the verdict and leaves it running"));
    if process.fd().is_err() {
        say(format_args!("warning: it is another user's, so its shared pages and descriptors are hidden"));
    }

    let started = Instant::now();
    let start = Start { root: pid, started, boards: None, has_stacks: false };
    let followed = prepared.follow(start, tree::arguments(pid), Plan::default(), true);
    let (mut ending, mut shown) = (None, started);
    let is_terminal = std::io::stderr().is_terminal();
    while ending.is_none() && is_running(&process) && duration.is_none_or(|end| started.elapsed() < end) {
        ending = endings.take(POLL_TIME);
        if shown.elapsed() >= STATUS_PERIODS[usize::from(!is_terminal)]
            && let Some(recording) = followed.progress().recording()
        {
            let status = Report::new(&recording).status();
            if is_terminal {
                terminal::show_in_place(&status)
            } else {
                say(format_args!("{status}"))
            }
            shown = Instant::now();
        }
    }
    if is_terminal {
        terminal::show_in_place("");
    }
    supervise::end_if_blocked(ending);
    followed.finish(None, 0, terminal::print)
}
