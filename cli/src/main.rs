//! The `millpond` command.

// Rust's own start-up would ignore SIGPIPE and reopen closed standard streams, and the program would inherit both.
#![no_main]

mod library;
mod memory;
mod preloadable;
mod run;
mod signals;
mod supervise;
mod witness;

use clap::{Parser, Subcommand};
use millpond::__private::SETTINGS;
use std::ffi::c_int;
use std::fmt::Arguments;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The command itself failed, as opposed to the program that it runs. `env` uses the same status.
const OWN_FAILURE: c_int = 125;

const EXAMPLES: &str = "Examples:
  millpond run -- python train.py --epochs 10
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
    /// Run a program and its children on millpond
    #[command(after_help = settings_help())]
    Run(run::Options),
    /// Print the path of libmillpond.so, for LD_PRELOAD
    Lib {
        /// Put a copy of the library in this folder, and print that path
        #[arg(long, value_name = "DIR")]
        install: Option<PathBuf>,
    },
}

fn settings_help() -> String {
    let rows = SETTINGS.iter().map(|row| format!("\n  {:24}{} [default: {}]", row.name, row.about, row.default));
    rows.fold("Environment:".to_owned(), |help, row| help + &row)
}

/// Writes a line on stderr, in one piece. A closed stderr is no reason to fail the user's program.
fn say(message: Arguments<'_>) {
    let _ = std::io::stderr().write_all(format!("millpond: {message}\n").as_bytes());
}

fn print_library(install: Option<PathBuf>) -> anyhow::Result<c_int> {
    let path = install.map_or_else(library::locate, |folder| library::install(&folder))?;
    std::io::stdout().write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?;
    Ok(0)
}

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    if std::env::args_os().next().is_some_and(|name| name == witness::NAME) {
        return witness::serve();
    }
    let result = match Cli::parse().action {
        Action::Run(options) => run::run(&options),
        Action::Lib { install } => print_library(install),
    };
    result.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        OWN_FAILURE
    })
}
