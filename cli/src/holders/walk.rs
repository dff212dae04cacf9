//! Following pointers breadth first, and noting the first path to each target.
//!
//! A block has two bits of marks, and a path exists only while some block at its end waits in a queue. So a job of many
//! millions of objects takes a few megabytes here.

use super::blocks::{Block, Blocks};
use super::memory::{Memory, PAGE};
use super::python::{Kind, Link, Object, Objects};
use super::targets::Targets;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A longer path is a chain, and only its beginning is kept.
pub const MAX_DEPTH: usize = 64;
/// When a queue has this many entries more than it began with, each further one is explored at once, with a queue of its own.
const QUEUE_ROOM: [usize; 2] = [8 << 10, 2 << 10];
const MAX_NESTING: usize = 64;
const MAX_QUEUED: usize = 1 << 19;
/// Enough for 64 million blocks.
const MARK_WORDS: usize = 2 << 20;
const MAX_DEFERRED: usize = 1 << 15;
/// A pointer this far into a block may be to an object behind its counter, or to a second base class.
const NEAR_START: u64 = 16;
/// Cached pages are read again after this time.
const REFRESH_TIME: Duration = Duration::from_millis(200);
/// A longer block is read whole only if a few of its pieces have pointers.
const ALWAYS_READ_BYTES: u64 = 16 << 10;
/// The walk ends when it has found this share of the targets.
const ALL_FOUND: f64 = 0.97;

const VISITED: u64 = 1;
/// Set for blocks that Python's own references lead to. Native memory has old and borrowed pointers, which must not claim them.
const REFERRED_TO: u64 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Only references between Python objects are followed.
    Objects,
    /// So are pointers to and from native blocks.
    Blocks,
    /// Marks what is alive for a reason that no root gives, and claims no target.
    Survivors,
    /// From native roots, which may enter any block that is left.
    Natives,
}

/// One pointer on a path: where it was, and the object or the block that it led to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hop {
    pub slot: u64,
    pub address: u64,
    /// The address of the object's type, or 0. The object may be gone by the time that its path is described.
    pub class: u64,
}

#[derive(Clone)]
pub struct Path {
    /// The number that the caller gave its root.
    pub root: usize,
    pub hops: Vec<Hop>,
}

struct Node {
    hop: Hop,
    depth: usize,
    parent: Option<Rc<Node>>,
}

/// A block that is marked, and has yet to be read.
#[derive(Clone)]
pub struct Entry {
    hop: Hop,
    parent: Option<Rc<Node>>,
    root: u32,
    /// Whether a pointer on its path was native.
    is_indirect: bool,
}

/// Entries in the order in which they are read.
#[derive(Default)]
pub struct Queue {
    entries: VecDeque<Entry>,
    /// `None` while roots are added.
    most: Option<usize>,
    nesting: usize,
}

/// What the pointers that are being followed lie in.
struct Source {
    /// `None` for a root's own slots.
    entry: Option<Entry>,
    /// Made for its first child.
    node: Option<Rc<Node>>,
    root: u32,
    is_python: bool,
    is_indirect: bool,
    /// Whether its native blocks are names and documentation, with old contents after them.
    has_only_text: bool,
    /// Whether its native blocks are not read at all.
    has_only_buffers: bool,
}

impl Source {
    fn root(root: usize, is_python: bool, is_indirect: bool) -> Self {
        Self {
            entry: None,
            node: None,
            root: root as u32,
            is_python,
            is_indirect,
            has_only_text: false,
            has_only_buffers: false,
        }
    }

    fn node(&mut self) -> Option<Rc<Node>> {
        if let Some(Entry { hop, parent, .. }) = self.entry.take() {
            let depth = parent.as_ref().map_or(1, |parent| parent.depth + 1);
            self.node = if depth > MAX_DEPTH { parent } else { Some(Rc::new(Node { hop, depth, parent })) };
        }
        self.node.clone()
    }
}

