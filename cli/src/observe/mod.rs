//! Following a job from outside, on a thread of its own. Each kind of work is held to a share of one core.

mod boards;
mod budget;
mod device;
mod ledger;
mod limit;
mod maps;
mod owners;
mod sampler;
mod segments;
mod sharing;
mod sites;
mod tree;

pub use boards::Boards;
pub use tree::arguments;

use crate::recording::{End, Exit, Gauges, Program, Record, Recorder};
use millpond::__private::Reading;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sampler::Sampler;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const PERIOD: Duration = Duration::from_millis(50);

/// The last sample.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub total: Gauges,
    pub processes: Vec<(i32, Program, Gauges)>,
    /// Each with its process and the number of its board.
    pub readings: Vec<(i32, u64, Reading)>,
}

pub type Latest = Arc<Mutex<Snapshot>>;

pub struct Observer {
    started: Instant,
    stop: mpsc::Sender<()>,
    /// `None` where the system refused one.
    thread: Option<JoinHandle<()>>,
    sampler: Arc<Mutex<Sampler>>,
}

impl Observer {
    /// Call it once `root` is running, with the signals blocked that its threads must not take.
    pub fn start(
        root: i32,
        started: Instant,
        recorder: Recorder,
        boards: Option<Boards>,
        latest: Option<Latest>,
    ) -> Self {
        if boards.is_some() {
            // Each board is a descriptor.
            let maximum = getrlimit(Resource::Nofile).maximum;
            let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        }

        let sampler = Arc::new(Mutex::new(Sampler::new(root, started, recorder, boards, latest)));
        let ((stop, stopped), shared) = (mpsc::channel(), sampler.clone());
        let work = move || {
            let Ok(mut sampler) = shared.lock() else { return };
            let pause = || started.elapsed().clamp(FIRST_PAUSE, PERIOD);
            while stopped.recv_timeout(pause()) == Err(RecvTimeoutError::Timeout) {
                sampler.sample();
            }
        };
        Self { started, stop, thread: thread::Builder::new().spawn(work).ok(), sampler }
    }

    /// `high_water` is the kernel's peak of one process, in bytes.
    pub fn finish(self, exit: Option<Exit>, high_water: u64) -> Recorder {
        let seconds = self.started.elapsed().as_secs_f64();
        drop(self.stop);
        let was_whole = self.thread.is_some_and(|thread| thread.join().is_ok());
        let sampler = Arc::into_inner(self.sampler).expect("the thread has ended").into_inner();
        let mut sampler = sampler.unwrap_or_else(|poisoned| poisoned.into_inner());
        sampler.finish();
        let Sampler { mut recorder, limits, last, .. } = sampler;
        if !was_whole {
            recorder.note("millpond could not keep a thread for sampling, so it has missed some or all of the run.");
        }
        recorder.flush();
        let peak_bytes = recorder.recording.ending().peak_bytes.max(high_water);
        recorder.push(Record::End(End { seconds, exit, oom_kills: limits.oom_kills(), peak_bytes, final_bytes: last }));
        recorder
    }
}
