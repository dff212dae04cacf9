//! How the cost of `malloc` changes with the size of the work, with pauses and during reclaim.
//!
//! It runs on the process's own `malloc`, so that any allocator can be preloaded:
//! `cargo bench -p millpond-benches --bench strain -- --library NAME=PATH [PART]...`

use clap::Parser;
use clap::builder::PossibleValuesParser;
use std::hint::black_box;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

const MIB: usize = 1 << 20;
const PARTS: [&str; 3] = ["scale", "pauses", "stalls"];

/// The most that a thread has seen at the end of its work.
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

#[derive(Parser)]
struct Options {
    /// An allocator to run beside glibc
    #[arg(long, value_name = "NAME=PATH")]
    library: Vec<String>,
    /// The parts to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(PARTS))]
    parts: Vec<String>,
    /// Runs one case in this process
    #[arg(long, hide = true)]
    case: Option<usize>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

/// From 256 bytes to 8 MiB, with each doubling as likely as the next.
fn any_len(random: &mut fastrand::Rng) -> usize {
    2f64.powf(8.0 + 15.0 * random.f64()) as usize
}

fn filled(len: usize) -> Vec<u8> {
    black_box(vec![1; len])
}

/// Blocks of `live` bytes in all, replaced at random until `turnover` bytes have been written.
fn churn(live: usize, turnover: usize, seed: u64) {
    let (mut random, mut blocks, mut held, mut written) = (fastrand::Rng::with_seed(seed), Vec::new(), 0, 0);
    while written < turnover {
        let len = any_len(&mut random);
        while held + len > live && !blocks.is_empty() {
            held -= Vec::len(&blocks.swap_remove(random.usize(..blocks.len())));
        }
        blocks.push(filled(len));
        (held, written) = (held + len, written + len);
    }
    MAPPINGS.fetch_max(std::fs::read_to_string("/proc/self/maps").map_or(0, |maps| maps.lines().count()), Relaxed);
}

/// Each epoch starts its threads, which write the live bytes six times over.
fn scale(live_mib: usize, threads: usize, epochs: usize) -> String {
    let (started, share) = (Instant::now(), live_mib * MIB / threads);
    for epoch in 0..epochs {
        std::thread::scope(|scope| {
            for thread in 0..threads {
                scope.spawn(move || churn(share, 6 * share, (epoch * threads + thread) as u64));
            }
        });
    }
    let per_gib = started.elapsed().as_secs_f64() * 1000.0 / (6.0 * (live_mib * epochs) as f64 / 1024.0);
    let peak = procfs::process::Process::myself().and_then(|own| own.status()).ok().and_then(|status| status.vmhwm);
    let (peak, mappings) = (peak.unwrap_or(0) as f64 / 1024.0 / live_mib as f64, MAPPINGS.load(Relaxed));
    format!("{per_gib:.0} ms for each GiB written, peak {peak:.2} x live, {mappings} mappings")
}

/// Steps that each fill and drop 400 MiB.
fn pauses(pause_ms: u64) -> String {
    let step = |seed| {
        std::thread::sleep(Duration::from_millis(pause_ms));
        let started = Instant::now();
        churn(400 * MIB, 400 * MIB, seed);
        started.elapsed()
    };
    let mut times: Vec<_> = (0..16).map(step).skip(3).collect();
    times.sort();
    format!("{:.1?} for the median step", times[times.len() / 2])
}

/// Times each call of a light load while 3 GiB that were just freed go back.
fn stalls() -> String {
    churn(3072 * MIB, 3072 * MIB, 0);
    let (mut random, mut blocks) = (fastrand::Rng::with_seed(1), vec![Vec::<u8>::new(); 64]);
    let (end, mut times) = (Instant::now() + Duration::from_secs(3), Vec::with_capacity(1 << 20));
    while Instant::now() < end && times.len() < times.capacity() {
        let (len, slot, started) = (any_len(&mut random), random.usize(..blocks.len()), Instant::now());
        blocks[slot] = black_box(Vec::with_capacity(len));
        times.push(started.elapsed());
        blocks[slot].resize(len, 1);
    }
    times.sort();
    let [nearly_all, all] = [times.len() * 999 / 1000, times.len() - 1].map(|index| times[index]);
    format!("a malloc and a free: 99.9% within {nearly_all:.1?}, all {} within {all:.1?}", times.len())
}

type Case = (&'static str, fn() -> String);

const CASES: [Case; 7] = [
    ("scale: 400 MiB, 4 threads, 2 epochs", || scale(400, 4, 2)),
    ("scale: ten times the heap", || scale(4000, 4, 2)),
    ("scale: ten times the threads", || scale(400, 40, 2)),
    ("scale: ten times the epochs", || scale(400, 4, 20)),
    ("pauses: none", || pauses(0)),
    ("pauses: 500 ms", || pauses(500)),
    ("stalls", stalls),
];

fn main() -> std::io::Result<()> {
    let options = Options::parse();
    if let Some(index) = options.case {
        println!("{}", CASES[index].1());
        return Ok(());
    }
    let libraries = options.library.iter().map(|library| library.split_once('=').unwrap_or((library, library)));
    let is_chosen = |title: &str| options.parts.is_empty() || options.parts.iter().any(|part| title.starts_with(part));
    for (index, (title, _)) in CASES.iter().enumerate().filter(|(_, (title, _))| is_chosen(title)) {
        println!("\n{title}");
        for (name, path) in libraries.clone().chain([("glibc", "")]) {
            let mut command = Command::new(std::env::current_exe()?);
            // Twice, since in a virtual machine the pages that the last process freed are far cheaper than others.
            command.arg(format!("--case={index}")).env("LD_PRELOAD", path).output()?;
            let output = command.output()?;
            assert!(output.status.success() && output.stderr.is_empty(), "{name}: {output:?}");
            print!("  {name:10}{}", String::from_utf8_lossy(&output.stdout));
        }
    }
    Ok(())
}
