//! Turning a verdict into an exit status.

use crate::recording::Recording;
use crate::report::Report;
use crate::report::changes::Changes;
use crate::terminal::say;
use crate::verdict::Kind;
use crate::{sizes, stored};
use anyhow::Result;
use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::ffi::c_int;
use std::path::PathBuf;
use strum::VariantNames;

/// The status of a run that succeeded, but did not pass.
const FAILED: c_int = 3;

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Exit with 3 if any finding is of one of these kinds
    #[arg(long, value_name = "KIND,…", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(Kind::VARIANTS).try_map(|name| name.parse::<Kind>()))]
    fail_on: Vec<Kind>,
    /// Exit with 3 if the peak is higher, as in 2GiB
    #[arg(long, value_name = "SIZE", value_parser = sizes::size)]
    max_peak: Option<u64>,
    /// Exit with 3 if the peak is higher than in this recording, or a finding is of a kind that it does not have
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// By how much the peak may pass the baseline's
    #[arg(long, value_name = "PERCENT", default_value = "10", requires = "baseline", value_parser = parse_percent)]
    margin: f64,
}

pub struct Gate {
    options: Options,
    baseline: Option<Recording>,
}

fn parse_percent(text: &str) -> Result<f64> {
    let percent: f64 = text.trim().trim_end_matches('%').trim_end().parse()?;
    anyhow::ensure!((0.0..1e6).contains(&percent), "it has to be a percentage from 0 up");
    Ok(percent / 100.0)
}

impl Options {
    pub fn is_any(&self) -> bool {
        !self.fail_on.is_empty() || self.max_peak.is_some() || self.baseline.is_some()
    }

    /// Reads the baseline before the job starts, and before any output can take its place.
    pub fn open(&self) -> Result<Gate> {
        Ok(Gate { options: self.clone(), baseline: self.baseline.as_deref().map(stored::open).transpose()? })
    }
}

impl Gate {
    /// Says what failed, and returns the status.
    pub fn check(&self, report: &Report) -> c_int {
        let Options { fail_on, max_peak, margin, .. } = &self.options;
        let regressions = self.baseline.iter().flat_map(|baseline| {
            let changes = Changes { before: &Report::new(baseline), after: report };
            let regressions = changes.regressions(*margin);
            if !regressions.is_empty() {
                crate::terminal::say_all(
                    ["against the baseline:".to_owned()].into_iter().chain(changes.lines()).collect(),
                );
            }
            regressions
        });
        let peak = ByteSize(report.end.peak_bytes);
        let kind = report.verdict.kinds.iter().find(|kind| fail_on.contains(kind));
        let kind = kind.map(|kind| format!("--fail-on has {kind}, which was found"));
        let size = max_peak
            .map(ByteSize)
            .filter(|&most| peak > most)
            .map(|most| format!("the peak of {peak} is above --max-peak {most}"));
        kind.into_iter()
            .chain(size)
            .chain(regressions)
            .inspect(|reason| say(format_args!("failed: {reason}")))
            .fold(0, |_, _| FAILED)
    }
}
