//! Kinds of work that data pipelines do. Each writes every byte that it allocates, and returns a checksum.

use fastrand::Rng;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hint::black_box;
use std::sync::mpsc::sync_channel;
use std::sync::{Barrier, Mutex};
use std::thread;

pub type Workload = fn() -> u64;

pub const ALL: [(&str, Workload); 7] = [
    ("loader", crate::pipeline::run),
    ("audio", audio),
    ("dataframe", dataframe),
    ("phases", phases),
    ("thread_pool", thread_pool),
    ("records", records),
    ("index", index),
];

/// Each doubling of size between the bounds is as likely as the next.
fn size_between(random: &mut Rng, low: usize, high: usize) -> usize {
    (low as f64 * (high as f64 / low as f64).powf(random.f64())) as usize
}

fn filled(len: usize) -> Vec<u8> {
    black_box(vec![1; len])
}

/// Clips of very mixed length pass from three readers through a window of 1,500.
fn audio() -> u64 {
    let (sender, clips) = sync_channel(32);
    thread::scope(|scope| {
        for (seed, sender) in (0..).zip(std::iter::repeat_n(sender, 3)) {
            let mut random = Rng::with_seed(seed);
            scope.spawn(move || {
                (0..10_000).try_for_each(|_| sender.send(filled(size_between(&mut random, 16 << 10, 1 << 20))))
            });
        }
        let (mut window, mut total) = (VecDeque::new(), 0);
        for clip in clips {
            total += clip.len() as u64;
            window.push_back(clip);
            if window.len() > 1500 {
                window.pop_front();
            }
        }
        total
    })
}

/// Columns of unknown length are appended to in turn, a row group at a time.
fn dataframe() -> u64 {
    let mut random = Rng::with_seed(1);
    let table = |_| {
        let mut columns = vec![Vec::<u64>::new(); 10];
        for group in 0..random.u64(300..500) {
            columns.iter_mut().for_each(|column| column.extend(group..group + random.u64(5_000..15_000)));
        }
        black_box(&columns).iter().map(|column| column.len() as u64).sum::<u64>()
    };
    (0..8).map(table).sum()
}

/// Each phase holds 256 MiB of another size, and one item in 200 stays for the rest of the run.
fn phases() -> u64 {
    let (mut random, mut kept) = (Rng::with_seed(1), Vec::new());
    for size in [600, 70_000, 5_000, 3_000_000, 130, 20_000, 500_000, 2_000] {
        let items: Vec<_> = (0..(256 << 20) / size).map(|_| filled(random.usize(size / 2..size * 3 / 2))).collect();
        for item in items {
            kept.extend((random.u8(..200) == 0).then_some(item));
        }
    }
    kept.iter().map(|item| item.len() as u64).sum()
}

/// The 32 threads of a pool take turns at a task that needs 64 MiB.
fn thread_pool() -> u64 {
    const THREADS: usize = 32;
    let (total, round_end) = (Mutex::new(0), Barrier::new(THREADS));
    let serve = |mut random: Rng| {
        for _ in 0..4 {
            let mut total = total.lock().expect("no thread panics");
            let (mut parts, mut bytes) = (Vec::new(), 0);
            while bytes < 64 << 20 {
                let part = filled(size_between(&mut random, 100, 1 << 20));
                bytes += part.len();
                parts.push(part);
            }
            *total += bytes as u64;
            drop((parts, total));
            round_end.wait();
        }
    };
    thread::scope(|scope| (0..THREADS as u64).for_each(|seed| _ = scope.spawn(move || serve(Rng::with_seed(seed)))));
    total.into_inner().expect("no thread panics")
}

/// A parser makes rows of short strings, and another thread counts and drops them.
fn records() -> u64 {
    const TEXT: &str = "a millpond stores the stream's water so that the wheel can turn at an even pace all day long";
    let (sender, chunks) = sync_channel::<Vec<Vec<String>>>(8);
    thread::spawn(move || {
        let mut random = Rng::with_seed(1);
        let mut row = || (0..12).map(|_| TEXT[..random.usize(1..TEXT.len())].to_owned()).collect();
        (0..6000).try_for_each(|_| sender.send((0..256).map(|_| row()).collect()))
    });
    chunks.iter().flatten().flatten().map(|field| u64::from(field.as_bytes()[field.len() - 1])).sum()
}

/// Two threads each build and drop small maps of their own.
fn index() -> u64 {
    let build = |mut random: Rng| {
        let document = |_| {
            let mut postings: HashMap<String, BTreeMap<u16, Box<[u8]>>> = HashMap::new();
            for position in 0..2000 {
                let entry = postings.entry(random.u16(..500).to_string()).or_default();
                entry.insert(position, filled(random.usize(4..200)).into());
            }
            postings.len() as u64
        };
        (0..2000).map(document).sum::<u64>()
    };
    let threads = [1, 2].map(|seed| thread::spawn(move || build(Rng::with_seed(seed))));
    threads.into_iter().map(|thread| thread.join().expect("no thread panics")).sum()
}
