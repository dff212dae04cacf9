//! Counting once the pages that processes share.
//!
//! Only a walk of every page table tells, and that can take seconds. So walks are rationed, and what they find is kept
//! in a form that holds while workers come and go: a parent is charged for all its pages, and a forked child for those
//! that it does not share.

use crate::kernel::budget::Budget;
use crate::kernel::maps;
use crate::kernel::tree::{Member, Tree};
use std::collections::HashMap;
use std::time::Instant;

/// Where at least this share of a child's faults were copies, its next faults are counted as copies too.
const MOSTLY: f64 = 0.7;
/// Up to this many times the copies that walks have found.
const MAX_GUESS: u64 = 3;
/// The seconds between walks while forked children fault little.
const CALM_SECONDS: f64 = 5.0;

/// Of a forked child, as of the last walk or its birth.
#[derive(Clone, Copy, Default)]
struct Inheritance {
    shared: u64,
    copied: u64,
    faulted: u64,
}

/// The bytes that a process is charged for.
#[derive(Clone, Copy)]
pub struct Charge {
    pub anonymous: u64,
    /// The part of that which is copied from its parent.
    pub copied: u64,
    pub files: u64,
    pub shared: u64,
}

pub struct Sharing {
    started: Instant,
    budget: Budget,
    /// The seconds that a walk takes for each resident byte.
    price: Option<f64>,
    children: HashMap<i32, Inheritance>,
    copies_per_fault: f64,
    /// For files and for shared memory: how much of what the largest process does not cover is distinct.
    distinct: [f64; 2],
    has_walked: bool,
    pub is_refused: bool,
}

/// The largest process's mapped bytes, and the sum of the others'.
fn largest_and_rest(tree: &Tree, kind: usize) -> (f64, f64) {
    let sizes = || tree.members.values().map(|member| [member.files, member.shared][kind]);
    let largest = sizes().max().unwrap_or(0);
    (largest as f64, (sizes().sum::<u64>() - largest) as f64)
}

/// The anonymous bytes that others are given a share of, and its own share of files and of shared memory.
fn walk(id: i32) -> Option<[u64; 3]> {
    let rollup = maps::with_sizes(id, "smaps_rollup")?.pop()?;
    let field = |name| maps::field(&rollup, name);
    Some([field("Anonymous")?.saturating_sub(field("Pss_Anon")?), field("Pss_File")?, field("Pss_Shmem")?])
}

impl Sharing {
    pub fn new() -> Self {
        Self {
            started: Instant::now(),
            budget: Budget::new(0.003, 0.02),
            price: None,
            children: HashMap::new(),
            copies_per_fault: 0.0,
            distinct: [0.0; 2],
            has_walked: false,
            is_refused: false,
        }
    }

    /// The part of [`Self::update`] that costs nothing.
    pub fn follow_children(&mut self, tree: &Tree) {
        self.children.retain(|id, _| tree.members.get(id).is_some_and(|member| member.is_forked && !member.is_new));
        for (&id, member) in tree.members.iter().filter(|(_, member)| member.is_forked) {
            let shared = tree.members.get(&member.parent).map_or(0, |parent| parent.anonymous);
            let child = self.children.entry(id).or_insert(Inheritance { shared, ..Inheritance::default() });
            child.shared = child.shared.min(member.anonymous);
        }
    }

