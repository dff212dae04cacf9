//! Queues of work, the events between them, and the search for races.

use crate::DEVICES;
use crate::memory::Memory;
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

/// How long a piece of work seems to take, to those who ask without waiting.
const LATENCY: Duration = Duration::from_millis(2);

/// For each stream, by its id, how much of its work comes before some point.
pub type Clock = HashMap<usize, usize>;
pub type Work = Box<dyn FnOnce(&mut Memory) + Send>;

pub enum Access {
    Read(Range<usize>),
    Write(Range<usize>),
}

struct Job {
    /// Its own entry counts the job itself.
    clock: Clock,
    due: Instant,
    accesses: Vec<Access>,
    work: Work,
}

#[derive(Default)]
struct Stream {
    device: usize,
    jobs: VecDeque<Job>,
    clock: Clock,
    done: usize,
    is_capturing: bool,
    /// Whether it and its device's default stream wait for each other.
    is_blocking: bool,
}

pub struct Streams {
    /// By id. The first ones are the devices' default streams.
    all: Vec<Stream>,
    /// From handle to id. The lowest free handle is used again at once.
    handles: HashMap<usize, usize>,
    /// From handle to device and clock.
    pub events: HashMap<usize, (usize, Clock)>,
    pub events_ever: usize,
}

impl Default for Streams {
    fn default() -> Self {
        let all = (0..DEVICES).map(|device| Stream { device, ..Stream::default() }).collect();
        Self { all, handles: HashMap::new(), events: HashMap::new(), events_ever: 0 }
    }
}

fn latest<'a>(clocks: impl IntoIterator<Item = &'a Clock>) -> Clock {
    let mut point = Clock::new();
    for (&id, &count) in clocks.into_iter().flatten() {
        point.entry(id).and_modify(|known| *known = count.max(*known)).or_insert(count);
    }
    point
}

impl Access {
    fn conflicts_with(&self, other: &Self) -> bool {
        let (Self::Read(own) | Self::Write(own), Self::Read(theirs) | Self::Write(theirs)) = (self, other);
        own.start.max(theirs.start) < own.end.min(theirs.end)
            && !matches!((self, other), (Self::Read(_), Self::Read(_)))
    }
}

impl Streams {
    pub fn objects(&self) -> usize {
        self.handles.len() + self.events.len()
    }

    pub fn create(&mut self, device: usize, is_blocking: bool) -> usize {
        let handle = (16..).find(|handle| !self.handles.contains_key(handle)).unwrap();
        self.handles.insert(handle, self.all.len());
        self.all.push(Stream { device, is_blocking, ..Stream::default() });
        handle
    }

    /// Its work goes on.
    pub fn destroy(&mut self, handle: usize) {
        self.handles.remove(&handle).expect("a stream that was destroyed");
    }

    /// `device` is that of the current context.
    pub fn id(&self, handle: usize, device: usize) -> usize {
        let id = if handle == 0 { device } else { *self.handles.get(&handle).expect("a stream that was destroyed") };
        assert_eq!(self.all[id].device, device, "a stream of another context than the current one");
        id
    }

    pub fn device_of(&self, handle: usize) -> Option<usize> {
        (handle != 0).then(|| self.all[*self.handles.get(&handle).expect("a stream that was destroyed")].device)
    }

    /// Whether `id` is a default stream, and one that it would wait for is being captured.
    pub fn is_barred(&self, id: usize) -> bool {
        self.all.iter().any(|stream| stream.device == id && stream.is_blocking && stream.is_capturing)
    }

    pub fn is_capturing(&mut self, id: usize) -> &mut bool {
        &mut self.all[id].is_capturing
    }

    pub fn any_is_capturing(&self) -> bool {
        self.all.iter().any(|stream| stream.is_capturing)
    }

    /// The end of a stream's work so far.
    pub fn clock(&self, id: usize) -> Clock {
        assert!(!self.all[id].is_capturing, "a wait or an event on a stream that is being captured");
        assert!(!self.is_barred(id), "a use of the default stream broke a blocking stream's capture");
        let Stream { device, is_blocking, .. } = self.all[id];
        let is_awaited = |(other, stream): &(usize, &Stream)| {
            *other == id || (stream.is_blocking && stream.device == id) || (is_blocking && *other == device)
        };
        latest(self.all.iter().enumerate().filter(is_awaited).map(|(_, stream)| &stream.clock))
    }

    /// The end of all of a device's work so far.
    pub fn clock_of_device(&self, device: usize) -> Clock {
        latest(self.all.iter().filter(|stream| stream.device == device).map(|stream| &stream.clock))
    }

    pub fn order_after(&mut self, id: usize, earlier: &Clock) {
        self.all[id].clock = latest([&self.clock(id), earlier]);
    }

    /// Fails if work that is still queued, and that `after` does not cover, conflicts with `access`.
    pub fn check_ordered(&self, access: &Access, after: &Clock, what: &str) {
        for (id, stream) in self.all.iter().enumerate() {
            let covered = after.get(&id).map_or(0, |count| count.saturating_sub(stream.done));
            let mut queued = stream.jobs.iter().skip(covered).flat_map(|job| &job.accesses);
            assert!(!queued.any(|other| other.conflicts_with(access)), "{what} races with work on stream {id}");
        }
    }

    pub fn will_write(&self, span: &Range<usize>) -> bool {
        let mut queued = self.all.iter().flat_map(|stream| &stream.jobs).flat_map(|job| &job.accesses);
        queued.any(|access| access.conflicts_with(&Access::Read(span.clone())))
    }

    pub fn enqueue(&mut self, id: usize, accesses: Vec<Access>, takes: Duration, work: Work) {
        if self.all[id].is_capturing {
            return;
        }
        self.all[id].clock = self.clock(id);
        accesses.iter().for_each(|access| self.check_ordered(access, &self.all[id].clock, "new work"));
        let stream = &mut self.all[id];
        *stream.clock.entry(id).or_default() += 1;
        let due = Instant::now() + takes.max(LATENCY);
        stream.jobs.push_back(Job { clock: stream.clock.clone(), due, accesses, work });
    }

    /// Runs the work before `point`, or with `now` as much of it as is due. Returns whether that was all.
    pub fn run(&mut self, memory: &mut Memory, point: &Clock, now: Option<Instant>) -> bool {
        point.iter().all(|(&id, &count)| {
            while self.all[id].done < count {
                let Job { clock, due, .. } = &self.all[id].jobs[0];
                let (mut before, due) = (clock.clone(), *due);
                before.remove(&id);
                if now.is_some_and(|now| now < due) || !self.run(memory, &before, now) {
                    return false;
                }
                (self.all[id].jobs.pop_front().unwrap().work)(memory);
                self.all[id].done += 1;
            }
            true
        })
    }
}
