//! The state of each chunk's mapping, and the count of seams between mappings.
//!
//! A chunk that is marked huge is released either whole or not at all. Before a hole is made in it, it is marked
//! small, or `khugepaged` would fill the hole again.

use crate::heap::map::{CHUNK, MAP};
use crate::os::{Span, Table, memory};
use crate::settings;

const OURS: u32 = 1;
const HUGE: u32 = 2;
/// Unmapped by us, so possibly someone else's by now.
const FORMER: u32 = 4;
/// The bits above the flags tell apart the moves that brought pages here. They are 0 for pages that never moved.
const ORIGIN: u32 = 8;

/// The kernel allows a process 65,530 mappings by default, and the program needs its share.
const MAX_SEAMS: usize = 2000;

pub(in crate::heap) fn is_ours(address: usize) -> bool {
    MAP.chunk(address) & OURS != 0
}

pub(in crate::heap) fn was_ours(address: usize) -> bool {
    MAP.chunk(address) == FORMER
}

pub(in crate::heap) fn is_huge(address: usize) -> bool {
    MAP.chunk(address) & HUGE != 0
}

/// Gives `span` the advice that its chunks are meant to have, whatever its user asked for.
pub(in crate::heap) fn restore_advice(mut span: Span) {
    while !span.is_empty() {
        let huge = is_huge(span.start);
        let end = span.pieces(CHUNK).find(|piece| is_huge(piece.start) != huge).map_or(span.end, |piece| piece.start);
        memory::advise_huge(Span { end, ..span }, huge);
        span.start = end;
    }
}

pub(super) struct Chunks {
    seams: usize,
    moves: u32,
    broken: Table<Span>,
    kernel_has_huge_pages: Option<bool>,
}

impl Chunks {
    pub(super) const fn new() -> Self {
        Self { seams: 0, moves: 0, broken: Table::new(), kernel_has_huge_pages: None }
    }

    pub(super) fn can_be_huge(&mut self) -> bool {
        settings::huge_pages() && *self.kernel_has_huge_pages.get_or_insert_with(memory::has_huge_pages)
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.seams >= MAX_SEAMS
    }

    /// Whether seams may be spent on mere speed.
    pub(super) fn has_seams_to_spare(&self) -> bool {
        self.seams < MAX_SEAMS / 2
    }

    fn update(&mut self, chunks: Span, change: impl Fn(usize) -> u32) {
        let mapping = |address| if is_ours(address) { MAP.chunk(address) } else { 0 };
        let seams_at = |at: usize| {
            [at.wrapping_sub(CHUNK), at + CHUNK].into_iter().filter(|&next| mapping(next) != mapping(at)).count()
        };
        for chunk in chunks.pieces(CHUNK) {
            self.seams = self.seams.saturating_sub(seams_at(chunk.start));
            MAP.set_chunk(chunk.start, change(chunk.start));
            self.seams += seams_at(chunk.start);
        }
    }

    /// Records a span that was just mapped. Huge pages are forbidden, for systems that give them unasked.
    pub(super) fn adopt(&mut self, span: Span) {
        memory::advise_huge(span, false);
        self.update(span.inner(CHUNK), |_| OURS);
    }

    pub(super) fn disown(&mut self, span: Span) {
        self.update(span.inner(CHUNK), |_| FORMER);
    }

    /// Asks for huge pages on chunks that have no resident page, and if that takes a call, `ahead` more such bytes.
    pub(super) fn promote(&mut self, chunks: Span, ahead: usize) {
        let is_needed = chunks.pieces(CHUNK).any(|chunk| !is_huge(chunk.start));
        let has_room = !self.is_crowded() || is_huge(chunks.start.wrapping_sub(CHUNK));
        let chunks = Span::at(chunks.start, chunks.len() + ahead);
        if is_needed && has_room && memory::advise_huge(chunks, true) {
            self.update(chunks, |chunk| MAP.chunk(chunk) | HUGE);
        }
    }

    /// Demotes the chunks that `hole` touches, and notes them for splitting.
    pub(super) fn break_up(&mut self, hole: Span) {
        for piece in hole.pieces(CHUNK).filter(|piece| is_huge(piece.start)) {
            if self.broken.reserve(self.broken.len() + 1) {
                self.broken.push(piece.outer(CHUNK));
            }
        }
        self.demote(hole);
    }

    pub(super) fn next_broken(&mut self) -> Option<Span> {
        core::iter::from_fn(|| self.broken.pop()).find(|chunk| is_ours(chunk.start) && !is_huge(chunk.start))
    }

    /// Forbids new huge pages on the chunks that `span` touches.
    pub(super) fn demote(&mut self, span: Span) {
        let mut chunks = span.outer(CHUNK);
        if span.is_empty() || !chunks.pieces(CHUNK).any(|chunk| is_huge(chunk.start)) {
            return;
        }
        // Demoting a whole run makes no new seam.
        while self.is_crowded() && is_huge(chunks.start.wrapping_sub(CHUNK)) {
            chunks.start -= CHUNK;
        }
        while self.is_crowded() && is_huge(chunks.end) {
            chunks.end += CHUNK;
        }
        memory::advise_huge(chunks, false);
        self.update(chunks, |chunk| MAP.chunk(chunk) & !HUGE);
    }

    /// Records a move. Advice travels with pages, and so do the seams between them.
    pub(super) fn note_move(&mut self, from: Span, to: Span) {
        self.moves = self.moves.wrapping_add(1);
        let origin = self.moves.wrapping_mul(0x9e37_79b1).wrapping_mul(2 * ORIGIN);
        self.update(to, |chunk| (MAP.chunk(chunk - to.start + from.start) ^ origin) | ORIGIN);
    }

    /// Whether an empty chunk gains from being mapped anew: that joins a moved one to its neighbours, and drops a
    /// small one's page table, which before Linux 6.14 would rule out a huge page there.
    pub(super) fn is_worn(&mut self, chunk: usize) -> bool {
        MAP.chunk(chunk) >= ORIGIN || (!is_huge(chunk) && self.can_be_huge())
    }
}
