//! What the three loaders share: the images, and making a batch of them.

mod images;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use image::imageops;
use images::Images;
use millpond::{Buffer, Pool};
use rayon::prelude::*;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// Each batch has its own side, in pixels, as in multi-scale training.
const SIDES: std::ops::RangeInclusive<usize> = 128..=512;
const CHANNELS: usize = 3;

/// The options of every loader.
#[derive(clap::Args)]
pub struct Options {
    /// A folder with JPEG files, at any depth [default: generated images]
    folder: Option<PathBuf>,
    /// How many batches to load
    #[arg(long, default_value = "40")]
    pub batches: u64,
    /// The images in each batch
    #[arg(long, default_value = "16")]
    batch_size: NonZeroUsize,
    /// The pool's budget
    #[arg(long, default_value = "48MiB")]
    budget: ByteSize,
}

/// Makes batches. Each depends on its number alone, whichever thread or process makes it.
pub struct Loader {
    images: Images,
    batch_size: usize,
}

impl Options {
    /// A builder with the budget. [`Loader::batch`] overwrites every byte, so the pool need not clear any.
    pub fn pool(&self) -> millpond::Builder {
        Pool::builder().budget(self.budget.as_u64() as usize).zeroing(false)
    }

    /// Finds or generates the images.
    pub fn loader(&self) -> Result<Loader> {
        let images = self.folder.as_deref().map_or_else(Images::generate, Images::find)?;
        Ok(Loader { images, batch_size: self.batch_size.get() })
    }
}

impl Loader {
    /// Where the images are.
    pub fn folder(&self) -> &Path {
        &self.images.folder
    }

    /// The images in each batch.
    pub fn batch_size(&self) -> usize {
        self.batch_size
    }

    /// Waits for room in `pool`, then decodes and rescales on rayon's threads, each into its own row.
    pub fn batch(&self, pool: &Pool, number: u64) -> Result<Buffer> {
        let mut random = fastrand::Rng::with_seed(number);
        let side = random.usize(SIDES);
        let row_len = side * side * CHANNELS;
        let mut batch = pool.take(row_len.saturating_mul(self.batch_size))?;
        let files: Vec<_> = (0..self.batch_size).filter_map(|_| random.choice(&self.images.files)).collect();
        batch.par_chunks_mut(row_len).zip(files).try_for_each(|(row, file)| {
            let image = image::open(file).with_context(|| format!("cannot read {}", file.display()))?;
            row.copy_from_slice(&imageops::thumbnail(&image.into_rgb8(), side as u32, side as u32));
            anyhow::Ok(())
        })?;
        Ok(batch)
    }

    /// Makes `count` batches on another thread, as far ahead of `consume` as the budget allows.
    pub fn run(&self, pool: &Pool, count: u64, mut consume: impl FnMut(Buffer) -> Result<()>) -> Result<()> {
        let (sender, batches) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(move || (0..count).all(|number| sender.send(self.batch(pool, number)).is_ok()));
            batches.into_iter().try_for_each(|batch| consume(batch?))
        })
    }
}

/// Stands in for a model: it reads every byte.
pub struct Tally {
    batches: u64,
    bytes: u64,
    sum: u64,
    started: Instant,
}

impl Default for Tally {
    fn default() -> Self {
        Self { batches: 0, bytes: 0, sum: 0, started: Instant::now() }
    }
}

impl Tally {
    /// Counts one batch.
    pub fn add(&mut self, pixels: impl ExactSizeIterator<Item = u8>) {
        self.batches += 1;
        self.bytes += pixels.len() as u64;
        self.sum += pixels.map(u64::from).sum::<u64>();
    }

    /// Prints the totals and the pool's accounts.
    pub fn report(self, expected: u64, pool: &Pool) -> Result<()> {
        let Self { batches, bytes, sum, started } = self;
        ensure!(batches == expected, "only {batches} of {expected} batches arrived");
        println!(
            "checksum {sum}\n{batches} batches, {} in {:.2?}\n{}",
            ByteSize(bytes),
            started.elapsed(),
            pool.stats()
        );
        Ok(())
    }
}
