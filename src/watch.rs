//! What a heap or a pool tells `millpond run`: its counters, on a board of its own. And a program's marks.
//!
//! The layout is private to one release. A checksum stands in for a lock, so the reader also notices a torn write, a
//! writer that was killed, and a stray write by the program.

use crate::layout::{STATS_WORDS, stats_to_words};
use crate::metrics::{PoolStats, Usage};
use crate::os::board::{self, Board};
use crate::os::now_ms;
use crate::settings;
use crate::sync::Relaxed;

/// The first message of a board of counters. Its number changes with the layout.
pub const COUNTERS: &[u8] = b"counters 4";
/// The length of a board of counters: the [`checksum`] of the rest, then the fields of [`Counters`] in their order.
pub const COUNTER_WORDS: usize = 16 + STATS_WORDS;
/// How a mark's message begins. The time by `now_ms` and the label follow.
pub const MARK: &[u8] = b"mark 1";
/// In bytes.
pub const MAX_LABEL: usize = 200;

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
    if let Some(key) = settings::watcher() {
        let label = &label[..label.floor_char_boundary(MAX_LABEL)];
        let _ = board::tell(&address(key), &[MARK, &now_ms().to_ne_bytes(), label.as_bytes()].concat());
    }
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

/// Where a heap keeps its records, for the command to find what holds a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeapPlaces {
    /// The address of its page map, or 0 for a pool.
    pub map: usize,
    /// In bytes.
    pub map_len: usize,
    /// The address of the heap's own static.
    pub state: usize,
    /// In bytes.
    pub state_len: usize,
}

impl HeapPlaces {
    /// The addresses that point at blocks without holding them.
    pub fn records(&self) -> [core::ops::Range<usize>; 2] {
        [self.map..self.map + self.map_len, self.state..self.state + self.state_len]
    }
}

/// What one board shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counters {
    /// Whose they are.
    pub origin: Origin,
    /// How far live bytes have lately been below their present value.
    pub low_water_gap: usize,
    /// Committed bytes that were not resident when last counted.
    pub unwritten: usize,
    /// How many times those have been counted.
    pub unwritten_counts: usize,
    /// Zeros for a pool.
    pub places: HeapPlaces,
    /// What a forked child started with.
    pub inherited: Usage,
    /// A heap fills only `memory`.
    pub stats: PoolStats,
}

/// Differs for any two runs of words that are likely to meet.
pub fn checksum(words: &[u64]) -> u64 {
    words.iter().copied().fold(1, mix)
}

fn mix(sum: u64, word: u64) -> u64 {
    (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

impl Counters {
    pub(crate) const fn new(origin: Origin, stats: PoolStats) -> Self {
        let places = HeapPlaces { map: 0, map_len: 0, state: 0, state_len: 0 };
        Self { origin, low_water_gap: 0, unwritten: 0, unwritten_counts: 0, places, inherited: Usage::ZERO, stats }
    }

    /// Gives each word of a board to `store` with its index, and the checksum last.
    pub fn write(&self, mut store: impl FnMut(usize, u64)) {
        let HeapPlaces { map, map_len, state, state_len } = self.places;
        let sizes = [self.origin as usize, self.low_water_gap, self.unwritten, self.unwritten_counts].into_iter();
        let sizes = sizes.chain([map, map_len, state, state_len]);
        let mut values = sizes.chain(self.inherited.terms()).map(|size| size as u64).chain(stats_to_words(&self.stats));
        let mut sum = checksum(&[]);
        for index in 1..COUNTER_WORDS {
            let value = values.next().unwrap_or(0);
            store(index, value);
            sum = mix(sum, value);
        }
        store(0, sum);
    }

    pub(crate) fn post(&self, board: &Board) {
        self.write(|index, value| board.words()[index].store(value, Relaxed));
    }
}
