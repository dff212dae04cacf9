//! The rules, on series whose truth is known.

use super::trend::{Point, Shape, gain, growth, shape, sure_gain};
use super::{Kind, judge};
use crate::recording::{Frame, Gauge, Gauges, Header, Limit, Limiter, Mark, Program, Record, Recorder, Recording, Row};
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
    let mut recorder = Recorder::new(Header::new(Vec::new(), false, false), None);
    let program = recorder.program(Program { command: "job".into(), forked: false, rank: Some(3) });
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
    assert_eq!(kind(10, |time| if time < 9.2 { 50.0 * time } else { 1.0 }, |_| ()), Kind::Leak);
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
