//! Keeping the spill files' resident pages within a stated limit. Under the kernel's own limits, the kernel does that.
//!
//! A hand goes round the files and takes pages out of the process. What it has passed is written in the next period, and
//! dropped in the one after that, so that a page which is soon used again is still in memory. None of this changes contents,
//! so it does not matter whose a span is.

use super::Space;
use super::Spiller;
use super::files::File;
use super::runs::{View, runs};
use crate::heap::policy;
use crate::os::backing::CHUNK;
use crate::os::process::{self, Resident};
use crate::os::spill::pages;
use crate::os::{Span, memory, now_ms};
use crate::sync::Relaxed;
use crate::sync::plain::{AtomicUsize, TryLock};

const MIN_STEP: usize = CHUNK;
/// The steps in a round of the hand, where those are longer than [`MIN_STEP`].
const STEPS: usize = 256;
const WRITE_PERIOD_MS: u64 = 1000;
/// The kernel maps the neighbours of a page that is read.
const MAPPED_BY_FAULT: usize = 128 << 10;

pub(super) struct Pager {
    /// One thread pages at a time, and no other waits for it.
    turn: TryLock<()>,
    /// The resident bytes of the program's other files.
    other_files: AtomicUsize,
}

/// A stretch of the used parts of the files, which goes on from the last file to the first.
#[derive(Clone, Copy)]
struct Stretch {
    start: usize,
    len: usize,
}

/// It is kept under the lock.
pub(super) struct Hand {
    at: usize,
    /// What it has passed in the last period, and in this one.
    passed: [Stretch; 2],
    /// What is left to be written or dropped in this period.
    unwritten: Stretch,
    period_ends_ms: u64,
}

impl Hand {
    pub(super) const fn new() -> Self {
        let none = Stretch { start: 0, len: 0 };
        Self { at: 0, passed: [none; 2], unwritten: none, period_ends_ms: 0 }
    }
}

impl Space {
    fn round(&self) -> usize {
        self.files.all().iter().map(|file| file.used().len()).sum()
    }

    fn next_in_round(&self, address: usize, len: usize) -> Option<(File, Span)> {
        self.files.next_used(address, len).or_else(|| self.files.next_used(0, len))
    }

    fn move_hand(&mut self) -> Option<(File, Span)> {
        let step = (self.round() / STEPS).next_multiple_of(CHUNK).max(MIN_STEP);
        let (file, span) = self.next_in_round(self.hand.at, step)?;
        self.hand.at = span.end;
        self.hand.passed[1].len = self.hand.passed[1].len.saturating_add(span.len());
        Some((file, span))
    }

    fn next_to_write(&mut self, now_ms: u64) -> Option<(File, Span)> {
        if self.hand.unwritten.len == 0 && now_ms >= self.hand.period_ends_ms {
            let [earlier, later] = self.hand.passed;
            self.hand.unwritten = Stretch { len: earlier.len.saturating_add(later.len).min(self.round()), ..earlier };
            self.hand.passed = [later, Stretch { start: self.hand.at, len: 0 }];
            self.hand.period_ends_ms = now_ms + WRITE_PERIOD_MS;
        }
        let Stretch { start, len } = self.hand.unwritten;
        let next = self.next_in_round(start, len.min(2 * MIN_STEP)).filter(|_| len > 0);
        let rest = |(_, span): (File, Span)| Stretch { start: span.end, len: len - span.len() };
        self.hand.unwritten = next.map_or(Stretch { start, len: 0 }, rest);
        next
    }
}

impl Pager {
    pub(super) const fn new() -> Self {
        Self { turn: TryLock::new(()), other_files: AtomicUsize::new(0) }
    }

    /// Takes all resident file pages for the program's own, if the spill files `have_none`.
    pub(super) fn note_other_files(&self, have_none: bool) {
        have_none.then(Resident::read).flatten().inspect(|own| self.other_files.store(own.files, Relaxed));
    }

    pub(super) fn other_files(&self) -> usize {
        self.other_files.load(Relaxed)
    }

    /// # Safety
    /// The caller is the only thread of a forked child.
    pub(super) unsafe fn restart_in_child(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.turn.reopen(|_, _| ()) };
    }
}

impl Spiller<'_> {
    pub(in crate::heap) fn must_page(&self) -> bool {
        self.spill.needs_helper() && self.limit.level().is_stated
    }

    /// Pages out this process's share of what the job has too much. Returns whether the files are near their allowance.
    #[inline(never)]
    pub(in crate::heap) fn page_out(&self) -> bool {
        let pager = &self.spill.pager;
        let page = |own: Resident| {
            let other_files = pager.other_files.fetch_min(own.files, Relaxed).min(own.files);
            let mapped = own.files - other_files;
            let all = self.limit.gauge().job.report_mapped(mapped);
            let allowed = policy::resident_in_files(&self.limit.level(), other_files);
            if all > allowed {
                // Somewhat below the allowance, so that one call serves many faults.
                let kept = mapped as f64 * (allowed - allowed / 8) as f64 / all as f64;
                self.page_out_until(other_files + kept as usize);
            }
            all > allowed / 2
        };
        self.must_page() && pager.turn.try_with(|()| Resident::read().is_some_and(page)) == Some(true)
    }

    /// Goes on until no more than `files` bytes of all files are resident, but for one round at most.
    fn page_out_until(&self, files: usize) {
        let pager = &self.spill.pager;
        let (mut left, faults) = (self.spill.with_space(|space| space.round()), process::page_faults());
        while let Some(own) = Resident::read().filter(|own| own.files > files) {
            let Some(len) = (left > 0).then(|| self.page_out_next()).flatten() else {
                // What a whole round has left is other files', unless the program has brought it back meanwhile.
                let brought_back = process::page_faults().saturating_sub(faults).saturating_mul(MAPPED_BY_FAULT);
                pager.other_files.fetch_max(own.files.saturating_sub(brought_back), Relaxed);
                return;
            };
            left = left.saturating_sub(len);
        }
    }

    /// Returns the bytes that the hand has passed.
    fn page_out_next(&self) -> Option<usize> {
        let (span, left) = self.spill.exclusively(|| {
            let (file, span) = self.spill.with_space(Space::move_hand)?;
            let open = Span::between(span.start.max(file.sealed_to), span.end);
            if open.is_empty() || !pages::is_one_mapping(Span::between(file.sealed_to, file.top)) {
                return Some((span, span));
            }
            // SAFETY: rule 1 (exclusive changes). The view is all alike there, and the program has put nothing in its place.
            runs(open).filter(|run| run.view == View::Shared).for_each(|run| unsafe { pages::unmap(run.span) });
            Some((span, Span { end: open.start, ..span }))
        })?;
        memory::page_out(left);
        Some(span.len())
    }

    /// For the helper: makes one step of writing and dropping what was paged out. Returns whether there was one.
    pub(in crate::heap) fn write_out(&self) -> bool {
        let now = now_ms();
        let Some((file, span)) = self.spill.with_space(|space| space.next_to_write(now)) else { return false };
        // Writing a page that is mapped again would interrupt the program's threads, so it waits for the next round.
        span.pieces(CHUNK)
            .filter(|&chunk| !file.is_inherited && !pages::is_in_use(chunk))
            .for_each(|chunk| file.disk.write_and_drop(chunk));
        true
    }
}
