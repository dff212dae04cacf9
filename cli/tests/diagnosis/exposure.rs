//! What is shown to browsers, scrapers and other users, and what a program can do to the command.

use crate::support::{Bench, eventually, fetch, fixture, serve};
use serde_json::Value;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

const HOSTILE: &[u8] = b"<script>x</script>\"'\\\n\x1b[2J\xff";
const HOSTILE_TEXT: &str = "<script>x</script>\"'\\\n\x1b[2J\u{fffd}";

/// A run whose command line and leaking function are hostile. It leaves `page.html`.
fn hostile_run(bench: &Bench) -> crate::support::Said {
    let status = Command::new("objcopy")
        .args(["--strip-debug", "--redefine-sym"])
        .arg(OsStr::from_bytes(&[b"leak=", &HOSTILE[..HOSTILE.len() - 1]].concat()))
        .arg(bench.path("causes"))
        .status();
    assert!(status.unwrap().success());
    let mut command =
        bench.millpond("run --keep-arguments --json out.json --html page.html --record out.jsonl ./causes 4 fragment");
    // Sites are ranked by estimates, so this one has to be far ahead of the one that fragments.
    command.args(["leak"; 6]);
    bench.finish(command.arg(OsStr::from_bytes(HOSTILE)))
}

pub fn hostile_text_stays_text_in_json_and_on_the_terminal() {
    let bench = Bench::new();
    let said = hostile_run(&bench);
    assert!(!fs::read(bench.path("page.html")).unwrap().contains(&0x1b));
    assert_eq!(said.json["command"][9], HOSTILE_TEXT);
    assert_eq!(said.json["sites"][0]["frames"][0]["function"], HOSTILE_TEXT.trim_end_matches('\u{fffd}'));
    assert!(said.text.lines().all(|line| line.starts_with("millpond: ") && !line.contains('\x1b')), "{}", said.text);
}

