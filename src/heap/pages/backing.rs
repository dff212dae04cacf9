//! What goes under a released span that was just taken: idle chunks from elsewhere, huge pages or small ones.

use super::{Pages, Prefault, Purpose, Trust, chunks};
use crate::heap::map::CHUNK;
use crate::os::Span;
use crate::os::memory::{self, Replaced};
use crate::settings;
use crate::space::{Extent, GRANULE, State};

/// A smaller heap gets no huge page: one would be a large share of it.
const HUGE_PAGES_FROM: usize = 8 << 20;
/// Advice is given this far ahead. Each call waits for the faults of all threads in the range that it extends.
const ADVISE_AHEAD: usize = 16 * CHUNK;
/// The most that is moved for one span, since the lock is held meanwhile.
const MAX_GATHERED: usize = 64 * CHUNK;
/// The most that is brought in on small pages before a block is handed out.
const MAX_PREFAULTED: usize = 4 * CHUNK;
/// A shorter gap is left to its faults.
const LEAST_GAP: usize = 32 << 10;
/// How much the helper brings in ahead of a growing heap, and the size from which that is a small share of the heap.
const AHEAD: usize = 2 * CHUNK;
const AHEAD_FROM: usize = 16 * AHEAD;

impl Pages {
    /// Backs `fresh`, a part of a block of `block_len` bytes. Returns a chunk that a failed move has cost, if any.
    pub(super) fn back(&mut self, fresh: Span, block_len: usize, purpose: Purpose) -> Option<Span> {
        let released = |extent: Option<Extent>| extent.filter(|extent| extent.state == State::Released);
        let below = released(self.extents.ending_at(fresh.start));
        let above = released(self.extents.starting_at(fresh.end));
        let run = Span { start: below.map_or(fresh, |e| e.span).start, end: above.map_or(fresh, |e| e.span).end };
        let mut empty = run.inner(CHUNK).overlap(fresh.outer(CHUNK));
        if settings::idle_ms() == 0 && block_len >= CHUNK {
            // Nothing is to be idle, not even the rest of the last chunk.
            empty.around(fresh.inner(CHUNK)).into_iter().for_each(|edge| self.chunks.demote(edge));
            empty = fresh.inner(CHUNK);
        }

        // At the ceiling and with gaps to spare, a gap that is taken again is one that a trade has released.
        if purpose == Purpose::Block && self.excess() > 0 && self.extents.bytes(State::Idle) > self.slack() / 2 {
            self.refilled += fresh.len() - fresh.overlap(empty).len();
        }

        // The neighbours' shares of those chunks share their fate, and must not merge with a source meanwhile.
        let rests = empty.around(fresh);
        for (neighbour, rest) in [below, above].into_iter().zip(rests) {
            if let Some(neighbour) = neighbour.filter(|_| !rest.is_empty()) {
                self.extents.take(neighbour, rest);
            }
        }
        let (gathered, lost) = if purpose == Purpose::Block { self.gather(empty) } else { (0, None) };
        let unbacked = Span { start: empty.start + gathered, ..empty };
        if lost.is_some() {
            self.chunks.demote(unbacked);
        } else if gathered == 0 || !unbacked.is_empty() {
            self.choose_page_size(fresh, unbacked, block_len, purpose);
        }
        let is_left = |rest: &Span| !rest.is_empty() && lost.is_none_or(|lost| !lost.contains(rest.start));
        for rest in rests.into_iter().filter(is_left) {
            if rest.start < unbacked.start || self.is_backed(rest.start) {
                self.put_idle(rest, self.now);
                // With the chunks that may have been planned ahead of it.
                self.frontier = Span::at(rest.outer(CHUNK).start, CHUNK + AHEAD);
            } else {
                self.put(rest, State::Released);
            }
        }
        lost
    }

    /// Moves idle chunks to the start of `empty`, which is far cheaper than releasing them and faulting in new ones.
    /// Returns how many bytes it filled, and a chunk that was lost in the attempt.
    fn gather(&mut self, empty: Span) -> (usize, Option<Span>) {
        let mut gathered = 0;
        loop {
            let wanted = empty.len().min(MAX_GATHERED) - gathered;
            let is_allowed = wanted > 0 && self.may_replace() && self.chunks.has_seams_to_spare() && self.has_room();
            let source = if is_allowed { self.idle_chunks(wanted) } else { None };
            let Some((idle, from)) = source else { return (gathered, None) };
            self.before_release(from);
            // SAFETY: rule 1 (one owner). The source is free, the target holds nothing yet, and we hold the lock.
            let (moved, outcome) = unsafe { memory::move_chunks(from, empty.start + gathered) };
            if !moved.is_empty() {
                self.chunks.note_move(moved, Span::at(empty.start + gathered, moved.len()));
                self.extents.take(idle, moved);
                self.put_released(moved);
                gathered += moved.len();
            }
            if outcome != Replaced::Done {
                self.failed_replacements += 1;
                return (gathered, (outcome == Replaced::Lost).then_some(Span::at(empty.start + gathered, CHUNK)));
            }
        }
    }

