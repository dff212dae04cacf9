//! The pools beside what a loader would use instead.
//!
//! `cargo bench -p millpond-benches --features pools --bench pools -- [--rounds N] [PART]...`

mod append;
mod batches;
mod gpu;
mod small;

use clap::{Parser, ValueEnum};
use std::num::NonZeroUsize;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Host,
    Shared,
    Small,
    Worker,
    Crowded,
    Append,
    Gpu,
    PinnedFootprint,
}

#[derive(Parser)]
struct Options {
    /// How often each rival runs; the median is printed
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

/// A name, and a run that gives a time and a remark.
type Rival<'a> = (&'a str, &'a dyn Fn() -> (f64, String));

/// Runs the rivals in turns, and prints each one's median run beside the first one's.
fn compare(title: &str, unit: &str, rounds: usize, rivals: &[Rival]) {
    let (mut runs, mut order) = (vec![Vec::new(); rivals.len()], Vec::from_iter(0..rivals.len()));
    for _ in 0..rounds {
        fastrand::shuffle(&mut order);
        order.iter().for_each(|&index| runs[index].push(rivals[index].1()));
    }
    runs.iter_mut().for_each(|runs| runs.sort_by(|one, other| one.0.total_cmp(&other.0)));
    println!("\n{title}");
    for ((name, _), own) in rivals.iter().zip(&runs) {
        let (time, remark) = &own[rounds / 2];
        println!("  {name:24} {time:9.2} {unit} {:7.2} x  {remark}", time / runs[0][rounds / 2].0);
    }
}

/// The peers clear nothing either, and whoever writes a buffer here writes all of it.
fn without_zeroing() -> millpond::Builder {
    millpond::Pool::builder().zeroing(false)
}

/// Nanoseconds for each of `count` calls.
fn time_each(count: usize, call: impl FnMut(usize)) -> (f64, String) {
    let started = std::time::Instant::now();
    (0..count).for_each(call);
    (started.elapsed().as_nanos() as f64 / count as f64, String::new())
}

fn main() {
    let Options { rounds, parts, .. } = Options::parse();
    for part in Part::value_variants().iter().filter(|part| parts.is_empty() || parts.contains(part)) {
        let run = match part {
            Part::Host => batches::host,
            Part::Shared => batches::shared,
            Part::Small => small::take_and_drop,
            Part::Worker => small::in_a_worker,
            Part::Crowded => small::crowded,
            Part::Append => append::all,
            Part::Gpu => gpu::all,
            Part::PinnedFootprint => gpu::pinned_footprint,
        };
        run(rounds.get());
    }
}
