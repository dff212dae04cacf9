//! One look at the whole job.

use super::boards::Boards;
use super::budget::Budget;
use super::device::Devices;
use super::ledger::Ledger;
use super::limit::Limits;
use super::owners::Owners;
use super::segments::Segments;
use super::sharing::Sharing;
use super::sites::Sites;
use super::tree::{self, Tree};
use super::{Latest, Snapshot};
use crate::recording::{Class, Frame, Gauge, Gauges, Limit, MAX_PROCESSES, Mark, Owner, Record, Recorder, Row, kib};
use millpond::__private::{Origin, now_ms};
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

pub struct Sampler {
    pub recorder: Recorder,
    pub limits: Limits,
    /// The tree's resident bytes.
    pub last: Option<u64>,
    started: Instant,
    /// The same, on the clock of the marks.
    started_ms: u64,
    tree: Tree,
    boards: Option<Boards>,
    budget: Budget,
    sharing: Sharing,
    ledgers: HashMap<i32, Ledger>,
    segments: Segments,
    segments_named_at: HashMap<u32, u64>,
    devices: Devices,
    owners: Owners,
    sites: Sites,
    site_budget: Budget,
    site_rows: Vec<(u32, u32)>,
    limit: Option<(Instant, Option<Limit>)>,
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
    pub fn new(
        root: i32,
        started: Instant,
        recorder: Recorder,
        boards: Option<Boards>,
        latest: Option<Latest>,
    ) -> Self {
        Self {
            recorder,
            limits: Limits::of(root),
            last: None,
            started,
            started_ms: now_ms().saturating_sub(started.elapsed().as_millis() as u64),
            tree: Tree::new(root),
            boards,
            budget: Budget::new(0.004, 0.005),
            sharing: Sharing::new(),
            ledgers: HashMap::new(),
            segments: Segments::new(),
            segments_named_at: HashMap::new(),
            devices: Devices::start(),
            owners: Owners::new(),
            sites: Sites::default(),
            site_budget: Budget::new(0.005, 0.02),
            site_rows: Vec::new(),
            limit: None,
            most_stranded: 0,
            latest,
        }
    }

    /// Takes a sample if it can afford one, unless the root is ending.
    pub fn sample(&mut self) {
        if !self.budget.is_due(0.0) {
            return;
        }
        let ms = self.started.elapsed().as_millis() as u64;
        let (is_running, _) = self.budget.spend(|| {
            let senders = self.boards.as_mut().map(|boards| boards.accept(&self.tree)).unwrap_or_default();
            let is_running = self.tree.refresh(senders.into_iter());
            self.boards.iter_mut().for_each(|boards| boards.refresh(&self.tree));
            is_running
        });
        self.keep_marks();
        if !is_running {
            return;
        }
        self.sharing.update(&self.tree);
        self.segments.update(&self.tree);
        if let Some(boards) = self.boards.as_ref().filter(|_| self.site_budget.is_due(0.15)) {
            self.site_rows = self.site_budget.spend(|| self.sites.sample(&boards.stacks, &mut self.recorder)).0;
        }
        if self.limit.is_none_or(|(since, _)| since.elapsed() > Duration::from_secs(1)) {
            self.limit = Some((Instant::now(), self.limits.nearest()));
        }

        let mut accounts = self.accounts();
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

        self.name_owners(&processes);
        self.keep_classes(now.get(Gauge::Stranded));
        self.publish(now, || rows(0));
        self.last = Some(now.get(Gauge::Resident));
        self.recorder.sample(Frame {
            ms,
            samples: 1,
            work_ms: self.tree.work_ms,
            code_kib: kib(self.tree.members.values().map(|member| member.code).max().unwrap_or(0)),
            peak_kib: kib(now.get(Gauge::Resident)),
            mean: now,
            low: total(1),
            processes,
            sites: self.site_rows.clone(),
            limits: self.limit.and_then(|(_, limit)| limit).into_iter().chain(device_limit).collect(),
        });
    }

    fn keep_marks(&mut self) {
        for (pid, clock_ms, label) in self.boards.iter_mut().flat_map(|boards| boards.marks.drain(..)) {
            self.recorder.mark(Mark { ms: clock_ms.min(now_ms()).saturating_sub(self.started_ms), pid, label });
        }
    }

    fn accounts(&mut self) -> Accounts {
        self.ledgers.retain(|id, _| self.tree.members.get(id).is_some_and(|member| !member.is_new));
        let mut readings = HashMap::<_, Vec<_>>::new();
        for (board, reading) in self.boards.iter().flat_map(Boards::readings) {
            readings.entry(board.process).or_default().push((board.number, reading));
        }
        let accounts = self.sharing.charges(&self.tree).map(|(id, member, mut charge)| {
            let ledger = self.ledgers.entry(id).or_default();
            // A new process may be inside `exec`, with no command line yet. Workers also soon rename themselves.
            if ledger.age() < 3 {
                ledger.program = self.recorder.program(tree::program(id, member.is_forked));
            }
            charge.shared = charge.shared.saturating_sub(*self.sites.overhead.get(&id).unwrap_or(&0));
            (id, (Some(ledger.program), ledger.gauges(member, charge, readings.get(&id).map_or(&[], Vec::as_slice))))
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
            limits.extend(gpus.iter().map(|gpu| gpu.limit));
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
        let Some(Ok(mut latest)) = self.latest.as_ref().map(|latest| latest.lock()) else { return };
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

    /// Records the last marks, and what kept it from seeing.
    pub fn finish(&mut self) {
        self.boards.iter_mut().for_each(|boards| _ = boards.accept(&self.tree));
        self.keep_marks();
        if self.sharing.is_refused {
            self.recorder
                .note("The kernel did not show which pages are shared, so forked workers' copies are not counted.");
        } else if self.sharing.is_waiting() {
            self.recorder.note(
                "The run was too short to walk page tables of this size, so forked workers' copies are not counted.",
            );
        }
    }
}
