//! Turning a verdict into an exit status.

use crate::report::Report;
use crate::sizes;
use crate::terminal::say;
use crate::verdict::Kind;
use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::ffi::c_int;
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
}

impl Options {
    pub fn is_any(&self) -> bool {
        !self.fail_on.is_empty() || self.max_peak.is_some()
    }

    /// Says what failed, and returns the status.
    pub fn check(&self, report: &Report) -> c_int {
        let peak = ByteSize(report.end.peak_bytes);
        let kind = report.verdict.kinds.iter().find(|kind| self.fail_on.contains(kind));
        let kind = kind.map(|kind| format!("--fail-on has {kind}, which was found"));
        let size = self
            .max_peak
            .map(ByteSize)
            .filter(|&most| peak > most)
            .map(|most| format!("the peak of {peak} is above --max-peak {most}"));
        kind.into_iter().chain(size).inspect(|reason| say(format_args!("failed: {reason}"))).fold(0, |_, _| FAILED)
    }
}
