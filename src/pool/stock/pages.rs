//! A pool's free extents, and the accounts that its budget is kept in.
//!
//! A released extent is whole pages, so a page is committed when any part of it is idle or in use. The *held* pages
//! are those that a span in use touches. Since all others can be released, a request fits the budget when it fits
//! beside the held pages, however the free space is broken up.

use super::index::{ByAddress, require_room};
use super::regions::Regions;
use crate::os::Span;
use crate::pool::source::{Style, Traits};
use crate::space::{Extent, Extents, Id, Pieces, Shape, State};

/// The addresses that a pool with a large budget reserves at first.
const ROOMY_REGION: usize = if usize::BITS < 64 { 64 << 20 } else { 2 << 30 };

/// Pages that a source is to release.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Release {
    pub(in crate::pool) span: Span,
    /// False until the source has released them. It may refuse.
    pub(in crate::pool) is_done: bool,
}

impl From<Span> for Release {
    fn from(span: Span) -> Self {
        Self { span, is_done: false }
    }
}

pub(in crate::pool) struct Pages {
    pub(super) traits: Traits,
    pub(super) extents: Extents<ByAddress<Id>>,
    pub(super) regions: Regions,
    /// The length of each segment, by its start. A page that is in no extent follows each, and keeps them apart.
    pub(super) segments: ByAddress<usize>,
    /// How many spans in use begin or end inside each page.
    sharers: ByAddress<u32>,
    /// The budget, in whole pages.
    pub(in crate::pool) limit: usize,
    pub(in crate::pool) committed: usize,
    pub(super) in_use: usize,
    pub(in crate::pool) held: usize,
    /// Pages of the budget for requests that have been admitted, and are still to be placed.
    pub(in crate::pool) promised: usize,
    /// The recent peak of `in_use`.
    pub(super) peak_in_use: usize,
    /// The pool's tick.
    pub(in crate::pool) now: u32,
}

impl Pages {
    pub(super) fn new(traits: Traits, budget: usize) -> Self {
        Self {
            traits,
            extents: Extents::new(ByAddress::default()),
            regions: Regions::default(),
            segments: ByAddress::default(),
            sharers: ByAddress::default(),
            limit: budget.next_multiple_of(traits.page),
            committed: 0,
            in_use: 0,
            held: 0,
            promised: 0,
            peak_in_use: 0,
            now: 0,
        }
    }

    /// The most that a block of `size` bytes adds to the held pages.
    pub(in crate::pool) fn cost(&self, size: usize) -> usize {
        size.next_multiple_of(self.traits.page)
    }

    pub(in crate::pool) fn has_room_for(&self, bytes: usize) -> bool {
        self.held + self.promised + bytes <= self.limit
    }

    pub(in crate::pool) fn is_over_budget(&self) -> bool {
        self.committed > self.limit
    }

    /// The bytes of the budget that are neither held nor promised.
    pub(in crate::pool) fn room(&self) -> usize {
        self.limit.saturating_sub(self.held + self.promised)
    }

    /// Takes `len` bytes, whole granules, from idle pages, if the budget allows.
    pub(super) fn take_warm(&mut self, len: usize) -> Option<Span> {
        let (idle, span) = self.extents.find_idle(Shape::new(len, 1))?;
        if self.is_too_long_for(idle.span, len) {
            return None;
        }
        self.add_use(span);
        if !self.has_room_for(0) {
            self.remove_use(span);
            return None;
        }
        self.peak_in_use = self.peak_in_use.max(self.in_use);
        self.cut_out(idle, span);
        Some(span)
    }

    pub(in crate::pool) fn put(&mut self, span: Span) {
        self.remove_use(span);
        self.put_idle(span);
    }

    /// Records that the spans in use `old` are `new` from now on, which cover the same bytes.
    pub(in crate::pool) fn regroup(&mut self, old: &[Span], new: &[Span]) {
        old.iter().for_each(|&span| self.remove_use(span));
        new.iter().for_each(|&span| self.add_use(span));
    }

