//! Deciding when to look for holders, and in which blocks of which process. It runs on a thread of its own.

use crate::holders::{self, Residency, Subject, Target, Targets};
use crate::kernel::budget::{Budget, thread_seconds};
use crate::kernel::{maps, segments};
use crate::observe::{Progress, SampledProcess, Stretch};
use crate::recording::{Recording, Search, Sought, authors, kib};
use crate::verdict::questions::{self, Question};
use millpond::__private::system::now_ms;
use millpond_probe::board::Sampled;
use millpond_probe::cpython::Author;
use parking_lot::Mutex;
use procfs::process::{MMapPath, MemoryMap};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The recording is looked at every sixteenth of the run so far, within these times.
const PERIODS: [Duration; 2] = [Duration::from_millis(150), Duration::from_secs(5)];
/// Searches take this share of a core, and may take that many seconds ahead of it.
const SHARE_OF_A_CORE: f64 = 0.02;
const ADVANCE_SECONDS: f64 = 3.0;
/// This many different questions are answered whatever those before them have cost.
const FIRST_QUESTIONS: usize = 6;
/// The longest search that nobody waits for, and the longest that a user does.
const MAX_TIMES: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(15)];
/// A younger block is more likely a temporary than a part of the growth.
const LEAST_AGE_NS: u64 = 200_000_000;
/// A walk takes a few megabytes, which a job that is this close to a kernel's limit cannot spare.
const LEAST_FREE_BYTES: u64 = 8 << 20;
/// A job that came near its limit this recently still is.
const NEAR_LIMIT_MS: u64 = 60_000;
/// How many pages of a block are asked whether a worker has copied them.
const COPY_PROBES: u64 = 8;

/// What is sought, and the line that leads.
type Topic = (Sought, Option<u32>);

pub struct Searches {
    progress: Progress,
    /// For each question that has been asked: how large it has to be for another search.
    due_at: HashMap<Topic, u64>,
    budget: Budget,
}

fn topic(question: &Question) -> Topic {
    (question.sought, question.sites.first().copied())
}

pub type Shared = Arc<Mutex<Searches>>;

fn target((block, site): &(Sampled, Option<u32>)) -> Target {
    Target { address: block.address, size: block.size, weight: block.weight, site: *site }
}

fn weight(targets: &[Target]) -> u64 {
    targets.iter().map(|target| target.weight).sum()
}

/// A parent's blocks, each weighed by the copies that its children have made.
fn copied(process: &SampledProcess) -> Vec<Target> {
    let open = |&(child, forked_ns): &(i32, u64)| Some((Residency::open(child)?, forked_ns));
    let children: Vec<_> = process.forked_children.iter().filter_map(open).collect();
    let weighed = process.blocks.iter().map(|block| {
        // A child has blocks of its own at the addresses of its parent's later ones.
        let (target, children) = (target(block), children.iter().filter(|child| block.0.born_ns < child.1));
        let places = (0..COPY_PROBES).map(|probe| target.address + target.size / COPY_PROBES * probe);
        let copies: usize =
            places.map(|place| children.clone().filter(|child| child.0.is_exclusive(place)).count()).sum();
        Target { weight: target.weight / COPY_PROBES * copies as u64, ..target }
    });
    weighed.filter(|target| target.weight > 0).collect()
}

fn mapped_segments(process: i32) -> Vec<Target> {
    let is_segment = |map: &MemoryMap| match &map.pathname {
        MMapPath::Path(path) if path.to_string_lossy().contains("millpond") => false,
        MMapPath::Path(path) => segments::is_segment(path) || path.to_string_lossy().starts_with("/dev/zero"),
        other => matches!(other, MMapPath::Vsys(_)),
    };
    let ranges = maps::with_permission(process, 's').into_iter().filter(is_segment).map(|map| map.address);
    ranges.map(|(start, end)| Target { address: start, size: end - start, weight: end - start, site: None }).collect()
}

fn of_lines(process: &SampledProcess, question: &Question, started_ns: u64) -> Vec<Target> {
    let (from_ns, now_ns) = (started_ns + question.from_ms * 1_000_000, now_ms() * 1_000_000);
    let born_until = |until_ns: u64| {
        let is_wanted = |(block, site): &&(Sampled, Option<u32>)| {
            site.is_some_and(|site| question.sites.contains(&site)) && (from_ns..until_ns).contains(&block.born_ns)
        };
        process.blocks.iter().filter(is_wanted).map(target).collect::<Vec<_>>()
    };
    // One block that keeps being resized is always young.
    let (old, all) = (born_until(now_ns.saturating_sub(LEAST_AGE_NS)), born_until(u64::MAX));
    if 2 * weight(&old) > weight(&all) { old } else { all }
}

impl Searches {
    pub fn new(progress: Progress) -> Shared {
        Arc::new(Mutex::new(Self {
            progress,
            due_at: HashMap::new(),
            budget: Budget::new(SHARE_OF_A_CORE, ADVANCE_SECONDS),
        }))
    }

    fn targets(&self, question: &Question, process: &SampledProcess) -> Vec<Target> {
        match question.sought {
            Sought::Growth | Sought::Largest => of_lines(process, question, self.progress.started_ns().unwrap_or(0)),
            Sought::Copies => copied(process),
            Sought::Segments => mapped_segments(process.id),
            Sought::Buffers => {
                holders::outside_heaps(process.id, &process.heaps, process.blocks.iter().map(target).collect())
            }
        }
    }

