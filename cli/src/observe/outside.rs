//! Charging memory that never passes through the heap to the Python line that runs while it grows.
//!
//! While such memory reaches new heights, the process's size is polled. When it has grown, its stack is read, and the
//! poll is repeated at once. Growth that follows the reading is surely that line's. Growth before it counts for little,
//! since the line that is found after a short burst is often the next one, and for nothing if the process is asleep.

use super::stacks::{Holdings, Stack, python_place};
use crate::kernel::budget::Budget;
use crate::kernel::tree::{self, Tree};
use crate::projects::Projects;
use crate::recording::{Memory, Place};
use millpond_probe::cpython::{Author, Frame, Python};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Polling starts when the memory is this far above where it last started, and lasts for `WATCH_TIME`.
const LEAST_GROWTH: u64 = 6 << 20;
const WATCH_TIME: Duration = Duration::from_secs(1);
/// The pause after a poll that saw no growth, and after one that did.
const PAUSES: [Duration; 2] = [Duration::from_micros(1500), Duration::from_micros(150)];
const UNSURE_WEIGHT: f64 = 0.02;
/// A poll that comes later than this after the last may have missed whole lines.
const SURE_WITHIN: Duration = Duration::from_millis(5);
/// One byte of evidence explains this many at each sample.
const REACH: f64 = 8.0;
/// The seconds in which old evidence loses half its weight.
const HALF_LIFE: f64 = 2.0;
const MAX_LINES: usize = 256;
const MAX_FRAMES: usize = 1 << 16;

struct Line {
    stack: Arc<Stack>,
    evidence: f64,
    bytes: f64,
}

struct Process {
    python: Python,
    /// The bytes outside the heap: at first, now, up to where lines have been charged, and when polling last started.
    first: u64,
    now: u64,
    charged: u64,
    started_at: u64,
    watched_until: Instant,
    updated: Instant,
    /// The time of the last poll, the anonymous bytes then, and the stack if it was read.
    last_poll: Option<(Instant, u64, Option<Arc<Stack>>)>,
    lines: HashMap<u64, Line>,
    frames: HashMap<Frame, Option<(u32, Author)>>,
    places: Vec<Arc<Place>>,
}

pub struct Outside {
    processes: HashMap<i32, Process>,
    budget: Budget,
}

impl Process {
    fn new(python: Python, bytes: u64) -> Self {
        let (time, (lines, frames, places)) = (Instant::now(), Default::default());
        let [first, now, charged, started_at] = [bytes; 4];
        Self {
            python,
            first,
            now,
            charged,
            started_at,
            watched_until: time,
            updated: time,
            last_poll: None,
            lines,
            frames,
            places,
        }
    }

    /// `thread` is the address of a thread's state, or 0 for the one that most likely does the work.
    fn read_stack(&mut self, thread: usize, projects: &mut Projects) -> Option<Arc<Stack>> {
        if self.frames.len() > MAX_FRAMES {
            (self.frames, self.places) = Default::default();
        }
        let mut name = |frame| {
            let description = self.python.describe(frame)?;
            self.places.push(python_place(description.line, description.text(), projects)?);
            Some((self.places.len() as u32 - 1, description.author()))
        };
        let stack = self.python.capture(thread, |frame| *self.frames.entry(frame).or_insert_with(|| name(frame)));
        let python: Vec<_> = stack.frames().iter().map(|&number| self.places[number as usize].clone()).collect();
        (!python.is_empty()).then(|| Arc::new(Stack::new(Memory::OutsideHeap, Vec::new(), python, 0)))
    }

