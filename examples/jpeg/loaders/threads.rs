//! JPEG files, decoded and rescaled on rayon's threads into batches of a host pool.

use clap::Parser;
use millpond_jpeg::{Options, Tally};

/// Loads JPEG files on threads, into batches under a budget
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
}

fn main() -> anyhow::Result<()> {
    let Arguments { options } = Arguments::parse();
    let (pool, loader) = (options.pool().host()?, options.loader()?);
    let mut tally = Tally::default();
    loader.run(&pool, options.batches, |batch| {
        tally.add(batch.iter().copied());
        Ok(())
    })?;
    tally.report(options.batches, &pool)
}
