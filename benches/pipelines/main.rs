//! Pipeline-shaped work on millpond and its peers, each run in a process of its own.
//!
//! `cargo bench -p millpond-benches --features peers --bench pipelines -- [--rounds N] [--library NAME=PATH] [WORKLOAD]...`

#[path = "../../examples/loader/measure.rs"]
mod measure;
#[path = "../../examples/loader/pipeline.rs"]
mod pipeline;
#[path = "../../examples/loader/switch.rs"]
mod switch;
mod workloads;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use measure::Figures;
use std::num::NonZeroUsize;

switch::switch_between! {
    millpond => millpond::Millpond,
    system => std::alloc::System,
    #[cfg(feature = "peers")]
    jemalloc => tikv_jemallocator::Jemalloc,
    #[cfg(feature = "peers")]
    mimalloc => mimalloc::MiMalloc,
    #[cfg(feature = "peers")]
    snmalloc => snmalloc_rs::SnMalloc,
}

#[derive(Parser)]
struct Options {
    /// How often each allocator runs each workload; the median is printed
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// Another allocator to run, by preloading it
    #[arg(long, value_name = "NAME=PATH")]
    library: Vec<String>,
    /// The workloads to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(workloads::ALL.map(|(name, _)| name)))]
    workloads: Vec<String>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn median(runs: &[Figures], figure: fn(&Figures) -> f64) -> f64 {
    let mut values: Vec<_> = runs.iter().map(figure).collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// A name, one of [`ALLOCATORS`], and the library to preload under it.
fn rivals(libraries: &[String]) -> Vec<(&str, &str, &str)> {
    let named = libraries.iter().map(|library| library.split_once('=').unwrap_or((library, library)));
    ALLOCATORS.iter().map(|&name| (name, name, "")).chain(named.map(|(name, path)| (name, "system", path))).collect()
}

fn compare(workload: &str, rivals: &[(&str, &str, &str)], rounds: usize) {
    let mut runs: Vec<Vec<Figures>> = rivals.iter().map(|_| Vec::new()).collect();
    let mut order: Vec<_> = (0..rivals.len()).collect();
    for _ in 0..rounds {
        // What a fresh page costs depends on what ran just before.
        fastrand::shuffle(&mut order);
        order
            .iter()
            .for_each(|&index| runs[index].push(measure::in_child(rivals[index].1, rivals[index].2, &[workload])));
    }
    assert!(runs.iter().flatten().all(|run| run.checksum == runs[0][0].checksum), "the results of {workload} differ");
    println!("\n{workload:12} seconds   x millpond   peak MiB   idle MiB");
    let own = median(&runs[0], |run| run.seconds);
    for ((allocator, ..), runs) in rivals.iter().zip(&runs) {
        let (seconds, peak, idle) =
            (median(runs, |run| run.seconds), median(runs, |run| run.peak), median(runs, |run| run.idle));
        println!("  {allocator:10} {seconds:7.2} {:12.2} {peak:10.0} {idle:10.0}", seconds / own);
    }
}

fn main() {
    let options = Options::parse();
    let is_chosen = |name: &str| options.workloads.is_empty() || options.workloads.iter().any(|chosen| chosen == name);
    for (name, work) in workloads::ALL.into_iter().filter(|(name, _)| is_chosen(name)) {
        if measure::is_child() {
            measure::report(work)
        } else {
            compare(name, &rivals(&options.library), options.rounds.get())
        }
    }
}
