//! Signalling a job's processes, and never another that has taken one of their ids.

use crate::kernel::tree::{self, Tree};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

fn send(id: i32, start_time: u64, signal: Signal) -> Option<()> {
    let id = Pid::from_raw(id)?;
    // The descriptor stands for whichever process had the id when it was opened, and that one is checked next.
    let process = pidfd_open(id, PidfdFlags::empty());
    tree::start_time(id.as_raw_nonzero().get()).filter(|&time| time == start_time)?;
    // Before Linux 5.3 and in some sandboxes there are no such descriptors.
    process.map_or_else(|_| kill_process(id, signal), |process| pidfd_send_signal(process, signal)).ok()
}

/// The root goes last, since this command ends with it.
fn send_all(tree: &Tree, signal: Signal) {
    let (root, others): (Vec<_>, Vec<_>) = tree.members.iter().partition(|&(&id, _)| id == tree.root);
    others.into_iter().chain(root).for_each(|(&id, member)| _ = send(id, member.start_time, signal));
}

/// Children that were forked meanwhile are found by another look.
pub fn stop(tree: &mut Tree) {
    for _ in 0..3 {
        send_all(tree, Signal::STOP);
        tree.search_again();
    }
}

pub fn kill(tree: &Tree) {
    send_all(tree, Signal::KILL);
}