pub struct Walk<'a> {
    pub memory: &'a Memory,
    pub blocks: &'a Blocks<'a>,
    pub objects: Option<&'a Objects<'a>>,
    targets: &'a Targets,
    /// For each target.
    pub paths: Vec<Option<Path>>,
    /// For each target that only survivors lead to: the one that did first.
    pub survivors: Vec<Option<u64>>,
    /// An object that is not read, or 0.
    pub without: u64,
    interpreter: u64,
    survivor: u64,
    /// Whether any target lies outside the heaps.
    has_foreign_targets: bool,
    found_weight: u64,
    stage: Stage,
    marks: Vec<u64>,
    /// Pointers that are followed last. Capsules and the interpreter's state hold registries, which point at everything. A pointer far into a
    /// small block is mostly an old one, from when those addresses were cut up in another way.
    deferred: Vec<Entry>,
    queued: usize,
    steps: u32,
    refreshed: Instant,
    deadline: Instant,
    is_cut_short: bool,
    has_dropped_entries: bool,
}

impl<'a> Walk<'a> {
    pub fn new(
        memory: &'a Memory,
        blocks: &'a Blocks<'a>,
        objects: Option<&'a Objects<'a>>,
        targets: &'a Targets,
        deadline: Instant,
    ) -> Self {
        Self {
            memory,
            blocks,
            objects,
            targets,
            paths: vec![None; targets.all.len()],
            survivors: vec![None; targets.all.len()],
            without: 0,
            interpreter: objects.map_or(0, Objects::interpreter),
            survivor: 0,
            has_foreign_targets: targets.all.iter().any(|target| !blocks.is_in_heap(target.address)),
            found_weight: 0,
            stage: Stage::Objects,
            // Room that is never used takes no memory, and growing would hold two copies.
            marks: Vec::with_capacity(MARK_WORDS),
            deferred: Vec::new(),
            queued: 0,
            steps: 0,
            refreshed: Instant::now(),
            deadline,
            is_cut_short: false,
            has_dropped_entries: false,
        }
    }

    pub fn found_share(&self) -> f64 {
        self.found_weight as f64 / self.targets.weight.max(1) as f64
    }

    /// Whether there is no use or no time to go on.
    pub fn is_over(&self) -> bool {
        self.is_cut_short || self.found_share() >= ALL_FOUND
    }

    /// Whether it has read all that it has come to.
    pub fn is_whole(&self) -> bool {
        !(self.is_cut_short || self.has_dropped_entries || self.memory.is_partial())
    }

    pub fn set_stage(&mut self, stage: Stage) {
        self.stage = stage;
    }

    /// Lets the next stage start from the same roots.
    pub fn forget_visits(&mut self) {
        self.marks.iter_mut().for_each(|word| *word &= u64::MAX / 3 * REFERRED_TO);
    }

    #[inline]
    fn marks(&self, block: Block) -> u64 {
        self.marks.get(block.number / 32).map_or(0, |word| word >> (2 * (block.number % 32)) & 3)
    }

    pub fn is_visited(&self, block: Block) -> bool {
        self.marks(block) & VISITED != 0
    }

    pub fn is_marked(&self, block: Block) -> bool {
        self.marks(block) != 0
    }

    #[inline]
    pub fn mark(&mut self, block: Block) {
        let bits = match self.stage {
            Stage::Objects => VISITED | REFERRED_TO,
            Stage::Survivors => REFERRED_TO,
            Stage::Blocks | Stage::Natives => VISITED,
        };
        if block.number / 32 >= self.marks.len() {
            self.marks.resize(block.number / 32 + 1024, 0);
        }
        self.marks[block.number / 32] |= bits << (2 * (block.number % 32));
    }

    /// Called for each piece of work. It keeps what is cached recent, and notices the deadline and the end of the process.
    #[inline]
    pub fn tick(&mut self) {
        self.steps += 1;
        if self.steps.is_multiple_of(256) && self.refreshed.elapsed() > REFRESH_TIME {
            self.blocks.refresh();
            self.refreshed = Instant::now();
            let has_ended =
                self.memory.mappings.first().is_none_or(|map| self.memory.word_now(map.address.0).is_none());
            self.is_cut_short |= has_ended || self.refreshed > self.deadline;
        }
    }

    /// Notes the path to `address`, if that is in a target. `last` leads there from the source.
    fn claim(&mut self, source: &mut Source, address: u64, last: Option<Hop>) {
        let Some(index) = self.targets.at(address).filter(|&index| self.paths[index].is_none()) else { return };
        if self.stage == Stage::Survivors {
            self.survivors[index].get_or_insert(self.survivor);
            return;
        }
        let nodes = std::iter::successors(source.node(), |node| node.parent.clone());
        let mut hops: Vec<_> = last.into_iter().chain(nodes.map(|node| node.hop)).collect();
        hops.reverse();
        hops.truncate(MAX_DEPTH);
        self.paths[index] = Some(Path { root: source.root as usize, hops });
        self.found_weight += self.targets.all[index].weight;
    }

