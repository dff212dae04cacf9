//! The options of `millpond run` that concern the job's memory limit.

use crate::governor::Rules;
use crate::sizes;
use anyhow::Result;
use millpond::__private::limit::check_spill_folder;
use std::path::PathBuf;
use std::process::Command;

const LIMIT_VARIABLE: &str = "MILLPOND_MEMORY_LIMIT";
const SPILL_VARIABLE: &str = "MILLPOND_SPILL";

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// A limit for the whole job, as in 8GiB. Without --spill, a job that passes it is killed
    #[arg(long, value_name = "SIZE", value_parser = sizes::limit)]
    memory_limit: Option<u64>,
    /// Near the limit, put new memory on unnamed files in this folder, so that the job goes on
    #[arg(long, value_name = "DIR")]
    spill: Option<PathBuf>,
}

impl Options {
    pub fn is_any(&self) -> bool {
        self.memory_limit.is_some() || self.spill.is_some()
    }

    /// Refuses a folder that is unfit. The variables also serve processes that cannot reach the job's board.
    pub fn apply(&self, command: &mut Command) -> Result<Rules> {
        let inherited = std::env::var_os(SPILL_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
        let spill = self.spill.clone().or(inherited);
        spill.as_deref().map(check_spill_folder).transpose()?;
        let spill = spill.map(std::path::absolute).transpose()?;
        command.envs(spill.as_ref().map(|path| (SPILL_VARIABLE, path)));
        command.envs(self.memory_limit.map(|bytes| (LIMIT_VARIABLE, bytes.to_string())));
        Ok(Rules { stated: self.memory_limit, spill })
    }
}
