//! Finding what holds some blocks of a running process.
//!
//! The heap knows every block, Python's objects among them, so following pointers gives one graph across Python and native code.
//! It is read from outside while the job runs on: what has leaked lies still, and the few paths that matter are checked afterwards.
//! Nothing in the job is written, stopped or called.

// The layers, bottom up. Each imports only from those before it.
mod memory;
mod targets;

mod blocks;
mod native;

mod python;

mod walk;

mod garbage;
mod piles;

mod roots;

mod describe;

pub use memory::Residency;
pub use targets::{Target, Targets};

use crate::kernel::images::Image;
use crate::recording::{Hold, Holder, kib};
use blocks::Blocks;
use describe::Describer;
use memory::Memory;
use millpond::__private::watch::HeapPlaces;
use millpond_probe::cpython::Python;
use piles::{Hit, LEAST_SHARE};
use python::Objects;
use roots::{IsOwn, Root, Roots};
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::time::{Duration, Instant};
use walk::{Path, Walk};

const LIBRARY: &str = "libmillpond.so";
const MAX_HOLDERS: usize = 4;
/// After this pause a holder's length is read again, and blocks that seem lost are sought again.
pub const SECOND_LOOK: Duration = Duration::from_millis(150);
/// A search brings back from the disk at most one part in this many of the job.
const PAGE_IN_SHARE: u64 = 200;

/// One process to search.
pub struct Subject<'a> {
    pub process: i32,
    pub python: Option<Python>,
    pub heaps: &'a [HeapPlaces],
    pub resident_bytes: u64,
    pub is_own: IsOwn<'a>,
    /// The addresses of the targets that have not been freed by now.
    pub still_live: &'a dyn Fn() -> HashSet<u64>,
    pub deadline: Instant,
}

/// What one walk has found.
struct Outcome {
    roots: Vec<Root>,
    paths: Vec<Option<Path>>,
    /// The targets that nothing leads to, each with any live object that does but has no holder itself.
    lost: HashSet<(usize, Option<u64>)>,
}

struct Search<'a> {
    subject: &'a Subject<'a>,
    describer: Describer<'a>,
    excluded: Vec<Range<u64>>,
}

