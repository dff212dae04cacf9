//! An image loader in miniature: workers decode and rescale, and the main thread shuffles and batches.

use std::sync::mpsc::{SyncSender, sync_channel};

const EPOCHS: u64 = 3;
const WORKERS: u64 = 4;
const IMAGES_PER_WORKER: usize = 400;
const SHUFFLE_BUFFER: usize = 256;
const BATCH: usize = 32;

struct Sample {
    label: String,
    pixels: Vec<u8>,
}

/// Stands for a decoder, followed by a rescaling that repeats or skips rows.
fn load(random: &mut fastrand::Rng) -> Sample {
    let (row_bytes, rows) = (3 * random.usize(200..1200), random.usize(200..900));
    let decoded = vec![random.u8(1..); row_bytes * rows];
    let new_rows = rows * random.usize(50..200) / 100;
    let rescaled: Vec<_> =
        (0..new_rows).map(|row| &decoded[row * rows / new_rows * row_bytes..][..row_bytes]).collect();
    Sample { label: format!("class-{}", random.u16(..1000)), pixels: rescaled.concat() }
}

fn work(seed: u64, samples: &SyncSender<Sample>) {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..IMAGES_PER_WORKER).for_each(|_| samples.send(load(&mut random)).expect("the batcher is running"));
}

/// Returns a checksum that does not depend on the order of the samples.
fn train_on(batch: Vec<Sample>, seen_labels: &mut Vec<String>) -> u64 {
    let collated = batch.iter().map(|sample| &sample.pixels[..]).collect::<Vec<_>>().concat();
    let checksum = batch.iter().map(|sample| u64::from(sample.pixels[0])).sum::<u64>() + collated.len() as u64;
    std::hint::black_box(collated);
    seen_labels.extend(batch.into_iter().map(|sample| sample.label));
    checksum
}

pub fn run() -> u64 {
    let (mut checksum, mut seen_labels) = (0, Vec::new());
    let mut random = fastrand::Rng::with_seed(0);
    for epoch in 0..EPOCHS {
        let (sender, samples) = sync_channel(8);
        std::thread::scope(|scope| {
            for (worker, sender) in std::iter::repeat_n(sender, WORKERS as usize).enumerate() {
                scope.spawn(move || work(epoch * WORKERS + worker as u64, &sender));
            }
            let mut buffer = Vec::new();
            loop {
                buffer.extend(samples.iter().take(SHUFFLE_BUFFER - buffer.len()));
                if buffer.is_empty() {
                    break;
                }
                let batch = (0..BATCH.min(buffer.len())).map(|_| buffer.swap_remove(random.usize(..buffer.len())));
                checksum += train_on(batch.collect(), &mut seen_labels);
            }
        });
    }
    checksum
}
