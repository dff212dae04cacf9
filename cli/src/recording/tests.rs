use super::*;
use crate::report::Report;
use crate::verdict::{Kind, judge};

/// Every size is at its limit: the most processes and sites in each frame, and ever new commands and stacks.
#[test]
fn a_week_stays_small() {
    let (sender, lines) = std::sync::mpsc::channel();
    let mut recorder = Recorder::new(Header::new(Vec::new(), false, true), vec![sender]);
    let module = recorder.module(Module { path: "library".into(), bytes: 0, modified: 0 });
    while recorder.site_share() < 1.0 {
        recorder.site(Site { calls: vec![(module, 1 << 28); 40], ..Site::default() });
    }
    let mut ms = 0;
    while ms < 7 * 86_400_000 {
        let mut low = Gauges::default();
        Gauge::TERMS.iter().for_each(|&(term, ..)| low.set(term, 900 << 20));
        low.set(Gauge::Resident, 8 << 30);
        low.add(Gauge::Live, ms * 10);
        let program = recorder.program(Program { command: format!("job {ms:0196}"), ..Program::default() }, 0);
        let processes = (0..MAX_PROCESSES as i32).map(|index| Row(4_000_000 + index, program, low)).collect();
        let sites = (0..MAX_SITES as u32).map(|site| (1000 + site, 1 << 20)).collect();
        recorder.sample(Frame { ms, samples: 1, work_ms: ms, mean: low, low, processes, sites, ..Frame::default() });
        ms += 50.max(ms / 2000);
    }
    recorder.flush();
    let file = lines.try_iter().collect::<Vec<_>>().concat();
    assert!(file.len() < 50_000_000, "{}", file.len());
    let recording = read(&file[..]).unwrap();
    assert!(recording.frames == recorder.recording.frames && recording.frames.len() <= 512);
    assert_eq!(judge(&recording).first.kind, Kind::Leak);
    assert!(Report::new(&recording).html().len() < 1_000_000);
}

/// Cut anywhere, it gives what it holds. With any number changed, it gives an error or a report.
#[test]
fn damage_never_panics() {
    let whole = include_bytes!("../../tests/diagnosis/fixtures/version-3.jsonl");
    let header = whole.iter().position(|&byte| byte == b'\n').unwrap();
    let mut frames = 0;
    for len in (0..whole.len()).step_by(whole.len() / 100) {
        let Ok(recording) = read(&whole[..len]) else {
            assert!(len < header);
            continue;
        };
        assert!(recording.frames.len() >= frames);
        frames = recording.frames.len();
    }
    assert!(frames > 30);

    let mut random = fastrand::Rng::with_seed(1);
    let starts: Vec<_> =
        (1..whole.len()).filter(|&at| whole[at].is_ascii_digit() && b":[,".contains(&whole[at - 1])).collect();
    let reports = (0..300).filter_map(|_| {
        let start = random.choice(&starts).copied()?;
        let end = start + whole[start..].iter().position(|byte| !byte.is_ascii_digit())?;
        let number = random.choice(["0", "1", "99", "4294967295", "35000000000000", "18446744073709551615", "-1"])?;
        let recording = read(&[&whole[..start], number.as_bytes(), &whole[end..]].concat()[..]).ok()?;
        let report = Report::new(&recording);
        Some(report.html().len() + report.json().len() + report.lines().len())
    });
    assert!(reports.count() > 100);
}

#[test]
fn a_week_of_marked_steps_leaves_room_for_its_epochs() {
    let mut recorder = Recorder::new(Header::new(Vec::new(), false, false), Vec::new());
    for ms in (0..7 * 86_400_000).step_by(5000) {
        recorder.mark(Mark { ms, pid: 1, label: format!("step {ms}") });
        if ms % 86_400_000 == 0 {
            recorder.mark(Mark { ms, pid: 1, label: "epoch".into() });
        }
    }
    let marks = &recorder.recording.marks;
    assert!(marks.len() < 1500, "{}", marks.len());
    assert_eq!(marks.iter().filter(|mark| mark.label == "epoch").count(), 7);
}

#[test]
fn descriptions_have_limits_and_blank_lines_are_no_damage() {
    let read_with = |records: &[Record], end: &str| {
        let header = serde_json::to_string(&Header::new(Vec::new(), false, true)).unwrap();
        let lines = records.iter().map(|record| format!("\n{}", serde_json::to_string(record).unwrap()));
        read((header + &lines.collect::<String>() + end).as_bytes()).map(drop).map_err(|error| format!("{error:#}"))
    };
    let module = |len| Record::Module(Module { path: "p".repeat(len), bytes: 0, modified: 0 });
    let site = |count| Record::Site(Site { calls: vec![(0, 1); count], ..Site::default() });
    assert_eq!(read_with(&[module(4096), site(128)], "\n\n \r\n"), Ok(()));
    let too_deep = "line 3 is damaged: its number of calls is 40000, and the limit is 128";
    assert_eq!(read_with(&[module(9), site(40_000)], "\n"), Err(too_deep.into()));
    assert!(read_with(&[module(60_000)], "\n").unwrap_err().contains("the length of its path is 60000"));
}

#[test]
fn a_recording_past_a_limit_is_refused_before_it_takes_much_memory() {
    let refusal = |first: &str, repeated: &str, count: usize| {
        let header = serde_json::to_string(&Header::new(Vec::new(), false, true)).unwrap();
        let text = format!("{header}\n{first}\n{}", format!("{repeated}\n").repeat(count));
        format!("{:#}", read(text.as_bytes()).map(drop).unwrap_err())
    };
    let list = |item: &str, count: usize| vec![item; count].join(",");
    let site = r#"{"site":{"calls":[]}}"#;
    let names = |count| format!(r#"{{"names":{{"site":0,"frames":[{}]}}}}"#, list("{}", count));
    let parts = format!(r#"{{"parts":{{"site":0,"kib":1,"parts":[{}]}}}}"#, list("[0,1]", MAX_SITES));
    for (message, cause) in [
        (refusal(site, &names(2_000_000), 1), "a line may have"),
        (refusal(site, &names(100_000), 1), "its number of objects"),
        (refusal(site, &names(60_000), 30), "its descriptions may take"),
        (refusal(&format!("{site}\n{}", names(60_000)), &parts, 1), "its largest stacks"),
        (refusal("", r#"{"note":""}"#, 100), "the number of notes"),
        (refusal("", "", 2_000_000), "lines"),
    ] {
        assert!(message.contains(cause), "{message}");
    }
    let header = format!(r#"{{"format":"{FORMAT}","version":1,"command":[{}]}}"#, list(r#""""#, 2_000_000));
    assert!(format!("{:#}", read(header.as_bytes()).map(drop).unwrap_err()).contains("its number of arguments"));
}

#[test]
fn a_recording_that_is_written_again_gives_the_same_report() {
    let recording = read(&include_bytes!("../../tests/diagnosis/fixtures/version-3.jsonl")[..]).unwrap();
    let mut again = Vec::new();
    write(recording.clone(), &mut again).unwrap();
    assert_eq!(Report::new(&read(&again[..]).unwrap()).json(), Report::new(&recording).json());
}