    /// `None` for slabs of small blocks, which are packed densely whatever the program does.
    fn trust_for(&mut self, purpose: Purpose) -> Option<&mut Trust> {
        match purpose {
            Purpose::Block | Purpose::Medium => Some(&mut self.trust[0]),
            Purpose::Zeroed => Some(&mut self.trust[1]),
            Purpose::Slab => None,
        }
    }

    /// `empty` is the chunks under `fresh` that have no resident page.
    fn choose_page_size(&mut self, fresh: Span, empty: Span, block_len: usize, purpose: Purpose) {
        let committed = self.committed();
        if committed < HUGE_PAGES_FROM / 2 || !settings::huge_pages() {
            return self.chunks.demote(empty);
        }
        if empty.is_empty() && self.fill_gap(fresh, block_len, purpose) {
            return;
        }
        let untrusted = match self.trust_for(purpose) {
            _ if empty.is_empty() => fresh,
            _ if committed < HUGE_PAGES_FROM => empty,
            Some(trust) => trust.untrusted_part(empty, block_len, committed),
            None => Span::at(empty.end, 0),
        };
        if let Some(trust) = self.trust_for(purpose) {
            trust.watch(untrusted.overlap(fresh), block_len);
        }
        self.chunks.demote(untrusted);
        let trusted = || empty.around(untrusted).into_iter().filter(|part| !part.is_empty());
        let Some(first) = trusted().next() else { return };

        let next = self.extents.starting_at(empty.end).filter(|next| next.state == State::Released);
        let prefault = if self.chunks.can_be_huge() && (purpose == Purpose::Zeroed || self.prices.choose_huge()) {
            let ahead = next.map_or(0, |next| next.span.inner(CHUNK).len().min(ADVISE_AHEAD));
            trusted().for_each(|part| self.chunks.promote(part, if part.end == empty.end { ahead } else { 0 }));
            Prefault::Huge(Span::at(first.overlap(fresh).start, GRANULE))
        } else {
            self.chunks.demote(empty);
            // Probes vouch for a block up to its middle. Unlike a huge page, this does not wait for a first write.
            // The new pages may be the block's last, as after `realloc`.
            let before_middle = fresh.len().saturating_sub(block_len / 2);
            let vouched_for = Span::at(first.start, before_middle.clamp(CHUNK, MAX_PREFAULTED));
            Prefault::Small(first.overlap(vouched_for.outer(CHUNK)))
        };
        // `calloc` promises to leave fresh pages untouched.
        if purpose != Purpose::Zeroed && self.prices.can_prefault() {
            self.prefault.get_or_insert(prefault);
            // After a long block, what lies ahead saves little, and may wait long for its use.
            if let Some(next) = next.filter(|_| fresh.len() < MAX_PREFAULTED) {
                self.plan_ahead(next, matches!(prefault, Prefault::Huge(_)));
            }
        }
    }

    /// Plans to bring in `fresh`, which shares its chunks with other pages, if the program is likely to fill it.
    fn fill_gap(&mut self, fresh: Span, block_len: usize, purpose: Purpose) -> bool {
        let gap = fresh.inner(memory::page_size());
        let is_wanted = purpose == Purpose::Block && gap.len() >= LEAST_GAP && self.prefault.is_none();
        let is_planned = is_wanted && self.prices.can_prefault() && self.trust[0].vouches_for(gap.len(), block_len);
        if is_planned {
            self.prefault = Some(Prefault::Gap(gap));
        }
        is_planned
    }

    /// Makes the first chunks of `next` idle, for the helper to bring in while the program fills those before them.
    fn plan_ahead(&mut self, next: Extent, is_huge: bool) {
        let span = Span::at(next.span.start, AHEAD);
        let is_wanted = self.has_helper && self.in_use() >= AHEAD_FROM && settings::idle_ms() > 0;
        if !is_wanted || !self.ahead.is_empty() || next.span.len() < AHEAD {
            return;
        }
        if is_huge {
            self.chunks.promote(span, 0);
        } else {
            self.chunks.demote(span);
        }
        self.extents.take(next, span);
        self.put_idle(span, self.now);
        self.ahead = span;
    }

    /// Whether the chunk at `address` is about to be resident as a whole.
    pub(in crate::heap) fn is_backed(&self, address: usize) -> bool {
        chunks::is_huge(address) || matches!(self.prefault, Some(Prefault::Small(span)) if span.contains(address))
    }
}
