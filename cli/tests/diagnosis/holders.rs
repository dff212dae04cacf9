//! What holds the memory. These tests ask for the answer, or wait for it, so none depends on the machine's speed.

use crate::support::{Background, Bench, Said, eventually, fixture};
use serde_json::Value;
use std::fs;
use std::path::Path;
use std::process::Stdio;

pub fn each_way_of_keeping_an_object_is_named(python: &Path) {
    let bench = Bench::new();
    let mut command = bench.millpond("run --record run.rec");
    let said = bench.finish(command.arg(python).arg(fixture("holders.py")).arg(env!("CARGO_BIN_EXE_millpond")));
    let answers: Value = serde_json::from_slice(&said.output.stdout).unwrap_or_else(|_| panic!("{}", said.text));
    let expected = [
        ("class", "Registry.by_name, a dict of 40 | each entry is a bytes"),
        ("slots", "model.parts['encoder'].items, a deque of 40 | each entry is a bytes"),
        ("key", "model.by_customer[…], a list of 40 | each entry is a bytes"),
        ("closure", "count.__closure__['seen'], a set of 40 | each entry is a bytes"),
        ("generator", "results in gather(), a list of 40 | each entry is a bytes"),
        ("cache", "compute, a dict of 40 | each entry is a bytes"),
        (
            "traceback",
            "ERROR.__traceback__, the first of a chain of traceback objects | each link → frame.f_locals['body'], a bytes",
        ),
        ("chain", "head, the first of a chain of Node objects | each link → Node.payload, a bytes"),
        ("queue", "INBOX.queue, a deque of 40 | each entry is a bytes"),
        ("twice", "LOG, a list of 40 | each entry is a bytes | also TWICE, a list of 40 | each entry is a bytes"),
        ("listeners", "model.listeners, a list of 40 | each entry → Listener.seen, a list of bytes"),
        ("thread", "batches in work(), a list of 40 | each entry → dict['pixels'], a bytes"),
        ("cursor", "cursor.log, a list of 40 | each entry is a bytes"),
        ("copied", "model.handlers, a dict of 40 | each entry is a bytes"),
        (
            "cycle",
            "only garbage in a reference cycle, which the collector has not freed | Node.before.before leads back to itself",
        ),
        ("lost", "nothing: no pointer to these blocks is left, so native code has lost them | the largest is a bytes"),
    ];
    let wrong: Vec<_> =
        expected.iter().filter(|(way, text)| answers[way] != *text).map(|(way, _)| (way, &answers[way])).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(!fs::read_to_string(bench.path("run.rec")).unwrap().contains("customer4"));
}

/// The first report of a running job that names a holder.
fn asked(bench: &Bench, job: &Background) -> Said {
    let has_holder = |said: &Said| said.json["verdict"]["held_by"][0].is_object();
    eventually(|| Some(bench.say(&format!("report --pid {} --json out.json", job.0.id()))).filter(has_holder))
}

pub fn native_holders_have_their_symbol_or_their_thread() {
    let bench = Bench::new();
    bench.build("c++", "holders.cpp", "-o holders -O1 -g -pthread");
    let ways = [
        ("object", "symbol", "held by       server::cache in holders, a Cache"),
        ("map", "symbol", "held by       server::sessions in holders"),
        ("chain", "symbol", "held by       head in holders, a chain of blocks"),
        ("thread", "stack", "(gatherer)"),
        ("lost", "nothing", "held by       nothing"),
    ];
    for (way, by, text) in ways {
        let job = Background(bench.millpond(&format!("run --no-record ./holders {way}")).spawn().unwrap());
        assert_eq!(asked(&bench, &job).has(text).json["verdict"]["held_by"][0]["by"], by);
    }
}

pub fn a_plain_run_searches_a_job_that_grows_and_no_other(python: &Path) {
    let bench = Bench::new();
    let start = |name: &str, step: &str| {
        let script = format!(
            "import time\nrows = [bytes(1 << 20) for _ in range(50)]\nwhile True:\n  {step}\n  time.sleep(0.02)"
        );
        let mut command = bench.millpond(&format!("run --record {name}"));
        Background(command.arg(python).args(["-c", &script]).stderr(Stdio::null()).spawn().unwrap())
    };
    let _jobs = [
        start("level", "rows[:] = [bytes(1 << 20) for _ in range(50)]"),
        start("growing", "rows.append({'row': bytes(1 << 20)})"),
    ];
    let has = |name: &str, part: &str| fs::read_to_string(bench.path(name)).is_ok_and(|text| text.contains(part));
    let said = eventually(|| {
        Some(bench.say("report growing --html page.html"))
            .filter(|said| said.text.contains("leak: ") && said.text.contains("keeps growing"))
    });
    said.has("held by       rows, a list of ")
        .has("each entry → dict['row'], a bytes")
        .has("Remove entries from rows ");
    assert!(
        has("page.html", "Held by <code>rows, a list of ") && has("level", "\"frame\"") && !has("level", "\"search\"")
    );
}

