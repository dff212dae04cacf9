//! The page of [spare words](crate::pool::stock::SpareWord) that the owner shares with one worker.

use crate::os::{Descriptor, Errno, Span, memfd, memory};
use crate::sync::plain::AtomicU64;
use std::sync::Arc;

/// A worker with more growing blocks than this calls the owner for each page that the others add.
pub(super) const COUNT: usize = 512;

pub(super) struct SpareWords(Span);

/// One of the words, which keeps their page mapped.
pub(super) struct Slot {
    words: Arc<SpareWords>,
    index: usize,
}

impl SpareWords {
    /// For the owner. The file is for the worker.
    pub(super) fn create() -> Result<(Arc<Self>, Descriptor), Errno> {
        let file = memfd::create()?;
        memfd::lengthen(&file, memory::page_size())?;
        memfd::allocate(&file, Span::at(0, memory::page_size()))?;
        Ok((Self::map(&file)?, file))
    }

    /// A forked child must not use or drop it.
    pub(super) fn map(file: &Descriptor) -> Result<Arc<Self>, Errno> {
        let page = memfd::map(file, Span::at(0, memory::page_size()))?;
        memory::keep_from_children(page);
        Ok(Arc::new(Self(page)))
    }

    pub(super) fn slot(self: &Arc<Self>, index: usize) -> Option<Slot> {
        (index < COUNT).then(|| Slot { words: self.clone(), index })
    }

    pub(super) fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: the page lives as long as `self`, holds that many words and cannot shrink. Any bytes are valid atomics.
        &(unsafe { &*self.0.as_ptr::<[AtomicU64; COUNT]>() })[index]
    }
}

impl Drop for SpareWords {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and `&mut self` shows that nothing points into it.
        unsafe { memory::unmap(self.0) };
    }
}

impl AsRef<AtomicU64> for Slot {
    fn as_ref(&self) -> &AtomicU64 {
        self.words.word(self.index)
    }
}
