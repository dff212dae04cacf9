//! What a cgroup would have charged a job.
//!
//! Only a walk of the page tables counts shared pages once, and that can take seconds. Between walks, an estimate follows the
//! kernel's counters. The estimate steers the heaps, and says when to walk. Only a walk is grounds for a kill.

use super::segments::Segments;
use crate::kernel::budget::{Budget, thread_seconds};
use crate::kernel::maps;
use crate::kernel::segments::Key;
use crate::kernel::tree::{self, Member, Tree};
use std::collections::{HashMap, HashSet};

const KCMP_VM: libc::c_int = 1;
/// A process with no more shared memory resident is spared the reading of each mapping.
const LITTLE: u64 = 1 << 20;
/// The least seconds between surveys of the segments, and between walks that no estimate has called for.
const REST: f64 = 0.1;

/// One process at the last walk, or when it was first seen.
#[derive(Clone, Copy)]
struct Base {
    start_time: u64,
    anonymous: u64,
    shared: u64,
    faulted: u64,
    /// The part of the walk's sum that goes when it ends.
    private: u64,
}

impl Base {
    fn of(member: &Member, private: u64) -> Self {
        let Member { start_time, anonymous, shared, faulted, .. } = *member;
        Self { start_time, anonymous, shared, faulted, private }
    }
}

pub struct Charges {
    pub tree: Tree,
    segments: Segments,
    bases: HashMap<i32, Base>,
    /// At the last walk: the bytes in page tables, less those of processes that have ended, and the bytes of the segments.
    walked: u64,
    surveyed: u64,
    surveys: Budget,
    walks: Budget,
}

/// As the child of a `vfork` does, whose pages a walk would count a second time.
fn shares_address_space(id: i32, member: &Member) -> bool {
    // SAFETY: the call takes no pointers.
    let order =
        member.is_forked.then(|| unsafe { libc::syscall(libc::SYS_kcmp, id, member.parent, KCMP_VM, 0usize, 0usize) });
    // Where the call is refused, any child that has just been forked may be one.
    order == Some(0) || (order == Some(-1) && member.is_new)
}

impl Charges {
    /// `existing` are the segments that were there before the job.
    pub fn new(root: i32, existing: HashSet<Key>) -> Self {
        let (surveys, walks) = (Budget::new(0.005, 0.2), Budget::new(0.01, 0.1));
        Self {
            tree: Tree::new(root),
            segments: Segments::new(existing),
            bases: HashMap::new(),
            walked: 0,
            surveyed: 0,
            surveys,
            walks,
        }
    }

    /// Reads the counters. `strays` are as for [`Tree::refresh`].
    pub fn refresh(&mut self, strays: impl Iterator<Item = (i32, u64)>) {
        self.tree.refresh(strays);
        let members = &self.tree.members;
        let is_same =
            |id: &i32, base: &Base| members.get(id).is_some_and(|now| now.start_time == base.start_time && !now.is_new);
        for (_, ended) in self.bases.extract_if(|id, base| !is_same(id, base)) {
            self.walked = self.walked.saturating_sub(ended.private);
        }
        for (&id, member) in members {
            // A forked child begins with its parent's pages.
            let inherited =
                members.get(&member.parent).filter(|_| member.is_forked).map_or(0, |parent| parent.anonymous);
            let first =
                Base { anonymous: inherited.min(member.anonymous), shared: 0, faulted: 0, ..Base::of(member, 0) };
            self.bases.entry(id).or_insert(first);
        }
        if self.surveys.is_due(REST) {
            self.surveys.spend(|| self.segments.survey(&self.tree));
        }
    }

    /// The sum over the processes of what `of` gives for each, with its base.
    fn sum(&self, of: impl Fn(&Member, &Base) -> i64) -> i64 {
        self.tree.members.iter().map(|(id, member)| of(member, &self.bases[id])).sum()
    }

    /// As if no page were shared.
    fn most(&self) -> u64 {
        self.sum(|member, _| (member.anonymous + member.shared) as i64) as u64 + self.segments.bytes()
    }

    pub fn estimate(&self) -> u64 {
        let anonymous = self.sum(|member, base| member.anonymous as i64 - base.anonymous as i64);
        let mapped = self.sum(|member, base| member.shared as i64 - base.shared as i64);
        // A segment that is filled through a mapping shows in both.
        let shared = mapped.max(self.segments.bytes() as i64 - self.surveyed as i64);
        let largest = self.tree.members.values().map(|member| member.anonymous).max().unwrap_or(0);
        (self.walked + self.surveyed).saturating_add_signed(anonymous + shared).clamp(largest, self.most())
    }

    /// Whether the estimate could be far off in a way that matters to `limit`, and a walk can be afforded.
    pub fn wants_walk(&self, limit: u64) -> bool {
        // Copying a parent's page changes no counter but that of faults.
        let copies = self
            .sum(|member, base| if member.is_forked { member.faulted.saturating_sub(base.faulted) as i64 } else { 0 });
        let shares_pages =
            self.tree.members.len() > 1 || self.tree.members.values().any(|member| member.shared > LITTLE);
        let may_be_over = copies > 0 && self.estimate() + copies as u64 > limit && self.most() > limit;
        let is_affordable = self.walks.is_due(REST) || (may_be_over && self.walks.has_rested_for_costs(10.0));
        shares_pages && self.most() > limit / 2 && is_affordable
    }

    /// A process's share of the job's pages, and the part of that which no other has.
    fn walk_process(&self, id: i32, member: &Member) -> [u64; 2] {
        if shares_address_space(id, member) {
            return [0; 2];
        }
        let anonymous = || {
            let rollup = maps::with_sizes(id, "smaps_rollup")?.pop()?;
            let share = maps::field(&rollup, "Pss_Anon")? + maps::field(&rollup, "SwapPss").unwrap_or(0);
            Some([share, maps::field(&rollup, "Private_Dirty")?.min(share)])
        };
        // Processes that were not forked share no anonymous pages with each other.
        let unshared = [if member.is_forked { 0 } else { member.anonymous }; 2];
        let [share, private] = (self.tree.members.len() > 1).then(anonymous).flatten().unwrap_or(unshared);
        let mappings = (member.shared > LITTLE).then(|| maps::with_sizes(id, "smaps")).flatten().unwrap_or_default();
        let only_mapped = mappings.iter().filter(|map| self.segments.is_only_mapped(map));
        let mapped: u64 = only_mapped.filter_map(|map| maps::field(map, "Pss")).sum();
        [share + mapped, private + mapped]
    }

    /// Returns the bytes that the job is known to have been charged. `is_for_kill` adds the dearest check.
    pub fn walk(&mut self, is_for_kill: bool) -> u64 {
        let began = thread_seconds();
        self.segments.survey(&self.tree);
        if is_for_kill && self.most() > self.sum(|member, _| member.anonymous as i64) as u64 + LITTLE {
            self.segments.leave_out_outsiders(&self.tree);
        }
        let mut shares: Vec<_> =
            self.tree.members.iter().map(|(&id, member)| (id, member, self.walk_process(id, member))).collect();
        // The pages of one that has ended meanwhile may have been counted again, for those that shared them.
        shares.retain(|&(id, ..)| tree::anonymous_bytes(id).is_some_and(|bytes| bytes > 0));
        self.walked = shares.iter().map(|(_, _, [share, _])| share).sum();
        self.bases.extend(shares.into_iter().map(|(id, member, [_, private])| (id, Base::of(member, private))));
        self.surveyed = self.segments.bytes();
        self.walks.charge(thread_seconds() - began);
        self.walked + self.surveyed
    }
}
