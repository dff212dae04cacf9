//! Following a job from outside, on a thread of its own. The kernel's counters and the sampled sites are read on time.
//! Dearer kinds of work are each held to a share of one core.

// The layers, bottom up. Each imports only from those before it.
mod budget;
mod maps;
mod tree;

mod boards;
mod code;
mod device;
mod limit;
mod owners;
mod peak;
mod segments;
mod sharing;

mod stacks;
mod terms;

mod outside;
mod sites;

mod sampler;

pub use boards::Boards;
pub use limit::Rules;
pub use tree::{ancestors, arguments};

use crate::recording::{Exit, Gauges, Program, Recorder, Recording};
use millpond::__private::Reading;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sampler::Sampler;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// A job that stays near its limit has that recorded and reported this often.
const NEAR_LIMIT_PERIOD: Duration = Duration::from_secs(60);

/// The last sample.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub total: Gauges,
    pub processes: Vec<(i32, Program, Gauges)>,
    /// Each with its process and the number of its board.
    pub readings: Vec<(i32, u64, Reading)>,
}

pub type Latest = Arc<Mutex<Snapshot>>;

/// Gets the run so far when the job comes near its limit. Sampling waits for it.
pub type OnNearLimit = Box<dyn FnMut(Recording) + Send>;

pub struct Observer {
    started: Instant,
    stop: mpsc::Sender<()>,
    /// `None` where the system refused one.
    thread: Option<JoinHandle<()>>,
    /// `None` once the run has ended.
    sampler: Arc<Mutex<Option<Sampler>>>,
}

/// Another thread's access to a run that is going on.
pub struct Progress(Weak<Mutex<Option<Sampler>>>);

fn so_far(sampler: &mut Sampler) -> Recording {
    sampler.flush();
    Recording { is_running: true, ..sampler.recorder.recording.clone() }
}

impl Progress {
    pub fn recording(&self) -> Option<Recording> {
        self.0.upgrade()?.lock().as_mut().map(so_far)
    }
}

impl Observer {
    /// Call it once `root` is running, with the signals blocked that its threads must not take.
    pub fn start(
        root: i32,
        started: Instant,
        recorder: Recorder,
        boards: Option<Boards>,
        rules: Rules,
        latest: Option<Latest>,
        mut on_near_limit: OnNearLimit,
    ) -> Self {
        if boards.is_some() {
            // Each board is a descriptor.
            let maximum = getrlimit(Resource::Nofile).maximum;
            let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        }

        let sampler = Arc::new(Mutex::new(Some(Sampler::new(root, started, recorder, boards, rules, latest))));
        let ((stop, stopped), shared) = (mpsc::channel(), sampler.clone());
        let work = move || {
            let (mut pause, mut quiet_until) = (Duration::ZERO, started);
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let mut guard = shared.lock();
                let Some(sampler) = guard.as_mut() else { return };
                pause = sampler.step();
                if let Some(limit) = sampler.near_limit().filter(|_| Instant::now() >= quiet_until) {
                    quiet_until = Instant::now() + NEAR_LIMIT_PERIOD;
                    sampler.record_near_limit(limit);
                    on_near_limit(so_far(sampler));
                }
            }
        };
        Self { started, stop, thread: thread::Builder::new().spawn(work).ok(), sampler }
    }

    pub fn progress(&self) -> Progress {
        Progress(Arc::downgrade(&self.sampler))
    }

    /// `high_water` is the kernel's peak of one process, in bytes.
    pub fn finish(self, exit: Option<Exit>, high_water: u64) -> Recorder {
        let seconds = self.started.elapsed().as_secs_f64();
        drop(self.stop);
        let was_whole = self.thread.is_some_and(|thread| thread.join().is_ok());
        let mut sampler = self.sampler.lock().take().expect("it is taken once");
        if !was_whole {
            sampler
                .recorder
                .note("millpond could not keep a thread for sampling, so it has missed some or all of the run.");
        }
        sampler.finish(seconds, exit, high_water);
        sampler.recorder
    }
}
