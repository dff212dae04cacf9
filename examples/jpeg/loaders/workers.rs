//! JPEG files, decoded in worker processes straight into a shared pool. Only tokens go through the pipe.

use anyhow::{Result, ensure};
use clap::Parser;
use millpond::{ErrorKind, Pool, Token};
use millpond_jpeg::{Options, Tally};
use std::fs::File;
use std::io::{Read, Write};
use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::process::Command;

/// Loads JPEG files in worker processes, into batches under one budget
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// How many worker processes to start
    #[arg(long, default_value = "2")]
    workers: NonZeroUsize,
    /// For a worker: the pool's address, and its first batch
    #[arg(long, hide = true)]
    address: Option<String>,
    #[arg(long, hide = true, default_value = "0")]
    first: u64,
}

fn work(Arguments { options, workers, first, .. }: &Arguments, address: &str) -> Result<()> {
    let (pool, loader) = (Pool::connect(address)?, options.loader()?);
    // Unbuffered, so that each token is one write and no other worker's comes in between.
    let mut pipe = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
    for number in (*first..options.batches).step_by(workers.get()) {
        loader.batch(&pool, number)?.send(|token| pipe.write_all(&token.to_bytes()))?;
    }
    Ok(())
}

fn supervise(Arguments { options, workers, .. }: &Arguments) -> Result<()> {
    let (pool, loader, (mut tokens, pipe)) = (options.pool().shared()?, options.loader()?, std::io::pipe()?);
    let (mut tally, mut children) = (Tally::default(), Vec::new());
    for first in 0..workers.get() {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--address", pool.address().expect("the pool is shared"), "--first", &first.to_string()]);
        command.args(["--workers", &workers.to_string(), "--batches", &options.batches.to_string()]);
        command.args(["--batch-size", &loader.batch_size().to_string(), "--"]).arg(loader.folder());
        children.push(command.stdout(pipe.try_clone()?).spawn()?);
    }
    drop(pipe);

    let mut bytes = [0; Token::LEN];
    while tokens.read_exact(&mut bytes).is_ok() {
        match pool.receive(Token::from_bytes(bytes)) {
            // Its sender was killed while sending it, which shows below.
            Err(error) if error.kind() == ErrorKind::InvalidToken => {}
            batch => tally.add(batch?.iter().copied()),
        }
    }
    for mut child in children {
        let status = child.wait()?;
        ensure!(status.success(), "a worker failed: {status}");
    }
    tally.report(options.batches, &pool)
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    arguments.address.as_deref().map_or_else(|| supervise(&arguments), |address| work(&arguments, address))
}
