//! The rules, on series whose truth is known.

use super::trend::{Point, Shape, gain, growth, shape, sure_gain};
use super::{Fate, Kind, judge};
use crate::recording::{
    End, Exit, Frame, Gauge, Gauges, Header, Hold, Holder, Limit, Limiter, Mark, Peak, Place, Program, Record,
    Recorder, Recording, Row, Search, Site, Sought, Step, Wait,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::f64::consts::TAU;

/// In MiB, as are the series.
const LEAST: f64 = 4.0;

fn sampled(seconds: f64, mut value: impl FnMut(f64) -> f64) -> Vec<Point> {
    (0..=150).map(|index| seconds * f64::from(index) / 150.0).map(|time| (time, value(time))).collect()
}

/// Between 0 and 1: a rising sawtooth, a falling one, a sine or a square wave.
fn wave(form: u8, cycles: f64) -> f64 {
    let phase = cycles.fract();
    [phase, 1.0 - phase, 0.5 + 0.5 * (TAU * phase).sin(), phase.round()][usize::from(form)]
}

/// As the heap reports it: each point is the lowest value since the one before.
fn floors(seconds: f64, value: impl Fn(f64) -> f64) -> Vec<Point> {
    sampled(seconds, |time| {
        (0..40).map(|back| value(time + f64::from(back) * seconds / 6000.0)).fold(f64::MAX, f64::min)
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_swing_that_returns_to_its_floor_is_flat(
        form in 0..4u8, cycles in 2.2..60.0, phase in 0.0..1.0f64, height in 1.0..2000.0, seconds in 4.0..600.0f64,
    ) {
        let points = floors(seconds, |time| 100.0 + height * wave(form, phase + cycles * time / seconds));
        prop_assert_eq!(growth(&points, LEAST), None);
        prop_assert_eq!(shape(&points, LEAST.max(height / 10.0)), Shape::Flat);
    }

    #[test]
    fn a_leak_is_found_under_a_swing(form in 0..4u8, period in 0.05..3.3, phase in 0.0..1.0) {
        let points = floors(15.0, |time| 2.0 * time + 200.0 * wave(form, phase + time / period));
        let rate = growth(&points, LEAST);
        prop_assert!(rate.is_some_and(|rate| (1.6..2.4).contains(&rate)), "{:?}", rate);
    }

    #[test]
    fn a_leak_is_found_under_noise_and_after_a_warm_up(
        seed: u64, noise in 0.0..8.0, warm_up in 0.01..6.0f64, size in 0.0..4000.0,
    ) {
        let mut random = fastrand::Rng::with_seed(seed);
        let points = sampled(15.0, |time| size * (time / warm_up).min(1.0) + 2.0 * time + noise * random.f64());
        let rate = growth(&points, LEAST);
        prop_assert!(rate.is_some_and(|rate| (1.5..3.0).contains(&rate)), "{:?}", rate);
    }

    #[test]
    fn a_step_in_each_epoch_is_a_leak(epochs in 4.5..50.0f64, phase in 0.0..1.0f64, step in 5.0..500.0f64) {
        let rate = growth(&sampled(20.0, |time| step * (phase + epochs * time / 20.0).floor()), LEAST);
        prop_assert!(rate.is_some_and(|rate| (rate * 20.0 / (step * epochs) - 1.0).abs() < 0.2), "{:?}", rate);
    }

    #[test]
    fn a_site_gains_nothing_from_troughs_that_were_missed(period in 1.0..3.0, phase in 0.0..1.0) {
        let seen = |value: &dyn Fn(f64) -> f64| sampled(15.0, |time| value((time / 0.35).floor() * 0.35));
        prop_assert!(sure_gain(&seen(&|time| 200.0 * wave(0, phase + time / period))) < 1.0);
        let leak = seen(&|time| 2.0 * time);
        prop_assert_eq!(sure_gain(&leak), gain(&leak));
    }

    #[test]
    fn one_step_is_no_leak(at in 0.22..0.8, step in 50.0..5000.0, seconds in 5.0..600.0) {
        let points = sampled(seconds, |time| if time < at * seconds { 100.0 } else { 100.0 + step });
        prop_assert_eq!((growth(&points, LEAST), shape(&points, LEAST)), (None, Shape::Levelled));
    }

    #[test]
    fn a_warm_up_levels_off(
        seed: u64, end in 0.3..0.7f64, size in 100.0..5000.0, is_curved: bool, seconds in 6.0..600.0,
    ) {
        let mut random = fastrand::Rng::with_seed(seed);
        let ramp = |share: f64| if is_curved { 1.0 - (-4.0 * share).exp() } else { share.min(1.0) };
        let points = sampled(seconds, |time| size * ramp(time / seconds / end) + 2.0 * random.f64());
        prop_assert_eq!((growth(&points, LEAST), shape(&points, LEAST)), (None, Shape::Levelled));
    }

    #[test]
    fn a_leak_that_starts_late_is_found(start in 0.0..0.94f64) {
        let rate = growth(&sampled(86400.0, |time| 500.0 + (time - start * 86400.0).max(0.0)), LEAST);
        prop_assert!(rate.is_some_and(|rate| (0.7..1.1).contains(&rate)), "{:?}", rate);
    }

    #[test]
    fn any_series_gets_an_answer(steps in prop::collection::vec((prop_oneof![Just(0.0), 0.0..9.0], 0.0..1e12), 0..40)) {
        let mut time = 0.0;
        let points: Vec<_> = steps.into_iter().map(|(step, value)| { time += step; (time, value) }).collect();
        prop_assert!(growth(&points, LEAST).is_none_or(|rate| rate.is_finite() && rate > 0.0));
        shape(&points, LEAST);
    }
}

/// Chance can draw any line, so this bounds how often it does.
#[test]
fn noise_seldom_seems_to_grow() {
    let mut random = fastrand::Rng::with_seed(4);
    let flukes = (0..2000).filter_map(|_| growth(&sampled(30.0, |_| 400.0 * random.f64()), LEAST)).count();
    assert!(flukes < 10, "{flukes}");
}

/// A busy process, sampled ten times a second. `terms` are in MiB, and `adjust` may change each frame.
fn run(seconds: u64, terms: impl Fn(f64) -> Vec<(Gauge, f64)>, adjust: impl Fn(&mut Frame)) -> Recording {
    let mut recorder = Recorder::new(Header::new(Vec::new(), false, false), Vec::new());
    let program = recorder.program(Program { command: "job".into(), forked: false, rank: Some(3) }, 0);
    for ms in (0..seconds * 1000).step_by(100) {
        let mut low = Gauges::default();
        terms(ms as f64 / 1000.0).into_iter().for_each(|(term, mib)| low.set(term, (mib * 1048576.0) as u64));
        let limits = vec![Limit { of: Limiter::Cgroup, bytes: 1 << 30, free_bytes: 600 << 20 }];
        let mut frame =
            Frame { ms, work_ms: ms, low, processes: vec![Row(7, program, low)], limits, ..Frame::default() };
        adjust(&mut frame);
        recorder.push(Record::Frame(frame));
    }
    recorder.recording
}

fn kind(seconds: u64, live: impl Fn(f64) -> f64, adjust: impl Fn(&mut Frame)) -> Kind {
    judge(&run(seconds, |time| vec![(Gauge::Live, live(time))], adjust)).first.kind
}

#[test]
fn causes_share_the_way_to_the_limit_and_files_take_no_part() {
    let terms =
        |time| vec![(Gauge::Live, 2.0 * time), (Gauge::SharedMemory, 4.0 * time), (Gauge::FileCache, 9.0 * time)];
    let verdict = judge(&run(20, terms, |_| ()));
    assert_eq!((verdict.first.kind, verdict.second.unwrap().kind), (Kind::SharedMemory, Kind::Leak));
    assert_eq!(verdict.seconds_to_limit.unwrap().round(), 100.0);
    assert!(verdict.first.summary.contains("rank 3, process 7 (job)") && verdict.notes[0].contains("mapped files"));
}

#[test]
fn imports_are_no_leak() {
    let importing = |until: u64| move |frame: &mut Frame| frame.code_kib = (frame.ms.min(until) / 1500) as u32;
    assert_eq!(kind(12, |time| 5.0 * time, importing(u64::MAX)), Kind::TooShort);
    assert_eq!(
        kind(40, |time| 3.0 * time.min(24.0) + 200.0 * ((time - 24.0).max(0.0) / 4.0).fract(), importing(24_000)),
        Kind::Steady
    );
    assert_eq!(
        kind(12, |time| 5.0 * time, |frame| frame.code_kib = if frame.ms > 11_000 { 9000 } else { 10 }),
        Kind::Leak
    );
}

#[test]
fn winding_down_does_not_hide_a_leak() {
    assert_eq!(kind(10, |time| 50.0 * time.min(6.5), |frame| frame.work_ms = frame.ms.min(6500)), Kind::Leak);
    assert_eq!(kind(10, |time| 50.0 * time.min(6.5), |_| ()), Kind::Converged);
    assert_eq!(kind(10, |time| if time < 7.0 { 50.0 * time } else { 1.0 }, |_| ()), Kind::Leak);
    assert_eq!(kind(10, |time| if time < 9.2 { 50.0 * time } else { 1.0 }, |_| ()), Kind::Leak);
}

#[test]
fn counts_that_fall_during_exit_have_grown_all_the_same() {
    let judged = |count: Gauge| {
        let adjust = |frame: &mut Frame| {
            frame.low.set(count, if frame.ms < 9900 { frame.ms / 5 } else { 2 });
            frame.processes[0].2 = frame.low;
        };
        judge(&run(10, |time| vec![(Gauge::OutsideHeap, 3.0 * time)], adjust))
    };
    assert_eq!(judged(Gauge::Threads).first.kind, Kind::Threads);
    assert!(judged(Gauge::Descriptors).notes.iter().any(|note| note.contains("open descriptors")));
}

#[test]
fn a_short_run_gets_no_guess() {
    assert_eq!([0, 2].map(|seconds| kind(seconds, |time| 500.0 * time, |_| ())), [Kind::TooShort; 2]);
}

#[test]
fn one_process_is_found_to_leak_among_others_that_come_and_go() {
    let others =
        |frame: &mut Frame| frame.low.add(Gauge::Live, fastrand::Rng::with_seed(frame.ms / 2000).u64(..1 << 32));
    assert_eq!(kind(20, |time| time, others), Kind::Leak);
}

#[test]
fn stranded_space_is_no_cause_when_the_heap_just_grows_or_shrinks() {
    let kinds = |live_rate: f64| {
        let verdict = judge(&run(
            10,
            |time| vec![(Gauge::Live, 200.0 + live_rate * time), (Gauge::Stranded, 5.0 * time)],
            |_| (),
        ));
        (verdict.first.kind, verdict.second.map(|second| second.kind))
    };
    assert_eq!(kinds(0.0), (Kind::Fragmentation, None));
    assert_eq!(kinds(2.0), (Kind::Fragmentation, Some(Kind::Leak)));
    assert_eq!(kinds(20.0), (Kind::Leak, None));
    assert_eq!(kinds(-5.0), (Kind::Steady, None));
}

/// The verdict without marks and with them, on epochs of 10 s that two ranks mark, and whose steps one of them marks.
fn in_epochs(seconds: u64, live: impl Fn(f64) -> f64) -> (Kind, super::Verdict) {
    let mut recording = run(seconds, |time| vec![(Gauge::Live, live(time))], |_| ());
    let unmarked = judge(&recording).first.kind;
    for ms in (0..seconds * 1000).step_by(500) {
        recording.marks.push(Mark { ms, pid: 7, label: "step".into() });
        let epoch = |pid| Mark { ms, pid, label: format!("epoch {}/20", ms / 10_000) };
        recording.marks.extend([7, 8].map(epoch).into_iter().filter(|_| ms % 10_000 == 0));
    }
    (unmarked, judge(&recording))
}

#[test]
fn marks_show_a_leak_under_epochs_of_uneven_height() {
    let swing = |time: f64| [900.0, 500.0, 300.0][time as usize / 10] * (time / 10.0).fract();
    let (unmarked, marked) = in_epochs(30, |time| 100.0 + 20.0 * (time / 10.0).floor() + swing(time));
    assert_ne!(unmarked, Kind::Leak);
    assert_eq!(marked.first.kind, Kind::Leak);
    assert_eq!(marked.notes[0], "The growth is 20.0 MiB from one mark \"epoch N/N\" to the next.");
}

#[test]
fn marks_neither_invent_a_leak_nor_hide_a_late_one() {
    for seconds in [28, 35, 47, 120] {
        let sawtooth = |time: f64| 100.0 * (time / 10.0).min(1.0) + 500.0 * (time / 10.0).fract();
        assert!(matches!(in_epochs(seconds, sawtooth).1.first.kind, Kind::Steady | Kind::Converged), "{seconds}");
    }
    assert_eq!(in_epochs(50, |time| 100.0 + 30.0 * (time - 35.0).max(0.0)).1.first.kind, Kind::Leak);
}

/// A job whose lines 1, 2 and so on of `job.py` hold these MiB.
fn with_lines(seconds: u64, lines: impl Fn(f64) -> Vec<f64>) -> Recording {
    let total = |time| 30.0 + lines(time).iter().sum::<f64>();
    let adjust = |frame: &mut Frame| {
        frame.sites = (0..).zip(lines(frame.seconds())).map(|(site, mib)| (site, (mib * 1024.0) as u32)).collect();
        (frame.mean, frame.peak_kib) = (frame.low, (total(frame.seconds()) * 1024.0) as u32);
    };
    let mut recording = run(seconds, |time| vec![(Gauge::Live, total(time)), (Gauge::Resident, total(time))], adjust);
    for line in 1..=lines(0.0).len() as u32 {
        let place = Place { file: Some("job.py".into()), line: Some(line), ..Place::default() };
        recording.sites.push(Site { python: vec![place], ..Site::default() });
    }
    let top = recording.frames.iter().max_by_key(|frame| frame.peak_kib).unwrap();
    recording.peak = Some(Peak { ms: top.ms, bytes: u64::from(top.peak_kib) * 1024, sites: top.sites.clone() });
    recording.end = Some(recording.ending());
    recording
}

fn killed(mut recording: Recording) -> Recording {
    let exit = Some(Exit { code: None, signal: Some(9), user_seconds: 0.0, system_seconds: 0.0 });
    recording.end = Some(End { exit, oom_kills: 1, ..recording.ending() });
    recording
}

fn kind_and_line(recording: &Recording) -> (Kind, Option<u32>) {
    let first = judge(recording).first;
    (first.kind, first.line.and_then(|place| place.line))
}

fn during(time: f64, from: f64, to: f64, mib: f64) -> f64 {
    if (from..to).contains(&time) { mib } else { 0.0 }
}

#[test]
fn a_line_that_explains_almost_nothing_is_not_blamed() {
    let without_second_line = |mut recording: Recording| {
        recording.frames.iter_mut().for_each(|frame| frame.sites.truncate(1));
        recording.peak.as_mut().unwrap().sites.truncate(1);
        kind_and_line(&recording)
    };
    let spike = with_lines(20, |time| vec![3.0, during(time, 9.0, 10.0, 900.0)]);
    assert_eq!(without_second_line(spike), (Kind::Spike, None));
    let leak = with_lines(20, |time| vec![0.2 * time, 50.0 * time]);
    assert_eq!(without_second_line(leak), (Kind::Leak, None));
}

#[test]
fn a_spike_names_what_came_and_not_what_was_always_there() {
    for (from, to) in [(0.5, 1.0), (9.0, 9.1), (8.0, 12.0), (19.0, 20.0)] {
        let recording = with_lines(20, |time| vec![900.0, during(time, from, to, 800.0)]);
        assert_eq!(kind_and_line(&recording), (Kind::Spike, Some(2)), "{from}");
    }
}

#[test]
fn a_spike_that_is_slow_to_fill_is_still_one() {
    let mut recording = with_lines(17, |time| vec![during(time, 4.0, 13.5, 1200.0)]);
    for frame in recording.frames.iter_mut().filter(|frame| (4.0..13.0).contains(&frame.seconds())) {
        frame.peak_kib = (1024.0 * (30.0 + 1200.0 * (frame.seconds() - 4.0) / 9.0)) as u32;
        frame.mean.set(Gauge::Resident, u64::from(frame.peak_kib) * 1024);
    }
    assert_eq!(kind_and_line(&recording), (Kind::Spike, Some(1)));
}

#[test]
fn even_swings_and_small_bumps_are_no_spike() {
    for (period, duty) in [(0.8, 0.6), (4.0, 0.1), (6.0, 0.2), (9.0, 0.5)] {
        let recording = with_lines(20, |time| vec![during(time % period, 0.0, duty * period, 900.0)]);
        assert_eq!(judge(&recording).first.kind, Kind::Steady, "{period}");
    }
    assert_eq!(
        kind_and_line(&with_lines(20, |time| vec![900.0, during(time, 9.0, 10.0, 200.0)])),
        (Kind::Steady, None)
    );
}

#[test]
fn a_job_that_was_killed_is_never_too_short() {
    let leak = with_lines(2, |time| vec![20.0, 120.0 * time]);
    assert_eq!(judge(&leak).first.kind, Kind::TooShort);
    assert_eq!(kind_and_line(&killed(leak)), (Kind::Leak, Some(2)));
    let at_once = killed(with_lines(1, |time| vec![20.0, during(time, 0.3, 1.0, 250.0)]));
    assert_eq!(kind_and_line(&at_once), (Kind::Spike, Some(2)));
    assert_eq!(judge(&at_once).out_of_memory.unwrap().how, Fate::OomKill);
    let last_straw = killed(with_lines(9, |time| vec![220.0, during(time, 8.7, 9.0, 50.0)]));
    assert_eq!(kind_and_line(&last_straw), (Kind::Spike, Some(2)));
}

#[test]
fn a_job_that_outlived_its_limit_is_judged_by_its_climb() {
    let spill = |frame: &mut Frame| frame.low.set(Gauge::Spilled, frame.low.get(Gauge::Live).saturating_sub(600 << 20));
    let rising_until = |end: f64| move |time: f64| 3000.0 * (time / end).min(1.0);
    assert_eq!(kind(30, rising_until(20.0), |_| ()), Kind::Converged);
    assert_eq!(kind(30, rising_until(20.0), spill), Kind::Leak);
    assert_eq!(kind(30, rising_until(6.0), spill), Kind::Converged);
    assert_eq!(kind(2, rising_until(2.0), spill), Kind::Leak);
    assert_eq!(kind(2, |time| 20.0 + during(time, 1.5, 2.0, 3000.0), spill), Kind::Spike);
}

#[test]
fn a_spike_that_the_disk_drew_out_is_still_a_spike() {
    let spill = |frame: &mut Frame| frame.low.set(Gauge::Spilled, frame.low.get(Gauge::Live).saturating_sub(600 << 20));
    let peak = |top: f64| {
        move |time: f64| 20.0 + during(time, 4.0, 56.0, 1100.0 + 1900.0 * ((time - 4.0) / (top - 4.0)).min(1.0))
    };
    assert_eq!([10.0, 30.0, 55.0].map(|top| kind(60, peak(top), spill)), [Kind::Spike; 3]);
    assert_eq!(kind(60, |time| during(time, 0.0, 56.0, 55.0 * time), spill), Kind::Leak);
    let freed_slowly_at_exit = |time: f64| 3000.0 * (time / 5.0).min(1.0).min((60.0 - time) / 6.0);
    assert_ne!(kind(60, freed_slowly_at_exit, spill), Kind::Spike);
    assert_eq!(kind(60, |time| 20.0 + during(time % 10.0, 3.0, 8.0, 3000.0), spill), Kind::Steady);
}

#[test]
fn a_fatal_spike_comes_before_a_leak_and_another_after_it() {
    let kinds = |recording| judge(&recording).kinds;
    let with_spike = |from: f64| with_lines(20, move |time| vec![3.0 * time, during(time, from, from + 0.5, 700.0)]);
    assert_eq!(kinds(killed(with_spike(19.5))), [Kind::Spike, Kind::Leak]);
    assert_eq!(kinds(with_spike(9.0)), [Kind::Leak, Kind::Spike]);
}

#[test]
fn a_growing_line_is_evidence_unless_another_shrinks_as_much() {
    let swing = |time: f64| [100.0, 190.0, 30.0, 160.0, 0.0, 60.0][time as usize / 3] + 700.0 * (time / 3.0).fract();
    let hidden = with_lines(18, |time| vec![swing(time), 7.0 * time]);
    assert_eq!(kind_and_line(&hidden), (Kind::Leak, Some(2)));
    assert_eq!(judge(&with_lines(18, |time| vec![900.0 - 40.0 * time, 40.0 * time])).first.kind, Kind::Steady);
}

#[test]
fn one_step_gains_no_more_than_its_size() {
    let verdict = judge(&with_lines(20, |time| vec![during(time, 9.0, 20.0, 1200.0)]));
    assert_eq!((verdict.first.kind, verdict.first.lines[0].bytes), (Kind::Converged, 1200 << 20));
}

/// Its first line is held by `holder`, whose path and entry have these classes.
fn held(mut recording: Recording, holder: Holder, path: &[&str], entry: &[&str]) -> Recording {
    let step = |class: &&str| Step { access: String::new(), class: (*class).into(), length: None, is_native: false };
    let (kib, sites) = (1000, vec![(0, 1000)]);
    let (path, entry) = (path.iter().map(step).collect(), entry.iter().map(step).collect());
    let holders = vec![Holder { path, entry, kib, sites: sites.clone(), ..holder }];
    recording.searches.push(Search { ms: 0, pid: 7, sought: Sought::Growth, kib, sites, holders });
    recording
}

#[test]
fn a_cache_with_a_bound_gets_its_remedy_and_no_forecast() {
    let cache = ["functools._lru_cache_wrapper", "dict"];
    let verdict =
        |entry| judge(&held(with_lines(10, |time| vec![20.0 * time]), Holder::new(Hold::Global), &cache, &[entry]));
    let (bounded, unbounded) = (verdict("functools._lru_list_elem"), verdict("bytes"));
    assert!(bounded.first.advice.unwrap().contains("Lower the maxsize") && bounded.seconds_to_limit.is_none());
    assert!(unbounded.first.advice.unwrap().contains("Give it a maxsize") && unbounded.seconds_to_limit.is_some());
}

#[test]
fn what_one_call_holds_is_a_spike_and_what_its_caller_holds_is_a_leak() {
    let kind = |function: &str, is_own| {
        let mut recording = with_lines(10, |time| vec![20.0 * time]);
        let inner = Place {
            function: Some("merge".into()),
            file: Some("/v/site-packages/frames.py".into()),
            line: Some(9),
            ..Place::default()
        };
        recording.sites[0].python.insert(0, inner);
        let holder =
            Holder { name: "parts".into(), function: Some(function.into()), is_own, ..Holder::new(Hold::Local) };
        judge(&killed(held(recording, holder, &["list"], &[]))).first.kind
    };
    assert_eq!([kind("merge", false), kind("serve", false), kind("main", true)], [Kind::Spike, Kind::Leak, Kind::Leak]);
}

#[test]
fn growth_under_one_unchanging_stack_is_a_spike_once_the_call_has_returned() {
    let kind = |from_ms, until_ms| {
        let mut recording = with_lines(10, |time| vec![20.0 * time]);
        recording.calls.push(crate::recording::LongCall { from_ms, until_ms, site: 0 });
        judge(&recording).first.kind
    };
    assert_eq!([kind(0, Some(9800)), kind(0, None), kind(6000, Some(9800))], [Kind::Spike, Kind::Leak, Kind::Leak]);

    let mut short = with_lines(2, |time| vec![400.0 * time]);
    short.calls.push(crate::recording::LongCall { from_ms: 200, until_ms: Some(1900), site: 0 });
    assert_eq!(kind_and_line(&short), (Kind::Spike, Some(1)));
}

#[test]
fn a_script_with_no_loop_is_no_leak() {
    let script =
        || with_lines(12, |time| (0..8).map(|line| 60.0 * (time / 1.5 - f64::from(line)).clamp(0.0, 1.0)).collect());
    assert_eq!([judge(&script()).first.kind, judge(&killed(script())).first.kind], [Kind::TooShort, Kind::Spike]);
}

#[test]
fn a_leak_that_was_freed_has_no_forecast() {
    let verdict = |freed_at: f64| judge(&with_lines(10, |time| vec![during(time, 0.0, freed_at, 50.0 * time)]));
    let forecasts =
        [7.0, 9.2, 9.8].map(verdict).map(|verdict| (verdict.first.kind, verdict.seconds_to_limit.is_some()));
    assert_eq!(forecasts, [(Kind::Leak, false), (Kind::Leak, false), (Kind::Leak, true)]);
}

#[test]
fn a_line_grows_at_its_share_of_the_leaks_rate() {
    let verdict = judge(&with_lines(20, |time| vec![30.0 * (time - 11.0).max(0.0), 10.0 * (time - 11.0).max(0.0)]));
    let rates = [
        verdict.first.bytes_per_second.unwrap(),
        verdict.first.lines[0].bytes_per_second,
        verdict.growing[1].bytes_per_second,
    ];
    assert_eq!(rates.map(|rate| (rate / 1048576.0).round()), [40.0, 30.0, 10.0]);
}

#[test]
fn large_copies_are_reported_beside_a_larger_leak() {
    let verdict = judge(&run(20, |time| vec![(Gauge::Live, 200.0 * time), (Gauge::CopyOnWrite, 300.0)], |_| ()));
    assert_eq!(verdict.kinds, [Kind::Leak, Kind::CopyOnWrite]);
}

#[test]
fn a_long_wait_for_a_pool_is_the_verdict_unless_the_job_ended_well() {
    let kind = |since_ms, code| {
        let mut recording = with_lines(20, |time| vec![100.0 * time.min(4.0)]);
        recording.wait = Some(Wait { since_ms, requests: 1, ..Wait::default() });
        recording.end.as_mut().unwrap().exit =
            Some(Exit { code, signal: None, user_seconds: 0.0, system_seconds: 0.0 });
        judge(&recording).first.kind
    };
    assert_eq!(
        [kind(4000, None), kind(4000, Some(0)), kind(17_000, None)],
        [Kind::Blocked, Kind::Converged, Kind::Converged]
    );
}

#[test]
fn only_memory_that_grows_is_searched_unasked() {
    let sought = |is_urgent, lines: fn(f64) -> Vec<f64>| {
        let questions = super::questions::open(&with_lines(6, lines), is_urgent);
        questions.into_iter().map(|question| (question.sought, question.sites)).collect::<Vec<_>>()
    };
    assert_eq!(sought(false, |time| vec![500.0, 10.0 * time]), [(Sought::Growth, vec![1])]);
    assert_eq!(sought(false, |time| vec![500.0, 300.0 * (3.0 * time).fract(), during(time, 3.0, 9.0, 200.0)]), []);
    assert_eq!(sought(true, |_| vec![20.0, 500.0]), [(Sought::Largest, vec![1, 0])]);
}

#[test]
fn workers_that_are_replaced_leak_if_they_grow_until_their_end() {
    let kind = |life_ms: u64, live: fn(f64) -> f64| {
        let life = life_ms as f64 / 1000.0;
        let replace = |frame: &mut Frame| frame.processes[0].0 = 100 + (frame.ms / life_ms) as i32;
        judge(&run(12, |time| [Gauge::Live, Gauge::Resident].map(|term| (term, live(time % life))).into(), replace))
            .first
            .kind
    };
    assert_eq!([1500, 4000].map(|life| kind(life, |age| 60.0 * age)), [Kind::Leak; 2]);
    assert_eq!(kind(4000, |age| 200.0 * age.min(1.0)), Kind::Steady);
}

#[test]
fn spare_pages_that_go_back_hide_no_leak_in_a_worker() {
    let replace = |frame: &mut Frame| frame.processes[0].0 = 100 + (frame.ms / 2000) as i32;
    let terms = |age: f64| vec![(Gauge::Live, 60.0 * age), (Gauge::Resident, (85.0 * age).min(120.0))];
    assert_eq!(judge(&run(12, |time| terms(time % 2.0), replace)).first.kind, Kind::Leak);
}

#[test]
fn a_stall_at_the_limit_hides_no_leak_and_a_last_rush_is_none() {
    let mut stalled = with_lines(20, |time| vec![30.0 * time.min(9.0)]);
    stalled.frames.iter_mut().skip(90).for_each(|frame| frame.limits[0].free_bytes = 1 << 20);
    assert_eq!(kind_and_line(&killed(stalled)), (Kind::Leak, Some(1)));
    let rush = with_lines(24, |time| vec![40.0 * (time - 17.0).max(0.0)]);
    assert_eq!([judge(&rush).first.kind, judge(&killed(rush)).first.kind], [Kind::Leak, Kind::Spike]);
}

#[test]
fn a_job_with_no_usual_size_has_no_spike() {
    // The first epoch is slow, and the last ones go by in a moment.
    let ramp = with_lines(3, |time| vec![if time < 2.3 { 190.0 * time } else { 400.0 * (3.0 * time).fract() }]);
    assert_ne!(judge(&ramp).first.kind, Kind::Spike);
    let mut brief = with_lines(3, |time| vec![during(time, 0.3, 0.6, 400.0)]);
    brief.frames.iter_mut().for_each(|frame| frame.work_ms = frame.ms.min(800));
    assert_ne!(judge(&brief).first.kind, Kind::Spike);
}
