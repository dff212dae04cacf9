//! One search: its walks, and which of the piles that they find are reported.

use super::describe::Describer;
use super::native;
use super::piles::{self, Hit, LEAST_SHARE, Pile};
use super::roots::{IsOwn, Root, Roots};
use super::targets::Target;
use super::walk::{Hop, Path, Walk};
use crate::recording::{Hold, Holder, INTERPRETER, Step, kib};
use millpond::__private::watch::HeapPlaces;
use millpond_probe::cpython::Python;
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::time::{Duration, Instant};

const MAX_HOLDERS: usize = 4;
/// A second holder keeps this share of what the first does, or more.
const LEAST_SHARED: f64 = 0.5;
/// After this pause a holder's length is read again, and blocks that seem lost are sought again.
const SECOND_LOOK: Duration = Duration::from_millis(150);
/// A search walks again at most this often, and only while it has taken less than that.
const MAX_WALKS: usize = 4;
const REPEATED_WITHIN: Duration = Duration::from_secs(2);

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

/// Takes the holders, largest first, and the targets that they are shares of. A later call replaces an earlier one's.
pub type Publish<'a> = &'a mut dyn FnMut(Vec<Holder>, &[Target]);

/// A holder, and where it was found.
struct Found {
    holder: Holder,
    root: Root,
    /// From the root to the holder. Empty for garbage.
    hops: Vec<Hop>,
    /// Its object now, if it is one.
    object: Option<u64>,
    targets: Vec<usize>,
}

impl Found {
    /// Whether a user could not tell the two apart.
    fn has_the_name_of(&self, other: &Self) -> bool {
        fn name(holder: &Holder) -> (Hold, &str, &Option<String>, Vec<(&String, &String)>) {
            let steps: Vec<_> = holder.path.iter().map(|step| (&step.access, &step.class)).collect();
            (holder.by, &holder.name, &holder.function, steps)
        }
        name(&self.holder) == name(&other.holder)
    }
}

/// Makes one holder of those that have one name.
fn merge_namesakes(all: Vec<Found>) -> Vec<Found> {
    all.into_iter().fold(Vec::new(), |mut merged: Vec<Found>, found| {
        match merged.iter_mut().find(|earlier| earlier.has_the_name_of(&found)) {
            Some(earlier) => earlier.targets.extend(found.targets),
            None => merged.push(found),
        }
        merged
    })
}

/// What one walk has found.
struct Outcome {
    roots: Vec<Root>,
    paths: Vec<Option<Path>>,
    /// The targets that nothing leads to, each with any live object that does but has no holder itself.
    lost: HashSet<(usize, Option<u64>)>,
}

pub struct Search<'a> {
    pub subject: &'a Subject<'a>,
    pub describer: Describer<'a>,
    pub excluded: Vec<Range<u64>>,
}

