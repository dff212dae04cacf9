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

fn main() {
    if measure::is_child() {
        return measure::report(pipeline::run);
    }
    println!("allocator   seconds   peak MiB   MiB kept 2 s after the end");
    let mut checksums = Vec::new();
    for allocator in ALLOCATORS {
        let measure::Figures { seconds, peak, idle, checksum } = measure::in_child(allocator, &[]);
        println!("{allocator:9} {seconds:9.2} {peak:10.0} {idle:10.0}");
        checksums.push(checksum);
    }
    assert_eq!(checksums[0], checksums[1], "the results differ");
}
