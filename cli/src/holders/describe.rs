//! Turning a pile into names and types. Its path is read once more, and one that no longer holds gives no answer.

use super::blocks::Blocks;
use super::memory::Memory;
use super::native;
use super::piles::{self, Hit, Pile, Shapes};
use super::python::{Access, Kind, Link, Object, Objects, TAGS};
use super::roots::{IsOwn, Root};
use super::targets::Targets;
use super::walk::Hop;
use crate::recording::{Hold, Holder, Step};
use std::collections::{HashMap, VecDeque};

/// A dictionary with more entries is a collection, not a record.
const MOST_FIELDS: u64 = 16;
const MAX_STEPS: usize = 24;
/// A path through objects that have been replaced has to meet the old one within this many hops.
const LONGEST_DETOUR: usize = 3;
/// How many entries are looked at for a typical one.
const EXAMPLES: usize = 9;
/// How many objects are searched for the way round a cycle.
const CYCLE_SEARCH: usize = 5000;

pub struct Describer<'a> {
    pub memory: &'a Memory,
    pub blocks: &'a Blocks<'a>,
    pub objects: Option<&'a Objects<'a>>,
    pub targets: &'a Targets,
    pub is_own: IsOwn<'a>,
    /// The addresses of the modules' globals.
    pub namespaces: Vec<u64>,
}

impl Shapes for Describer<'_> {
    fn shape(&self, hop: Hop) -> u64 {
        let table = || Some(self.memory.word(hop.address)).filter(|&word| self.memory.is_in_module(word));
        if hop.class == 0 { table().unwrap_or(0) } else { hop.class }
    }

    fn is_dict(&self, address: u64) -> bool {
        self.object(address).is_some_and(|object| object.class.kind == Kind::Dict)
    }

    fn has_fields(&self, address: u64) -> bool {
        let Some((objects, object)) = self.objects.zip(self.object(address)) else { return false };
        match object.class.kind {
            Kind::Dict => {
                objects.length(&object) <= Some(MOST_FIELDS)
                    || self.namespaces.contains(&address)
                    || self.is_record(address)
            }
            Kind::List | Kind::Set | Kind::Deque | Kind::Array => false,
            _ => objects.length(&object).is_none_or(|len| len <= MOST_FIELDS),
        }
    }
}

/// The steps of a path so far.
#[derive(Default)]
struct Trail {
    steps: Vec<Step>,
    /// The last step's object, and whether that is another object's `__dict__`.
    last: Option<Object>,
    is_in_attributes: bool,
    /// A function whose closure the path has entered.
    function: Option<Object>,
    /// Where a name that the user knows begins anew: the index of its step, the name, and its function if it is a variable.
    restart: Option<(usize, String, Option<String>)>,
}

