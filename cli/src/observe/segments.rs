//! Shared memory that a job has made, which is in no process's resident size unless that process maps and touches it.

use crate::kernel::budget::Budget;
use crate::kernel::listing::entries;
use crate::kernel::maps;
use crate::kernel::segments::{self, FOLDER, Key, LITTLE};
use crate::kernel::tree::Tree;
use procfs::{Current, SharedMemorySegments};
use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// What one process has open or has left behind.
#[derive(Clone, Default)]
pub struct Holding {
    pub descriptors: u64,
    /// The bytes of segments that no process of the tree maps.
    pub unmapped: u64,
    /// One of the newest.
    pub name: Option<String>,
}

#[derive(Default)]
pub struct Survey {
    pub holdings: HashMap<i32, Holding>,
    /// The bytes of the segments that are mapped, whether touched or not.
    pub mapped: u64,
    pub has_gpu_open: bool,
}

struct Segment {
    process: i32,
    bytes: u64,
    name: String,
}

/// What is remembered between surveys.
#[derive(Default)]
struct History {
    /// The files in `FOLDER` and the System V segments, each with the process of the tree that made it, if one did.
    makers: Option<HashMap<Key, Option<i32>>>,
    /// The bytes that each process has written or faulted in, less those that it still has.
    output: HashMap<i32, u64>,
    /// The descriptor counts of processes that held no segment, which are not searched while that stays.
    idle: HashMap<i32, u64>,
    /// The bytes that files had before the job began. Opening one does not make those the job's.
    staged: HashMap<Key, u64>,
    surveys: u32,
    has_gpu_open: bool,
}

pub struct Segments {
    budget: Budget,
    rest: f64,
    history: History,
    pub survey: Survey,
}

impl Segments {
    pub fn new(staged: HashMap<Key, u64>) -> Self {
        let history = History { staged, ..History::default() };
        // The advance has to last through a short run: a series that stalls for want of credit reads as flat.
        Self { budget: Budget::new(0.003, 0.50), rest: 0.0, history, survey: Survey::default() }
    }

    pub fn update(&mut self, tree: &Tree) {
        if self.budget.is_due(self.rest) {
            let (survey, cost) = self.budget.spend(|| self.history.survey(tree));
            // Savings are spent slowly, so that the series does not go from fine steps to coarse ones.
            (self.survey, self.rest) = (survey, (50.0 * cost).clamp(0.2, 0.4));
        }
    }
}

fn file_segment(process: i32, file: &Metadata, name: &Path) -> (Key, Segment) {
    (
        segments::key_of_file(file),
        Segment { process, bytes: segments::bytes_of(file), name: name.display().to_string() },
    )
}

/// The numbers in a name that may be process ids. Small ones are more often counters.
fn ids_in(name: &str) -> impl Iterator<Item = i32> {
    name.split(|one: char| !one.is_ascii_alphanumeric()).filter_map(|word| word.parse().ok()).filter(|&id| id > 300)
}

impl History {
    fn survey(&mut self, tree: &Tree) -> Survey {
        let (mut survey, mut segments) = (Survey::default(), HashMap::new());
        self.surveys = self.surveys.wrapping_add(1);
        let idle = std::mem::take(&mut self.idle);
        for (&id, member) in &tree.members {
            let is_unchanged = idle.get(&id) == Some(&member.descriptors) && !self.surveys.is_multiple_of(16);
            for (link, target) in (!is_unchanged).then(|| segments::descriptors(id)).into_iter().flatten() {
                self.has_gpu_open |= target.to_string_lossy().starts_with("/dev/nvidia");
                if let Some(file) = segments::is_segment(&target).then(|| fs::metadata(link).ok()).flatten() {
                    survey.holdings.entry(id).or_default().descriptors += 1;
                    let (key, segment) = file_segment(id, &file, &target);
                    segments.entry(key).or_insert(segment);
                }
            }
            self.idle.extend((!survey.holdings.contains_key(&id)).then_some((id, member.descriptors)));
        }
        survey.has_gpu_open = self.has_gpu_open;
        self.add_named(tree, &mut segments);

        let mappers = tree.members.iter().filter(|(_, member)| member.shared > LITTLE && !segments.is_empty());
        let mapped: HashSet<Key> = mappers
            .flat_map(|(&id, _)| maps::with_permission(id, 's'))
            .map(|map| segments::key_of_mapping(&map))
            .collect();
        let mut segments: Vec<_> = segments.into_iter().collect();
        segments.sort_unstable_by_key(|((_, inode), _)| *inode);
        for (key, Segment { process, bytes, name }) in segments {
            let holding = survey.holdings.entry(process).or_default();
            *(if mapped.contains(&key) { &mut survey.mapped } else { &mut holding.unmapped }) +=
                bytes.saturating_sub(*self.staged.get(&key).unwrap_or(&0));
            holding.name = Some(name);
        }
        survey
    }

    /// Adds the segments that outlive their descriptors. Nothing records who made a file. So a new one of the job's
    /// user is the job's if it is seen open there or has one of its ids in its name. Failing that, it is if it is not
    /// named after another process, and one of the job's has just written enough to explain it.
    fn add_named(&mut self, tree: &Tree, segments: &mut HashMap<Key, Segment>) {
        let output: HashMap<_, _> =
            tree.members.iter().map(|(&id, member)| (id, segments::output_bytes(id, member))).collect();
        let recent = output.iter().map(|(id, bytes)| (bytes.saturating_sub(*self.output.get(id).unwrap_or(&0)), *id));
        let (mut unexplained, busiest) = recent.max().unwrap_or_default();
        let user = fs::metadata(format!("/proc/{busiest}")).map(|process| process.uid()).ok();

        let mut makers = HashMap::new();
        for entry in entries(FOLDER) {
            let Ok(file) = entry.metadata() else { continue };
            let (key, segment) = file_segment(busiest, &file, &entry.path());
            let mut explain = || {
                (Some(file.uid()) == user).then_some(())?;
                let ids = || ids_in(&segment.name);
                ids().find(|id| tree.members.contains_key(id)).or_else(|| {
                    let is_foreign = ids().any(|id| Path::new(&format!("/proc/{id}")).exists());
                    unexplained = unexplained.checked_sub(segment.bytes / 2).filter(|_| !is_foreign)?;
                    (segment.bytes > 0).then_some(busiest)
                })
            };
            let known = self.makers.as_ref().map_or(Some(None), |makers| makers.get(&key).copied());
            let maker = segments.get(&key).map(|open| open.process).or_else(|| known.unwrap_or_else(&mut explain));
            if maker.is_some() || segment.bytes > 0 {
                makers.insert(key, maker);
            }
            segments.extend(maker.map(|process| (key, Segment { process, ..segment })));
        }
        for segment in SharedMemorySegments::current().map(|all| all.0).unwrap_or_default() {
            let key = (0, segment.shmid);
            let is_known = self.makers.as_ref().is_some_and(|makers| makers.contains_key(&key));
            if is_known || tree.members.contains_key(&segment.cpid) {
                let name = format!("System V segment {}", segment.shmid);
                makers.insert(key, Some(segment.cpid));
                segments.insert(key, Segment { process: segment.cpid, bytes: segment.rss, name });
            }
        }
        (self.makers, self.output) = (Some(makers), output);
    }
}
