//! Private pages, on the same backing as the heap's. Chunks that are committed whole get huge pages, and idle ones are
//! moved.

use super::{CHUNK, Refusal, Source, Style, Traits};
use crate::error::Error;
use crate::os::backing::{self, Backing, Move, Outcome, PageSize};
use crate::os::{Span, memory};
use crate::settings;

pub(in crate::pool) struct HostSource {
    backing: Backing,
    mapped: Vec<Span>,
    /// Spans that a failed call may have unmapped. They may be someone else's by now.
    lost: Vec<Span>,
    /// Whether a donor could be neither moved nor released. Its addresses count as released, but hold its old bytes.
    has_kept_a_donor: bool,
}

impl HostSource {
    pub(in crate::pool) fn new() -> Self {
        Self { backing: Backing::new(), mapped: Vec::new(), lost: Vec::new(), has_kept_a_donor: false }
    }

    fn check_not_lost(&self, span: Span) -> Result<(), Refusal> {
        if self.lost.iter().all(|lost| lost.overlap(span.outer(CHUNK)).is_empty()) {
            return Ok(());
        }
        Err(Refusal { error: Error::system("move pages")(libc::ENOMEM), is_lost: true })
    }
}

impl Source for HostSource {
    fn traits(&self) -> Traits {
        let (page, align) = (memory::page_size(), Traits::HOST_ALIGN);
        Traits { style: Style::Movable, page, align, slack_percent: 0, slack_bytes: CHUNK }
    }

    fn reserve(&mut self, len: usize) -> Result<Span, Error> {
        let region =
            self.backing.map(0, len, PageSize::Small).ok_or(libc::ENOMEM).map_err(Error::system("map memory"))?;
        self.mapped.push(region);
        Ok(region)
    }

    unsafe fn commit(&mut self, span: Span, donors: &[Span]) -> Result<(), Refusal> {
        let mut unbacked = span.inner(CHUNK);
        for &donor in donors {
            let may_move = self.check_not_lost(span).is_ok() && self.backing.may_move(Move::Reuse);
            // SAFETY: the caller's promise, and the target is still ours.
            let attempt = may_move.then(|| unsafe { self.backing.move_pages(donor, unbacked.start) });
            let (moved, lost) = attempt.unwrap_or_default();
            self.lost.extend(lost);
            unbacked.start += moved;
            if moved < donor.len() {
                // SAFETY: the caller's promise.
                self.has_kept_a_donor |= !unsafe { self.try_release(donor) };
            }
        }
        self.check_not_lost(span)?;
        span.around(span.inner(CHUNK)).into_iter().for_each(|edge| _ = self.backing.forbid_huge_pages(edge));
        if settings::huge_pages() && self.backing.has_huge_pages() {
            self.backing.allow_huge_pages(unbacked);
        }
        Ok(())
    }

    fn commits_zeros(&self) -> bool {
        !self.has_kept_a_donor
    }

    unsafe fn try_release(&mut self, span: Span) -> bool {
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.backing.release(span, memory::split_huge_page) };
        let chunks = span.inner(CHUNK);
        if outcome == Outcome::Lost {
            self.lost.push(span);
        } else if chunks.pieces(CHUNK).any(|chunk| backing::holds_moved_pages(chunk.start))
            // SAFETY: the caller's promise.
            && unsafe { self.backing.remap(chunks, PageSize::Small) } == Outcome::Lost
        {
            self.lost.push(chunks);
            return true;
        }
        outcome != Outcome::Kept
    }
}

impl Drop for HostSource {
    fn drop(&mut self) {
        let mut ours = core::mem::take(&mut self.mapped);
        for &lost in &self.lost {
            ours = ours.into_iter().flat_map(|part| part.around(lost.outer(CHUNK))).collect();
        }
        // SAFETY: rule 2 (the engine outlives its blocks).
        ours.into_iter().filter(|part| !part.is_empty()).for_each(|part| _ = unsafe { self.backing.unmap(part) });
    }
}