    /// `publish` may be called again, with a better answer.
    fn search(
        &self,
        sought: Sought,
        process: &SampledProcess,
        targets: Vec<Target>,
        time: Duration,
        mut publish: impl FnMut(Search),
    ) -> Option<()> {
        let own_packages = |recording: &Recording| {
            let files = recording.places.iter().filter(|place| place.is_own).filter_map(|place| place.file.as_deref());
            (
                files.filter_map(authors::package).map(str::to_owned).collect::<HashSet<_>>(),
                recording.frames.last().map_or(0, |frame| frame.ms),
            )
        };
        let (own, ms) = self.progress.glance(own_packages)?;
        let addresses: HashSet<_> = targets.iter().map(|target| target.address).collect();
        let still_live = || match sought {
            Sought::Segments => addresses.clone(),
            _ => self
                .progress
                .sampled(process.id)
                .iter()
                .flat_map(|now| &now.blocks)
                .map(|(block, _)| block.address)
                .collect(),
        };
        let subject = Subject {
            process: process.id,
            python: process.python,
            heaps: &process.heaps,
            resident_bytes: process.resident_bytes,
            is_own: &|file| {
                Author::of(file) == Author::User
                    || file == "<string>"
                    || authors::package(file).is_some_and(|package| own.contains(package))
            },
            still_live: &still_live,
            deadline: Instant::now() + time,
        };
        let sizes = process.blocks.iter().map(|(block, _)| (block.address, block.size)).collect();
        holders::search(&subject, &Targets::new(targets, sizes), &mut |holders, targets| {
            let mut sites = BTreeMap::<u32, u64>::new();
            for (site, bytes) in targets.iter().filter_map(|target| Some((target.site?, target.weight))) {
                *sites.entry(site).or_default() += bytes;
            }
            let sites = sites.into_iter().map(|(site, bytes)| (site, kib(bytes))).collect();
            publish(Search { ms, pid: process.id, sought, kib: kib(weight(targets)), sites, holders });
        })
    }

    /// Searches the process that has most of what is sought. Returns whether it has found any holder.
    fn answer(&mut self, question: Question, time: Duration) -> bool {
        let ids = question.process.map_or_else(|| self.progress.sampled_ids(), |id| vec![id]);
        let each = ids
            .into_iter()
            .filter_map(|id| self.progress.sampled(id))
            .map(|process| (self.targets(&question, &process), process));
        let chosen = each.filter(|(targets, _)| !targets.is_empty()).max_by_key(|(targets, _)| weight(targets));
        let mut explained = 0.0;
        if let Some((targets, process)) = chosen {
            self.search(question.sought, &process, targets, time, |search| {
                explained =
                    search.holders.iter().map(|holder| f64::from(holder.kib) / f64::from(search.kib.max(1))).sum();
                self.progress.record(search);
            });
        }
        // A good answer stands until the memory has doubled. A search that has failed is repeated sooner.
        self.due_at.insert(
            topic(&question),
            question.bytes + if explained > 0.5 { question.bytes } else { question.bytes / 8 },
        );
        explained > 0.0
    }

    fn is_due(&self, question: &Question) -> bool {
        match self.due_at.get(&topic(question)) {
            Some(&bytes) => question.bytes >= bytes && self.budget.credit() >= 0.0,
            None => self.due_at.len() < FIRST_QUESTIONS || self.budget.credit() >= 0.0,
        }
    }

    /// Makes the searches that are due. Returns whether one has found a holder, or `None` if the run is over.
    fn step(&mut self) -> Option<bool> {
        let look = |recording: &Recording| {
            let Some(last) = recording.frames.last() else { return Vec::new() };
            let is_near = recording.near_limit.is_some_and(|(ms, _)| last.ms < ms + NEAR_LIMIT_MS);
            let has_room =
                last.limits.iter().all(|limit| !limit.of.is_kernels() || limit.free_bytes >= LEAST_FREE_BYTES);
            if has_room { questions::open(recording, is_near) } else { Vec::new() }
        };
        let mut has_found = false;
        for question in self.progress.glance(look)? {
            if self.is_due(&question) {
                let began = thread_seconds();
                has_found |= self.answer(question, MAX_TIMES[0]);
                self.budget.charge(thread_seconds() - began);
            }
        }
        Some(has_found)
    }

    /// For a user who asks for the verdict so far.
    pub fn answer_all(&mut self) {
        for question in self.progress.glance(|recording| questions::open(recording, true)).unwrap_or_default() {
            self.answer(question, MAX_TIMES[1]);
        }
    }

    /// What holds the blocks that a stretch has kept. It is not recorded.
    pub fn of_stretch(&self, stretch: Stretch) -> Option<Search> {
        let process = self.progress.sampled(stretch.process)?;
        let targets: Vec<_> = process.blocks.iter().filter(|(block, _)| stretch.has_made(block)).map(target).collect();
        let mut latest = None;
        if !targets.is_empty() {
            self.search(Sought::Growth, &process, targets, MAX_TIMES[1], |search| latest = Some(search));
        }
        latest
    }
}

/// Starts the thread, which ends with the run. It calls `on_found` after each search that has found a holder.
pub fn start(searches: Shared, mut on_found: impl FnMut() + Send + 'static) {
    let started = Instant::now();
    let work = move || loop {
        std::thread::sleep((started.elapsed() / 16).clamp(PERIODS[0], PERIODS[1]));
        match searches.lock().step() {
            Some(true) => on_found(),
            Some(false) => {}
            None => return,
        }
    };
    let _ = std::thread::Builder::new().name("holders".into()).spawn(work);
}
