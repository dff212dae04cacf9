//! Where paths begin, and in which order. The names that a user knows best come first, so they get what several roots lead to.

use super::garbage;
use super::native::image_around;
use super::python::{Frame, Objects, TAGS};
use super::walk::{Queue, Stage, Walk};
use crate::kernel::maps;
use millpond::__private::heap::MAP_LAYOUT;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, VmFlags};
use std::ops::Range;

/// A stage that has found this share of the targets is the last.
const ENOUGH: f64 = 0.88;

#[derive(Clone, Debug, PartialEq)]
pub enum Root {
    /// A module's globals, which are the first hop of its paths.
    Module {
        name: String,
        is_own: bool,
    },
    /// `name` is `None` for a value that a statement is working on.
    Variable {
        name: Option<String>,
        function: String,
        is_own: bool,
    },
    Garbage,
    /// The slot of a path's first hop says where.
    Native,
}

/// Whether a file of Python code is the user's.
pub type IsOwn<'a> = &'a dyn Fn(&str) -> bool;

pub struct Roots<'a> {
    pub all: Vec<Root>,
    is_own: IsOwn<'a>,
    /// Memory that holds the heaps' own records. They point at blocks without holding them.
    excluded: &'a [Range<u64>],
}

impl<'a> Roots<'a> {
    pub fn new(is_own: IsOwn<'a>, excluded: &'a [Range<u64>]) -> Self {
        Self { all: Vec::new(), is_own, excluded }
    }

    fn add(&mut self, root: Root) -> usize {
        self.all.push(root);
        self.all.len() - 1
    }

    /// Adds the variables of those frames that are the user's, or of the others. `None` takes all frames' value stacks.
    fn add_frames(&mut self, walk: &mut Walk, objects: &Objects, wants_own: Option<bool>, queue: &mut Queue) {
        let described = |frame: Frame| Some((frame, objects.function(frame)?));
        for (frame, (function, file)) in objects.running_frames().into_iter().filter_map(described) {
            let is_own = (self.is_own)(&file);
            let slots = match wants_own {
                Some(wanted) if wanted == is_own => objects.locals(frame),
                Some(_) => continue,
                None => objects.value_stack(frame),
            };
            for slot in slots.step_by(8) {
                let value = objects.memory.word(slot) & !TAGS;
                if objects.at(value).is_some() {
                    let name = objects.local_name(frame, slot);
                    let root = self.add(Root::Variable { name, function: function.clone(), is_own });
                    walk.add_variable(root, slot, value, wants_own == Some(true), queue);
                }
            }
        }
    }

    /// `None` if the interpreter cannot be read.
    fn explore_python(&mut self, walk: &mut Walk, objects: &Objects) -> Option<()> {
        walk.blocks.refresh();
        let (mut own, mut libraries, mut later) = (Vec::new(), Vec::new(), Queue::default());
        for module in objects.modules()? {
            let is_main = module.name == "__main__";
            let is_own = module.file.as_deref().map_or(is_main, self.is_own);
            // A module may have two names.
            let Some(dict) = objects.at(module.dict).filter(|dict| !walk.is_visited(dict.block)) else { continue };
            walk.mark(dict.block);
            let root = self.add(Root::Module { name: module.name, is_own });
            match (is_own, is_main) {
                (true, true) => own.insert(0, (root, dict)),
                (true, false) => own.push((root, dict)),
                _ => libraries.push((root, dict)),
            }
        }
        // A library's global is marked now, so that no winding path from the user's variables names it.
        libraries.iter().for_each(|(root, dict)| walk.add_globals(*root, dict, false, &mut later));

        walk.blocks.refresh();
        let mut first = Queue::default();
        own.iter().for_each(|(root, dict)| walk.add_globals(*root, dict, true, &mut first));
        self.add_frames(walk, objects, Some(true), &mut first);
        walk.drain(first);

        walk.blocks.refresh();
        self.add_frames(walk, objects, Some(false), &mut later);
        walk.drain(later);

        walk.blocks.refresh();
        let mut last = Queue::default();
        self.add_frames(walk, objects, None, &mut last);
        walk.drain(last);
        Some(())
    }

    /// The parts of a mapping that are neither a heap's blocks nor its records.
    fn foreign_parts(&self, walk: &Walk, map: &MemoryMap) -> Vec<Range<u64>> {
        let (chunk, (start, end)) = (MAP_LAYOUT.chunk as u64, map.address);
        let mut edges: Vec<_> = (start / chunk + 1..end.div_ceil(chunk)).map(|index| index * chunk).collect();
        edges.extend(
            self.excluded.iter().flat_map(|range| [range.start, range.end]).filter(|edge| (start..end).contains(edge)),
        );
        edges.extend([start, end]);
        edges.sort_unstable();
        let is_foreign =
            |at: u64| !walk.blocks.is_in_heap(at) && !self.excluded.iter().any(|range| range.contains(&at));
        edges.windows(2).filter(|pair| is_foreign(pair[0])).map(|pair| pair[0]..pair[1]).collect()
    }

    /// Globals come before stacks, which keep old pointers. `None` if the mappings cannot be read.
    fn explore_native(&mut self, walk: &mut Walk) -> Option<()> {
        let (root, memory) = (self.add(Root::Native), walk.memory);
        let mut mappings = maps::with_sizes(memory.process, "smaps")?;
        mappings.retain(|map| {
            let is_written =
                ["Anonymous", "SwapPss"].iter().any(|name| maps::field(map, name).is_some_and(|bytes| bytes > 0));
            // millpond's own tables carry this advice, so that they can be told apart.
            let is_table = map.extension.vm_flags.contains(VmFlags::RR) && map.pathname == MMapPath::Anonymous;
            is_written && !is_table && map.perms.contains(MMPermissions::WRITE | MMPermissions::PRIVATE)
        });
        let is_data = |map: &&MemoryMap| {
            let start = map.address.0;
            memory.is_in_module(start) || (memory.is_in_module(start - 1) && image_around(memory, start).is_some())
        };
        let (globals, others): (Vec<_>, Vec<_>) = mappings.iter().partition(is_data);
        for mappings in [globals, others] {
            let mut queue = Queue::default();
            for part in mappings.iter().flat_map(|map| self.foreign_parts(walk, map)).collect::<Vec<_>>() {
                walk.add_native(root, part.start, part.end, &mut queue);
            }
            walk.drain(queue);
        }
        Some(())
    }

    /// Goes through the stages until enough is found. Returns whether all roots and all that they lead to were read.
    /// With `without`, only Python's roots are tried, and no path goes through that object.
    pub fn explore(&mut self, walk: &mut Walk, without: Option<u64>) -> Option<bool> {
        walk.without = without.unwrap_or(0);
        let is_done = |walk: &Walk| walk.is_over() || walk.found_share() >= ENOUGH;
        if let Some(objects) = walk.objects {
            for stage in [Stage::Objects, Stage::Blocks] {
                walk.forget_visits();
                walk.set_stage(stage);
                self.explore_python(walk, objects)?;
                if is_done(walk) {
                    return Some(false);
                }
            }
            if without.is_some() {
                return Some(false);
            }
            garbage::explore(walk, objects, self.add(Root::Garbage));
            if is_done(walk) {
                return Some(false);
            }
        }
        walk.set_stage(Stage::Natives);
        walk.follow_deferred();
        self.explore_native(walk)?;
        Some(walk.is_whole() && !walk.is_over())
    }
}
