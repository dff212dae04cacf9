//! The options of `millpond run` that concern the job's memory limit.

use crate::governor::{Rules, Spill};
use crate::sizes;
use anyhow::{Result, ensure};
use millpond::__private::limit::check_spill_folder;
use millpond::__private::settings::parse_size;
use std::path::PathBuf;
use std::process::Command;

const LIMIT_VARIABLE: &str = "MILLPOND_MEMORY_LIMIT";
const SPILL_VARIABLE: &str = "MILLPOND_SPILL";
const SPILL_LIMIT_VARIABLE: &str = "MILLPOND_SPILL_LIMIT";

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// A limit for the whole job, as in 8GiB. A job that passes it with memory that does not spill is killed
    #[arg(long, value_name = "SIZE", value_parser = sizes::limit)]
    memory_limit: Option<u64>,
    /// Near the limit, put new memory on unnamed files in this folder, so that the job goes on
    #[arg(long, value_name = "DIR")]
    spill: Option<PathBuf>,
    /// The most that the whole job spills. Without it, a fifth of the disk is left free
    #[arg(long, value_name = "SIZE", value_parser = sizes::limit)]
    spill_limit: Option<u64>,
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
        ensure!(self.spill_limit.is_none() || spill.is_some(), "--spill-limit needs --spill DIR");
        command.envs(self.spill_limit.map(|bytes| (SPILL_LIMIT_VARIABLE, bytes.to_string())));
        let limit = self.spill_limit.or_else(|| parse_size(std::env::var(SPILL_LIMIT_VARIABLE).ok()?.as_bytes()));
        Ok(Rules { stated: self.memory_limit, spill: spill.map(|folder| Spill { folder, limit }) })
    }
}
