//! Circular lists through the records of one [`Records`].

use super::{Id, Records};

/// All zero while the record is on no list.
#[derive(Clone, Copy, Default)]
pub(crate) struct Link {
    previous: Id,
    pub(super) next: Id,
}

impl Link {
    pub(crate) fn is_listed(self) -> bool {
        self.previous != 0
    }
}

/// A record with one link for each kind of list that it can be on.
pub(crate) trait Linked: Copy {
    fn link(&self, kind: usize) -> Link;
    fn link_mut(&mut self, kind: usize) -> &mut Link;
}

#[derive(Clone, Copy)]
pub(crate) struct List<const KIND: usize> {
    head: Id,
    len: u32,
}

impl<const KIND: usize> List<KIND> {
    pub(crate) const EMPTY: Self = Self { head: 0, len: 0 };

    pub(crate) fn len(self) -> usize {
        self.len as usize
    }

    pub(crate) fn front(self) -> Option<Id> {
        (self.len > 0).then_some(self.head)
    }

    pub(crate) fn iter<T: Linked>(self, records: &Records<T>) -> impl Iterator<Item = Id> {
        core::iter::successors(self.front(), |&id| Some(records[id].link(KIND).next)).take(self.len())
    }

    pub(crate) fn push_back<T: Linked>(&mut self, records: &mut Records<T>, id: Id) {
        if self.len == 0 {
            self.head = id;
            *records[id].link_mut(KIND) = Link { previous: id, next: id };
        } else {
            let last = core::mem::replace(&mut records[self.head].link_mut(KIND).previous, id);
            records[last].link_mut(KIND).next = id;
            *records[id].link_mut(KIND) = Link { previous: last, next: self.head };
        }
        self.len += 1;
    }

    pub(crate) fn push_front<T: Linked>(&mut self, records: &mut Records<T>, id: Id) {
        self.push_back(records, id);
        self.head = id;
    }

    pub(crate) fn remove<T: Linked>(&mut self, records: &mut Records<T>, id: Id) {
        let Link { previous, next } = records[id].link(KIND);
        records[previous].link_mut(KIND).next = next;
        records[next].link_mut(KIND).previous = previous;
        *records[id].link_mut(KIND) = Link::default();
        if self.head == id {
            self.head = next;
        }
        self.len -= 1;
    }

    /// Makes the front record the last, and returns it.
    pub(crate) fn rotate<T: Linked>(&mut self, records: &Records<T>) -> Option<Id> {
        let id = self.front()?;
        self.head = records[id].link(KIND).next;
        Some(id)
    }
}