    /// Whether a pointer is into the part of a sampled block's page that the program never got.
    fn is_past_end(&self, block: Block, value: u64) -> bool {
        !block.is_in_slab && self.targets.sampled_size(block.start).is_some_and(|size| value - block.start > size)
    }

    /// `is_forced` takes an object whether or not it is marked.
    #[inline]
    fn follow(&mut self, source: &mut Source, slot: u64, value: u64, is_forced: bool, queue: &mut Queue) {
        let Some(block) = self.blocks.find(value) else {
            if self.has_foreign_targets {
                self.claim(source, value, Some(Hop { slot, address: value, class: 0 }));
            }
            return;
        };
        let marks = if is_forced { 0 } else { self.marks(block) };
        if marks & VISITED != 0 || (marks != 0 && self.stage == Stage::Survivors) {
            return;
        }
        let object = self.objects.and_then(|objects| Some((objects, objects.in_block(block)?)));
        // The collector's links, and borrowed pointers to an object's contents, hold nothing.
        if object.as_ref().is_some_and(|(objects, object)| object.address != value || objects.references(value) == 0) {
            return;
        }
        let is_indirect = source.is_indirect || !source.is_python || object.is_none();
        if is_indirect && marks != 0 && self.stage != Stage::Natives {
            return;
        }
        let class = object.as_ref().map_or(0, |(_, object)| object.class.address);
        let hop = Hop { slot, address: if object.is_some() { value } else { block.start }, class };
        if object.is_none()
            && (self.is_past_end(block, value)
                || (!source.is_python && self.blocks.is_end_of_range(block, slot, value)))
        {
            return;
        }
        if !block.is_in_slab {
            self.claim(source, block.start, Some(hop));
        }
        if object.is_none() && source.has_only_buffers {
            return;
        }
        let is_capsule = object.as_ref().is_some_and(|(_, object)| object.class.kind == Kind::Capsule);
        let is_inside = block.is_in_slab && value - block.start > NEAR_START;
        let is_doubtful =
            is_capsule || (object.is_none() && (is_inside || source.has_only_text || self.interpreter == block.start));
        if is_doubtful && self.stage == Stage::Blocks && self.deferred.len() < MAX_DEFERRED {
            return self.deferred.push(Entry { hop, parent: source.node(), root: source.root, is_indirect });
        } else if (is_indirect || is_capsule) && self.stage == Stage::Objects {
            return;
        }
        self.mark(block);
        if !object.is_some_and(|(objects, object)| objects.is_leaf(&object)) {
            self.push(Entry { hop, parent: source.node(), root: source.root, is_indirect }, queue);
        }
    }

    fn push(&mut self, entry: Entry, queue: &mut Queue) {
        if queue.most.is_some_and(|most| queue.entries.len() >= most) && queue.nesting < MAX_NESTING {
            let mut inner = Queue { entries: VecDeque::new(), most: Some(QUEUE_ROOM[1]), nesting: queue.nesting + 1 };
            self.read(entry, &mut inner);
            self.empty(&mut inner);
        } else if self.queued < MAX_QUEUED {
            self.queued += 1;
            queue.entries.push_back(entry);
        } else {
            self.has_dropped_entries = true;
        }
    }

    fn read_object(
        &mut self,
        objects: &Objects,
        object: &Object,
        source: &mut Source,
        is_forced: bool,
        queue: &mut Queue,
    ) {
        objects.each_link(object, &mut |link| match link {
            _ if self.is_cut_short => {}
            Link::Word { slot, value } => self.follow(source, slot, value, is_forced, queue),
            Link::Storage(address) => {
                self.tick();
                if let Some(block) = self.blocks.find(address) {
                    self.mark(block);
                    if !block.is_in_slab {
                        self.claim(source, block.start, None);
                    }
                }
            }
        });
    }

