//! The free parts of an address space. What is not listed here is in use, being released or not ours.
//!
//! Neighbours in the same state are always merged. An extent is found from its edges, through a tag on its first
//! and last granule. Tags need not be cleared: one counts only if the record that it names agrees.

use super::bins::{BINS, Bins, bin_of};
use super::{GRANULE, Id, Link, Linked, Records};
use crate::os::{Span, Table};

/// A word for each granule. Reading one that was never set, or was overwritten since, may give anything.
pub(crate) trait Tags {
    fn get(&self, granule: usize) -> Id;
    fn set(&mut self, granule: usize, id: Id);
    /// Says that a tag is no longer needed.
    fn clear(&mut self, _granule: usize) {}

    /// The tag of the extent that ends at `end`. By default it is that of the extent's last granule.
    fn get_end(&self, end: usize) -> Id {
        self.get(end.wrapping_sub(GRANULE))
    }

    fn set_end(&mut self, end: usize, id: Id) {
        self.set(end - GRANULE, id);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    /// Resident, as far as we know, with any contents.
    #[default]
    Idle,
    /// Mapped, not resident, and zero when read.
    Released,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) span: Span,
    pub(crate) state: State,
}

#[derive(Clone, Copy)]
pub(crate) struct Node {
    extent: Extent,
    link: Link,
}

impl Linked for Node {
    fn link(&self, _: usize) -> Link {
        self.link
    }

    fn link_mut(&mut self, _: usize) -> &mut Link {
        &mut self.link
    }
}

/// What a taken span was made of, in address order. Neighbours differ in their state, or they would have been merged.
#[derive(Clone, Copy)]
pub(crate) struct Pieces {
    start: usize,
    ends: [usize; Pieces::MAX],
    count: u8,
    first_state: State,
}

impl Pieces {
    pub(crate) const MAX: usize = 8;
    pub(crate) const NONE: Self = Self { start: 0, ends: [0; Self::MAX], count: 0, first_state: State::Idle };

    #[inline]
    pub(crate) fn spans(&self, state: State) -> impl Iterator<Item = Span> {
        let indices = (usize::from(state != self.first_state)..self.count.into()).step_by(2);
        indices.map(|index| Span {
            start: index.checked_sub(1).map_or(self.start, |below| self.ends[below]),
            end: self.ends[index],
        })
    }

    #[inline]
    pub(crate) fn has(&self, state: State) -> bool {
        self.count > u8::from(state != self.first_state)
    }
}

/// A walk over the extents of one state, longest first, that may be paused while the map changes.
#[derive(Clone, Copy)]
pub(crate) struct Tour {
    state: State,
    bin: usize,
    last_bin: usize,
    left_in_bin: usize,
}

impl Tour {
    /// Over the extents that have about `len` bytes or more.
    pub(crate) fn over(state: State, len: usize) -> Self {
        Self { state, bin: BINS, last_bin: bin_of(len), left_in_bin: 0 }
    }

    /// Allows for the rest of an extent that was only partly taken.
    pub(crate) fn revisit(&mut self) {
        self.left_in_bin += 1;
    }
}

pub(crate) struct Extents<T> {
    tags: T,
    nodes: Records<Node>,
    bins: [Bins; 2],
    bytes: [usize; 2],
}

impl<T: Tags> Extents<T> {
    pub(crate) const fn new(tags: T) -> Self {
        Self { tags, nodes: Records::new(), bins: [Bins::new(), Bins::new()], bytes: [0; 2] }
    }

    pub(crate) fn bytes(&self, state: State) -> usize {
        self.bytes[state as usize]
    }

    pub(crate) fn footprint(&self) -> usize {
        self.nodes.footprint()
    }

    /// Makes room for `more` calls of [`Self::put`] or [`Self::take`]. Each adds one extent at most.
    #[must_use]
    pub(crate) fn reserve(&mut self, more: usize) -> bool {
        self.nodes.reserve(more)
    }

    /// How many such calls there is room for.
    pub(crate) fn room(&self) -> usize {
        self.nodes.room()
    }

    /// For an owner that may not make room under its lock.
    pub(crate) fn table(&mut self) -> &mut Table<Node> {
        self.nodes.table()
    }

    fn tagged(&self, tag: Id) -> Option<Extent> {
        self.nodes.get(tag).filter(|node| node.link.is_listed()).map(|node| node.extent)
    }

    pub(crate) fn starting_at(&self, address: usize) -> Option<Extent> {
        self.tagged(self.tags.get(address)).filter(|extent| extent.span.start == address)
    }

