//! `millpond diff`.

use crate::report::Report;
use crate::report::changes::Changes;
use crate::{stored, terminal};
use anyhow::Result;
use std::ffi::c_int;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// The earlier run: a recording, or a number from `millpond report --list`
    #[arg(default_value = "2")]
    before: PathBuf,
    /// The later one
    #[arg(default_value = "1")]
    after: PathBuf,
}

pub fn diff(Options { before, after }: &Options) -> Result<c_int> {
    let (before, after) = (stored::open(before)?, stored::open(after)?);
    terminal::print(Changes { before: &Report::new(&before), after: &Report::new(&after) }.lines());
    Ok(0)
}
