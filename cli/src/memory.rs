//! The resident memory of a process tree, as the kernel sees it.

use procfs::process::Process;

fn tree(root: Process) -> Vec<Process> {
    let mut found = vec![root];
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        let tasks = parent.tasks().into_iter().flatten().flatten();
        let children: Vec<_> = tasks.filter_map(|task| task.children().ok()).flatten().collect();
        found.extend(children.into_iter().filter_map(|pid| Process::new(pid as i32).ok()));
        next += 1;
    }
    found
}

fn resident(process: &Process) -> Option<u64> {
    Some(process.status().ok()?.vmrss? * 1024)
}

fn proportional(process: &Process) -> Option<u64> {
    process.smaps_rollup().ok()?.memory_map_rollup.iter().next()?.extension.map.get("Pss").copied()
}

/// In bytes, with pages that the processes share counted once. `None` once the root is ending.
pub fn sample(root: u32) -> Option<u64> {
    let processes = tree(Process::new(root as i32).ok()?);
    let own = resident(&processes[0])?;
    // Proportional sizes cost a walk of the page tables, which a lone process is spared.
    if processes.len() == 1 {
        return Some(own);
    }
    Some(processes.iter().filter_map(|process| proportional(process).or_else(|| resident(process))).sum())
}
