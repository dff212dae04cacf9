//! Recordings, `report`, `watch` and `compare`.

use crate::support::{Background, Bench, eventually, fixture};
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

pub fn a_killed_program_has_a_verdict_that_its_recording_repeats() {
    let bench = Bench::new();
    let live = bench.run("--record run.rec --html live.html ./causes 4 leak die");
    assert_eq!(live.is("leak").has("SIGKILL").output.status.signal(), Some(libc::SIGKILL));
    fs::remove_file(bench.path("causes")).unwrap();
    let again = bench.say("report run.rec --json out.json --html again.html");
    again.blames("frames", "leak", "causes.c", "the leak");
    assert_eq!((&again.text, &again.json), (&live.text.replace("millpond: ", ""), &live.json));
    assert_eq!(fs::read(bench.path("live.html")).unwrap(), fs::read(bench.path("again.html")).unwrap());
}

pub fn a_recording_survives_the_command() {
    let bench = Bench::new();
    let command = Background(bench.millpond("run --record run.rec ./causes 60 leak").spawn().unwrap());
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

pub fn the_third_format_still_opens() {
    let bench = Bench::new();
    let said = bench.finish(bench.millpond("report --json out.json").arg(fixture("version-3.jsonl")));
    said.is("leak").has("your line     <module> at /job/train.py:").has("> kept.append(");
    assert!(
        said.text.starts_with("killed        The kernel killed the job for memory, at the cgroup's limit (300.0 MiB)")
    );
}

pub fn the_fourth_format_still_opens() {
    let bench = Bench::new();
    let said = bench.finish(bench.millpond("report --json out.json").arg(fixture("version-4.jsonl")));
    said.is("leak").has("leak at /job/causes.c:31").has("spilled       ").has("disk");
    assert!(said.json["peak_spilled_bytes"].as_u64().unwrap() > 10 << 20);
}

pub fn the_fifth_format_still_opens() {
    let bench = Bench::new();
    let said = bench.finish(bench.millpond("report --json out.json").arg(fixture("version-5.jsonl")));
    said.is("leak")
        .has("held by       metric.predictions in never_reset(), a list of ")
        .has("each entry is a bytearray");
    assert_eq!(said.json["verdict"]["held_by"][0]["by"], "local");
}

pub fn the_latest_run_is_kept_in_a_bounded_private_store() {
    let bench = Bench::new();
    let (cache, temporary) = (bench.path("cache"), bench.path("temporary"));
    let say = |words: &str| bench.finish(bench.millpond(words).env("XDG_CACHE_HOME", &cache).env("TMPDIR", &temporary));
    say("report").fails("no run has been recorded");
    (0..23).for_each(|run| _ = say(&format!("run --keep-arguments true {run}")));
    say("run --no-record true unrecorded");
    say("run --quiet true bare");
    assert_eq!(say("report --json out.json").json["command"][1], "22");
    let runs = cache.join("millpond/runs");
    let modes: Vec<_> =
        fs::read_dir(&runs).unwrap().map(|run| run.unwrap().metadata().unwrap().permissions().mode() & 0o777).collect();
    assert_eq!((modes, fs::metadata(&runs).unwrap().permissions().mode() & 0o777), (vec![0o600; 20], 0o700));

    fs::remove_dir_all(&runs).and_then(|()| fs::write(&runs, "")).and_then(|()| fs::write(&temporary, "")).unwrap();
    assert!(say("run true").has("verdict").output.status.success());
}

pub fn a_running_job_gives_its_verdict_so_far() {
    let bench = Bench::new();
    let mut run = Background(bench.millpond("run --no-record ./causes 60 leak").spawn().unwrap());
    let ask = |id: &dyn std::fmt::Display| bench.say(&format!("report --pid {id} --json out.json"));
    let said = eventually(|| Some(ask(&run.0.id())).filter(|said| said.json["verdict"]["kind"] == "leak"));
    said.leads_with("causes.c", "the leak").has("still running");
    assert_eq!(ask(&said.json["verdict"]["process"]["pid"]).json["command"][0], "./causes");
    assert!(run.0.try_wait().unwrap().is_none());
    ask(&2_000_000_000).fails("no process");
}

pub fn the_gate_turns_a_verdict_into_a_status() {
    let bench = Bench::new();
    let status = |words: &str| bench.say(words).output.status.code();
    let failed = bench.say("run --quiet --record run.rec --fail-on spike,leak ./causes 4 leak");
    assert_eq!(
        (failed.output.status.code(), &*failed.text),
        (Some(3), "millpond: failed: --fail-on has leak, which was found\n")
    );
    let gates = ["--fail-on threads --max-peak 1GiB", "--max-peak 10MiB", "--fail-on leaks", "--max-peak much"];
    assert_eq!(gates.map(|gate| status(&format!("report run.rec {gate}"))), [0, 3, 2, 2].map(Some));
    assert_eq!(status("run --fail-on too_short false"), Some(1));
}

pub fn a_blocked_output_does_not_outlast_a_signal() {
    let bench = Bench::new();
    for (option, job) in [("--record", "exec sleep 60"), ("--json", "true")] {
        // The command line is in both outputs, and is more than a pipe holds.
        let mut command = bench.millpond(&format!("run --quiet --keep-arguments {option} /dev/stdout sh -c"));
        let mut run = Background(command.args([job, &"x".repeat(100_000)]).stdout(Stdio::piped()).spawn().unwrap());
        run.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        rustix::process::kill_process(rustix::process::Pid::from_child(&run.0), rustix::process::Signal::TERM).unwrap();
        assert_eq!(eventually(|| run.0.try_wait().unwrap()).signal(), Some(libc::SIGTERM));
    }
}

pub fn pprof_gets_the_peak_and_the_growth() {
    let (bench, mut profile) = (Bench::new(), Vec::new());
    bench.finish(bench.millpond("report --pprof heap.pb.gz").arg(fixture("version-3.jsonl")));
    flate2::read::GzDecoder::new(fs::File::open(bench.path("heap.pb.gz")).unwrap()).read_to_end(&mut profile).unwrap();
    // The table of strings is field 6, and has to start with the empty one.
    let has = |part: &[u8]| profile.windows(part.len()).any(|window| window == part);
    assert!(has(b"\x32\x00\x32\x05bytes\x32\x04peak\x32\x06growth") && has(b"\x32\x0d/job/train.py"));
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

pub fn two_runs_are_compared_and_one_can_be_a_baseline() {
    let bench = Bench::new();
    let say = |words: &str| bench.finish(bench.millpond(words).env("XDG_CACHE_HOME", bench.path("cache")));
    say("diff").fails("no run has been recorded");
    say("run --record before.rec ./causes 1 flat");
    let after = say("run --baseline before.rec ./causes 1 flat flat");
    assert_eq!(after.has("failed: the peak has risen").output.status.code(), Some(3));

    let list = say("report --list").text;
    assert!(
        list.lines().count() == 3 && list.lines().nth(2).unwrap().starts_with("  2 ") && list.contains("./causes"),
        "{list}"
    );
    let changes = say("diff before.rec 1");
    changes.has("at the peak   filled at ").has("40.0 MiB → 80.0 MiB (+40.0 MiB)").has("> static void *filled(");
    assert!(changes.text == say("diff").text && !say("diff 1 1").text.contains("filled at"), "{}", changes.text);
    let status = |words: &str| say(words).output.status.code();
    let gates = [
        "2 --baseline 1",
        "1 --baseline 1",
        "1 --baseline 2",
        "1 --baseline 2 --margin 900%",
        "1 --baseline 2 --margin x",
    ];
    assert_eq!(gates.map(|gate| status(&format!("report {gate}"))), [0, 0, 3, 0, 2].map(Some));
    say("report 3").fails("there is no run 3");
    say("run --baseline missing.rec touch ran").fails("missing.rec");
    assert!(!bench.path("ran").exists());
}