impl Search<'_> {
    fn walk(&self) -> Option<Outcome> {
        let Describer { memory, blocks, objects, targets, is_own, .. } = self.describer;
        let (mut walk, mut roots) =
            (Walk::new(memory, blocks, objects, targets, self.subject.deadline), Roots::new(is_own, &self.excluded));
        let is_whole = roots.explore(&mut walk)?;
        // A pool's buffer or a mapping may be held by an offset or a descriptor, which no walk follows.
        let is_lost =
            |&index: &usize| is_whole && walk.paths[index].is_none() && blocks.is_in_heap(targets.all[index].address);
        let lost = (0..targets.all.len()).filter(is_lost).map(|index| (index, walk.survivors[index])).collect();
        Some(Outcome { roots: roots.all, paths: walk.paths, lost })
    }

    /// What is known of a root before its path is read.
    fn holder_at(&self, root: &Root, slot: u64, known: &mut Vec<(Range<u64>, Holder)>) -> Holder {
        let named = |by, name: &str| Holder { name: name.to_owned(), ..Holder::new(by) };
        match root {
            Root::Module { name, is_own } => Holder { is_own: *is_own, ..named(Hold::Global, name) },
            Root::Variable { name, function, is_own } => Holder {
                function: Some(function.clone()),
                is_own: *is_own,
                ..name.as_ref().map_or(Holder::new(Hold::Temporary), |name| named(Hold::Local, name))
            },
            Root::Garbage => Holder::new(Hold::Cycle),
            Root::Native => {
                known.iter().find(|(slots, _)| slots.contains(&slot)).map(|(_, holder)| holder.clone()).unwrap_or_else(
                    || {
                        let memory = self.describer.memory;
                        let found = match (native::image_around(memory, slot), memory.mapping(slot)) {
                            (Some(image), _) => {
                                let (name, slots) = image
                                    .variable(slot)
                                    .unwrap_or((String::new(), slot / 4096 * 4096..(slot / 4096 + 1) * 4096));
                                (slots, Holder { function: Some(image.file_name()), ..named(Hold::Symbol, &name) })
                            }
                            (_, Some(map)) => {
                                let thread = native::thread_of(memory.process, map);
                                (
                                    map.address.0..map.address.1,
                                    thread.map_or(Holder::new(Hold::Mapping), |name| named(Hold::Stack, &name)),
                                )
                            }
                            _ => (slot..slot + 8, Holder::new(Hold::Mapping)),
                        };
                        known.push(found.clone());
                        found.1
                    },
                )
            }
        }
    }

    fn with_sizes(&self, holder: Holder, targets: impl Iterator<Item = usize>) -> Holder {
        let (mut sites, mut bytes) = (BTreeMap::<u32, u64>::new(), 0);
        for target in targets.map(|index| self.describer.targets.all[index]) {
            bytes += target.weight;
            target.site.inspect(|&site| *sites.entry(site).or_default() += target.weight);
        }
        Holder { kib: kib(bytes), sites: sites.into_iter().map(|(site, bytes)| (site, kib(bytes))).collect(), ..holder }
    }

    /// The holders of the targets that have a path, each with the address of its object.
    fn describe(&self, outcome: &Outcome, is_live: impl Fn(usize) -> bool, whole: u64) -> Vec<(Holder, Option<u64>)> {
        let (mut groups, mut known) = (Vec::<(Holder, &Root, Vec<Hit>)>::new(), Vec::new());
        for (target, path) in outcome.paths.iter().enumerate().filter(|&(target, _)| is_live(target)) {
            let Some(Path { root, hops }) = path else { continue };
            let (root, weight) = (&outcome.roots[*root], self.describer.targets.all[target].weight);
            let start = self.holder_at(root, hops.first().map_or(0, |hop| hop.slot), &mut known);
            let index = groups.iter().position(|group| group.0 == start).unwrap_or(groups.len());
            groups.extend((index == groups.len()).then_some((start, root, Vec::new())));
            groups[index].2.push(Hit { target, weight, hops });
        }
        let is_large = |hits: &[Hit]| piles::weight(hits) as f64 >= LEAST_SHARE * whole as f64;
        let mut holders = Vec::new();
        for (start, root, hits) in groups.into_iter().filter(|group| is_large(&group.2)) {
            let sized = |holder, hits: &[Hit]| self.with_sizes(holder, hits.iter().map(|hit| hit.target));
            if *root == Root::Garbage {
                holders.push((sized(self.describer.cycle(&hits), &hits), None));
                continue;
            }
            for pile in piles::find(hits, 0, whole, &self.describer).iter().filter(|pile| is_large(&pile.hits)) {
                let described = self.describer.pile(pile, root, start.clone());
                holders.extend(described.map(|(holder, object)| (sized(holder, &pile.hits), object)));
            }
        }
        holders
    }

    fn run(&self) -> Option<(Vec<Holder>, Vec<Target>)> {
        let Describer { blocks, objects, targets, .. } = self.describer;
        let (outcome, live) = (self.walk()?, (self.subject.still_live)());
        let is_live = |index: usize| live.contains(&targets.all[index].address);
        let weight = |indices: &[usize]| indices.iter().map(|&index| targets.all[index].weight).sum::<u64>();
        let sought: Vec<_> = (0..targets.all.len()).filter(|&index| is_live(index)).collect();
        let is_large = |indices: &[usize]| weight(indices) as f64 >= LEAST_SHARE * weight(&sought).max(1) as f64;
        blocks.refresh();
        let mut holders = self.describe(&outcome, is_live, weight(&sought));

        std::thread::sleep(SECOND_LOOK);
        blocks.refresh();
        for (holder, object) in &mut holders {
            let length = objects.zip(*object).and_then(|(objects, object)| objects.length(&objects.at(object)?));
            holder.is_growing = length > holder.path.last().and_then(|step| step.length).or(length);
        }
        let mut holders: Vec<_> = holders.into_iter().map(|(holder, _)| holder).collect();

        // A pointer that the job was moving can be missed once.
        let lost: Vec<_> = outcome.lost.iter().map(|lost| lost.0).filter(|&index| is_live(index)).collect();
        if let Some(again) = is_large(&lost).then(|| self.walk()).flatten() {
            let live = (self.subject.still_live)();
            let twice = outcome.lost.intersection(&again.lost).map(|lost| lost.0);
            let lost: Vec<_> = twice.filter(|&index| live.contains(&targets.all[index].address)).collect();
            holders.extend(is_large(&lost).then(|| self.with_sizes(self.describer.lost(&lost), lost.iter().copied())));
        }
        holders.sort_by_key(|holder| Reverse(holder.kib));
        holders.truncate(MAX_HOLDERS);
        Some((holders, sought.into_iter().map(|index| targets.all[index]).collect()))
    }
}

/// Those of a process's sampled blocks that are in none of its heaps, and so are pools' buffers.
pub fn outside_heaps(process: i32, heaps: &[HeapPlaces], mut targets: Vec<Target>) -> Vec<Target> {
    let Some(memory) = Memory::open(process, 0) else { return Vec::new() };
    let blocks = Blocks::new(&memory, heaps.iter().map(|heap| heap.map as u64).collect(), None);
    targets.retain(|target| !blocks.is_in_heap(target.address));
    targets
}

/// The holders, largest first, and the targets that they are shares of. `None` if the process cannot be read.
pub fn search(subject: &Subject, targets: &Targets) -> Option<(Vec<Holder>, Vec<Target>)> {
    let memory = Memory::open(subject.process, subject.resident_bytes / PAGE_IN_SHARE)?;
    let is_library = |map: &&procfs::process::MemoryMap| matches!(&map.pathname, procfs::process::MMapPath::Path(path) if path.ends_with(LIBRARY));
    let library = memory.mappings.iter().find(is_library).and_then(Image::read);
    let first_blocks = library.as_ref().and_then(|library| library.export(millpond_probe::board::FIRST_BLOCKS));
    let blocks = Blocks::new(&memory, subject.heaps.iter().map(|heap| heap.map as u64).collect(), first_blocks);
    let objects = match subject.python {
        Some(python) => Some(Objects::new(&memory, &blocks, python)?),
        None => None,
    };
    let namespaces =
        objects.as_ref().map_or(Some(Vec::new()), Objects::modules)?.iter().map(|module| module.dict).collect();
    let records = subject.heaps.iter().flat_map(HeapPlaces::records).map(|range| range.start as u64..range.end as u64);
    let excluded = records.chain(library.map(|library| library.addresses)).collect();
    let describer = Describer {
        memory: &memory,
        blocks: &blocks,
        objects: objects.as_ref(),
        targets,
        is_own: subject.is_own,
        namespaces,
    };
    Search { subject, describer, excluded }.run()
}