    /// The bytes of the whole pages in `span`, and the pages that it shares with others.
    fn divide(&self, span: Span) -> (usize, impl Iterator<Item = usize> + use<>) {
        let (page, whole) = (self.traits.page, span.inner(self.traits.page));
        let edges = span.around(whole).into_iter().filter(|edge| !edge.is_empty());
        (whole.len(), edges.map(move |edge| edge.outer(page).start))
    }

    /// By how much the held pages shrink when `span`, which is in use, comes back.
    pub(super) fn freed_by(&self, span: Span) -> usize {
        let (whole, edges) = self.divide(span);
        whole + edges.filter(|page| self.sharers.get(page) == Some(&1)).count() * self.traits.page
    }

    pub(super) fn add_use(&mut self, span: Span) {
        let (whole, edges) = self.divide(span);
        self.in_use += span.len();
        self.held += whole;
        for page in edges {
            let sharers = self.sharers.entry(page).or_default();
            self.held += if *sharers == 0 { self.traits.page } else { 0 };
            *sharers += 1;
        }
    }

    pub(super) fn remove_use(&mut self, span: Span) {
        let (whole, edges) = self.divide(span);
        self.in_use -= span.len();
        self.held -= whole;
        for page in edges {
            match self.sharers.remove(&page) {
                Some(sharers @ 2..) => _ = self.sharers.insert(page, sharers - 1),
                _ => self.held -= self.traits.page,
            }
        }
    }

    pub(super) fn cut_out(&mut self, first: Extent, span: Span) -> Pieces {
        require_room(self.extents.reserve(2));
        self.extents.take(first, span)
    }

    pub(super) fn put_idle(&mut self, span: Span) {
        if !span.is_empty() {
            require_room(self.extents.reserve(1));
            self.regions.note_used(span, self.now);
            self.extents.put(span, State::Idle);
        }
    }

    /// Adds addresses that have no pages, and are not counted as committed.
    pub(super) fn put_released(&mut self, mut span: Span) {
        if self.segments.remove(&span.start).is_some() {
            span.end += self.traits.page;
        }
        require_room(self.extents.reserve(1));
        self.extents.put(span, State::Released);
    }

    /// Takes back pages that were not counted as committed while the source tried to release them.
    pub(super) fn put_after_release(&mut self, Release { span, is_done }: Release) {
        if is_done {
            return self.put_released(span);
        }
        self.committed += span.len();
        self.put_idle(span);
    }

    /// The part of an idle span that can be released, in whole `unit`s.
    pub(super) fn releasable(&self, idle: Span, unit: usize) -> Span {
        match self.traits.style {
            Style::Segmented if self.is_segment(idle) => idle,
            Style::Segmented => Span::EMPTY,
            Style::Movable | Style::Fixed => idle.inner(unit),
        }
    }

    /// The least and the best length of a new region for a block of `size` bytes.
    pub(in crate::pool) fn region_len(&self, size: usize) -> (usize, usize) {
        let chunk = self.traits.chunk();
        let least = size.next_multiple_of(chunk) + 3 * chunk;
        // Free space does not merge across regions, so they are far larger than the memory in them.
        let roomy = self.limit.saturating_mul(4).min(ROOMY_REGION).max(self.regions.total_len());
        (least, least.max(roomy.next_multiple_of(chunk)))
    }

    /// Whether `address` lies in one of the pool's regions.
    #[cfg(feature = "allocator-api2")]
    pub(in crate::pool) fn contains(&self, address: usize) -> bool {
        self.regions.contains(address)
    }

    /// The idle and the released extents.
    #[cfg(all(native, any(test, fuzzing)))]
    pub(in crate::pool) fn scan(&self) -> (Vec<Span>, Vec<Span>) {
        let extents = self.extents.scan();
        let spans = |state| extents.iter().filter(move |extent| extent.state == state).map(|extent| extent.span);
        let releasable: usize = spans(State::Idle).map(|span| span.inner(self.traits.page).len()).sum();
        assert_eq!(self.held, self.committed - releasable);
        (spans(State::Idle).collect(), spans(State::Released).collect())
    }

    pub(in crate::pool) fn add_region(&mut self, region: Span) {
        // Without its last page, it cannot touch the next one.
        let usable = Span { end: region.end - self.traits.page, ..region }.inner(self.traits.chunk());
        self.regions.add(usable);
        self.put_released(usable);
    }
}