impl Describer<'_> {
    fn object(&self, address: u64) -> Option<Object> {
        self.objects?.at(address)
    }

    /// Whether its parts are of different kinds, as opposed to a collection's, which may be short.
    pub fn is_record(&self, address: u64) -> bool {
        let Some((objects, object)) = self.objects.zip(self.object(address)) else { return true };
        match object.class.kind {
            Kind::Dict => objects.table(address).is_some_and(|table| objects.has_names_for_keys(table)),
            kind => !matches!(kind, Kind::List | Kind::Set | Kind::Deque),
        }
    }

    fn step(&self, access: String, address: u64) -> Step {
        let Some((objects, object)) = self.objects.zip(self.object(address)) else {
            let class = self.blocks.find(address).and_then(|_| native::class_name(self.memory, address));
            return Step { access, class: class.unwrap_or_default(), length: None, is_native: true };
        };
        Step { access, class: object.class.name.clone(), length: objects.length(&object), is_native: false }
    }

    /// Where the parent has the hop's pointer now. A container may have moved its items.
    fn slot_now(&self, parent: Option<&Object>, hop: Hop) -> Option<u64> {
        let has_it = |value: u64| {
            value & !TAGS == hop.address || self.blocks.find(value).is_some_and(|block| block.start == hop.address)
        };
        let Some((objects, parent)) = self.objects.zip(parent) else {
            return has_it(self.memory.word(hop.slot)).then_some(hop.slot);
        };
        let mut found = None;
        objects.each_link(parent, &mut |link| match link {
            Link::Word { slot, value }
                if found != Some(hop.slot) && (found.is_none() || slot == hop.slot) && has_it(value) =>
            {
                found = Some(slot)
            }
            _ => {}
        });
        found
    }

    /// Adds a hop whose pointer is at `slot`.
    fn extend(&self, trail: &mut Trail, slot: u64, address: u64) {
        let child = self.object(address);
        let parent = std::mem::replace(&mut trail.last, child.clone());
        let Some((objects, parent)) = self.objects.zip(parent) else {
            return trail.steps.push(self.step(String::new(), address));
        };
        let as_attribute = || objects.attribute_name(objects.table(parent.address)?, slot).map(Access::Attribute);
        let access = std::mem::take(&mut trail.is_in_attributes).then(as_attribute).flatten();
        let function = trail.function.take();
        let text = match access.unwrap_or_else(|| objects.access(&parent, slot, child.as_ref())) {
            Access::Dict => {
                trail.is_in_attributes = true;
                let name = (parent.class.kind == Kind::Class).then(|| objects.class_name(parent.address)).flatten();
                // A class that a global names directly keeps that name.
                if let Some(name) = name.filter(|_| trail.steps.len() > 1) {
                    trail.restart = Some((trail.steps.len() - 1, name, None));
                }
                return;
            }
            // A variable that inner functions share lies in a cell.
            _ if parent.class.kind == Kind::Cell => trail.steps.pop().map(|step| step.access).unwrap_or_default(),
            Access::Attribute(name) => {
                trail.function = (name == "__closure__").then_some(parent);
                format!(".{name}")
            }
            Access::Local(name) => {
                let frame = objects.frame_in(&parent).and_then(|frame| objects.function(frame));
                let is_suspended = trail
                    .steps
                    .iter()
                    .rev()
                    .take(2)
                    .any(|step| step.class.contains("generator") || step.class == "coroutine");
                if let Some((function, _)) = frame.filter(|(_, file)| is_suspended && (self.is_own)(file)) {
                    trail.restart = Some((trail.steps.len(), name.clone(), Some(function)));
                }
                format!(".f_locals['{name}']")
            }
            Access::Index(index) => {
                let count = objects.length(&parent).unwrap_or(0);
                let name = function.and_then(|function| objects.closure_name(&function, index, count));
                // The tuple of cells is no step of its own, so that the variable is shown with its function.
                let closure = name.as_ref().and_then(|_| trail.steps.pop()).map(|step| step.access).unwrap_or_default();
                name.map_or(format!("[{index}]"), |name| format!("{closure}['{name}']"))
            }
            Access::Key(name) => name.map_or("[…]".to_owned(), |name| format!("['{name}']")),
            Access::Unknown => String::new(),
        };
        trail.steps.push(self.step(text, address));
    }

    /// The hops from `address`, which has taken the place of the object before `hops`, until they meet that path again. They go
    /// through objects of the same types, as from a loop's new cursor through its `__dict__` to the same connection.
    fn way_back(&self, address: u64, hops: &[Hop]) -> Option<Vec<Hop>> {
        let (objects, (&next, rest)) = (self.objects?, hops.split_first()?);
        let mut alike = Vec::new();
        objects.each_link(&objects.at(address)?, &mut |link| match link {
            Link::Word { slot, value } if alike.len() < MOST_FIELDS as usize => {
                let object = objects.at(value & !TAGS).filter(|object| object.class.address == next.class);
                alike.extend(object.map(|object| Hop { slot, address: object.address, ..next }));
            }
            _ => {}
        });
        let same = alike.iter().find(|hop| hop.address == next.address).map(|&hop| vec![hop]);
        same.or_else(|| alike.iter().find_map(|&hop| Some([vec![hop], self.way_back(hop.address, rest)?].concat())))
    }

    /// Adds hops while their pointers are still there. Returns false if one is gone. A variable that has been given a new
    /// object of the same type still holds if that leads back to the path. So does the head of a chain, which is new at each
    /// step: the hops after it are taken as they were.
    fn follow(&self, trail: &mut Trail, hops: &[Hop], is_chain: bool) -> bool {
        for (index, &hop) in hops.iter().enumerate() {
            if let Some(slot) = self.slot_now(trail.last.as_ref(), hop) {
                self.extend(trail, slot, hop.address);
                continue;
            }
            let now = self.memory.word(hop.slot) & !TAGS;
            let is_alike = self.blocks.find(now).is_some()
                && self.object(now).map_or(0, |object| object.class.address) == hop.class;
            let is_replaced = is_alike && (is_chain || index + 1 == hops.len() || hop.class == 0);
            if is_replaced {
                self.extend(trail, hop.slot, now);
                let natives = hops[index + 1..].iter().filter(|hop| hop.class == 0);
                trail
                    .steps
                    .extend(natives.map(|hop| self.step(String::new(), hop.address)).filter(|step| step.is_native));
            }
            let rest = &hops[index + 1..];
            if is_alike
                && !is_replaced
                && let Some(detour) = self.way_back(now, &rest[..rest.len().min(LONGEST_DETOUR)])
            {
                self.extend(trail, hop.slot, now);
                detour.iter().for_each(|hop| self.extend(trail, hop.slot, hop.address));
                return self.follow(trail, &rest[detour.len()..], is_chain);
            }
            return is_replaced;
        }
        true
    }

    /// The steps from the holder to a target, for the kind of entry that is most common.
    fn typical_entry<'h>(&self, holder: Option<Object>, pile: &'h Pile) -> Option<(Vec<Step>, Hit<'h>)> {
        let mut hits: Vec<_> = pile.hits.iter().filter(|hit| hit.hops.len() > pile.depth).collect();
        hits.sort_by_key(|hit| if pile.period.is_some() { hit.hops.len() as u64 } else { u64::MAX - hit.weight });
        let examples =
            hits.iter().step_by(if pile.period.is_some() { 1 } else { hits.len().div_ceil(EXAMPLES).max(1) });
        let entries = examples.take(EXAMPLES).map(|&&hit| {
            let mut trail = Trail { last: holder.clone(), ..Trail::default() };
            // The holder may be long, and which of its items this is does not matter.
            self.extend(&mut trail, hit.hops[pile.depth].slot, hit.hops[pile.depth].address);
            self.follow(&mut trail, &hit.hops[pile.depth + 1..], false);
            // What kind of entry it is, and where the memory is at the end.
            trail.steps.drain(
                1.min(trail.steps.len())..trail.steps.len().saturating_sub(MAX_STEPS).max(1).min(trail.steps.len()),
            );
            (trail.steps, hit)
        });
        let entries: Vec<_> = entries.collect();
        let classes = |steps: &[Step]| steps.iter().map(|step| step.class.clone()).collect::<Vec<_>>();
        let votes = |steps: &[Step]| entries.iter().filter(|other| classes(&other.0) == classes(steps)).count();
        entries.iter().rev().max_by_key(|entry| votes(&entry.0)).cloned()
    }

    /// The bytes of a view on the way to a target, and of the target, if all its views together show little of it.
    fn small_view(&self, hit: Hit) -> Option<[u64; 2]> {
        let (index, object) =
            hit.hops.iter().enumerate().rev().find_map(|(index, hop)| Some((index, self.object(hop.address)?)))?;
        let below: Vec<_> = hit.hops[index + 1..].iter().map(|hop| hop.address).collect();
        let (view, size) = (self.objects?.view(&object, &below)?, self.targets.all[hit.target].size);
        (view.bytes.saturating_mul(view.sharers.max(1)) <= size / 2).then_some([view.bytes, size])
    }

    /// The hops from an object back to itself.
    fn way_round(&self, start: u64) -> Option<Vec<Hop>> {
        let (objects, mut parents, mut queue) = (self.objects?, HashMap::new(), VecDeque::from([start]));
        while !parents.contains_key(&start) && parents.len() < CYCLE_SEARCH {
            let Some(object) =
                objects.at(queue.pop_front()?).filter(|object| !self.namespaces.contains(&object.address))
            else {
                continue;
            };
            objects.each_link(&object, &mut |link| match link {
                Link::Word { slot, value }
                    if slot != object.address + 8 && !parents.contains_key(&value) && objects.at(value).is_some() =>
                {
                    parents.insert(value, (object.address, slot));
                    queue.push_back(value);
                }
                _ => {}
            });
        }
        let (mut hops, mut at) = (Vec::new(), start);
        while hops.is_empty() || at != start {
            let &(parent, slot) = parents.get(&at)?;
            hops.insert(0, Hop { slot, address: at, class: 0 });
            at = parent;
        }
        Some(hops)
    }

    /// The path goes once round a cycle, if one is found.
    pub fn cycle(&self, hits: &[Hit]) -> Holder {
        let starts = hits.iter().take(EXAMPLES).flat_map(|hit| hit.hops.iter().take(4)).map(|hop| hop.address);
        let mut rounds =
            starts.filter(|&start| self.object(start).is_some_and(|object| object.class.kind != Kind::Dict));
        let path = rounds.find_map(|start| {
            let (hops, mut trail) = (self.way_round(start)?, Trail::default());
            self.extend(&mut trail, 0, start);
            self.follow(&mut trail, &hops, false).then_some(trail.steps)
        });
        Holder { path: path.filter(|path| path.len() <= MAX_STEPS).unwrap_or_default(), ..Holder::new(Hold::Cycle) }
    }

    /// Says what the largest of the lost blocks is.
    pub fn lost(&self, targets: &[usize]) -> Holder {
        let largest = targets.iter().map(|&index| self.targets.all[index]).max_by_key(|target| target.size);
        let step = largest.and_then(|target| {
            let object = self.objects.and_then(|objects| objects.in_block(self.blocks.find(target.address)?));
            Some(self.step(String::new(), object.map_or(target.address, |object| object.address)))
                .filter(|step| !step.class.is_empty())
        });
        Holder { entry: step.into_iter().collect(), ..Holder::new(Hold::Nothing) }
    }

    /// `start` has what is known of the root. Also returns the address of the holder, if it is an object.
    pub fn pile(&self, pile: &Pile, root: &Root, start: Holder) -> Option<(Holder, Option<u64>)> {
        let (mut hops, mut trail, mut holder) = (&pile.hits[0].hops[..pile.depth], Trail::default(), start);
        if let Root::Module { .. } = root {
            (trail.last, trail.is_in_attributes) = (Some(self.object(hops.first()?.address)?), true);
            hops = &hops[1..];
        }
        self.follow(&mut trail, hops, pile.period.is_some()).then_some(())?;
        if let Some(first) = trail.steps.first_mut().filter(|_| matches!(root, Root::Module { .. })) {
            holder.name = (holder.name + &std::mem::take(&mut first.access)).trim_start_matches("__main__.").to_owned();
        }
        if let Some((index, name, function)) = trail.restart.take().filter(|restart| restart.0 < trail.steps.len()) {
            trail.steps.drain(..index);
            trail.steps[0].access.clear();
            let by = if function.is_some() { Hold::Local } else { Hold::Global };
            holder = Holder { name, is_own: holder.is_own || function.is_some(), function, ..Holder::new(by) };
        }
        trail.steps.truncate(MAX_STEPS);
        let object = trail.last.clone();
        let entry = self.typical_entry(object.clone(), pile);
        let is_single = piles::children(&pile.hits, pile.depth).is_empty();
        holder.view = self
            .small_view(entry.as_ref().map_or(pile.hits[0], |entry| entry.1))
            .filter(|_| entry.is_some() || is_single);
        (holder.path, holder.entry, holder.is_chain) =
            (trail.steps, entry.map(|entry| entry.0).unwrap_or_default(), pile.period.is_some());
        Some((holder, object.map(|object| object.address)))
    }
}