pub fn no_secret_leaves_the_job() {
    let bench = Bench::new();
    let source = fs::read_to_string(fixture("causes.c"))
        .unwrap()
        .replace("/* the flood */", r#"(void)"postgres://ada:hunter2@db";"#);
    fs::write(bench.path("job.c"), source).unwrap();
    bench.build("cc", bench.path("job.c").to_str().unwrap(), "-o job -O1 -g -fno-builtin -pthread");
    fs::write(bench.path("start.sh"), r#"./job 4 flood "$1" & wait"#).unwrap();

    let said = bench.run("--record out.jsonl --html out.html sh start.sh --token=hunter2");
    said.is("leak").has("(job)").has("postgres://***@db");
    assert_eq!(said.json["command"], serde_json::json!(["sh", "start.sh"]));
    let (_job, address) = serve(&bench, &["sh", "start.sh", "--token=hunter2"]);
    let metrics = eventually(|| Some(fetch(&address, "/metrics")).filter(|page| page.contains(r#"command="job""#)));
    let files = ["out.json", "out.jsonl", "out.html"].map(|name| fs::read_to_string(bench.path(name)).unwrap());
    for text in files.iter().chain([&said.text, &metrics]) {
        assert!(!text.contains("hunter2"), "{text}");
    }
}

pub fn a_file_that_is_no_report_is_not_overwritten() {
    let bench = Bench::new();
    fs::write(bench.path("job.py"), "print('a week of work')").unwrap();
    for option in ["json", "html", "pprof", "record"] {
        bench.say(&format!("run --{option} job.py touch ran")).fails("would be overwritten");
        fs::write(bench.path(option), "").unwrap();
        for _ in ["an empty file", "an earlier report"] {
            assert!(bench.say(&format!("run --{option} {option} true")).output.status.success());
        }
    }
    bench.say("run --json record true").fails("is no JSON report");
    assert!(fs::read(bench.path("job.py")).unwrap() == b"print('a week of work')" && !bench.path("ran").exists());
}

/// What `probe.html` saw when it zoomed and searched.
fn check_zoom_and_search(used: &Value) {
    let number = |value: &Value| value.as_f64().unwrap();
    let end = number(&used["whole"]["times"][0][4]);
    for (step, stretch, shares) in
        [("dragged", 4.0, [0.5, 0.75]), ("closer", 8.0, [0.5625, 0.6875]), ("again", 1.0, [0.0, 1.0])]
    {
        let (times, stretches) = (&used[step]["times"], used[step]["stretch"].as_array().unwrap());
        assert!(
            stretches.len() == 2 && stretches.iter().all(|seen| (number(seen) / stretch - 1.0).abs() < 0.01),
            "{used}"
        );
        let is_right = |(place, share): (usize, f64)| (number(&times[0][place]) - share * end).abs() < 0.1;
        assert!(times[0] == times[1] && [0, 4].into_iter().zip(shares).all(is_right), "{used}");
    }
    assert!(used["pointed"].as_str().unwrap().contains(" MiB at "), "{used}");
    let flame = ["before", "after", "hidden"].map(|name| number(&used["flame"][name]));
    assert!(flame[0] < 500.0 && flame[1] > 900.0 && flame[2] > 0.0, "{used}");

    let counts = |search: &str| ["sites", "frames", "processes"].map(|name| used[search][name].as_u64().unwrap());
    let [sites, frames, processes] = counts("name");
    assert!((1..counts("cleared")[0]).contains(&sites) && frames >= 1 && processes == 1, "{used}");
    assert!(counts("nothing") == [0; 3] && used["nothing"]["share"].as_str().unwrap().contains(" 0% "), "{used}");
    assert_eq!(used["mark"]["marks"], serde_json::json!(["epoch 2 <img src=x>"]));
    assert_eq!(used["cleared"]["marks"].as_array().unwrap().len(), 3);
}

pub fn the_page_works_in_a_browser(browser: &Path) {
    let bench = Bench::new();
    hostile_run(&bench);
    let mark =
        |epoch: u32| format!(r#"{{"mark":{{"ms":{},"pid":1,"label":"epoch {epoch} <img src=x>"}}}}"#, 900 * epoch);
    let recording = fs::read_to_string(bench.path("out.jsonl")).unwrap();
    fs::write(bench.path("out.jsonl"), recording + &[1, 2, 3].map(|epoch| mark(epoch) + "\n").concat()).unwrap();
    assert!(bench.say("report out.jsonl --html page.html").output.status.success());
    // As if the escaping had failed.
    let slipped = r#"<script class=slipped>document.title = "ran"</script>
                     <img class=slipped src=x onerror="document.title = 'ran'"></body>"#;
    let page = fs::read_to_string(bench.path("page.html")).unwrap();
    fs::write(bench.path("tampered.html"), page.replace("</body>", slipped)).unwrap();
    fs::copy(fixture("probe.html"), bench.path("probe.html")).unwrap();
    for (scheme, is_dark) in [(0, true), (1, false)] {
        let mut command = Command::new(browser);
        command.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]);
        command.args([
            "--disable-background-networking",
            "--disable-component-update",
            "--allow-file-access-from-files",
        ]);
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command.arg(format!("--user-data-dir={}", bench.path(&format!("profile-{scheme}")).display()));
        command
            .arg(format!("--blink-settings=preferredColorScheme={scheme}"))
            .arg("--dump-dom")
            .arg(bench.path("probe.html"));
        let page = String::from_utf8(command.output().unwrap().stdout).unwrap();
        let found = page.split_once("<xmp>").unwrap().1.split_once("</xmp>").unwrap().0;
        let found: Value = serde_json::from_str(found).unwrap();
        assert_eq!(found["slipped"], serde_json::json!({"title": "millpond: leak", "count": 2}));
        check_zoom_and_search(&found["used"]);
        for (index, has_script) in [true, true, false].into_iter().enumerate() {
            let seen = &found["looks"][index];
            assert!(seen["scripts"] == 1 && seen["tools"] == has_script, "{seen}");
            assert!(seen["process"].as_str().unwrap().contains("<script>x</script>"), "{seen}");
            assert_eq!((&seen["active"], &seen["overflow"], &seen["dark"]), (&0.into(), &0.into(), &is_dark.into()));
            assert!(
                seen["contrast"].as_f64().unwrap() > 4.5 && seen["smallestFont"].as_f64().unwrap() > 12.0,
                "{seen}"
            );
            assert!(seen["heading"] == "leak" && seen["shapes"].as_u64().unwrap() >= 4, "{seen}");
            assert!(seen["first"] == seen["site"] && seen["peak"].as_str().unwrap().starts_with("peak, "), "{seen}");
            assert!(seen["flames"] == 2 && seen["frames"].as_u64().unwrap() >= 4, "{seen}");
            assert!(seen["command"].as_str().unwrap().ends_with(&HOSTILE_TEXT.replace('\x1b', "\\u{1b}")), "{seen}");
            assert!(
                seen["site"].as_str().unwrap().contains("<script>x</script>\"'") && seen["class"] == "256 B",
                "{seen}"
            );
        }
    }
}

/// Checks the format's grammar and its naming rules, and returns the sum of one metric.
fn sum(page: &str, wanted: &str) -> f64 {
    let (mut families, mut series, mut sum) = (Vec::new(), Vec::new(), 0.0);
    for line in page.lines().filter(|line| !line.starts_with("# HELP millpond_")) {
        if let Some((name, kind)) = line.strip_prefix("# TYPE ").and_then(|rest| rest.split_once(' ')) {
            assert!(!families.contains(&name) && (kind == "counter") == name.ends_with("_total"), "{line}");
            families.push(name);
            continue;
        }
        let (key, value) = line.rsplit_once(' ').unwrap();
        assert!(key.split('{').next() == families.last().copied() && !series.contains(&key), "{line}");
        series.push(key);
        sum += value.parse::<f64>().unwrap() * f64::from(families.last() == Some(&wanted));
    }
    sum
}

pub fn metrics_cover_the_tree_on_loopback() {
    let bench = Bench::new();
    let job = std::env::current_exe().unwrap();
    let script = OsStr::new(r#""$0" --be-the-job & exec ./causes 30 flat "$1""#);
    let (_job, address) = serve(
        &bench,
        &[
            "--keep-arguments".as_ref(),
            "sh".as_ref(),
            "-c".as_ref(),
            script,
            job.as_os_str(),
            OsStr::from_bytes(HOSTILE),
        ],
    );
    assert!(address.starts_with("127.0.0.1:") && fetch(&address, "/other").contains(" 404 "));
    let page = eventually(|| {
        let answer = fetch(&address, "/metrics");
        let (head, page) = answer.split_once("\r\n\r\n").unwrap();
        assert!(head.contains("text/plain; version=0.0.4"));
        let [heaps, pools] = ["heap", "pool"].map(|owner| sum(page, &format!("millpond_{owner}_live_bytes")));
        (heaps > 45e6 && pools > 5e6).then(|| page.to_owned())
    });
    assert!(
        !page.contains("_class_live")
            && fetch(&address, "/metrics?classes").contains("millpond_heap_class_live_bytes{")
    );
    assert!(sum(&page, "millpond_limit_bytes") > 50e6 && sum(&page, "millpond_verdict") >= 1.0);
    eventually(|| {
        fetch(&address, "/metrics").split_once("\r\n\r\n").map(|(_, page)| page.to_owned()).filter(|page| {
            sum(page, "millpond_growth_bytes_per_second") > 5e6 && sum(page, "millpond_seconds_to_limit").is_finite()
        })
    });
    assert!(sum(&page, "millpond_tree_live_bytes") > 50e6 && sum(&page, "millpond_pool_misses_total") > 0.0);
    assert!(page.contains(&format!(r#"flat <script>x</script>\"'\\\\n\\u{{1b}}[2J{}""#, '\u{fffd}')), "{page}");
}

pub fn stats_serialise_and_export() {
    let pool = millpond::Pool::builder().host().unwrap();
    let (_batch, heap) = (pool.take(1 << 20).unwrap(), millpond::stats());
    let page =
        millpond::Prometheus::new().pool("a\"\n", &pool.stats()).heap(&heap).pool("b", &pool.stats()).to_string();
    assert_eq!(sum(&page, "millpond_heap_live_bytes"), heap.current.live as f64);
    assert!(page.contains("\nmillpond_pool_live_bytes{pool=\"a\\\"\\n\"} 1048576\n"), "{page}");
    let json = serde_json::json!([heap, pool.stats()]);
    assert!(json[0]["peak"]["live"] == heap.peak.live && json[0]["classes"][0]["size"] == 16);
    assert!(json[1]["memory"]["current"]["live"] == 1 << 20 && json[1]["misses"] == 1);
}

pub fn a_program_that_scribbles_cannot_crash_the_command() {
    let said = Bench::new().run("--html page.html ./causes 4 leak scribble");
    assert!(said.has("scribbled").has("verdict").output.status.success(), "{}", said.text);
}

/// Run by root, which can be another user.
pub fn other_users_are_kept_out() {
    const NOBODY: u32 = 65534;
    let bench = Bench::new();
    let (_job, address) = serve(&bench, &["./causes", "30", "flat"]);
    let heaps = || {
        fetch(&address, "/metrics")
            .lines()
            .filter(|line| line.starts_with("millpond_heap_live"))
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    let id = eventually(|| Some(heaps().first()?.split('"').nth(1)?.to_owned()));

    let maps = fs::read_to_string(format!("/proc/{id}/maps")).unwrap();
    let range = maps.lines().find(|line| line.contains("millpond-board")).unwrap().split(' ').next().unwrap();
    let board = format!("/proc/{id}/map_files/{range}");
    for attempt in [r#"cat "$0""#, r#"echo >> "$0""#] {
        assert!(!Command::new("sh").args(["-c", attempt, &board]).uid(NOBODY).output().unwrap().status.success());
    }

    // A stranger who learns the socket's name is not taken for a part of the job.
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let library = bench.say(&format!("lib --install {}", folder.path().display())).text;
    let environment = String::from_utf8_lossy(&fs::read(format!("/proc/{id}/environ")).unwrap()).into_owned();
    let key = environment.split('\0').find_map(|entry| entry.strip_prefix("MILLPOND_WATCHER=")).unwrap();
    let mut stranger = Command::new("sh");
    stranger.args(["-c", "x=$(seq 900000); grep -q millpond-board /proc/$$/maps && sleep 1; echo $?"]).uid(NOBODY);
    let stranger = stranger.env("LD_PRELOAD", library.trim()).env("MILLPOND_WATCHER", key);
    let mut stranger = stranger.stdout(std::process::Stdio::piped()).spawn().unwrap();
    while stranger.try_wait().unwrap().is_none() {
        assert_eq!(heaps().len(), 1);
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    assert_eq!(stranger.wait_with_output().unwrap().stdout, b"0\n");
}
