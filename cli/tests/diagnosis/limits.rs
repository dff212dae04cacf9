//! `--memory-limit` and `--spill`.

use crate::support::{Bench, Said};
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

const MIB: u64 = 1 << 20;
const SPILLING: &str = "spilling to unnamed files in";

/// Runs a job that has to succeed, and to leave nothing in its spill folder.
fn spill(bench: &Bench, words: &str) -> Said {
    fs::create_dir(bench.path("scratch")).unwrap();
    let said = bench.run(&format!("--spill scratch {words}"));
    assert!(said.output.status.success(), "{}", said.text);
    fs::remove_dir(bench.path("scratch")).unwrap();
    said
}

fn mib(said: &Said, field: &str) -> u64 {
    said.json[field].as_u64().unwrap() / MIB
}

pub fn a_job_that_passes_its_stated_limit_is_killed_with_a_verdict() {
    let said = Bench::new().run("--memory-limit 150MiB ./causes 30 in_worker flood");
    said.is("leak").has("killed  ").has("150.0 MiB").leads_with("causes.c", "the flood");
    assert_eq!(said.output.status.signal(), Some(libc::SIGKILL));
    let worker = said.json["verdict"]["process"]["pid"].as_i64().unwrap() as i32;
    let state = || procfs::process::Process::new(worker).and_then(|process| process.stat()).map(|stat| stat.state);
    crate::support::eventually(|| matches!(state(), Err(_) | Ok('Z')).then_some(()));
}

pub fn shared_pages_count_once_against_the_limit() {
    let said = Bench::new().run("--memory-limit 260MiB ./causes 2 share");
    assert!(said.output.status.success(), "{}", said.text);
}

pub fn a_leak_that_spills_finishes_and_is_still_named() {
    let bench = Bench::new();
    let said = spill(&bench, "--memory-limit 100MiB --html page.html ./causes 6 flood");
    said.is("leak").leads_with("causes.c", "the flood").has("spilled       ").has("disk");
    assert_eq!(said.text.matches(SPILLING).count(), 1, "{}", said.text);
    assert!(mib(&said, "peak_bytes") <= 110 && mib(&said, "peak_spilled_bytes") >= 200, "{}", said.text);
    assert!(said.json["verdict"]["out_of_memory"].is_null(), "{}", said.text);
    assert!(fs::read_to_string(bench.path("page.html")).unwrap().contains("Spilled to disk"));
}

pub fn a_spike_that_spills_finishes_and_is_still_named() {
    let said = spill(&Bench::new(), "--memory-limit 100MiB ./causes 4 flat spike");
    said.is("spike").has(SPILLING).leads_with("causes.c", "the spike");
}

pub fn workers_share_one_limit() {
    let bench = Bench::new();
    fs::write(bench.path("ranks"), "./causes 4 flat & ./causes 4 flood & ./causes 4 flood & wait").unwrap();
    let said = spill(&bench, "--memory-limit 200MiB sh ranks");
    assert_eq!(said.text.matches(SPILLING).count(), 1, "{}", said.text);
    assert!(mib(&said, "peak_bytes") <= 220 && mib(&said, "peak_spilled_bytes") >= 240, "{}", said.text);
}

pub fn far_from_the_limit_nothing_spills() {
    let said = spill(&Bench::new(), "--memory-limit 1GiB ./causes 2 swing");
    assert!(said.json["peak_spilled_bytes"] == 0 && !said.text.contains("spill"), "{}", said.text);
}

pub fn memory_that_cannot_spill_is_named() {
    let said = spill(&Bench::new(), "--memory-limit 40MiB ./causes 5 map_anonymous");
    said.is("outside_heap").has("never passed through malloc").has("which cannot spill");
}

pub fn a_wrong_folder_or_size_is_refused_before_the_job_starts() {
    let bench = Bench::new();
    for (folder, cause) in [("none", "does not exist"), ("causes", "not a folder"), ("/dev/shm", "tmpfs")] {
        bench.say(&format!("run --spill {folder} touch ran")).fails(cause);
    }
    for size in ["8 gigs", "0", "1e99"] {
        let said = bench.finish(bench.millpond("run --memory-limit").args([size, "touch", "ran"]));
        assert!(!said.has("GiB").output.status.success());
    }
    assert!(!bench.path("ran").exists());
}

pub fn a_variable_steers_the_heap_and_kills_nothing() {
    let bench = Bench::new();
    let mut command = bench.millpond("run ./causes 1 flat");
    assert!(bench.finish(command.env("MILLPOND_MEMORY_LIMIT", "10MiB")).output.status.success());
}

/// The job of the next test.
pub fn spill_from_code() {
    assert_eq!(millpond::spill_to("/no/such/folder").unwrap_err().kind(), std::io::ErrorKind::NotFound);
    millpond::spill_to(".").unwrap();
    millpond::set_memory_limit(64 << 20);
    let blocks: Vec<_> = (0..200).map(|number| vec![number; MIB as usize]).collect();
    assert!((0..200).zip(&blocks).all(|(number, block)| block.iter().all(|&byte| byte == number)));
    let (stats, anonymous) = (millpond::stats(), procfs::process::Process::myself().unwrap().status().unwrap().rssanon);
    assert!(stats.current.spilled >= 140 << 20 && anonymous.unwrap() < 64 << 10, "{stats}");
    assert!(millpond::Prometheus::new().heap(&stats).to_string().contains("spilled"));
}

pub fn a_rust_program_sets_both_from_code() {
    let bench = Bench::new();
    let said = bench.finish(Command::new(std::env::current_exe().unwrap()).arg("--spill").current_dir(bench.path(".")));
    assert!(said.has(SPILLING).output.status.success(), "{}", said.text);
}
