//! The word through which a worker grows a block into its spare without calling the pool's owner.
//!
//! It lies in memory that both processes map, and holds two lengths: how much of the spare the worker has *claimed*, and
//! the *limit* up to which it may claim. The worker only raises the first and the owner only lowers the second, each in
//! one atomic step. So neither ever waits for the other, and a process that dies leaves nothing half done.

use crate::space::GRANULE;
use crate::sync::{Relaxed, plain::AtomicU64};

/// Lengths are bytes, in whole granules.
#[derive(Clone, Copy)]
pub(in crate::pool) struct SpareWord<'a>(pub(in crate::pool) &'a AtomicU64);

fn pack(claimed: usize, limit: usize) -> u64 {
    let granules = |bytes: usize| u64::from(u32::try_from(bytes / GRANULE).unwrap_or(u32::MAX));
    granules(claimed) << 32 | granules(limit)
}

fn unpack(word: u64) -> (usize, usize) {
    ((word >> 32) as usize * GRANULE, word as u32 as usize * GRANULE)
}

impl SpareWord<'_> {
    /// For the owner: lets the worker claim up to `limit`.
    pub(super) fn open(self, limit: usize) {
        self.0.store(pack(0, limit), Relaxed);
    }

    /// For the owner of a spare of `len` bytes. It does not trust the worker to have kept within those.
    pub(super) fn claimed(self, len: usize) -> usize {
        unpack(self.0.load(Relaxed)).0.min(len)
    }

    /// For the owner: cuts the unclaimed part of a spare of `len` bytes to what `kept` says. Returns the spare's length.
    pub(super) fn cut(self, len: usize, kept: impl Fn(usize) -> usize) -> usize {
        let mut limit = len;
        let _ = self.0.fetch_update(Relaxed, Relaxed, |word| {
            let claimed = unpack(word).0.min(len);
            limit = claimed + kept(len - claimed);
            Some(pack(claimed, limit))
        });
        limit
    }

    /// For the worker: takes `more` bytes, if they are left.
    pub(in crate::pool) fn claim(self, more: usize) -> bool {
        let raise = |word| {
            let (claimed, limit) = unpack(word);
            (more <= limit.saturating_sub(claimed)).then(|| pack(claimed + more, limit))
        };
        self.0.fetch_update(Relaxed, Relaxed, raise).is_ok()
    }
}