impl Search<'_> {
    /// With `without`, only Python's roots are tried, and no path goes through that object.
    fn walk(&self, without: Option<u64>) -> Option<Outcome> {
        let Describer { memory, blocks, objects, targets, is_own, .. } = self.describer;
        let mut walk = Walk::new(memory, blocks, objects, targets, self.subject.deadline);
        let mut roots = Roots::new(is_own, &self.excluded);
        let is_whole = roots.explore(&mut walk, without)?;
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

    fn weight(&self, targets: &[usize]) -> f64 {
        targets.iter().map(|&index| self.describer.targets.all[index].weight as f64).sum()
    }

    fn hits<'o>(&self, outcome: &'o Outcome, targets: &[usize]) -> impl Iterator<Item = (&'o Root, Hit<'o>)> {
        targets.iter().filter_map(|&target| {
            let Path { root, hops } = outcome.paths[target].as_ref()?;
            let Target { weight, size, .. } = self.describer.targets.all[target];
            Some((&outcome.roots[*root], Hit { target, weight, is_whole: 2 * size >= weight, hops }))
        })
    }

    fn found(&self, pile: &Pile, root: &Root, start: Holder) -> Option<Found> {
        let (holder, object) = self.describer.pile(pile, root, start)?;
        // The interpreter's lists of freed objects keep pointing at them when they are used again.
        let is_recycled = |step: &Step| ["list", "dict", "tuple", "frame"].contains(&&*step.class);
        let interpreter = self.describer.objects.map(|objects| objects.interpreter());
        let is_interpreter = holder.name == INTERPRETER
            || pile.hits[0].hops[..pile.depth].iter().any(|hop| Some(hop.address) == interpreter);
        if is_interpreter && object.is_none() && holder.entry.first().is_some_and(is_recycled) {
            return None;
        }
        // An old pointer has led into the items of a container that itself has another holder.
        let path = pile.hits[0].hops;
        let natives = path.iter().take(pile.depth).zip(path.iter().skip(1));
        let mut with_objects = natives.filter(|(hop, next)| hop.class == 0 && next.class != 0);
        if self.describer.objects.is_some_and(|objects| with_objects.any(|(hop, _)| objects.is_storage(hop.address))) {
            return None;
        }
        let (hops, targets) =
            (pile.hits[0].hops[..pile.depth].to_vec(), pile.hits.iter().map(|hit| hit.target).collect());
        Some(Found { holder, root: root.clone(), hops, object, targets })
    }

    /// The holders of those of `sought` that have a path, largest first.
    fn describe(&self, outcome: &Outcome, sought: &[usize]) -> Vec<Found> {
        self.describer.blocks.refresh();
        let (mut groups, mut known) = (Vec::<(Holder, &Root, Vec<Hit>)>::new(), Vec::new());
        for (root, hit) in self.hits(outcome, sought) {
            let start = self.holder_at(root, hit.hops.first().map_or(0, |hop| hop.slot), &mut known);
            let index = groups.iter().position(|group| group.0 == start).unwrap_or(groups.len());
            groups.extend((index == groups.len()).then_some((start, root, Vec::new())));
            groups[index].2.push(hit);
        }
        let (whole, mut all) = (self.weight(sought), Vec::new());
        let is_large = |hits: &[Hit]| piles::weight(hits) as f64 >= LEAST_SHARE * whole;
        for (start, root, hits) in groups.into_iter().filter(|group| is_large(&group.2)) {
            if *root == Root::Garbage {
                let (holder, targets) = (self.describer.cycle(&hits), hits.iter().map(|hit| hit.target).collect());
                all.push(Found { holder, root: Root::Garbage, hops: Vec::new(), object: None, targets });
            } else {
                let piles = piles::find(hits, 0, whole as u64, &self.describer);
                all.extend(
                    piles
                        .iter()
                        .filter(|pile| is_large(&pile.hits))
                        .filter_map(|pile| self.found(pile, root, start.clone())),
                );
            }
        }
        let mut all = merge_namesakes(all);
        all.sort_by(|a, b| self.weight(&b.targets).total_cmp(&self.weight(&a.targets)));
        all
    }

    /// Emptying the largest holder frees nothing if others keep the same blocks. If those are other entries of one collection
    /// on its path, that collection is the holder. Otherwise they are listed too.
    fn add_sharers(&self, outcome: &Outcome, all: &mut Vec<Found>) -> Option<()> {
        let first = all.first().filter(|first| {
            !first.holder.is_chain && first.holder.path.last().is_some_and(|step| step.length.is_some())
        })?;
        let other = self.walk(Some(first.object?))?;
        let is_most = |targets: &[usize]| self.weight(targets) >= LEAST_SHARED * self.weight(&first.targets);
        let parting = |(_, hit): &(&Root, Hit)| {
            hit.hops.iter().zip(&first.hops).take_while(|(a, b)| a.address == b.address).count()
        };
        let collection = (1..first.hops.len())
            .filter(|&depth| !self.describer.is_record(first.hops[depth - 1].address))
            .find(|&depth| {
                is_most(
                    &self
                        .hits(&other, &first.targets)
                        .filter(|hit| parting(hit) == depth)
                        .map(|hit| hit.1.target)
                        .collect::<Vec<_>>(),
                )
            });
        if let Some(depth) = collection {
            let pile =
                Pile { hits: self.hits(outcome, &first.targets).map(|hit| hit.1).collect(), depth, period: None };
            all[0] =
                self.found(&pile, &first.root, self.holder_at(&first.root, first.hops[0].slot, &mut Vec::new()))?;
        } else {
            let is_list = |found: &Found| {
                !found.holder.is_chain && found.holder.path.last().is_some_and(|step| step.length.is_some())
            };
            let mut second = self
                .describe(&other, &first.targets)
                .into_iter()
                // A collection that is copied at each change has been replaced since the first walk.
                .find(|found| is_most(&found.targets) && is_list(found) && !found.has_the_name_of(first))?;
            second.holder.is_also = true;
            all.insert(1, second);
        }
        Some(())
    }

    /// The targets that two walks have not found. A pointer that the job was moving can be missed once.
    fn lost(&self, outcome: &Outcome, sought: &[usize]) -> Option<Found> {
        let is_large = |lost: &Vec<usize>| !lost.is_empty() && self.weight(lost) >= LEAST_SHARE * self.weight(sought);
        Some(outcome.lost.iter().map(|lost| lost.0).filter(|index| sought.binary_search(index).is_ok()).collect())
            .filter(is_large)?;
        let (again, live) = (self.walk(None)?, (self.subject.still_live)());
        let twice = outcome.lost.intersection(&again.lost).map(|lost| lost.0);
        let targets = Some(twice.filter(|&index| live.contains(&self.describer.targets.all[index].address)).collect())
            .filter(is_large)?;
        Some(Found {
            holder: self.describer.lost(&targets),
            root: Root::Native,
            hops: Vec::new(),
            object: None,
            targets,
        })
    }

    /// Whether the walk may have passed an object just as the job replaced it. Its path then fails to be confirmed, or the
    /// targets are only reached later, from a pointer that the interpreter has left on a thread's stack.
    fn seems_disturbed(&self, outcome: &Outcome, sought: &[usize], all: &[Found]) -> bool {
        let reached: Vec<_> = self.hits(outcome, sought).map(|hit| hit.1.target).collect();
        let is_sure = |found: &&Found| self.describer.objects.is_none() || found.holder.by != Hold::Stack;
        let explained: f64 = all.iter().filter(is_sure).map(|found| self.weight(&found.targets)).sum();
        2.0 * explained < self.weight(&reached)
    }

    /// A walk, the targets that are still live after it, and their holders. A quick walk that seems disturbed is repeated.
    fn find(&self) -> Option<(Outcome, Vec<usize>, Vec<Found>)> {
        let (targets, began, mut walks) = (&self.describer.targets.all, Instant::now(), 0);
        loop {
            let (outcome, live) = (self.walk(None)?, (self.subject.still_live)());
            let sought: Vec<_> = (0..targets.len()).filter(|&index| live.contains(&targets[index].address)).collect();
            let all = self.describe(&outcome, &sought);
            walks += 1;
            if walks == MAX_WALKS || began.elapsed() > REPEATED_WITHIN || !self.seems_disturbed(&outcome, &sought, &all)
            {
                return Some((outcome, sought, all));
            }
        }
    }

    pub fn run(&self, publish: Publish) -> Option<()> {
        let Describer { blocks, objects, targets, .. } = self.describer;
        let ((outcome, sought, mut all), described) = (self.find()?, Instant::now());
        let mut publish = |all: &[Found]| {
            let holders = all
                .iter()
                .take(MAX_HOLDERS)
                .map(|found| self.with_sizes(found.holder.clone(), found.targets.iter().copied()));
            publish(holders.collect(), &sought.iter().map(|&index| targets.all[index]).collect::<Vec<_>>());
        };
        // The job may end at any moment, so an answer that the second look cannot overturn goes out now.
        let is_entry = |step: &Step| step.access.starts_with('[') && !step.access.starts_with("['");
        if all.first().is_some_and(|first| !first.holder.path.iter().any(is_entry)) {
            publish(&all);
        }
        self.add_sharers(&outcome, &mut all);

        std::thread::sleep(SECOND_LOOK.saturating_sub(described.elapsed()));
        blocks.refresh();
        for Found { holder, object, .. } in &mut all {
            let length = objects.zip(*object).and_then(|(objects, object)| objects.length(&objects.at(object)?));
            holder.is_growing = length > holder.path.last().and_then(|step| step.length).or(length);
        }
        if let Some(lost) = self.lost(&outcome, &sought) {
            all.insert(
                all.iter().take_while(|found| self.weight(&found.targets) >= self.weight(&lost.targets)).count(),
                lost,
            );
        }
        publish(&all);
        Some(())
    }
}
