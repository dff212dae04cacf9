//! What a heap or a pool tells `millpond run`: its counters, on a board of its own. And a program's marks.
//!
//! The layout is private to one release. A checksum stands in for a lock, so the reader also notices a torn write, a
//! writer that was killed, and a stray write by the program.

use crate::metrics::{ClassStats, PoolStats, Stats, Usage};
pub use crate::os::board::{Board, symbol_if_watched};
use crate::os::{board, now_ms};
use crate::settings;
use crate::space::classes::ROWS;
use crate::sync::Relaxed;
use core::time::Duration;

/// The first message of a board of counters. Its number changes with the layout.
pub const COUNTERS: &[u8] = b"counters 2";
/// The length of a board of counters.
pub const WORDS: usize = 30 + 5 * (ROWS - 1);

/// The abstract socket name of the watcher with this key.
pub fn address(key: u64) -> [u8; 25] {
    let mut name = *b"millpond-0000000000000000";
    for (digit, place) in name.iter_mut().rev().zip(0..16) {
        *digit = b"0123456789abcdef"[(key >> (4 * place)) as usize % 16];
    }
    name
}

/// Opens a board, or returns the error number. `ENOENT` stands for a process that is not watched.
pub fn open(greeting: &[u8], words: usize) -> Result<Board, i32> {
    Board::open(&address(settings::watcher().ok_or(libc::ENOENT)?), greeting, words)
}

/// A label on the timeline.
#[derive(Debug, PartialEq, Eq)]
pub struct Mark<'a> {
    /// When it was made, by [`now_ms`].
    pub clock_ms: u64,
    /// The program's text.
    pub label: &'a str,
}

impl<'a> Mark<'a> {
    /// In bytes.
    pub const MAX_LABEL: usize = 200;
    const GREETING: &'static [u8] = b"mark 1";

    /// Tells the watcher, if there is one and it keeps up. A longer label is cut.
    pub fn send(label: &str) {
        if let Some(key) = settings::watcher() {
            let label = &label[..label.floor_char_boundary(Self::MAX_LABEL)];
            let _ = board::tell(&address(key), &[Self::GREETING, &now_ms().to_ne_bytes(), label.as_bytes()].concat());
        }
    }

    /// `None` for any other message.
    pub fn decode(message: &'a [u8]) -> Option<Self> {
        let (&clock, label) = message.strip_prefix(Self::GREETING)?.split_first_chunk()?;
        Some(Self { clock_ms: u64::from_ne_bytes(clock), label: str::from_utf8(label).ok()? })
    }
}

/// Labels this moment on the timeline of `millpond run`. Elsewhere it does nothing.
///
/// Labels that differ only in their digits mark the cycles that the verdict compares. A label is cut at 200 bytes, and
/// the call never waits.
///
/// ```
/// for epoch in 0..3 {
///     millpond::mark(&format!("epoch {epoch}"));
/// }
/// ```
pub fn mark(label: &str) {
    Mark::send(label);
}

/// Whether this process runs under `millpond run`, with something to report.
pub fn is_watched() -> bool {
    settings::watcher().is_some()
}

/// Whose counters they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A heap.
    Heap,
    /// A pool of anonymous memory.
    HostPool,
    /// A pool in a memfd.
    SharedPool,
    /// A pool on a GPU.
    DevicePool,
}

/// One snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    /// Whose it is.
    pub origin: Origin,
    /// For a heap, `memory` is filled, and `misses` is how many times `unwritten` has been counted.
    pub stats: PoolStats,
    /// How far live bytes have lately been below their present value.
    pub dip: usize,
    /// Committed bytes that were not resident when last looked at.
    pub unwritten: usize,
    /// What a forked child started with.
    pub inherited: Usage,
}

/// Differs for any two runs of words that are likely to meet.
pub fn checksum(words: &[u64]) -> u64 {
    words.iter().copied().fold(1, mix)
}

