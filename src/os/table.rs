//! A growable array for code that may not call an allocator.
//!
//! It grows by segments, each twice as long as the last. So no item ever moves, and an owner can map the next segment
//! while it holds no lock.
//!
//! Rule 1 (filled prefix): the segments are the table's alone, and its first `len` items are initialised.

use super::{Span, memory};
use core::marker::PhantomData;

/// The items of the first segment.
const FIRST: usize = 128;
/// Enough for nearly 2^31 items.
const SEGMENTS: usize = 24;

/// Zeroed pages, which are unmapped on drop.
pub(crate) struct Mapping(Span);

impl Mapping {
    pub(crate) fn new(len: usize) -> Option<Self> {
        memory::map_small_pages(len).map(Self)
    }

    pub(crate) fn span(&self) -> Span {
        self.0
    }

    /// The pages are the caller's from now on.
    pub(crate) fn leak(self) -> Span {
        core::mem::ManuallyDrop::new(self).0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages are this value's alone.
        unsafe { memory::unmap(self.0) };
    }
}

pub(crate) struct Table<T: Copy> {
    len: usize,
    segment_count: usize,
    starts: [usize; SEGMENTS],
    items: PhantomData<T>,
}

impl<T: Copy> Table<T> {
    pub(crate) const fn new() -> Self {
        Self { len: 0, segment_count: 0, starts: [0; _], items: PhantomData }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn capacity(&self) -> usize {
        (FIRST << self.segment_count) - FIRST
    }

    /// The bytes that it has made resident.
    pub(crate) fn footprint(&self) -> usize {
        (self.len * size_of::<T>()).next_multiple_of(memory::page_size())
    }

    fn segment_bytes(segment: usize) -> usize {
        ((FIRST << segment) * size_of::<T>()).next_multiple_of(memory::page_size())
    }

    /// The length of the mapping that [`Self::add_segment`] takes next.
    pub(crate) fn next_segment_bytes(&self) -> usize {
        Self::segment_bytes(self.segment_count)
    }

    /// Hands the mapping back if it has another length, as it does when another thread has added a segment first.
    #[must_use]
    pub(crate) fn add_segment(&mut self, mapping: Mapping) -> Option<Mapping> {
        if self.segment_count == SEGMENTS || mapping.span().len() != self.next_segment_bytes() {
            return Some(mapping);
        }
        self.starts[self.segment_count] = mapping.leak().start;
        self.segment_count += 1;
        None
    }

    /// Makes room for `total` items. Room that is never used takes no memory.
    #[must_use]
    pub(crate) fn reserve(&mut self, total: usize) -> bool {
        while total > self.capacity() {
            if Mapping::new(self.next_segment_bytes()).is_none_or(|mapping| self.add_segment(mapping).is_some()) {
                return false;
            }
        }
        true
    }

    /// Where an item below the capacity is.
    #[inline]
    fn place(&self, index: usize) -> *mut T {
        let position = index + FIRST;
        let first = self.starts[(position.ilog2() - FIRST.ilog2()) as usize];
        core::ptr::with_exposed_provenance_mut::<T>(first).wrapping_add(position - (1 << position.ilog2()))
    }

    /// Appends into reserved room.
    pub(crate) fn push(&mut self, item: T) {
        assert!(self.len < self.capacity());
        // SAFETY: rule 1 (filled prefix). The place is in a segment.
        unsafe { self.place(self.len).write(item) };
        self.len += 1;
    }

    /// Appends into reserved room, as many items as fit.
    pub(crate) fn extend(&mut self, items: impl Iterator<Item = T>) {
        items.take(self.capacity() - self.len).for_each(|item| self.push(item));
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        let last = *self.get(self.len.checked_sub(1)?)?;
        self.len -= 1;
        Some(last)
    }

    /// Puts the last item in the place of the one at `index`.
    pub(crate) fn swap_remove(&mut self, index: usize) -> T {
        assert!(index < self.len);
        let last = self.pop().expect("an item");
        self.get_mut(index).map_or(last, |item| core::mem::replace(item, last))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..).map_while(|index| self.get(index))
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        // SAFETY: rule 1 (filled prefix).
        (index < self.len).then(|| unsafe { &*self.place(index) })
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        // SAFETY: rule 1 (filled prefix).
        (index < self.len).then(|| unsafe { &mut *self.place(index) })
    }
}

impl<T: Copy> Drop for Table<T> {
    fn drop(&mut self) {
        for (segment, &start) in self.starts[..self.segment_count].iter().enumerate() {
            drop(Mapping(Span::at(start, Self::segment_bytes(segment))));
        }
    }
}
