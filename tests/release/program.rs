//! A program with two versions of the crate: `millpond` is its allocator, and both give it a pool.

use std::io::Write;

#[global_allocator]
static ALLOCATOR: millpond::Millpond = millpond::Millpond;

fn main() -> std::io::Result<()> {
    let batch = vec![7; 8 << 20];
    assert!(millpond::stats().current.live >= batch.len());

    let (pool, later_pool) = (millpond::Pool::builder().host()?, later::Pool::builder().shared()?);
    let (mut first, mut second) = (pool.take(0)?, later_pool.take(0)?);
    first.write_all(&batch)?;
    second.write_all(&first)?;
    assert!(second.freeze() == batch);
    Ok(())
}
