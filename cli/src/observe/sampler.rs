//! One look at the whole job.

use super::approach::Approach;
use super::boards::Boards;
use super::code::Code;
use super::device::Devices;
use super::interpreters::Interpreters;
use super::main_thread::MainThread;
use super::outside::Outside;
use super::owners::Owners;
use super::peak::Peaks;
use super::programs;
use super::segments::Segments;
use super::sharing::Sharing;
use super::sites::Sites;
use super::stacks::{Holdings, Reader};
use super::terms::ProcessTerms;
use super::waits::Waits;
use crate::governor::{Link, Spill, Status};
use crate::kernel::budget::{smoothed_cost, thread_seconds};
use crate::kernel::segments::Key;
use crate::kernel::tree::{self, Tree};
use crate::projects::Projects;
use crate::recording::{
    Class, End, Exit, Frame, Gauge, Gauges, Limit, MAX_PROCESSES, Mark, Owner, Peak, Program, Record, Recorder, Row,
    kib,
};
use millpond::__private::system::now_ms;
use millpond::__private::watch::{Counters, Origin};
use parking_lot::Mutex;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The pause between samples: at first, as a rule, and at most. In between it is `PAUSE_IN_COSTS` times a sample's cost.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const USUAL_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const PAUSE_IN_COSTS: f64 = 50.0;

/// What is known of a job when it starts.
pub struct Job {
    pub root: i32,
    pub started: Instant,
    pub boards: Option<Boards>,
    /// Its folder, if it may spill.
    pub spill: Option<Spill>,
    /// The segments that were there before it, with their bytes.
    pub staged: HashMap<Key, u64>,
    /// Whether its command lines are recorded whole.
    pub keeps_arguments: bool,
    pub projects: Projects,
}

/// The last sample.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub total: Gauges,
    pub processes: Vec<(i32, Program, Gauges)>,
    /// Each with its process and the number of its board.
    pub readings: Vec<(i32, u64, Counters)>,
}

pub type Latest = Arc<Mutex<Snapshot>>;

pub struct Sampler {
    pub recorder: Recorder,
    started: Instant,
    /// The same, on the clock of the marks.
    pub(super) started_ms: u64,
    next_sample: Instant,
    /// In seconds of processor time, smoothed.
    cost: f64,
    pub(super) tree: Tree,
    governor: Arc<Link>,
    /// As it was before the last sample.
    pub status: Status,
    approach: Approach,
    keeps_arguments: bool,
    pub(super) boards: Option<Boards>,
    sharing: Sharing,
    terms: HashMap<i32, ProcessTerms>,
    segments: Segments,
    segments_named_at: HashMap<u32, u64>,
    devices: Devices,
    owners: Owners,
    pub(super) code: Code,
    pub(super) readers: Vec<Reader>,
    pub(super) projects: Projects,
    interpreters: Interpreters,
    outside: Outside,
    waits: Waits,
    main_thread: MainThread,
    pub(super) sites: Sites,
    peaks: Peaks,
    most_stranded: u64,
    latest: Option<Latest>,
}

/// By process: its program, and its gauges now and at their recent lowest. A process that has left shared memory behind
/// has no program.
type Accounts = BTreeMap<i32, (Option<u32>, [Gauges; 2])>;

fn add(accounts: &mut Accounts, process: i32, gauge: Gauge, value: u64) {
    accounts.entry(process).or_default().1.iter_mut().for_each(|gauges| gauges.add(gauge, value));
}

impl Sampler {
    pub fn new(job: Job, recorder: Recorder, governor: Arc<Link>, latest: Option<Latest>) -> Self {
        let Job { root, started, boards, spill, staged, keeps_arguments, projects } = job;
        Self {
            recorder,
            started,
            started_ms: now_ms().saturating_sub(started.elapsed().as_millis() as u64),
            next_sample: started + FIRST_PAUSE,
            cost: 0.0,
            tree: Tree::new(root),
            governor,
            status: Status::default(),
            approach: Approach::new(spill),
            keeps_arguments,
            boards,
            sharing: Sharing::new(),
            terms: HashMap::new(),
            segments: Segments::new(staged),
            segments_named_at: HashMap::new(),
            devices: Devices::start(),
            owners: Owners::new(),
            code: Code::new(),
            readers: Vec::new(),
            projects,
            interpreters: Interpreters::default(),
            outside: Outside::new(),
            waits: Waits::default(),
            main_thread: MainThread::default(),
            sites: Sites::default(),
            peaks: Peaks::default(),
            most_stranded: 0,
            latest,
        }
    }