    pub(crate) fn ending_at(&self, address: usize) -> Option<Extent> {
        self.tagged(self.tags.get_end(address)).filter(|extent| extent.span.end == address)
    }

    fn insert(&mut self, extent: Extent) {
        let Extent { span, state } = extent;
        let id = self.nodes.insert(Node { extent, link: Link::default() });
        self.tags.set(span.start, id);
        self.tags.set_end(span.end, id);
        self.bins[state as usize].insert(&mut self.nodes, id, span.len());
        self.bytes[state as usize] += span.len();
    }

    fn remove(&mut self, Extent { span, state }: Extent) {
        let id = self.tags.get(span.start);
        self.bins[state as usize].remove(&mut self.nodes, id, span.len());
        self.nodes.remove(id);
        self.tags.clear(span.start);
        self.tags.clear(span.end - GRANULE);
        self.bytes[state as usize] -= span.len();
    }

    /// Adds a span that is not empty, and returns the extent that it became part of.
    pub(crate) fn put(&mut self, mut span: Span, state: State) -> Extent {
        for neighbour in [self.ending_at(span.start), self.starting_at(span.end)].into_iter().flatten() {
            if neighbour.state == state {
                self.remove(neighbour);
                span = Span { start: span.start.min(neighbour.span.start), end: span.end.max(neighbour.span.end) };
            }
        }
        let extent = Extent { span, state };
        self.insert(extent);
        extent
    }

    /// Takes out `span`, which begins in `first` and goes on through at most [`Pieces::MAX`] extents.
    pub(crate) fn take(&mut self, first: Extent, span: Span) -> Pieces {
        let mut pieces = Pieces { start: span.start, first_state: first.state, ..Pieces::NONE };
        let mut next = Some(first);
        while let Some(extent) = next {
            self.remove(extent);
            for rest in extent.span.around(span).into_iter().filter(|rest| !rest.is_empty()) {
                self.insert(Extent { span: rest, ..extent });
            }
            pieces.ends[pieces.count as usize] = extent.span.end.min(span.end);
            pieces.count += 1;
            next = if extent.span.end < span.end { self.starting_at(extent.span.end) } else { None };
        }
        pieces
    }

    /// The extents of each filled bin that could hold `len` bytes, shortest bin first.
    pub(crate) fn bins_from(&self, state: State, len: usize) -> impl Iterator<Item = impl Iterator<Item = Extent>> {
        let bins = &self.bins[state as usize];
        let mut from = bin_of(len);
        core::iter::from_fn(move || {
            let bin = bins.at_or_above(from)?;
            from = bin + 1;
            Some(self.in_bin(bins, bin))
        })
    }

    /// In descending order of length, to within a bin's width.
    pub(crate) fn longest(&self, state: State) -> impl Iterator<Item = Extent> {
        let bins = &self.bins[state as usize];
        core::iter::successors(bins.below(BINS), |&bin| bins.below(bin)).flat_map(|bin| self.in_bin(bins, bin))
    }

    fn in_bin(&self, bins: &Bins, bin: usize) -> impl Iterator<Item = Extent> {
        bins.list(bin).iter(&self.nodes).map(|id| self.nodes[id].extent)
    }

    /// The next extent of a tour.
    pub(crate) fn visit(&mut self, tour: &mut Tour) -> Option<Extent> {
        let bins = &mut self.bins[tour.state as usize];
        while tour.left_in_bin == 0 || bins.list(tour.bin).len() == 0 {
            tour.bin = bins.below(tour.bin).filter(|&bin| bin >= tour.last_bin)?;
            tour.left_in_bin = bins.list(tour.bin).len();
        }
        tour.left_in_bin -= 1;
        bins.rotate(&self.nodes, tour.bin).map(|id| self.nodes[id].extent)
    }

    /// Checks the map's own rules, and returns its extents.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn scan(&self) -> Vec<Extent> {
        let mut all = Vec::new();
        for state in [State::Idle, State::Released] {
            let extents: Vec<_> = self.longest(state).collect();
            assert_eq!(extents.iter().map(|extent| extent.span.len()).sum::<usize>(), self.bytes(state));
            for &extent in &extents {
                assert!(extent.state == state && !extent.span.is_empty());
                assert_eq!(extent.span.inner(GRANULE), extent.span);
                assert_eq!(self.starting_at(extent.span.start), Some(extent));
                assert_eq!(self.ending_at(extent.span.end), Some(extent));
                assert!(self.starting_at(extent.span.end).is_none_or(|next| next.state != state), "not merged");
            }
            all.extend(extents);
        }
        assert_eq!(all.len(), self.nodes.count());
        all
    }
}
