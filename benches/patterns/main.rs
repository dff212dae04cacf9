//! Looks for cliffs: ways of calling `malloc`, taken from real libraries, on which an allocator is far slower or fatter
//! than glibc. The part `mixes` draws such programs from seeds, `scaling` measures throughput against the number of
//! threads, and `latency` the slowest calls.
//!
//! It runs on the process's own `malloc`, so that any allocator can be preloaded:
//! `cargo bench -p millpond-benches --bench patterns -- --library NAME=PATH [PART]...`

mod block;
mod latency;
mod mixes;
mod patterns;
mod scaling;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use patterns::PATTERNS;
use std::num::NonZeroUsize;
use std::process::{Command, ExitCode};

const MIXES: &str = "mixes";
const SCALING: &str = "scaling";
const LATENCY: &str = "latency";

#[derive(Parser)]
struct Options {
    /// An allocator to run beside glibc. The first is the one that is judged
    #[arg(long, value_name = "NAME=PATH")]
    library: Vec<String>,
    /// How often each allocator runs each part; the best figures are printed
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// Multiplies each pattern's block size, and divides its count of blocks
    #[arg(long, default_value = "1")]
    scale: f64,
    /// The first seed of `mixes`, and how many it tries
    #[arg(long, default_value = "1")]
    first_seed: usize,
    #[arg(long, default_value = "20")]
    seeds: usize,
    /// The parts to run [default: all]
    #[arg(value_parser = PossibleValuesParser::new(PATTERNS.iter().map(|pattern| pattern.name).chain([MIXES, SCALING, LATENCY])))]
    parts: Vec<String>,
    /// Runs the one part in this process. For `scaling`, on this many threads, and for `mixes` with this seed
    #[arg(long, hide = true)]
    here: Option<usize>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    fn libraries(&self) -> Vec<(&str, &str)> {
        let named = self.library.iter().map(|library| library.split_once('=').unwrap_or((library, library)));
        named.chain([("glibc", "")]).collect()
    }

    /// For each allocator, the least of each of the two figures that `part` prints.
    fn measure(&self, part: &str, number: usize) -> std::io::Result<Vec<[f64; 2]>> {
        let libraries = self.libraries();
        let (mut least, mut order) = (vec![[f64::INFINITY; 2]; libraries.len()], Vec::from_iter(0..libraries.len()));
        for _ in 0..self.rounds.get() {
            // What a fresh page costs depends on what ran just before.
            fastrand::shuffle(&mut order);
            for &index in &order {
                let mut command = Command::new(std::env::current_exe()?);
                command.args([part, &format!("--here={number}"), &format!("--scale={}", self.scale)]);
                let output = command.env("LD_PRELOAD", libraries[index].1).output()?;
                assert!(output.status.success() && output.stderr.is_empty(), "{}: {output:?}", libraries[index].0);
                let text = String::from_utf8_lossy(&output.stdout);
                let figures = text.split_whitespace().map(|figure| figure.parse::<f64>().expect("a number"));
                least[index].iter_mut().zip(figures).for_each(|(least, figure)| *least = least.min(figure));
            }
        }
        Ok(least)
    }

    fn print_heading(&self, title: &str) {
        println!("\n{title}");
        println!("{:22}{}", "", String::from_iter(self.libraries().iter().map(|(name, _)| format!("{name:>18}"))));
    }
}

/// Processor seconds, with those of its children, and peak resident MiB.
fn own_figures() -> procfs::ProcResult<[f64; 2]> {
    let seconds = [libc::RUSAGE_SELF, libc::RUSAGE_CHILDREN].map(|who| {
        let mut usage = std::mem::MaybeUninit::<libc::rusage>::zeroed();
        // SAFETY: `usage` is all integers, was zeroed, and is valid for writing.
        let usage = unsafe {
            libc::getrusage(who, usage.as_mut_ptr());
            usage.assume_init()
        };
        [usage.ru_utime, usage.ru_stime].iter().map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6).sum::<f64>()
    });
    Ok([seconds[0] + seconds[1], procfs::process::Process::myself()?.status()?.vmhwm.unwrap_or(0) as f64 / 1024.0])
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let options = Options::parse();
    let is_chosen = |name: &str| options.parts.is_empty() || options.parts.iter().any(|part| part == name);
    let patterns: Vec<_> = PATTERNS.iter().filter(|pattern| is_chosen(pattern.name)).collect();
    if let Some(number) = options.here {
        let [first, second] = match patterns.first() {
            Some(pattern) => {
                let (size, count) = (pattern.size as f64 * options.scale, pattern.count as f64 / options.scale);
                (pattern.run)(size as usize, count.ceil() as usize);
                own_figures()?
            }
            None if is_chosen(MIXES) => {
                mixes::Mix::new(number as u64).run();
                own_figures()?
            }
            None if is_chosen(LATENCY) => latency::percentiles(),
            None => scaling::nanoseconds_per_block(number),
        };
        println!("{first} {second}");
        return Ok(ExitCode::SUCCESS);
    }

    let mut cliffs = 0;
    if !patterns.is_empty() || is_chosen(MIXES) {
        options.print_heading(
            "Processor seconds and peak MiB. A cliff is 1.25 x glibc's time + 20 ms, or 1.15 x its peak + 16.",
        );
    }
    let seeds = (options.first_seed..).take(if is_chosen(MIXES) { options.seeds } else { 0 });
    for (part, number) in patterns.iter().map(|pattern| (pattern.name, 1)).chain(seeds.map(|seed| (MIXES, seed))) {
        let figures = options.measure(part, number)?;
        let (own, glibc) = (figures[0], figures[figures.len() - 1]);
        let is_cliff = own[0] > 1.25 * glibc[0] + 0.02 || own[1] > 1.15 * glibc[1] + 16.0;
        cliffs += usize::from(is_cliff);
        let cells = String::from_iter(figures.iter().map(|[seconds, peak]| format!("{seconds:11.3}{peak:7.0}")));
        let name = if part == MIXES { format!("mix {number}") } else { part.to_owned() };
        println!("{name:22}{cells}{}", if is_cliff { "  cliff" } else { "" });
        if is_cliff && part == MIXES {
            println!("  {:?}", mixes::Mix::new(number as u64));
        }
    }
    if is_chosen(LATENCY) {
        options.print_heading("Microseconds for one malloc of 4 KiB to 4 MiB: the 99th and the 99.9th percentile.");
        let cells = options.measure(LATENCY, 1)?.into_iter().map(|[most, all]| format!("{most:11.0}{all:7.0}"));
        println!("{:22}{}", LATENCY, String::from_iter(cells));
    }
    if is_chosen(SCALING) {
        let cores = std::thread::available_parallelism()?.get();
        let counts: Vec<_> =
            std::iter::successors(Some(1), |&count| (count < cores).then(|| cores.min(2 * count))).collect();
        let rows: Vec<_> = counts.iter().map(|&threads| options.measure(SCALING, threads)).collect::<Result<_, _>>()?;
        for (column, title) in scaling::TITLES.into_iter().enumerate() {
            options.print_heading(&format!("{title}: blocks in each millisecond, and that against one thread."));
            for (threads, row) in counts.iter().zip(&rows) {
                let cell = |(own, one): (&[f64; 2], &[f64; 2])| {
                    format!("{:11.0}{:7.2}", 1e6 / own[column], one[column] / own[column])
                };
                println!(
                    "{:22}{}",
                    format!("{threads} threads"),
                    String::from_iter(row.iter().zip(&rows[0]).map(cell))
                );
            }
        }
    }
    Ok(if cliffs > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
