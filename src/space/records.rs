//! Records that are named by small numbers, which fit in the page map and in short links.

use super::Linked;
use crate::os::Table;
use core::ops::{Index, IndexMut};

/// Counts from 1, so that 0 can mean none.
pub(crate) type Id = u32;

pub(crate) struct Records<T: Copy> {
    table: Table<T>,
    /// Removed records, chained through their first link.
    spare: Id,
    count: usize,
}

impl<T: Copy + Linked> Records<T> {
    pub(crate) const fn new() -> Self {
        Self { table: Table::new(), spare: 0, count: 0 }
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn footprint(&self) -> usize {
        self.table.footprint()
    }

    /// How many insertions there is room for.
    pub(crate) fn room(&self) -> usize {
        self.table.capacity() - self.count
    }

    /// For an owner that may not make room under its lock.
    pub(crate) fn table(&mut self) -> &mut Table<T> {
        &mut self.table
    }

    /// Makes room for `more` insertions.
    #[must_use]
    pub(crate) fn reserve(&mut self, more: usize) -> bool {
        self.count + more < Id::MAX as usize && self.table.reserve(self.count + more)
    }

    /// Inserts into reserved room.
    pub(crate) fn insert(&mut self, record: T) -> Id {
        self.count += 1;
        let id = self.spare;
        if id == 0 {
            debug_assert!(self.table.len() < self.table.capacity());
            self.table.push(record);
            return self.count as Id;
        }
        self.spare = self[id].link(0).next;
        self[id] = record;
        id
    }

    /// The record stays readable, as it is, until its id is used again.
    pub(crate) fn remove(&mut self, id: Id) {
        self[id].link_mut(0).next = self.spare;
        self.spare = id;
        self.count -= 1;
    }

    /// Takes any number, and may give a removed record.
    pub(crate) fn get(&self, id: Id) -> Option<&T> {
        self.table.get((id as usize).wrapping_sub(1))
    }

    /// Every record, removed ones included.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn records(&self) -> impl Iterator<Item = (Id, &T)> {
        (1..=self.table.len() as Id).map(|id| (id, &self[id]))
    }
}

impl<T: Copy> Index<Id> for Records<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id) -> &T {
        self.table.get(id as usize - 1).expect("the id of a record")
    }
}

impl<T: Copy> IndexMut<Id> for Records<T> {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.table.get_mut(id as usize - 1).expect("the id of a record")
    }
}
