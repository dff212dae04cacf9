//! Loads Parquet files under tokio, with no more of them in memory at once than a pool's budget holds.
//!
//! `cargo run --release --manifest-path examples/parquet/Cargo.toml --example parquet -- [--budget SIZE] [FILE]...`

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, Int64Array, RecordBatch};
use bytes::Bytes;
use bytesize::ByteSize;
use clap::Parser;
use millpond::{Buffer, Pool};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::io::AsyncReadExt;
use tokio::task::{JoinSet, spawn_blocking};

#[derive(Parser)]
struct Options {
    /// The most bytes of files to hold in memory at once
    #[arg(long, default_value = "16MiB")]
    budget: ByteSize,
    /// Parquet files, plain or compressed with Snappy [default: 24 generated ones]
    files: Vec<PathBuf>,
}

/// Encodes `rows` numbers into a buffer that grows as needed. A write may wait for room, so this blocks.
fn encode(pool: &Pool, rows: i64) -> Result<Buffer> {
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..rows));
    let batch = RecordBatch::try_from_iter([("number", numbers)])?;
    let mut writer = ArrowWriter::try_new(pool.take(0)?, batch.schema(), None)?;
    writer.write(&batch)?;
    Ok(writer.into_inner()?)
}

async fn generate(pool: &Pool, folder: &Path, count: usize, rows: i64) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for number in 0..count {
        let (pool, path) = (pool.clone(), folder.join(format!("{number}.parquet")));
        tokio::fs::write(&path, spawn_blocking(move || encode(&pool, rows)).await??).await?;
        paths.push(path);
    }
    Ok(paths)
}

/// Waits for room, reads the file, and decodes it on a thread that may block. Returns how many rows it has.
async fn load(pool: Pool, path: &Path) -> Result<usize> {
    let len = usize::try_from(tokio::fs::metadata(path).await?.len())?;
    let mut buffer = pool.take_async(len).await?;
    tokio::fs::File::open(path).await?.read_exact(&mut buffer).await?;
    spawn_blocking(move || {
        // The buffer goes back with the last `Bytes` of it. Views of strings may outlive the reader, and keep all of it.
        let batches = ParquetRecordBatchReaderBuilder::try_new(Bytes::from(buffer))?.build()?;
        batches.map(|batch| Ok(batch?.num_rows())).sum()
    })
    .await?
}

/// Starts every file at once. The budget decides how many go on.
async fn load_all(pool: &Pool, paths: Vec<PathBuf>) -> Result<usize> {
    let start = |path: PathBuf| {
        let pool = pool.clone();
        async move { load(pool, &path).await.with_context(|| format!("cannot load {}", path.display())) }
    };
    paths.into_iter().map(start).collect::<JoinSet<_>>().join_all().await.into_iter().sum()
}

#[tokio::main]
async fn main() -> Result<()> {
    let Options { budget, mut files } = Options::parse();
    // `read_exact` overwrites every byte or fails, so the pool need not clear any.
    let (pool, folder) =
        (Pool::builder().budget(budget.as_u64().try_into()?).zeroing(false).host()?, tempfile::tempdir()?);
    if files.is_empty() {
        files = generate(&pool, folder.path(), 24, 500_000).await?;
    }
    println!("{} rows in {} files", load_all(&pool, files.clone()).await?, files.len());
    println!("{}", pool.stats());
    Ok(())
}

#[tokio::test]
async fn every_row_is_loaded_within_the_budget() -> Result<()> {
    let (pool, folder) = (Pool::builder().budget(1 << 20).host()?, tempfile::tempdir()?);
    let files = generate(&pool, folder.path(), 8, 40_000).await?;
    assert!(std::fs::metadata(&files[0])?.len() > 1 << 18);
    assert_eq!(load_all(&pool, files).await?, 8 * 40_000);
    let memory = pool.stats().memory;
    assert!(memory.peak.committed <= 1 << 20 && memory.current.live == 0, "{memory}");
    Ok(())
}