pub fn copied_pages_and_segments_have_holders(python: &Path) {
    let bench = Bench::new();
    let scripts = [
        (
            "rows = [str(n) * 9 for n in range(900_000)]\nif os.fork() == 0:\n  for row in rows: pass\n  while os.getppid() == parent: time.sleep(0.1)\n  os._exit(0)\ntime.sleep(60)",
            "copy_on_write",
            "rows, a list of 900000",
        ),
        (
            "batches = []\nwhile True:\n  batches.append(mmap.mmap(-1, 1 << 20))\n  batches[-1].write(bytes(1 << 20))\n  time.sleep(0.03)",
            "shared_memory",
            "batches, a list of ",
        ),
    ];
    for (script, kind, text) in scripts {
        let script = format!("import mmap, os, time\nparent = os.getpid()\n{script}");
        let job = Background(bench.millpond("run --no-record").arg(python).args(["-c", &script]).spawn().unwrap());
        let said = eventually(|| Some(asked(&bench, &job)).filter(|said| said.json["verdict"]["kind"] == kind));
        assert!(said.json["verdict"]["held_by"][0]["summary"].as_str().unwrap().starts_with(text), "{}", said.text);
    }
}

/// This test program is the job, with millpond as its global allocator.
pub fn a_pool_that_stays_full_is_the_verdict() {
    let bench = Bench::new();
    let job = Background(
        bench
            .millpond("run --no-record")
            .arg(std::env::current_exe().unwrap())
            .arg("--wait-for-a-pool")
            .spawn()
            .unwrap(),
    );
    let said = eventually(|| Some(asked(&bench, &job)).filter(|said| said.json["verdict"]["kind"] == "blocked"));
    said.has("A request has waited")
        .has("whose budget of 32.0 MiB is full")
        .has("keep_buffer")
        .has("held by       diagnosis::BATCHES in ");
}

pub fn an_installed_package_can_be_claimed_after_the_run(python: &Path) {
    let (bench, package) = (Bench::new(), "site-packages/clips");
    fs::create_dir_all(bench.path(package))
        .and_then(|()| fs::create_dir(bench.path(&format!("{package}-1.dist-info"))))
        .unwrap();
    fs::write(bench.path(&format!("{package}-1.dist-info/RECORD")), "clips/__init__.py,,\n").unwrap();
    let code = "import time\ndef main():\n  weights, kept = bytes(200 << 20), []\n  while True:\n    kept.append(bytes(1 << 20))\n    time.sleep(0.01)\n";
    fs::write(bench.path(&format!("{package}/__init__.py")), code).unwrap();
    fs::write(bench.path("start.py"), "import clips\nclips.main()\n").unwrap();
    let mut command = bench.millpond("run --record run.rec");
    let _job =
        Background(command.arg(python).arg("start.py").env("PYTHONPATH", bench.path("site-packages")).spawn().unwrap());
    let has_parts =
        || fs::read_to_string(bench.path("run.rec")).is_ok_and(|text| text.matches("\"parts\":[").count() > 2);
    let said =
        eventually(|| Some(bench.say("report run.rec")).filter(|said| has_parts() && said.text.contains("leak: ")));
    said.has("start.py:2: +").has("% inside main at clips/__init__.py:5");
    bench.say("report run.rec --own Clips").has("your line     main at clips/__init__.py:5: +").has("> kept.append(");
    bench.say("report run.rec --own clip").has("--own clip changes nothing");
}

pub fn watch_names_the_python_line_that_ran(python: &Path) {
    let bench = Bench::new();
    let job = Background(
        std::process::Command::new(python).arg(fixture("leak.py")).args(["mapped", "for_long"]).spawn().unwrap(),
    );
    bench
        .say(&format!("watch {} --duration 4 --json out.json", job.0.id()))
        .is("leak")
        .leads_with("leak.py", "the mapping");
}
