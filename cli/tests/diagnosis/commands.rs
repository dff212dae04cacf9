//! Recordings, `report`, `watch` and `compare`.

use crate::support::{Background, Bench, eventually, fixture};
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

pub fn a_killed_program_has_a_verdict_that_its_recording_repeats() {
    let bench = Bench::new();
    let live = bench.run("--stacks --record run.rec --html live.html ./causes 4 leak die");
    assert_eq!(live.is("leak").has("SIGKILL").output.status.signal(), Some(libc::SIGKILL));
    fs::remove_file(bench.path("causes")).unwrap();
    let again = bench.say("report run.rec --json out.json --html again.html");
    again.blames("frames", "leak", "causes.c", "the leak");
    assert_eq!((&again.text, &again.json), (&live.text.replace("millpond: ", ""), &live.json));
    assert_eq!(fs::read(bench.path("live.html")).unwrap(), fs::read(bench.path("again.html")).unwrap());
}

pub fn a_recording_survives_the_command() {
    let bench = Bench::new();
    let command = Background(bench.millpond("run --stacks --record run.rec ./causes 60 leak").spawn().unwrap());
    eventually(|| (fs::read_to_string(bench.path("run.rec")).ok()?.matches("\"frame\"").count() > 40).then_some(()));
    drop(command);
    let said = bench.say("report run.rec --json out.json");
    said.is("leak").has("cut off").blames("frames", "leak", "causes.c", "the leak");

    // Another file at the same path must not lend its names.
    fs::write(bench.path("causes"), fs::read("/bin/sh").unwrap()).unwrap();
    bench.say("report run.rec").has("? at causes+0x");
}

pub fn the_first_format_still_opens() {
    let bench = Bench::new();
    let said = bench.finish(bench.millpond("report --json out.json").arg(fixture("version-1.jsonl")));
    said.is("leak").has("second cause  shared_memory").has("memfd:batch").has("leak at causes.c:31").has("SIGKILL");
    assert!(said.json["complete"] == true && said.json["command"][0] == "./causes");
}

pub fn the_second_format_still_opens() {
    let bench = Bench::new();
    let said = bench.finish(bench.millpond("report --json out.json").arg(fixture("version-2.jsonl")));
    said.is("leak").has("from one mark \"epoch N\" to the next");
    assert!(said.json["marks"].as_array().unwrap().len() == 5 && said.json["marks"][4]["label"] == "epoch 4");
}

pub fn other_files_get_an_error_that_says_why() {
    let (bench, good) = (Bench::new(), fs::read_to_string(fixture("version-1.jsonl")).unwrap());
    let files = [
        (String::new(), "it is empty"),
        ("time,rss\n1,2\n".into(), "not a millpond recording"),
        ("{\"verdict\": {}}\n".into(), "not a millpond recording"),
        (good[..30].into(), "cut off in its first line"),
        (good.replacen("\"version\":1", "\"version\":900", 1), "format version 900"),
        (good.replacen('\n', "\n?", 1), "line 2 is damaged"),
    ];
    for (contents, cause) in files {
        fs::write(bench.path("file"), contents).unwrap();
        bench.say("report file").fails(cause);
    }
    for (file, cause) in
        [("causes", "not a millpond"), ("/dev/zero", "not a millpond"), ("none", "No such"), (".", "directory")]
    {
        bench.say(&format!("report {file}")).fails(cause);
    }
}

pub fn a_mistake_loses_no_file_and_no_run() {
    let bench = Bench::new();
    fs::copy(fixture("version-1.jsonl"), bench.path("old")).unwrap();
    bench.say("report old --html ./old").fails("named twice");
    bench.say("run --record old --json old touch ran").fails("named twice");
    bench.say("run --record old --html no/page touch ran").fails("no/page");
    bench.say("run --record new --metrics 99999 touch ran").fails("99999");
    assert_eq!(bench.say("run --record old --json new no-such-program").output.status.code(), Some(127));
    assert!(!bench.path("ran").exists() && !bench.path("new").exists());
    assert_eq!(fs::read(bench.path("old")).unwrap(), fs::read(fixture("version-1.jsonl")).unwrap());

    assert!(bench.say("run --record /dev/full touch ran").has("the recording ends here").output.status.success());
    let quiet = bench.run("--quiet true");
    assert!(quiet.text.is_empty() && quiet.json["verdict"]["kind"] == "too_short");
}

pub fn watch_judges_a_job_on_another_allocator_and_leaves_it_running() {
    let bench = Bench::new();
    let mut job = Background(Command::new(bench.path("causes")).args(["60", "in_worker", "leak"]).spawn().unwrap());
    let said = bench.say(&format!("watch {} --duration 4 --json out.json", job.0.id()));
    let worker = said.is("leak").is_near("/verdict/bytes_per_second", 9.8).has("cannot see").json["verdict"]["process"]
        ["pid"]
        .as_i64();
    assert!(job.0.try_wait().unwrap().is_none());

    let mut command = bench.millpond(&format!("watch {} --record run.rec", job.0.id()));
    let watcher = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    eventually(|| fs::read_to_string(bench.path("run.rec")).ok()?.find("\"frame\""));
    // SAFETY: the calls take no pointers, and both processes are ours.
    unsafe { (libc::kill(watcher.id() as i32, libc::SIGINT), libc::kill(worker.unwrap() as i32, libc::SIGKILL)) };
    let output = watcher.wait_with_output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("verdict"));
    bench.say("watch 2000000000").fails("no process 2000000000");
}

pub fn compare_takes_turns() {
    let bench = Bench::new();
    let script = "grep -c libmillpond /proc/self/maps | tr 1-9 x >> turns; exec ./causes 1 flat";
    let library = bench.say("lib").text;
    let said = bench.finish(bench.millpond("compare --runs 2 sh -c").arg(script).env("LD_PRELOAD", library.trim()));
    assert_eq!(fs::read_to_string(bench.path("turns")).unwrap(), "0\nx\nx\n0\n");
    let peaks =
        said.has("time  ").has("final memory").text.lines().find(|line| line.starts_with("peak memory")).unwrap();
    let sizes: Vec<f64> = peaks.split(' ').filter_map(|word| word.parse().ok()).collect();
    assert!(sizes[..2].iter().all(|mib| (40.0..60.0).contains(mib)) && sizes.len() == 3, "{peaks}");
    bench.say("compare false").fails("failed on the system allocator");
}
