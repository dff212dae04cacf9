//! A list that only grows, and that threads read without a lock.

use crate::os::{Mapping, Span, memory};
use crate::sync::{self, Lock, Published, Status, array_of, const_fn};

/// # Safety
/// Outside loom, [`Self::empty`] is all zero bytes.
pub(super) unsafe trait Zeroed: Sync + Sized {
    fn empty() -> Self;
}

pub(super) struct Registry<T, const MAX: usize> {
    /// How many there are after the first.
    added: Status,
    /// Each but the first is in a mapping of its own, which lasts as long as the list.
    others: [Published<T>; MAX],
    /// Held while an item is added.
    listing: Lock<()>,
    first: T,
}

impl<T, const MAX: usize> Registry<T, MAX> {
    const_fn! {
        pub(super) fn new(first: T) -> Self {
            Self { added: Status::new(), others: array_of![Published::new(); MAX], listing: Lock::new(()), first }
        }
    }

    #[inline]
    pub(super) fn count(&self) -> usize {
        self.added.get() as usize + 1
    }

    /// The first, for a number that is no item's.
    #[inline]
    pub(super) fn get(&self, index: usize) -> &T {
        let other = self.others.get(index).filter(|_| index > 0);
        // SAFETY: a pointer is null, or an item that lasts as long as `self`.
        other.and_then(|other| unsafe { other.get().as_ref() }).unwrap_or(&self.first)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.count()).map(|index| self.get(index))
    }

    /// Returns the index of a new item, which `prepare` has seen before any other thread.
    #[cold]
    pub(super) fn add(&self, prepare: impl FnOnce(&T)) -> Option<usize>
    where
        T: Zeroed,
    {
        // `fork` has frozen the items that it knows of, and would thaw this one too.
        (self.count() < MAX && !self.is_frozen_here()).then_some(())?;
        let mapping = Mapping::new(size_of::<T>())?;
        let item = mapping.span().as_ptr::<T>();
        // SAFETY: the mapping is new, zeroed, aligned and long enough, and zeros are a `T`.
        prepare(unsafe {
            sync::adopt_zeroed(item, 1, T::empty);
            &*item
        });
        let listing = self.listing.lock();
        let index = self.count();
        self.others.get(index)?.set(item);
        self.added.set(index as u32);
        drop(listing);
        mapping.leak();
        Some(index)
    }

    /// For `fork`: stops the list from growing, and freezes each item's lock.
    pub(super) fn freeze<V>(&self, lock: fn(&T) -> &Lock<V>) {
        self.listing.freeze();
        self.iter().for_each(|item| lock(item).freeze());
    }

    /// # Safety
    /// This thread has frozen the list, and holds no guard of its items.
    pub(super) unsafe fn thaw<V>(&self, lock: fn(&T) -> &Lock<V>) {
        // SAFETY: the caller's promise. No item was added meanwhile.
        unsafe {
            self.iter().for_each(|item| lock(item).thaw());
            self.listing.thaw();
        }
    }

    pub(super) fn is_frozen_here(&self) -> bool {
        self.listing.is_frozen_here()
    }
}

impl<T, const MAX: usize> Drop for Registry<T, MAX> {
    fn drop(&mut self) {
        for item in self.others.iter().map(Published::get).filter(|item| !item.is_null()) {
            // SAFETY: the list is going, and each of these is an item in a mapping of its own.
            unsafe {
                item.drop_in_place();
                memory::unmap(Span::at(item.addr(), size_of::<T>()));
            }
        }
    }
}