    fn elapsed_ms(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    /// Takes a sample if one is due or `is_urgent`, and otherwise polls what cannot wait for one. Returns how long to pause.
    pub fn step(&mut self, is_urgent: bool) -> Duration {
        if Instant::now() >= self.next_sample || is_urgent {
            let (began, budgeted) = (thread_seconds(), self.sample());
            self.cost = smoothed_cost(self.cost, thread_seconds() - began - budgeted);
            let pause = Duration::from_secs_f64(PAUSE_IN_COSTS * self.cost).clamp(USUAL_PAUSE, LONGEST_PAUSE);
            // A short run needs its samples whatever they cost.
            let most = (self.started.elapsed() / 32).max(self.started.elapsed().clamp(FIRST_PAUSE, USUAL_PAUSE));
            self.next_sample = Instant::now() + pause.min(most);
        }
        let pause = self.next_sample.saturating_duration_since(Instant::now());
        self.outside.poll(&mut self.projects).map_or(pause, |sooner| pause.min(sooner))
    }

    /// The limit that the job is about to reach, if any.
    pub fn near_limit(&self) -> Option<Limit> {
        self.approach.near(self.status.pause.is_some()).filter(|_| self.status.killed_at.is_none())
    }

    /// Brings the recording up to this moment.
    pub fn flush(&mut self) {
        self.recorder.flush();
        self.peaks.write(&mut self.recorder);
    }

    pub fn record_near_limit(&mut self, limit: Limit) {
        self.flush();
        self.recorder.remark(Record::NearLimit { ms: self.elapsed_ms(), limit });
    }

    /// Does nothing once the root is ending. Returns the seconds of the work that has budgets of its own.
    fn sample(&mut self) -> f64 {
        self.status = self.governor.status();
        let senders = self.accept_boards().into_iter().filter_map(|id| Some((id, tree::start_time(id)?)));
        if !self.tree.refresh(senders) {
            return 0.0;
        }
        // The gauges, and the sites that explain them, are read together and before anything that takes long.
        let ms = self.elapsed_ms();
        self.boards.iter_mut().for_each(|boards| boards.refresh(&self.tree));
        self.code.update(&self.tree);
        let (mut holdings, mut fullest) = self.read_stacks();
        let began = thread_seconds();
        if !self.approach.is_closing_in() {
            self.sharing.update(&self.tree);
            self.segments.update(&self.tree);
        } else {
            self.sharing.follow_children(&self.tree);
        }
        let mut budgeted = thread_seconds() - began;

        let mut accounts = self.accounts();
        let anonymous: u64 = self.sharing.charges(&self.tree).map(|(_, _, charge)| charge.anonymous).sum();
        self.add_segments(&mut accounts);
        let device_limit = self.add_devices(&mut accounts);
        let total = |which: usize| {
            accounts.values().fold(Gauges::default(), |total, (_, own)| total.combine(own[which], u32::saturating_add))
        };
        let rows = |which: usize| -> Vec<_> {
            accounts.iter().filter_map(|(&id, (program, own))| Some(Row(id, (*program)?, own[which]))).collect()
        };
        let (now, mut processes) = (total(0), rows(1));
        processes.sort_by_key(|Row(_, _, low)| Reverse(low.held()));
        processes.truncate(MAX_PROCESSES);
        processes.sort_by_key(|row| row.0);

        let imported = self.readers.iter().fold(0, |sum, reader| reader.imported.saturating_add(sum));
        let outside = self.outside_holdings();
        holdings.extend(outside.iter().cloned());
        fullest.extend(outside);
        let sites = self.sites.rows(&holdings, &mut self.recorder);
        self.offer_to_peak(ms, &fullest);
        let resident = now.get(Gauge::Resident);
        // Processes need not have had their peaks at the same time.
        let peak = resident + self.tree.members.values().map(|member| member.missed_peak).max().unwrap_or(0);
        self.peaks.offer_size(ms, peak, &now, &mut self.recorder);
        let allocated = self.readers.iter().fold(0, |sum, reader| reader.total.saturating_add(sum));
        self.approach.update(
            self.status.limit,
            anonymous + now.get(Gauge::SharedMemory),
            allocated,
            now.get(Gauge::Spilled),
        );
        self.governor.idle_bytes.store(now.get(Gauge::Idle), Relaxed);

        let began = thread_seconds();
        if !self.approach.is_closing_in() {
            self.name_owners(&processes);
        }
        budgeted += thread_seconds() - began;
        self.keep_waits(ms);
        self.follow_main_thread(ms, allocated);
        self.keep_classes(now.get(Gauge::Stranded));
        self.publish(now, || rows(0));
        self.recorder.sample(Frame {
            ms,
            samples: 1,
            work_ms: self.tree.work_ms,
            code_kib: kib(self.code.library_bytes().saturating_add(imported)),
            peak_kib: kib(peak),
            mean: now,
            low: total(1),
            processes,
            sites,
            limits: [self.approach.nearest(), device_limit, self.approach.disk()].into_iter().flatten().collect(),
        });
        self.governor.has_last_sample.store(self.status.killed_at.is_some(), Relaxed);
        budgeted
    }

    /// Returns the processes that have sent some.
    fn accept_boards(&mut self) -> Vec<i32> {
        let Some(boards) = &mut self.boards else { return Vec::new() };
        let senders = boards.accept(&self.tree);
        self.readers.extend(boards.stacks.drain(..).map(Reader::new));
        self.keep_marks();
        senders
    }

    /// What is live, and the most that was since the last sample. A process that has ended is read one last time.
    fn read_stacks(&mut self) -> (Holdings, Holdings) {
        let (mut now, mut fullest) = Default::default();
        self.readers.retain_mut(|reader| {
            let (is_in_use, mut of_ended) = (reader.board.is_in_use(&self.tree), Vec::new());
            let live = if is_in_use { &mut now } else { &mut of_ended };
            reader.read(self.code.of(reader.board.process), &mut self.projects, live, &mut fullest);
            is_in_use
        });
        self.code.forget_ended(&self.tree);
        if self.readers.iter().any(|reader| reader.has_lost_samples) {
            self.recorder.note("A process had more live call sites than can be followed, so some are missing.");
        }
        (now, fullest)
    }

    fn outside_holdings(&mut self) -> Holdings {
        self.outside.forget_ended(&self.tree);
        for (reader, python) in self.readers.iter().filter_map(|reader| Some((reader, reader.python?))) {
            let Some((member, terms)) = self.tree.members.get(&python.process).zip(self.terms.get(&python.process))
            else {
                continue;
            };
            // The heap's counters lag behind its growth, and its samples leave out its free pages.
            self.outside.update(
                python,
                terms.last_outside().min(member.anonymous.saturating_sub(reader.total.saturating_sub(terms.spilled))),
            );
        }
        if self.boards.is_none() {
            let is_ready = |id| self.terms.get(&id).is_some_and(ProcessTerms::is_settled);
            for python in self.interpreters.of(&self.tree, is_ready) {
                self.outside.update(python, self.terms[&python.process].last_outside());
            }
        }
        self.outside.holdings()
    }

    fn follow_main_thread(&mut self, ms: u64, live: u64) {
        let root = self.tree.root;
        // The interpreter is no longer published once it has gone.
        let python = self.readers.iter().filter(|reader| reader.board.process == root).find_map(|reader| reader.python);
        let stack = python.and_then(|_| self.outside.main_stack(root, &mut self.projects));
        self.main_thread.update(ms, live, stack, &mut self.sites, &mut self.recorder);
    }

    fn keep_waits(&mut self, ms: u64) {
        let Some(mut wait) = self.boards.as_ref().and_then(|boards| self.waits.update(ms, boards)) else { return };
        let program = self.terms.get(&wait.pid).and_then(|terms| terms.program);
        wait.program = program.unwrap_or_else(|| self.recorder.program(Program::default(), 0));
        let stack = self.outside.stack(wait.pid, &mut self.projects);
        wait.site = stack.map(|stack| self.sites.record(&stack, &mut self.recorder));
        // The end of a wait is written even when remarks no longer are, or the last one would seem to go on.
        if wait.requests > 0 {
            self.recorder.remark(Record::Wait(wait));
        } else if self.recorder.recording.wait.is_some() {
            self.recorder.push(Record::Wait(wait));
        }
    }

    fn offer_to_peak(&mut self, ms: u64, holdings: &Holdings) {
        let on_host = holdings.iter().filter(|(stack, _)| stack.memory.is_on_host());
        let bytes = on_host.fold(0, |sum, (_, bytes)| bytes.saturating_add(sum));
        if self.peaks.wants(ms, bytes) {
            self.peaks.offer_sites(Peak { ms, bytes, sites: self.sites.rows(holdings, &mut self.recorder) });
        }
    }

    fn keep_marks(&mut self) {
        for (pid, clock_ms, label) in self.boards.iter_mut().flat_map(|boards| boards.marks.drain(..)) {
            self.recorder.mark(Mark { ms: clock_ms.min(now_ms()).saturating_sub(self.started_ms), pid, label });
        }
    }

    fn accounts(&mut self) -> Accounts {
        self.terms.retain(|id, _| self.tree.members.get(id).is_some_and(|member| !member.is_new));
        let mut readings = HashMap::<_, Vec<_>>::new();
        for (board, reading) in self.boards.iter().flat_map(Boards::readings) {
            readings.entry(board.process).or_default().push((board.number, reading));
        }
        let accounts = self.sharing.charges(&self.tree).map(|(id, member, mut charge)| {
            let terms = self.terms.entry(id).or_default();
            // Workers soon rename themselves.
            if terms.age() < 3 || terms.program.is_none() {
                let program = programs::read(id, member.is_forked, self.keeps_arguments);
                terms.program =
                    program.map(|(program, arguments)| self.recorder.program(program, arguments)).or(terms.program);
            }
            let program = terms.program.unwrap_or_else(|| self.recorder.program(Program::default(), 0));
            let boards = self.readers.iter().filter(|reader| reader.board.process == id);
            charge.shared = charge.shared.saturating_sub(boards.map(|reader| reader.board.resident_bytes()).sum());
            (id, (Some(program), terms.gauges(member, charge, readings.get(&id).map_or(&[], Vec::as_slice))))
        });
        accounts.collect()
    }

    fn add_segments(&mut self, accounts: &mut Accounts) {
        let survey = &self.segments.survey;
        let touched: u64 = accounts.values().map(|(_, [now, _])| now.get(Gauge::SharedMemory)).sum();
        let busiest = survey.holdings.iter().max_by_key(|&(id, holding)| (holding.descriptors, Reverse(id)));
        if let Some((&id, _)) = busiest.filter(|(id, _)| self.tree.members.contains_key(id)) {
            add(accounts, id, Gauge::SharedMemory, survey.mapped.saturating_sub(touched));
        }
        for (&id, holding) in &survey.holdings {
            add(accounts, id, Gauge::SharedMemory, holding.unmapped);
            add(accounts, id, Gauge::SharedDescriptors, holding.descriptors);
        }
    }

    /// Returns the limit of the fullest device that the job uses.
    fn add_devices(&mut self, accounts: &mut Accounts) -> Option<Limit> {
        let (gpus, mut limits) = (self.devices.latest(), Vec::new());
        for gpu in &gpus {
            for &(id, bytes) in gpu.processes.iter().filter(|(id, _)| self.tree.members.contains_key(id)) {
                add(accounts, id, Gauge::Device, bytes);
                limits.push(gpu.limit);
            }
        }
        if limits.is_empty() && self.segments.survey.has_gpu_open && !gpus.is_empty() && tree::has_own_ids() {
            self.recorder.note("GPU memory is that of whole devices: NVML does not know a container's processes.");
            let visible = tree::variable(self.tree.root, "CUDA_VISIBLE_DEVICES");
            let gpus = gpus.iter().filter(|gpu| visible.as_ref().is_none_or(|visible| gpu.is_among(visible)));
            limits.extend(gpus.map(|gpu| gpu.limit));
            let used = limits.iter().flatten().map(|limit| limit.bytes.saturating_sub(limit.free_bytes));
            add(accounts, 0, Gauge::Device, used.sum());
        }
        limits.into_iter().flatten().min_by_key(|limit| limit.free_bytes)
    }

    fn name_owners(&mut self, rows: &[Row]) {
        let mut name = |program, term, owner| {
            let known = self.recorder.recording.owners.get(&(program, term));
            if known.is_none_or(|known| *known != owner) {
                self.recorder.remark(Record::Owner { program, term, owner });
            }
        };
        if let Some((program, owners)) = self.owners.update(rows) {
            owners.into_iter().for_each(|(term, owner)| name(program, term, owner));
        }
        for Row(id, program, low) in rows {
            let segment = self.segments.survey.holdings.get(id).and_then(|holding| holding.name.as_ref());
            // Each segment has a name of its own, so an example is taken only when they have doubled.
            let size = low.get(Gauge::SharedMemory) / 4096 + low.get(Gauge::SharedDescriptors);
            let named_at = self.segments_named_at.entry(*program).or_default();
            if let Some(segment) = segment.filter(|_| size > 2 * *named_at) {
                *named_at = size;
                name(*program, Gauge::SharedMemory, Owner::Named(segment.clone()));
            }
        }
    }

    fn keep_classes(&mut self, stranded: u64) {
        if stranded <= self.most_stranded + self.most_stranded / 8 {
            return;
        }
        self.most_stranded = stranded;
        let mut classes = BTreeMap::<_, Class>::new();
        let heaps = self.boards.iter().flat_map(Boards::readings).filter(|(_, reading)| reading.origin == Origin::Heap);
        for row in heaps.flat_map(|(_, reading)| reading.stats.memory.classes()).filter(|row| row.slabs > 0) {
            let class = classes.entry(row.size).or_insert(Class { size: row.size as u64, ..Class::default() });
            class.live_bytes += row.live as u64;
            class.cached_bytes += row.cached as u64;
            class.stranded_bytes += row.stranded as u64;
        }
        self.recorder.remark(Record::Classes(classes.into_values().collect()));
    }

    fn publish(&self, total: Gauges, rows: impl FnOnce() -> Vec<Row>) {
        let Some(mut latest) = self.latest.as_ref().map(|latest| latest.lock()) else { return };
        let programs = &self.recorder.recording.programs;
        let readings = self.boards.iter().flat_map(Boards::readings);
        *latest = Snapshot {
            total,
            processes: rows()
                .into_iter()
                .map(|Row(id, program, now)| (id, programs[program as usize].clone(), now))
                .collect(),
            readings: readings.map(|(board, reading)| (board.process, board.number, reading.clone())).collect(),
        };
    }

    /// Records the last marks and sites, what kept it from seeing, and the end. `high_water` is the kernel's peak of
    /// one process, in bytes.
    pub fn finish(&mut self, seconds: f64, exit: Option<Exit>, high_water: u64, status: Status) {
        self.accept_boards();
        let (_, mut fullest) = self.read_stacks();
        fullest.extend(self.outside.holdings());
        self.offer_to_peak(self.elapsed_ms(), &fullest);
        self.recorder.flush();
        if let Some(limit) = status.killed_at {
            self.record_near_limit(limit);
        }
        let oom_kills = status.oom_kills + u64::from(status.killed_at.is_some());
        let was_killed = oom_kills > 0 || exit.is_some_and(|exit| exit.is_by_sigkill());
        self.peaks.finish(high_water, was_killed, &mut self.recorder);
        if self.sharing.is_refused {
            self.recorder
                .note("The kernel did not show which pages are shared, so forked workers' copies are not counted.");
        } else if self.sharing.is_waiting() {
            self.recorder.note(
                "The run was too short to walk page tables of this size, so forked workers' copies are not counted.",
            );
        }
        let (peak_bytes, final_bytes) =
            (self.recorder.recording.ending().peak_bytes.max(high_water), self.peaks.final_bytes());
        self.recorder.push(Record::End(End { seconds, exit, oom_kills, peak_bytes, final_bytes }));
    }
}