    /// Returns whether it has grown.
    fn poll(&mut self, projects: &mut Projects) -> Option<bool> {
        let bytes = tree::anonymous_bytes(self.python.process)?;
        let (time, before, earlier) = self.last_poll.take().unwrap_or((Instant::now(), bytes, None));
        let (is_prompt, has_grown) = (time.elapsed() < SURE_WITHIN, bytes > before);
        let stack =
            has_grown.then(|| self.read_stack(0, projects)).flatten().filter(|_| tree::is_running(self.python.process));
        // A process that has gone to sleep since finished what it was doing first.
        let earlier = earlier.map(|earlier| {
            (
                earlier,
                if is_prompt || (stack.is_none() && time.elapsed() < 4 * SURE_WITHIN) { 1.0 } else { UNSURE_WEIGHT },
            )
        });
        for (stack, weight) in earlier.into_iter().chain(stack.clone().map(|stack| (stack, UNSURE_WEIGHT))) {
            if has_grown && (self.lines.len() < MAX_LINES || self.lines.contains_key(&stack.line)) {
                let line = self.lines.entry(stack.line).or_insert(Line { stack, evidence: 0.0, bytes: 0.0 });
                line.evidence += (bytes - before) as f64 * weight;
            }
        }
        self.last_poll = Some((Instant::now(), bytes, stack));
        Some(has_grown)
    }

    /// Only new heights are charged, so memory that comes and goes adds nothing.
    fn update(&mut self, bytes: u64) {
        self.now = bytes;
        if bytes > self.started_at + LEAST_GROWTH {
            if self.watched_until < Instant::now() {
                self.last_poll = None;
            }
            (self.started_at, self.watched_until) = (bytes, Instant::now() + WATCH_TIME);
        }
        let evidence: f64 = self.lines.values().map(|line| line.evidence).sum();
        let kept = (-std::mem::replace(&mut self.updated, Instant::now()).elapsed().as_secs_f64() / HALF_LIFE).exp2();
        let growth = bytes.saturating_sub(self.charged);
        // Little evidence for much growth is about something else, so the growth waits for more.
        let explained = (growth as f64).min(REACH * evidence);
        for line in self.lines.values_mut() {
            line.bytes += explained * line.evidence / evidence.max(1.0);
            line.evidence *= kept;
        }
        self.charged += explained as u64;
        self.lines.retain(|_, line| line.evidence + line.bytes > 1024.0);
    }
}

impl Outside {
    pub fn new() -> Self {
        Self { processes: HashMap::new(), budget: Budget::new(0.005, 0.3) }
    }

    /// Takes in the bytes that a Python process has outside its heap.
    pub fn update(&mut self, python: Python, bytes: u64) {
        let process = self.processes.entry(python.process).or_insert_with(|| Process::new(python, bytes));
        // After `exec` the same process has another interpreter.
        if process.python.to_words() != python.to_words() {
            *process = Process::new(python, bytes);
        }
        process.update(bytes);
    }

    /// What a Python process is running now, or else waiting in.
    pub fn stack(&mut self, process: i32, projects: &mut Projects) -> Option<Arc<Stack>> {
        self.processes.get_mut(&process)?.read_stack(0, projects)
    }

    pub fn main_stack(&mut self, process: i32, projects: &mut Projects) -> Option<Arc<Stack>> {
        let process = self.processes.get_mut(&process)?;
        process.read_stack(process.python.main_thread, projects)
    }

    pub fn forget_ended(&mut self, tree: &Tree) {
        self.processes.retain(|id, _| tree.members.get(id).is_some_and(|member| !member.is_new));
    }

    /// Returns how soon it should be called again, if any process is growing.
    pub fn poll(&mut self, projects: &mut Projects) -> Option<Duration> {
        let now = Instant::now();
        let mut watched = self.processes.values_mut().filter(|process| process.watched_until > now).peekable();
        (watched.peek().is_some() && self.budget.credit() > 0.0).then_some(())?;
        let (has_grown, _) = self.budget.spend(|| watched.filter_map(|process| process.poll(projects)).max());
        Some(PAUSES[usize::from(has_grown?)])
    }

    pub fn holdings(&self) -> Holdings {
        let each = self.processes.values().flat_map(|process| {
            let left =
                process.now.saturating_sub(process.first) as f64 / (process.charged - process.first).max(1) as f64;
            process.lines.values().map(move |line| (line.stack.clone(), (line.bytes * left.min(1.0)) as u64))
        });
        each.filter(|&(_, bytes)| bytes >= 1 << 20).collect()
    }
}
