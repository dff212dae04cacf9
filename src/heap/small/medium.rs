//! Medium blocks for threads that churn through them.
//!
//! A medium block that is cut to size wastes nothing, but takes the `pages` lock twice. That is the right price for
//! one that is filled and passed on, and far too high for a scratch buffer. So a thread that keeps freeing and
//! allocating in one medium class earns a bin for it, and only then are its requests rounded.

use super::Cache;
use crate::heap::Heap;
use crate::space::GRANULE;
use crate::space::classes::{self, Class};

impl Cache {
    /// Notes that the owner freed a block that was cut to `len` bytes.
    pub(in crate::heap) fn note_large_free(&self, len: usize) {
        if let Some(class) = classes::medium_for(len, GRANULE) {
            self.bin(class).note_call(true);
        }
    }
}

impl Heap {
    /// The medium class that serves this request, if the thread has earned it.
    pub(in crate::heap) fn earned_class(&self, cache: &Cache, size: usize, align: usize) -> Option<&'static Class> {
        let class = classes::medium_for(size, align)?;
        let bin = cache.bin(class);
        if !bin.has_earned() && bin.note_call(false) {
            self.with_central(class, |_| {
                bin.open();
                bin.note_miss();
            });
        }
        bin.has_earned().then_some(class)
    }
}