fn mix(sum: u64, word: u64) -> u64 {
    (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

impl Reading {
    /// For a heap that fills one in place.
    pub(crate) const EMPTY: Self =
        Self { origin: Origin::Heap, stats: PoolStats::EMPTY, dip: 0, unwritten: 0, inherited: Usage::ZERO };

    pub(crate) fn new(origin: Origin, stats: PoolStats) -> Self {
        Self { origin, stats, ..Self::EMPTY }
    }

    /// A heap's terms and nothing more.
    pub fn of_heap(memory: Stats) -> Self {
        Self::new(Origin::Heap, PoolStats { memory, ..PoolStats::default() })
    }

    /// The words after the checksum, made one at a time so that posting needs little stack.
    fn values(&self) -> impl Iterator<Item = u64> {
        let PoolStats { memory, hits, misses, waits, waited, .. } = &self.stats;
        let sizes = [self.origin as usize, self.dip, self.unwritten, memory.classes().len()].into_iter();
        let usages = [&memory.current, &memory.peak, &self.inherited].into_iter().flat_map(|usage| usage.terms());
        let rows = memory.classes().iter().flat_map(|row| [row.size, row.slabs, row.live, row.cached, row.stranded]);
        let counts = [*hits, *misses, *waits, waited.as_nanos() as u64].into_iter();
        counts.chain(sizes.chain(usages).chain(rows).map(|value| value as u64))
    }

    /// Gives each word of [`COUNTERS`] to `store` with its index, and the checksum last.
    fn write(&self, mut store: impl FnMut(usize, u64)) {
        let (mut values, mut sum) = (self.values(), checksum(&[]));
        for index in 1..WORDS {
            let value = values.next().unwrap_or(0);
            store(index, value);
            sum = mix(sum, value);
        }
        store(0, sum);
    }

    /// The layout of [`COUNTERS`].
    pub fn encode(&self) -> [u64; WORDS] {
        let mut words = [0; WORDS];
        self.write(|index, value| words[index] = value);
        words
    }

    /// `None` unless the words are one whole snapshot. Its sizes are small enough to add up.
    pub fn decode(words: &[u64; WORDS]) -> Option<Self> {
        let [sum, hits, misses, waits, waited, sizes @ ..] = *words;
        (sum == checksum(&words[1..]) && sizes.iter().all(|&size| size < 1 << 48)).then_some(())?;
        let [origin, dip, unwritten, class_count, rest @ ..] = sizes.map(|size| size as usize);
        let (usages, rows) = rest.split_at(21);
        let [current, peak, inherited] = core::array::from_fn(|index| {
            let [committed, live, cached, stranded, idle, metadata, spilled] = usages.as_chunks().0[index];
            Usage { committed, live, cached, stranded, idle, metadata, spilled }
        });
        let row =
            |&[size, slabs, live, cached, stranded]: &[usize; 5]| ClassStats { size, slabs, live, cached, stranded };
        let rows: Vec<_> = rows.as_chunks().0.get(..class_count)?.iter().map(row).collect();
        let memory = Stats::new(current, peak, &rows);
        let stats =
            PoolStats { memory, hits, misses, waits, waited: Duration::from_nanos(waited), ..PoolStats::default() };
        let origin = *[Origin::Heap, Origin::HostPool, Origin::SharedPool, Origin::DevicePool].get(origin)?;
        Some(Self { origin, stats, dip, unwritten, inherited })
    }

    pub(crate) fn post(&self, board: &Board) {
        self.write(|index, value| board.words()[index].store(value, Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_comes_back_whole_or_not_at_all() {
        let usage = |n| Usage {
            committed: n,
            live: n + 1,
            cached: n + 2,
            stranded: n + 3,
            idle: n + 4,
            metadata: 5,
            spilled: 6,
        };
        let rows: Vec<_> =
            (1..ROWS).map(|size| ClassStats { size, slabs: 1, live: 2, cached: 3, stranded: 4 * size }).collect();
        let memory = Stats::new(usage(10), usage(20), &rows);
        let stats = PoolStats {
            memory,
            hits: u64::MAX,
            misses: 2,
            waits: 3,
            waited: Duration::from_millis(4),
            ..PoolStats::default()
        };
        let reading = Reading { origin: Origin::SharedPool, stats, dip: 6, unwritten: 7, inherited: usage(30) };
        assert_eq!(Reading::decode(&reading.encode()), Some(reading.clone()));
        assert_eq!(Reading::decode(&[0; WORDS]), None);
        for index in 0..WORDS {
            let mut words = reading.encode();
            words[index] ^= 1 << (index % 64);
            assert_eq!(Reading::decode(&words), None);
        }
    }
}
