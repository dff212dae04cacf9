//! Huge pages are earned: a program gets them while it fills the blocks that it asks for.
//!
//! Whether a block was filled shows only on small pages. So blocks start there, as probes. A filled probe buys
//! credit, blocks on huge pages spend it, and before it runs out one more chunk is left small to earn the next.

use crate::heap::map::CHUNK;
use crate::os::{Span, memory};
use crate::space::classes::MAX_SMALL;

/// The bytes of huge pages that one filled byte earns.
const REWARD: usize = 128;
/// What an unfilled byte costs. Credit grows when more than four bytes in five are filled.
const PENALTY: usize = 4 * REWARD;
/// The most credit that a heap can hold beyond its own size, and so the most that a change of habit can waste.
const BASE_LIMIT: usize = 128 << 20;
/// Small blocks say little about far larger ones, so those need a filled block of a quarter of their size.
const UNPROVEN_BLOCK: usize = 32 << 20;

#[derive(Clone, Copy)]
struct Probe {
    sample: Span,
    /// How many bytes the sample stands for.
    weight: usize,
    block_len: usize,
}

pub(super) struct Trust {
    probes: [Option<Probe>; 4],
    next: usize,
    credit: usize,
    limit: usize,
    longest_filled: usize,
}

impl Trust {
    pub(super) const fn new() -> Self {
        Self { probes: [None; _], next: 0, credit: 0, limit: 0, longest_filled: 0 }
    }

    /// Which of `chunks`, all empty, have to stay on small pages for a new block of `block_len` bytes.
    pub(super) fn untrusted_part(&mut self, chunks: Span, block_len: usize, committed: usize) -> Span {
        self.limit = BASE_LIMIT + committed.saturating_sub(block_len);
        (0..self.probes.len()).for_each(|index| self.judge(index, false));
        if self.credit == 0 || block_len > UNPROVEN_BLOCK.max(4 * self.longest_filled) {
            return chunks;
        }
        self.credit = self.credit.saturating_sub(chunks.len());
        let is_waiting = self.probes.iter().any(Option::is_some);
        let is_new_size = block_len > (UNPROVEN_BLOCK / 4).max(2 * self.longest_filled);
        let len = if is_new_size || (self.credit < self.limit / 2 && !is_waiting) { CHUNK } else { 0 };
        Span::at(chunks.start + (chunks.len() - CHUNK) / CHUNK / 2 * CHUNK, len)
    }

    /// Spends credit on bringing in `len` bytes of a new block, if there is plenty. Otherwise they should be a probe.
    pub(super) fn vouches_for(&mut self, len: usize, block_len: usize) -> bool {
        let vouches = self.credit > BASE_LIMIT / 2 + len && block_len <= 2 * self.longest_filled;
        self.credit -= if vouches { len } else { 0 };
        vouches
    }

    /// Makes a probe of `fresh`, a part of a new block that is on small pages and not resident.
    pub(super) fn watch(&mut self, fresh: Span, block_len: usize) {
        let len = fresh.len().min(CHUNK);
        let sample = Span::at(fresh.start + (fresh.len() - len) / 2, len).inner(memory::page_size());
        if sample.len() >= MAX_SMALL {
            self.judge(self.next, true);
            self.probes[self.next] = Some(Probe { sample, weight: fresh.len(), block_len });
            self.next = (self.next + 1) % self.probes.len();
        }
    }

    /// Judges the probes in `span` while their pages are still there.
    pub(super) fn before_release(&mut self, span: Span) {
        for index in 0..self.probes.len() {
            if self.probes[index].is_some_and(|probe| !probe.sample.overlap(span).is_empty()) {
                self.judge(index, true);
            }
        }
    }

    /// A probe that is not filled yet may still be, unless this is its last chance.
    fn judge(&mut self, index: usize, is_last_chance: bool) {
        let Some(Probe { sample, weight, block_len }) = self.probes[index] else { return };
        if memory::resident_bytes(sample).is_ok_and(|bytes| bytes >= sample.len() / 4 * 3) {
            self.credit = (self.credit + weight * REWARD).min(self.limit.max(BASE_LIMIT));
            self.longest_filled = self.longest_filled.max(block_len);
        } else if is_last_chance {
            self.credit = self.credit.saturating_sub(weight * PENALTY);
        } else {
            return;
        }
        self.probes[index] = None;
    }
}
