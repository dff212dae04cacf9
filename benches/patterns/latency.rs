//! How long one `malloc` of 4 KiB to 4 MiB takes, while the heap grows and while its filled blocks are replaced.

use crate::block::Block;
use std::time::Instant;

const CALLS: usize = 20_000;
const HELD: usize = 2000;

/// The 99th and the 99.9th percentile, in microseconds.
pub fn percentiles() -> [f64; 2] {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut held, mut times) = (Vec::with_capacity(HELD), Vec::with_capacity(CALLS));
    for _ in 0..CALLS {
        if held.len() == HELD {
            held.swap_remove(random.usize(..HELD));
        }
        let (len, began) = (2f64.powf(12.0 + 10.0 * random.f64()) as usize, Instant::now());
        let block = Block::new(len);
        times.push(began.elapsed().as_secs_f64() * 1e6);
        held.push(block.written(0..len));
    }
    times.sort_by(f64::total_cmp);
    [times[CALLS * 99 / 100], times[CALLS * 999 / 1000]]
}
