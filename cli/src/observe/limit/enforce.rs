//! Killing a job that has passed its stated limit, as a cgroup would.

use crate::observe::maps;
use crate::observe::tree::Tree;
use rustix::process::{Pid, Signal, kill_process};
use std::time::{Duration, Instant};

/// How long heaps and pools have to give back the idle pages that alone put a job over its limit.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Enforcer {
    over_since: Option<Instant>,
    pub has_killed: bool,
}

/// What a walk of the page tables shows that samples have counted twice. It is slow, but a kill must not rest on an estimate.
fn overcount(tree: &Tree, estimate: u64) -> u64 {
    let own = |&id: &i32| {
        let rollup = maps::with_sizes(id, "smaps_rollup")?.pop()?;
        Some(maps::field(&rollup, "Pss_Anon")? + maps::field(&rollup, "Pss_Shmem")?)
    };
    let walked = tree.members.iter().map(|(id, member)| own(id).map(|bytes| bytes + member.swapped));
    let walked: Vec<_> = walked.flatten().collect();
    if walked.is_empty() { 0 } else { estimate.saturating_sub(walked.iter().sum()) }
}

impl Enforcer {
    /// Whether a job that holds `held` bytes has to go. `mapped` of them lie in its page tables, and `idle` are free.
    pub fn is_over(&mut self, tree: &Tree, limit: u64, [held, mapped, idle]: [u64; 3]) -> bool {
        let held = if held > limit && tree.members.len() > 1 { held - overcount(tree, mapped).min(held) } else { held };
        self.over_since = (held > limit).then(|| self.over_since.unwrap_or_else(Instant::now));
        self.over_since.is_some_and(|since| held.saturating_sub(idle) > limit || since.elapsed() > GRACE)
    }

    /// The root goes last, since this command ends with it. Children that were forked meanwhile are found by another look.
    pub fn kill(&mut self, tree: &mut Tree) {
        self.has_killed = true;
        let send = |id: i32, signal| Pid::from_raw(id).map(|id| kill_process(id, signal));
        for _ in 0..2 {
            tree.members.keys().for_each(|&id| _ = send(id, Signal::STOP));
            tree.refresh(std::iter::empty());
        }
        let others = tree.members.keys().copied().filter(|&id| id != tree.root);
        others.chain([tree.root]).for_each(|id| _ = send(id, Signal::KILL));
    }
}
