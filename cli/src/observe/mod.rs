//! Following a job from outside, on a thread of its own. The kernel's counters and the sampled sites are read on time.
//! Costlier kinds of work are each held to a share of one core.

// The layers, bottom up. Each imports only from those before it.
mod approach;
mod counters;
mod device;
mod interpreters;
mod owners;
mod peak;
mod programs;
mod segments;
mod sharing;

mod boards;
mod code;

mod stacks;
mod terms;
mod waits;

mod mappers;
mod outside;
mod sites;

mod main_thread;

mod sampler;

mod sampled;

pub use boards::Boards;
pub use sampled::{SampledProcess, Stretch};
pub use sampler::{Job, Latest, Snapshot};

use crate::governor::{Link, Status};
use crate::recording::{Exit, Recorder, Recording, Search};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sampler::Sampler;
use std::sync::atomic::Ordering::Release;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// A job that stays near its limit has that recorded and reported this often.
const NEAR_LIMIT_PERIOD: Duration = Duration::from_secs(60);

/// Gets the run so far when the job comes near its limit. It does not block.
pub type OnNearLimit = Box<dyn FnMut(Recording) + Send>;

/// What the observer's thread is told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    SampleNow,
    Stop,
}

pub struct Observer {
    started: Instant,
    calls: Sender<Call>,
    /// `None` where the system refused one.
    thread: Option<JoinHandle<()>>,
    /// `None` once the run has ended.
    sampler: Arc<Mutex<Option<Sampler>>>,
}

/// Another thread's access to a run that is going on.
#[derive(Clone)]
pub struct Progress(Weak<Mutex<Option<Sampler>>>);

fn so_far(sampler: &mut Sampler) -> Recording {
    sampler.flush();
    Recording { is_running: true, ..sampler.recorder.recording.clone() }
}

impl Progress {
    /// `None` once the run has ended, here and below.
    fn with<T>(&self, work: impl FnOnce(&mut Sampler) -> T) -> Option<T> {
        self.0.upgrade()?.lock().as_mut().map(work)
    }

    pub fn recording(&self) -> Option<Recording> {
        self.with(so_far)
    }

    /// Looks at the recording as it is, without the last few samples. Sampling waits meanwhile.
    pub fn glance<T>(&self, look: impl FnOnce(&Recording) -> T) -> Option<T> {
        self.with(|sampler| look(&sampler.recorder.recording))
    }

    /// When the run began, on the clock of samples.
    pub fn started_ns(&self) -> Option<u64> {
        self.with(|sampler| sampler.started_ms * 1_000_000)
    }

    pub fn sampled_ids(&self) -> Vec<i32> {
        self.with(|sampler| sampler.sampled_ids()).unwrap_or_default()
    }

    pub fn sampled(&self, id: i32) -> Option<SampledProcess> {
        self.with(|sampler| sampler.sampled(id))?
    }

    /// See [`Sampler::lines_of`]. A process that has only just begun to sample is met first.
    pub fn lines_of(&self, stretch: Stretch) -> Option<[Vec<(u32, u32)>; 2]> {
        self.with(|sampler| {
            sampler.step(true);
            sampler.lines_of(stretch)
        })
    }

    pub fn record(&self, search: Search) {
        self.with(|sampler| sampler.recorder.search(search));
    }
}

impl Observer {
    /// Call it once the job is running, with the signals blocked that its threads must not take.
    pub fn start(
        job: Job,
        recorder: Recorder,
        governor: Arc<Link>,
        (calls, inbox): (Sender<Call>, Receiver<Call>),
        latest: Option<Latest>,
        mut on_near_limit: OnNearLimit,
    ) -> Self {
        if job.boards.is_some() {
            // Each board is a descriptor.
            let maximum = getrlimit(Resource::Nofile).maximum;
            let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        }

        let started = job.started;
        let sampler = Arc::new(Mutex::new(Some(Sampler::new(job, recorder, governor.clone(), latest))));
        let shared = sampler.clone();
        let work = move || {
            let (mut pause, mut quiet_until) = (Duration::ZERO, started);
            loop {
                let calls: Vec<_> = inbox.recv_timeout(pause).into_iter().chain(inbox.try_iter()).collect();
                let mut guard = shared.lock();
                let Some(sampler) = guard.as_mut().filter(|_| !calls.contains(&Call::Stop)) else { return };
                pause = sampler.step(!calls.is_empty());
                let near = sampler.near_limit();
                if let Some(limit) = near.filter(|_| Instant::now() >= quiet_until) {
                    quiet_until = Instant::now() + NEAR_LIMIT_PERIOD;
                    sampler.record_near_limit(limit);
                    on_near_limit(so_far(sampler));
                }
                // Once a warning is on its way, only that ends a pause.
                if let Some(number) = sampler.status.pause.filter(|_| quiet_until == started) {
                    governor.answered_pause.store(number, Release);
                }
            }
        };
        Self { started, calls, thread: thread::Builder::new().name("observer".into()).spawn(work).ok(), sampler }
    }

    pub fn progress(&self) -> Progress {
        Progress(Arc::downgrade(&self.sampler))
    }

    /// `high_water` is the kernel's peak of one process, in bytes.
    pub fn finish(self, exit: Option<Exit>, high_water: u64, status: Status) -> Recorder {
        let seconds = self.started.elapsed().as_secs_f64();
        let _ = self.calls.send(Call::Stop);
        let was_whole = self.thread.is_some_and(|thread| thread.join().is_ok());
        let mut sampler = self.sampler.lock().take().expect("it is taken once");
        if !was_whole {
            sampler
                .recorder
                .note("millpond could not keep a thread for sampling, so it has missed some or all of the run.");
        }
        sampler.finish(seconds, exit, high_water, status);
        sampler.recorder
    }
}