    pub fn update(&mut self, tree: &Tree) {
        self.follow_children(tree);
        // A new process may be a `vfork`, which seems to have a copy of all its parent's pages.
        let settled: Vec<_> = tree.members.iter().filter(|(_, member)| !member.is_new).collect();
        let rest = if self.has_walked { (self.started.elapsed().as_secs_f64() / 8.0).clamp(0.1, 2.0) } else { 0.0 };
        if settled.len() < 2 || !self.budget.is_due(rest) || !self.is_worth_a_walk(tree) {
            return;
        }
        let resident = settled.iter().map(|(_, member)| member.resident() as f64).sum::<f64>().max(1.0);
        let price = *self.price.get_or_insert_with(|| {
            let (&id, largest) = settled.iter().copied().max_by_key(|(_, member)| member.resident()).expect("two");
            self.budget.spend(|| walk(id)).1 / largest.resident().max(1) as f64
        });
        if price * resident <= 2.0 * self.budget.credit() || self.budget.is_overdue(price * resident) {
            let walk_all = || settled.iter().filter_map(|&(&id, member)| Some((id, member, walk(id)?))).collect();
            let (walks, cost): (Vec<_>, _) = self.budget.spend(walk_all);
            self.price = Some(cost / resident);
            self.is_refused = walks.is_empty();
            self.has_walked = true;
            // Once a process has ended, the others' shares no longer fit those that were read before.
            if walks.len() == settled.len() || self.budget.credit() < 0.0 {
                self.learn(tree, &walks);
            }
        }
    }

    /// A child that has made few faults has made few copies.
    fn is_worth_a_walk(&self, tree: &Tree) -> bool {
        let faulted: u64 =
            self.children.iter().map(|(id, child)| tree.members[id].faulted.saturating_sub(child.faulted)).sum();
        let shared: u64 = self.children.values().map(|child| child.shared).sum();
        faulted >= shared / 12 || (self.has_walked && self.budget.idle_seconds() > CALM_SECONDS)
    }

    /// Whether it has not yet had the time for its first walk.
    pub fn is_waiting(&self) -> bool {
        self.price.is_some() && !self.has_walked
    }

    fn learn(&mut self, tree: &Tree, walks: &[(i32, &Member, [u64; 3])]) {
        for kind in 0..2 {
            let (largest, rest) = largest_and_rest(tree, kind);
            let total: u64 = walks.iter().map(|(_, _, walk)| walk[1 + kind]).sum();
            self.distinct[kind] = ((total as f64 - largest) / rest.max(1.0)).clamp(0.0, 1.0);
        }
        let discount = |is_forked| -> u64 {
            walks.iter().filter(|(_, member, _)| member.is_forked == is_forked).map(|(_, _, walk)| walk[0]).sum()
        };
        // The parents' discounts go to the children too, which keeps the sum exact.
        let scale = 1.0 + discount(false) as f64 / discount(true).max(1) as f64;
        let (mut copies, mut faults) = (0, 0);
        for (id, member, [discount, ..]) in walks {
            let Some(child) = self.children.get_mut(id) else { continue };
            let shared = ((*discount as f64 * scale) as u64).min(member.anonymous);
            let faulted = member.faulted.saturating_sub(child.faulted);
            let copied = child.shared.saturating_sub(shared).min(faulted);
            *child = Inheritance { shared, copied: child.copied + copied, faulted: member.faulted };
            (copies, faults) = (copies + copied, faults + faulted);
        }
        if faults > 0 {
            self.copies_per_fault = Some(copies as f64 / faults as f64).filter(|&share| share >= MOSTLY).unwrap_or(0.0);
        }
    }

    pub fn charges<'a>(&'a self, tree: &'a Tree) -> impl Iterator<Item = (i32, &'a Member, Charge)> {
        let [files, shared] = [0, 1].map(|kind| {
            let (largest, rest) = largest_and_rest(tree, kind);
            (largest + self.distinct[kind] * rest) / (largest + rest).max(1.0)
        });
        tree.members.iter().map(move |(&id, member)| {
            let child = self.children.get(&id).copied().unwrap_or_default();
            let faulted = member.faulted.saturating_sub(child.faulted) as f64;
            let estimate = ((faulted * self.copies_per_fault) as u64).min(child.shared).min(MAX_GUESS * child.copied);
            let charge = Charge {
                anonymous: member.anonymous.saturating_sub(child.shared - estimate),
                copied: child.copied + estimate,
                files: (member.files as f64 * files) as u64,
                shared: (member.shared as f64 * shared) as u64,
            };
            (id, member, charge)
        })
    }
}
