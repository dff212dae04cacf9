//! Filling a buffer whose length is not known beforehand.

use crate::{compare, time_each};
use millpond::Pool;
use std::hint::black_box;
use std::io::Write;

const FILE: usize = 16 << 20;
/// They are written in turn, so that each is in the others' way.
const WRITERS: usize = 3;

/// Milliseconds for each set of files.
fn write_files<W: Write>(piece: &[u8], start: impl Fn() -> W) -> (f64, String) {
    let (time, remark) = time_each(8, |_| {
        let mut files = [(); WRITERS].map(|()| start());
        for _ in 0..FILE / piece.len() {
            files.iter_mut().for_each(|file| file.write_all(black_box(piece)).expect("room"));
        }
        black_box(&files);
    });
    (time / 1e6, remark)
}

pub fn all(rounds: usize) {
    let with_budget = |budget| Pool::builder().budget(budget).host().expect("a pool");
    let owner = Pool::builder().budget(256 << 20).shared().expect("a pool");
    let worker = Pool::connect(owner.address().expect("an address")).expect("a worker");
    let [unlimited, roomy, exact] = [usize::MAX, 256 << 20, WRITERS * FILE].map(with_budget);
    for len in [100, 64 << 10] {
        let piece = vec![1; len];
        let on = |pool: &Pool| write_files(&piece, || pool.take(0).expect("a buffer"));
        compare(
            &format!("append {len} bytes at a time to {WRITERS} buffers, up to 16 MiB each"),
            "ms",
            rounds,
            &[
                ("host pool", &|| on(&unlimited)),
                ("with a budget of 256 MiB", &|| on(&roomy)),
                ("with one of 48 MiB", &|| on(&exact)),
                ("in a worker, 256 MiB", &|| on(&worker)),
                ("a new Vec each", &|| write_files(&piece, Vec::new)),
            ],
        );
    }
}
