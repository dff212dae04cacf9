//! `millpond run`.

use crate::signals::Inherited;
use crate::supervise::{self, Outcome};
use crate::{library, preloadable, say};
use anyhow::{Result, bail};
use bytesize::ByteSize;
use std::ffi::{OsString, c_int};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::Command;

#[derive(clap::Args)]
pub struct Options {
    /// Print no summary at the end
    #[arg(short, long)]
    quiet: bool,
    /// Fail if the program cannot be preloaded, instead of running it on its own allocator
    #[arg(long)]
    strict: bool,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<c_int> {
    let program = &options.command[0];
    let obstacle = preloadable::check(program);
    if let Some((path, obstacle)) = &obstacle {
        if options.strict {
            bail!("{path:?} {obstacle}, so it cannot be preloaded; without --strict it runs on its own allocator");
        }
        say(format_args!("warning: {path:?} {obstacle}, so it cannot be preloaded and runs on its own allocator"));
    }

    let mut command = Command::new(program);
    command.args(&options.command[1..]);
    if !obstacle.is_some_and(|(_, obstacle)| obstacle.trips_loader()) {
        command.env("LD_PRELOAD", preload_list(&library::locate()?));
    }
    // Loading this command has reported them once. Every process in the tree would do so again.
    for (name, value) in std::env::vars_os() {
        if millpond::__private::is_mistaken(name.as_bytes(), value.as_bytes()) {
            command.env_remove(name);
        }
    }
    Inherited::capture().restore_in(&mut command);

    // With nothing to report, the program takes over this process.
    let outcome = if options.quiet { Err(command.exec()) } else { supervise::run(command) };
    match outcome {
        Ok(outcome) => {
            summarise(&outcome);
            Ok(supervise::end_like(outcome.status))
        }
        Err(error) => {
            say(format_args!("cannot run {program:?}: {error}"));
            Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
        }
    }
}

/// Ours comes first, so that it is the one whose `malloc` counts.
fn preload_list(library: &Path) -> OsString {
    let mut list = OsString::from(library);
    let existing = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    if existing.as_bytes().split(|byte| b" :".contains(byte)).next() == Some(list.as_bytes()) {
        return existing;
    }
    if !existing.is_empty() {
        list.push(":");
        list.push(existing);
    }
    list
}

fn summarise(Outcome { status, elapsed, user, system, peak, last }: &Outcome) {
    if status.signal().is_some() {
        say(format_args!("ended by {status}"));
    }
    let [elapsed, user, system] = [elapsed, user, system].map(|time| time.as_secs_f64());
    say(format_args!("time          {elapsed:.2} s (user {user:.2} s, system {system:.2} s)"));
    say(format_args!("peak memory   {}", ByteSize(*peak)));
    match last {
        Some(last) => say(format_args!("final memory  {}", ByteSize(*last))),
        None => say(format_args!("final memory  not sampled: the program ended too soon")),
    }
}
