//! A growable array in a mapping of its own, for code that may not call an allocator.
//!
//! Rule 1 (filled prefix): the mapping is the table's alone, and its first `len` items are initialised.

use super::{Span, memory};
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

pub(crate) struct Table<T: Copy> {
    mapping: Span,
    len: usize,
    longest: usize,
    items: PhantomData<T>,
}

impl<T: Copy> Table<T> {
    pub(crate) const fn new() -> Self {
        Self { mapping: Span::EMPTY, len: 0, longest: 0, items: PhantomData }
    }

    pub(crate) fn capacity(&self) -> usize {
        self.mapping.len() / size_of::<T>()
    }

    /// The bytes that it has made resident.
    pub(crate) fn footprint(&self) -> usize {
        (self.longest * size_of::<T>()).next_multiple_of(memory::page_size())
    }

    /// Makes room for `total` items. Room that is never used takes no memory.
    #[must_use]
    pub(crate) fn reserve(&mut self, total: usize) -> bool {
        total <= self.capacity() || self.grow(total.max(2 * self.capacity())) || self.grow(total)
    }

    #[cold]
    fn grow(&mut self, total: usize) -> bool {
        let bytes = (total * size_of::<T>()).next_multiple_of(memory::page_size());
        // SAFETY: rule 1 (filled prefix), and `&mut self` shows that nothing points into the mapping.
        let moved = if self.mapping.is_empty() { None } else { unsafe { memory::enlarge(self.mapping, bytes) } };
        let Some(mapping) = moved.or_else(|| self.copy_to_new_mapping(bytes)) else { return false };
        self.mapping = mapping;
        true
    }

    fn copy_to_new_mapping(&mut self, bytes: usize) -> Option<Span> {
        let mapping = memory::map_small_pages(bytes)?;
        // SAFETY: rule 1 (filled prefix). The new mapping is longer.
        unsafe { mapping.as_ptr::<T>().copy_from_nonoverlapping(self.first(), self.len) };
        // SAFETY: rule 1 (filled prefix). The caller forgets the old mapping.
        unsafe { memory::unmap(self.mapping) };
        Some(mapping)
    }

    /// Appends into reserved room.
    pub(crate) fn push(&mut self, item: T) {
        self.extend([item].into_iter());
    }

    /// Appends into reserved room, as many items as fit.
    #[inline]
    pub(crate) fn extend(&mut self, items: impl Iterator<Item = T>) {
        let (first, mut len) = (self.first(), self.len);
        for (index, item) in (len..self.capacity()).zip(items) {
            // SAFETY: rule 1 (filled prefix). `index` is below the capacity.
            unsafe { first.add(index).write(item) };
            len = index + 1;
        }
        (self.len, self.longest) = (len, self.longest.max(len));
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        Some(self.swap_remove(self.len.checked_sub(1)?))
    }

    pub(crate) fn swap_remove(&mut self, index: usize) -> T {
        let (item, last) = (self[index], self.len - 1);
        self[index] = self[last];
        self.len = last;
        item
    }

    fn first(&self) -> *mut T {
        NonNull::new(self.mapping.as_ptr()).unwrap_or(NonNull::dangling()).as_ptr()
    }
}

impl<T: Copy> Deref for Table<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: rule 1 (filled prefix).
        unsafe { core::slice::from_raw_parts(self.first(), self.len) }
    }
}

impl<T: Copy> DerefMut for Table<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: rule 1 (filled prefix).
        unsafe { core::slice::from_raw_parts_mut(self.first(), self.len) }
    }
}

impl<T: Copy> Drop for Table<T> {
    fn drop(&mut self) {
        // SAFETY: rule 1 (filled prefix).
        unsafe { memory::unmap(self.mapping) };
    }
}
