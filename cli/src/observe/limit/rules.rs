//! What the user has said about the job's limit, and the board on which its heaps are told how near it is.

use crate::recording::{Limit, Limiter};
use millpond::__private::{JobBoard, JobSample};
use std::path::PathBuf;

#[derive(Default)]
pub struct Rules {
    pub stated: Option<u64>,
    pub spill: Option<PathBuf>,
    pub(super) board: Option<JobBoard>,
}

impl Rules {
    pub fn new(stated: Option<u64>, spill: Option<PathBuf>) -> Self {
        Self { stated, spill, board: None }
    }

    /// Opens the board, if there is a limit to steer by, before the job starts. Returns the variable that leads to it.
    pub fn open_board(&mut self, key: u64, is_quiet: bool) -> std::io::Result<Option<(&'static str, String)>> {
        let Some(limit) = super::nearest(&super::Cgroups::of(std::process::id() as i32), self.stated, 0) else {
            return Ok(None);
        };
        if limit.of == Limiter::Machine && self.stated.is_none() && self.spill.is_none() {
            return Ok(None);
        }
        let board =
            JobBoard::new(key, self.stated.unwrap_or(0), is_quiet).map_err(std::io::Error::from_raw_os_error)?;
        self.board = Some(board);
        let sample = self.sample();
        self.publish(sample, limit, 0);
        Ok(self.board.as_ref().map(JobBoard::variable))
    }

    /// Call it just before the job's size is read.
    pub(super) fn sample(&mut self) -> Option<JobSample> {
        self.board.as_mut().map(|board| board.sample(crate::observe::tree::anonymous_bytes))
    }

    /// `own` is what the job has of the limit. What others have of the machine is no part of the job's limit.
    pub(super) fn publish(&self, sample: Option<JobSample>, limit: Limit, own: u64) {
        let Some((board, sample)) = self.board.as_ref().zip(sample) else { return };
        match limit.of {
            Limiter::Machine => board.publish(&sample, own + limit.free_bytes, own),
            Limiter::Stated => board.publish(&sample, limit.bytes, own),
            _ => board.publish(&sample, limit.bytes, limit.bytes.saturating_sub(limit.free_bytes)),
        }
    }

    pub(super) fn disk(&self) -> Option<Limit> {
        let disk = rustix::fs::statvfs(self.spill.as_ref()?).ok()?;
        let [bytes, free_bytes] = [disk.f_blocks, disk.f_bavail].map(|blocks| blocks * disk.f_frsize);
        Some(Limit { of: Limiter::Disk, bytes, free_bytes })
    }
}
