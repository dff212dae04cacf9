//! The user's line in Python programs.

use crate::support::{Bench, Said, fixture};
use std::path::Path;

fn run(python: &Path, arguments: &[&str], variables: &[(&str, &str)]) -> Said {
    let bench = Bench::new();
    let mut command = bench.millpond("run --json out.json");
    bench.finish(command.arg(python).arg(fixture("leak.py")).args(arguments).envs(variables.iter().copied()))
}

pub fn a_line_is_found_above_a_deep_library(python: &Path) {
    let said = run(python, &["büffers"], &[]);
    said.is("leak").leads_with("leak.py", "the buffers").blames("python", "büffers", "leak.py", "the buffers");
    said.has("inside deep at library.py:3").blames("python", "work", "leak.py", "its caller");
}

pub fn small_objects_are_on_the_heap(python: &Path) {
    run(python, &["objects"], &[("RANK", "5")])
        .is("leak")
        .leads_with("leak.py", "the objects")
        .has("in rank 5, process");
}

pub fn the_users_choice_of_allocator_stands(python: &Path) {
    let said = run(python, &["objects"], &[("PYTHONMALLOC", "pymalloc")]);
    said.is("outside_heap").has("Likely owner: Python objects").leads_with("leak.py", "the objects");

    let bench = Bench::new();
    let pool = |options: &str, choice: Option<&str>| {
        let mut command = bench.millpond(&format!("run {options} printenv ARROW_DEFAULT_MEMORY_POOL PYTHONMALLOC"));
        command
            .env_remove("ARROW_DEFAULT_MEMORY_POOL")
            .envs(choice.map(|choice| ("ARROW_DEFAULT_MEMORY_POOL", choice)));
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    assert_eq!([pool("--", None), pool("--", Some("jemalloc")), pool("-q", None)], ["system\n", "jemalloc\n", ""]);
}

pub fn a_librarys_thread_is_charged_to_the_line_that_waits(python: &Path) {
    run(python, &["elsewhere"], &[]).is("leak").leads_with("leak.py", "the wait").has("waited for another thread");
}

pub fn memory_outside_the_heap_gets_the_line_that_ran(python: &Path) {
    run(python, &["mapped"], &[]).is("outside_heap").leads_with("leak.py", "the mapping");
}

pub fn a_worker_that_is_replaced_still_leaks(python: &Path) {
    let said = run(python, &["büffers", "in_workers"], &[]);
    said.is("leak").leads_with("leak.py", "the buffers").has("in worker");
}

pub fn allocated_blocks_are_counted(python: &Path) {
    let script = "import sys
def blocks(): return sys.getallocatedblocks()
blocks()
first = blocks()
kept = [object() for _ in range(50_000)]
second = blocks()
del kept
print(first > 1000, round(second - first, -2), abs(blocks() - first) < 10)";
    let bench = Bench::new();
    for options in [&["-S"][..], &[], &["-X", "dev"]] {
        bench.finish(bench.millpond("run").arg(python).args(options).args(["-c", script])).has("True 50000 True");
    }
}
