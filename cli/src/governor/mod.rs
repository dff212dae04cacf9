//! Steering a job's heaps by its memory limit, and enforcing a stated one.
//!
//! The governor has a thread of its own, and reads only the kernel's counters and the job's board. It shares no lock with
//! anything that may be slow, so no symbol, report or pipe can hold it up. The diagnosis reads its [`Status`]. What the diagnosis
//! tells it can put a kill off by a second, and can never cause one.

// The layers, bottom up. Each imports only from those before it.
mod board;
mod kill;
mod limits;
mod segments;

mod charges;
mod pause;

mod steps;

pub use limits::{Rules, Spill};
pub use steps::{Link, Status};

use crate::kernel::segments::Key;
use crate::recording::Limiter;
use board::{Board, Growth};
use limits::Limits;
use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use steps::Steps;

/// What is settled before the job starts.
#[derive(Default)]
pub struct Plan {
    pub rules: Rules,
    board: Option<Board>,
    pauses: bool,
}

impl Plan {
    pub fn new(rules: Rules) -> Self {
        Self { rules, ..Self::default() }
    }

    /// Opens the board, if there is a limit to steer by. Returns the variable that leads to it.
    pub fn open_board(&mut self, key: u64, is_quiet: bool) -> io::Result<Option<(&'static str, String)>> {
        let mut limits = Limits::of(std::process::id() as i32, self.rules.clone());
        let Some(limit) = limits.nearest(0).filter(|limit| self.rules.is_any() || limit.of != Limiter::Machine) else {
            return Ok(None);
        };
        let board = self.board.insert(Board::new(key, self.rules.stated, is_quiet)?);
        let promised = board.publish(&Growth::default(), limit, 0);
        // A job that spills is expected to come close.
        self.pauses = !is_quiet && self.rules.spill.is_none() && limits.kills_whole_group();
        if self.pauses {
            pause::Pause::default().update(board, limit, promised, 0, false);
        }
        Ok(Some(board.variable()))
    }
}

pub struct Governor {
    pub link: Arc<Link>,
    stop: mpsc::Sender<()>,
    thread: io::Result<JoinHandle<()>>,
}

impl Governor {
    /// Call it once `root` is running, with the signals blocked that its thread must not take. `existing` are the segments that
    /// were there before. `wake` must not block: it is called when the status has changed by much.
    pub fn start(root: i32, plan: Plan, existing: HashSet<Key>, wake: impl Fn() + Send + 'static) -> Self {
        let ((stop, stopped), link) = (mpsc::channel(), Arc::new(Link::default()));
        let shared = link.clone();
        let work = move || {
            let limits = Limits::of(root, plan.rules);
            let mut steps = Steps::new(root, limits, plan.board, plan.pauses, existing, shared);
            let mut pause = Duration::ZERO;
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                pause = steps.step(&wake);
            }
            steps.finish();
        };
        Self { link, stop, thread: thread::Builder::new().name("governor".into()).spawn(work) }
    }

    /// Why no limit is watched or enforced, if none is.
    pub fn failure(&self) -> Option<&io::Error> {
        self.thread.as_ref().err()
    }

    /// Returns the last status.
    pub fn finish(self) -> Status {
        drop(self.stop);
        let _ = self.thread.map(JoinHandle::join);
        self.link.status()
    }
}
