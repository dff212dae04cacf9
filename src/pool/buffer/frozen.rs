//! A buffer that many can read.

use super::Buffer;
use core::ops::{Bound, Deref, Range, RangeBounds};
use std::sync::Arc;

/// A read-only [`Buffer`], or a part of one, that is cheap to clone. The buffer goes back with the last of them, so
/// one small part that is kept holds all of it.
///
/// It compares, hashes, iterates and prints in hexadecimal as its bytes do.
#[derive(Clone)]
pub struct Frozen {
    pub(super) whole: Arc<Buffer>,
    pub(super) range: Range<usize>,
}

impl Buffer {
    /// Makes it read-only, so that it can be shared. The pages beyond its length go back to the pool.
    pub fn freeze(mut self) -> Frozen {
        // No copy reaches beyond the length.
        self.block.shorten(self.len);
        Frozen { range: 0..self.len(), whole: Arc::new(self) }
    }
}

impl Frozen {
    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A part of it, which keeps the whole buffer from going back.
    ///
    /// # Panics
    /// If the range is out of bounds, as with a slice.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let bounds: (Bound<usize>, Bound<usize>) = (range.start_bound().cloned(), range.end_bound().cloned());
        let part = &self[bounds];
        let start = part.as_ptr().addr() - self.whole.block.span().start;
        Self { whole: self.whole.clone(), range: start..start + part.len() }
    }
}

impl Deref for Frozen {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.whole[self.range.clone()]
    }
}

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
