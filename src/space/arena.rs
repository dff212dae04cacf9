//! Records that are named by small numbers, so that the table under them may move.

use super::Linked;
use crate::os::Table;
use core::ops::{Index, IndexMut};

/// Counts from 1, so that 0 can mean none.
pub(crate) type Id = u32;

pub(crate) struct Arena<T: Copy> {
    records: Table<T>,
    /// Removed records, chained through their first link.
    spare: Id,
    count: usize,
}

impl<T: Copy + Linked> Arena<T> {
    pub(crate) const fn new() -> Self {
        Self { records: Table::new(), spare: 0, count: 0 }
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn footprint(&self) -> usize {
        self.records.footprint()
    }

    /// Makes room for `more` insertions.
    #[must_use]
    pub(crate) fn reserve(&mut self, more: usize) -> bool {
        self.count + more < Id::MAX as usize && self.records.reserve(self.count + more)
    }

    /// Inserts into reserved room.
    pub(crate) fn insert(&mut self, record: T) -> Id {
        self.count += 1;
        let id = self.spare;
        if id == 0 {
            debug_assert!(self.records.len() < self.records.capacity());
            self.records.push(record);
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
        self.records.get((id as usize).wrapping_sub(1))
    }

    /// Every record, removed ones included.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn records(&self) -> impl Iterator<Item = (Id, &T)> {
        (1..).zip(self.records.iter())
    }
}

impl<T: Copy> Index<Id> for Arena<T> {
    type Output = T;

    fn index(&self, id: Id) -> &T {
        &self.records[id as usize - 1]
    }
}

impl<T: Copy> IndexMut<Id> for Arena<T> {
    fn index_mut(&mut self, id: Id) -> &mut T {
        &mut self.records[id as usize - 1]
    }
}
