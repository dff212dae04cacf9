//! Threads that each replace their own blocks of 32 KiB to 8 MiB.

use crate::block::Block;
use std::sync::Barrier;
use std::time::{Duration, Instant};

pub const TITLES: [&str; 2] = ["Only the head is written", "Filled"];
const TIME: Duration = Duration::from_millis(250);

/// Returns how many blocks it replaced in the second of two periods.
fn replace_blocks(seed: u64, is_filled: bool, start: &Barrier) -> u32 {
    let mut random = fastrand::Rng::with_seed(seed);
    // Each doubling is as likely as the next.
    let mut any_block = || {
        let len = random.usize(32 << 10..64 << 10) << random.u32(..8);
        Block::new(len).written(0..if is_filled { len } else { 64 })
    };
    let mut held: [Block; 8] = std::array::from_fn(|_| any_block());
    let period = |()| {
        start.wait();
        let (end, mut count) = (Instant::now() + TIME, 0);
        while Instant::now() < end {
            held.iter_mut().for_each(|block| *block = any_block());
            count += held.len() as u32;
        }
        count
    };
    [(); 2].map(period)[1]
}

/// For each of [`TITLES`], over all threads together.
pub fn nanoseconds_per_block(threads: usize) -> [f64; 2] {
    [false, true].map(|is_filled| {
        let start = &Barrier::new(threads);
        let count: u32 = std::thread::scope(|scope| {
            let workers: Vec<_> =
                (0..threads as u64).map(|seed| scope.spawn(move || replace_blocks(seed, is_filled, start))).collect();
            workers.into_iter().map(|worker| worker.join().expect("a worker")).sum()
        });
        TIME.as_nanos() as f64 / f64::from(count)
    })
}
