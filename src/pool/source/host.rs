//! Private pages. Chunks that are committed whole get huge pages, and idle ones are moved with `mremap`.

use super::{CHUNK, Refusal, Source, Style, Traits};
use crate::error::Error;
use crate::os::Span;
use crate::os::memory::{self, Replaced};
use crate::settings;
use crate::sync::{Relaxed, plain::AtomicUsize};
use std::collections::HashSet;

/// Each chunk that pages were moved to is a mapping of its own, and the kernel allows a process 65,530.
const MAX_SEAMS: usize = 8000;
static SEAMS: AtomicUsize = AtomicUsize::new(0);

pub(in crate::pool) struct HostSource {
    mapped: Vec<Span>,
    /// The chunks that count towards [`SEAMS`].
    moved_to: HashSet<usize>,
    has_huge_pages: bool,
    can_move: bool,
    /// Chunks that a failed call has unmapped. They may be someone else's by now.
    lost: Vec<Span>,
}

impl HostSource {
    pub(in crate::pool) fn new() -> Self {
        let has_huge_pages = settings::huge_pages() && memory::has_huge_pages();
        Self { mapped: Vec::new(), moved_to: HashSet::new(), has_huge_pages, can_move: true, lost: Vec::new() }
    }

    /// Keeps huge pages off the chunks that `span` covers only in part.
    fn make_edges_small(&self, span: Span) -> impl Iterator<Item = Span> + use<> {
        let has_huge_pages = self.has_huge_pages;
        let edges = span.around(span.inner(CHUNK)).into_iter().filter(move |edge| has_huge_pages && !edge.is_empty());
        edges.clone().for_each(|edge| _ = memory::advise_huge(edge.outer(CHUNK), false));
        edges.map(|edge| edge.outer(CHUNK))
    }

    fn check_not_lost(&self, span: Span) -> Result<(), Refusal> {
        if self.lost.iter().all(|lost| lost.overlap(span.outer(CHUNK)).is_empty()) {
            return Ok(());
        }
        Err(Refusal { error: Error::system("move pages")(libc::ENOMEM), is_lost: true })
    }

    /// Moves as much of `donor` to `to` as can be moved, and returns that part.
    ///
    /// # Safety
    /// Rule 3 (free pages).
    unsafe fn try_move(&mut self, donor: Span, to: usize) -> Span {
        let targets = || Span::at(to, donor.len()).pieces(CHUNK).map(|chunk| chunk.start);
        let seams = targets().filter(|chunk| !self.moved_to.contains(chunk)).count();
        if !self.can_move || (seams > 0 && SEAMS.load(Relaxed) + seams > MAX_SEAMS) {
            return Span::at(donor.start, 0);
        }
        SEAMS.fetch_add(seams, Relaxed);
        self.moved_to.extend(targets());
        // SAFETY: the caller's promise.
        let (moved, outcome) = unsafe { memory::move_chunks(donor, to) };
        self.can_move = outcome == Replaced::Done;
        if outcome == Replaced::Lost {
            self.lost.push(Span::at(to + moved.len(), CHUNK));
        }
        moved
    }

    /// Joins released chunks to their neighbours again.
    ///
    /// # Safety
    /// Rule 3 (free pages).
    unsafe fn heal(&mut self, chunks: Span) {
        let seams = chunks.pieces(CHUNK).filter(|chunk| self.moved_to.remove(&chunk.start)).count();
        SEAMS.fetch_sub(seams, Relaxed);
        if seams > 0 && self.can_move {
            // SAFETY: the caller's promise.
            match unsafe { memory::renew(chunks) } {
                Replaced::Done => _ = memory::advise_huge(chunks, false),
                Replaced::Refused => {}
                Replaced::Lost => self.lost.push(chunks),
            }
        }
    }
}

impl Source for HostSource {
    fn traits(&self) -> Traits {
        let (page, align) = (memory::page_size(), Traits::HOST_ALIGN);
        Traits { style: Style::Movable, page, align, slack_percent: 0, slack_bytes: CHUNK }
    }

    fn reserve(&mut self, len: usize) -> Result<Span, Error> {
        let region = memory::map_small_pages(len).ok_or(libc::ENOMEM).map_err(Error::system("map memory"))?;
        self.mapped.push(region);
        Ok(region)
    }

    unsafe fn commit(&mut self, span: Span, donors: &[Span]) -> Result<(), Refusal> {
        let mut unbacked = span.inner(CHUNK);
        for &donor in donors {
            let is_sound = self.check_not_lost(span).is_ok();
            // SAFETY: the caller's promise, and the target is still ours.
            let moved = if is_sound { unsafe { self.try_move(donor, unbacked.start) } } else { Span::EMPTY };
            unbacked.start += moved.len();
            if moved != donor {
                // SAFETY: the caller's promise.
                unsafe { self.release(donor) };
            }
        }
        self.check_not_lost(span)?;
        self.make_edges_small(span).for_each(drop);
        if self.has_huge_pages && !unbacked.is_empty() {
            memory::advise_huge(unbacked, true);
        }
        Ok(())
    }

    unsafe fn release(&mut self, span: Span) {
        let broken = self.make_edges_small(span);
        // SAFETY: the caller's promise.
        unsafe { memory::release(span) };
        broken.for_each(memory::split_huge_page);
        // SAFETY: the caller's promise.
        unsafe { self.heal(span.inner(CHUNK)) };
    }
}

impl Drop for HostSource {
    fn drop(&mut self) {
        SEAMS.fetch_sub(self.moved_to.len(), Relaxed);
        let mut ours = core::mem::take(&mut self.mapped);
        for &lost in &self.lost {
            ours = ours.into_iter().flat_map(|part| part.around(lost)).collect();
        }
        // SAFETY: rule 2 (the engine outlives its blocks).
        ours.into_iter().for_each(|part| _ = unsafe { memory::unmap(part) });
    }
}
