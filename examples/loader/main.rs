//! Runs a small image loader on the system allocator and on millpond, and prints time and memory for both.
//!
//! A real program needs none of the switching, only
//! `#[global_allocator] static ALLOCATOR: millpond::Millpond = millpond::Millpond;`.

mod measure;
mod pipeline;
mod switch;

switch::switch_between! {
    system => std::alloc::System,
    millpond => millpond::Millpond,
}

/// The run with the median time is printed.
const ROUNDS: usize = 3;

fn main() {
    if measure::is_child() {
        return measure::report(pipeline::run);
    }
    // In turns, since what a fresh page costs depends on what ran just before.
    let mut runs: Vec<Vec<_>> = ALLOCATORS.iter().map(|_| Vec::new()).collect();
    for _ in 0..ROUNDS {
        ALLOCATORS.iter().zip(&mut runs).for_each(|(allocator, runs)| runs.push(measure::in_child(allocator, "", &[])));
    }
    assert!(runs.iter().flatten().all(|run| run.checksum == runs[0][0].checksum), "the results differ");
    println!("allocator   seconds   peak MiB   MiB kept 2 s after the end");
    for (allocator, mut runs) in ALLOCATORS.iter().zip(runs) {
        runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let measure::Figures { seconds, peak, idle, .. } = runs[ROUNDS / 2];
        println!("{allocator:9} {seconds:9.2} {peak:10.0} {idle:10.0}");
    }
}
