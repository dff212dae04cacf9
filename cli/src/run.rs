//! `millpond run`.

use crate::governor::Plan;
use crate::job::{self, Start};
use crate::observe::Boards;
use crate::signals::Inherited;
use crate::supervise::{self, Running};
use crate::terminal::{self, say};
use crate::{library, limits, preloadable};
use anyhow::{Result, bail};
use std::ffi::{OsString, c_int};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

#[derive(clap::Args)]
pub struct Options {
    /// Print no warning, summary or verdict
    #[arg(short, long)]
    quiet: bool,
    /// Fail if the program cannot be preloaded, instead of running it on its own allocator
    #[arg(long)]
    strict: bool,
    /// Do not sample allocations, so that no line is named
    #[arg(long)]
    no_stacks: bool,
    /// For the pytest plugin: sample the job even with --quiet, so that `millpond.track()` works
    #[arg(long, hide = true, conflicts_with = "no_stacks")]
    track: bool,
    #[command(flatten)]
    limits: limits::Options,
    #[command(flatten)]
    job: job::Options,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Arrow's own allocator would hide its buffers from the heap.
const ARROW_POOL: &str = "ARROW_DEFAULT_MEMORY_POOL";

pub fn run(options: &Options) -> Result<c_int> {
    let program = &options.command[0];
    let obstacle = preloadable::check(program);
    if let Some((path, obstacle)) = &obstacle {
        if options.strict {
            bail!("{path:?} {obstacle}, so it cannot be preloaded; without --strict it runs on its own allocator");
        }
        say(format_args!("warning: {path:?} {obstacle}, so it cannot be preloaded and runs on its own allocator"));
    }

    let is_reported = !options.quiet || options.track || options.job.is_any();
    let is_watched = is_reported || options.limits.is_any();
    let mut command = Command::new(program);
    command.args(&options.command[1..]);
    let rules = options.limits.apply(&mut command)?;
    let mut has_stacks = false;
    if !obstacle.is_some_and(|(_, obstacle)| obstacle.trips_loader()) {
        let sampling = (is_reported && !options.no_stacks).then(library::locate_with_stacks).transpose();
        let library = match sampling {
            Ok(Some(path)) => {
                has_stacks = true;
                path
            }
            Ok(None) => library::locate()?,
            Err(error) => library::locate().inspect(|_| say(format_args!("warning: no line can be named: {error}")))?,
        };
        library::preload(&mut command, Some(&library));
        let wants_arrow = is_watched || rules.spill.is_some();
        command.envs((wants_arrow && std::env::var_os(ARROW_POOL).is_none()).then_some((ARROW_POOL, "system")));
    }
    Inherited::capture().restore_in(&mut command);
    // With nothing to report, the program takes over this process.
    if is_watched {
        watch(command, options, Plan::new(rules), has_stacks)
    } else {
        Ok(cannot_run(program, &command.exec()))
    }
}

fn cannot_run(program: &OsString, error: &io::Error) -> c_int {
    say(format_args!("cannot run {program:?}: {error}"));
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}

fn watch(mut command: Command, options: &Options, mut plan: Plan, has_stacks: bool) -> Result<c_int> {
    // Keeps our own files off the numbers of closed standard streams. The program still finds those closed.
    let nulls = std::iter::from_fn(|| File::open("/dev/null").ok());
    let _placeholders: Vec<_> = nulls.take_while(|null| null.as_raw_fd() <= libc::STDERR_FILENO).collect();
    let prepared = options.job.prepare(true)?;
    let boards =
        Boards::listen().inspect_err(|error| say(format_args!("warning: the heap cannot be watched: {error}"))).ok();
    command.envs(boards.as_ref().map(|boards| (millpond::__private::settings::WATCHER, boards.key.to_string())));
    match boards.as_ref().map(|boards| plan.open_board(boards.key, options.quiet)).transpose() {
        Ok(variable) => _ = command.envs(variable.flatten()),
        Err(error) => say(format_args!("warning: each process has to measure the limit by itself: {error}")),
    }

    let running = match Running::start(command, supervise::let_go_of_descriptors) {
        Ok(running) => running,
        Err(error) => return Ok(cannot_run(&options.command[0], &error)),
    };
    let words = options.command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let start = Start { root: running.id, started: running.started, boards, has_stacks };
    let followed = prepared.follow(start, words, plan, !options.quiet);

    let outcome = running.wait(|| followed.is_being_killed());
    supervise::end_if_blocked(outcome.ending);
    let show = if options.quiet { drop } else { terminal::say_all };
    let result = followed.finish(Some(outcome.exit), outcome.high_water, show);
    if outcome.status.success() {
        return result;
    }
    // The program's own failure says more than ours.
    let _ = result.inspect_err(|error| say(format_args!("{error:#}")));
    Ok(supervise::end_like(outcome.status))
}