    fn read_words(&mut self, source: &mut Source, start: u64, end: u64, queue: &mut Queue) {
        let mut at = start;
        while at < end && !self.is_cut_short {
            let piece_end = (at + 1).next_multiple_of(PAGE).min(end);
            self.tick();
            // Asking first is quicker only for a long block, most of which may be unwritten.
            if end - start <= ALWAYS_READ_BYTES || self.memory.may_have_contents(at) {
                for slot in (at..piece_end).step_by(8) {
                    self.follow(source, slot, self.memory.word(slot), false, queue);
                }
            }
            at = piece_end;
        }
    }

    fn read_block(&mut self, block: Block, source: &mut Source, queue: &mut Queue) {
        let sampled = if block.is_in_slab { None } else { self.targets.sampled_size(block.start) };
        let len = sampled.unwrap_or(block.size).min(block.size) / 8 * 8;
        let (start, end) = (block.start, block.start + len);
        if len <= ALWAYS_READ_BYTES || self.blocks.may_have_pointers(start, len) {
            self.read_words(source, start, end, queue);
        } else {
            // A structure that is mostly a buffer has its fields before or after that.
            self.read_words(source, start, start + PAGE / 4, queue);
            self.read_words(source, end - if sampled.is_some() { PAGE / 4 } else { PAGE + PAGE / 4 }, end, queue);
        }
    }

    fn read(&mut self, entry: Entry, queue: &mut Queue) {
        self.tick();
        let Some(block) =
            self.blocks.find(entry.hop.address).filter(|_| !self.is_over() && entry.hop.address != self.without)
        else {
            return;
        };
        let object = self.objects.and_then(|objects| Some((objects, objects.in_block(block)?)));
        let (root, is_indirect) = (entry.root, entry.is_indirect);
        let has_only_text = object.as_ref().is_some_and(|(_, object)| object.class.kind == Kind::Class);
        let has_only_buffers = object.as_ref().is_some_and(|(objects, object)| objects.has_only_buffers(object));
        let mut source = Source {
            entry: Some(entry),
            node: None,
            root,
            is_python: object.is_some(),
            is_indirect,
            has_only_text,
            has_only_buffers,
        };
        match object {
            Some((objects, object)) => self.read_object(objects, &object, &mut source, false, queue),
            None => self.read_block(block, &mut source, queue),
        }
    }

    fn empty(&mut self, queue: &mut Queue) {
        while let Some(entry) = queue.entries.pop_front() {
            self.queued -= 1;
            self.read(entry, queue);
        }
    }

    /// Explores all that the roots in `queue` lead to.
    pub fn drain(&mut self, mut queue: Queue) {
        queue.most = Some(queue.entries.len() + QUEUE_ROOM[0]);
        self.empty(&mut queue);
    }

    /// Adds the values of a module's globals. With `is_forced`, also those that another root has marked.
    pub fn add_globals(&mut self, root: usize, dict: &Object, is_forced: bool, queue: &mut Queue) {
        let entry = Entry {
            hop: Hop { slot: 0, address: dict.address, class: dict.class.address },
            parent: None,
            root: root as u32,
            is_indirect: false,
        };
        let mut source = Source { entry: Some(entry), ..Source::root(root, true, false) };
        self.objects.inspect(|objects| self.read_object(objects, dict, &mut source, is_forced, queue));
    }

    /// Adds the value of a Python variable.
    pub fn add_variable(&mut self, root: usize, slot: u64, value: u64, is_forced: bool, queue: &mut Queue) {
        self.follow(&mut Source::root(root, true, false), slot, value, is_forced, queue);
    }

    /// Explores from an object that no root leads to.
    pub fn explore_from(&mut self, root: usize, object: u64) {
        let mut queue = Queue::default();
        self.survivor = object;
        self.follow(&mut Source::root(root, true, true), 0, object, false, &mut queue);
        self.drain(queue);
    }

    /// Adds what the words of native memory point to.
    pub fn add_native(&mut self, root: usize, start: u64, end: u64, queue: &mut Queue) {
        queue.most = Some(queue.entries.len().max(4 * QUEUE_ROOM[0]));
        self.read_words(&mut Source::root(root, false, true), start, end, queue);
    }

    pub fn follow_deferred(&mut self) {
        let mut queue = Queue::default();
        for entry in std::mem::take(&mut self.deferred) {
            if let Some(block) = self.blocks.find(entry.hop.address).filter(|&block| !self.is_visited(block)) {
                self.mark(block);
                self.push(entry, &mut queue);
            }
        }
        self.drain(queue);
    }
}
