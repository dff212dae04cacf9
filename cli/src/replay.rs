//! `millpond report`.

use crate::{outputs, recording, symbols, terminal};
use anyhow::{Context, Result};
use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// A recording, from --record
    file: PathBuf,
    #[command(flatten)]
    outputs: outputs::Options,
}

pub fn report(Options { file, outputs }: &Options) -> Result<()> {
    let read = || recording::read(BufReader::new(File::open(file)?));
    let mut recording = read().with_context(|| format!("cannot read {file:?}"))?;
    let outputs = outputs.open(Some(file))?;
    // A recording that was cut off has only addresses.
    for names in symbols::resolve(&recording) {
        recording.apply(names);
    }
    outputs.deliver(&recording, terminal::print)
}
