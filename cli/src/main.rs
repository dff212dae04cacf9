//! The `millpond` command.

// Rust's own start-up would ignore SIGPIPE and reopen closed standard streams, and the program would inherit both.
#![cfg_attr(not(test), no_main)]
#![cfg_attr(test, allow(dead_code))]

// The layers, bottom up. Each imports only from those before it.
mod folders;
mod kernel;
mod secrets;
mod signals;
mod sizes;
mod terminal;

mod recording;

mod sources;
mod store;

mod governor;
mod holders;
mod projects;

mod observe;
mod verdict;

mod report;
mod searches;

mod live;
mod pprof;
mod symbols;

mod stored;

mod gate;

mod library;
mod limits;
mod metrics;
mod outputs;
mod preloadable;
mod witness;

mod job;
mod supervise;

mod compare;
mod diff;
mod replay;
mod run;
mod watch;

use clap::{Parser, Subcommand};
use millpond::__private::settings::SETTINGS;
use std::ffi::c_int;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The command itself failed, as opposed to the program that it runs. `env` uses the same status.
const OWN_FAILURE: c_int = 125;

const EXAMPLES: &str = "Examples:
  millpond run -- python train.py --epochs 10
  millpond report --html report.html
  millpond report --pid 4242
  millpond run --fail-on leak,spike --max-peak 2GiB -- pytest
  millpond run --memory-limit 8GiB --spill /scratch -- python predict.py
  millpond diff before.rec after.rec
  millpond watch 4242
  millpond compare -- python train.py
  millpond lib --install /opt/millpond
  LD_PRELOAD=$(millpond lib) ./server";

/// A fast and lean memory allocator for data pipelines
#[derive(Parser)]
#[command(name = "millpond", version, before_help = EXAMPLES, after_help = settings_help())]
struct Cli {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run a program and its children on millpond, and say why their memory grows
    #[command(after_help = settings_help())]
    Run(run::Options),
    /// Print the verdict of the latest run, of a recording or of a job that is running
    Report(replay::Options),
    /// Say what has changed between two runs: in the peak, the growth, the lines and the holders
    Diff(diff::Options),
    /// Say why the memory of a running job grows, on any allocator
    Watch(watch::Options),
    /// Run a program on the system allocator and on millpond, and compare time and memory
    Compare(compare::Options),
    /// Print the path of libmillpond.so, for LD_PRELOAD
    Lib {
        /// Put a copy of the library in this folder, and print that path
        #[arg(long, value_name = "DIR")]
        install: Option<PathBuf>,
    },
}

fn settings_help() -> String {
    let default = |text: &str| if text.is_empty() { String::new() } else { format!(" [default: {text}]") };
    let rows = SETTINGS.iter().map(|row| format!("\n  {:24}{}{}", row.name, row.about, default(row.default)));
    rows.fold("Environment:".to_owned(), |help, row| help + &row)
}

fn print_library(install: Option<PathBuf>) -> anyhow::Result<c_int> {
    let path = install.map_or_else(library::locate, |folder| library::install(&folder))?;
    std::io::stdout().write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?;
    Ok(0)
}

#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> c_int {
    if std::env::args_os().next().is_some_and(|name| name == witness::NAME) {
        return witness::serve();
    }
    millpond::__private::settings::load_settings();
    let result = match Cli::parse().action {
        Action::Run(options) => run::run(&options),
        Action::Report(options) => replay::report(&options),
        Action::Diff(options) => diff::diff(&options),
        Action::Watch(options) => watch::watch(&options),
        Action::Compare(options) => compare::compare(&options),
        Action::Lib { install } => print_library(install),
    };
    result.unwrap_or_else(|error| {
        terminal::say(format_args!("{error:#}"));
        OWN_FAILURE
    })
}
