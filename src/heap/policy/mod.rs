//! The heap's decisions, and every constant that tunes them.
//!
//! Nothing here takes a lock, makes a system call or reads a clock. Times and measurements are passed in.

mod churn;
mod costs;
mod fill;
pub(super) mod resize;
pub(super) mod small;
mod spill;

pub(super) use churn::{ChurnMeter, Contention};
pub(super) use costs::FaultCosts;
pub(super) use fill::{Call, FillMeter, Probe, SizeRange, Supply, longest_gap};
pub(super) use spill::{
    HELPED_FROM_SPILLED, RESERVED_BELOW, Stage, Trends, file_len, kept_in_files, resident_in_files,
};

use crate::limit::Level;
use crate::os::backing::CHUNK;
use crate::space::GRANULE;

// Time.

/// The ticks for which unused pages are kept.
pub(super) const AGE: u8 = 5;
/// The ticks for which a bin has to stay unused before it is emptied.
pub(super) const QUIET_TICKS: u32 = 2;

/// A `malloc_trim` within a tick of the last one does nothing, unless this much has been freed since.
pub(super) const WORTH_TRIMMING: usize = 4 << 20;
/// Without a helper, one call makes reclaim's steps for this long. A step that releases a full batch can take as long again.
pub(super) const TIME_FOR_STEPS_NS: u64 = 200_000;

// The helper thread.

/// A heap gets a helper thread when it has grown by this much. Without one, it keeps no more than this idle.
pub(super) const HELPER_FROM: usize = 12 << 20;
/// What stays idle after a heap without a helper has passed that limit, so that one release serves many frees.
pub(super) const KEPT_WITHOUT_HELPER: usize = 8 << 20;
/// How much the helper brings in ahead of a growing heap.
pub(super) const AHEAD: usize = 2 * CHUNK;

/// Whether the helper should work ahead of a heap that uses so much, and has just grown by `step`.
pub(super) fn works_ahead(in_use: usize, step: usize) -> bool {
    in_use >= 16 * AHEAD && step < prefaulted(usize::MAX) + CHUNK
}

// Bringing pages in.

/// Until a process has committed this much itself, it gets no page before it needs it, and no huge page that one block does
/// not cover. Those would be a large share of it.
pub(super) const ROOMY_FROM: usize = 16 * CHUNK;
/// A shorter run of released pages is left to its faults, which cost little more than the call.
pub(super) const MIN_PREFAULTED: usize = 32 << 10;

/// The most that is brought in before a block of `len` bytes is handed out. It halves the cost of the faults, but a short
/// block's `malloc` should take well under a millisecond.
pub(super) fn prefaulted(len: usize) -> usize {
    if len > 2 * CHUNK { 4 * CHUNK } else { CHUNK / 8 }
}

// Giving pages back.

/// Growth that finds nothing to purge raises the ceiling by this much extra, so that it does not look again at once.
pub(super) const HEADROOM: usize = 256 << 10;
/// The most that one batch releases. Other threads cannot use its pages meanwhile.
pub(super) const MAX_BATCH: usize = 4 * CHUNK;
/// How many attempts that find few resident pages one growth makes before it gives up.
pub(super) const MAX_FRUITLESS: usize = 16;
/// The least that is worth breaking a huge page for, while little lies idle.
pub(super) const WORTH_A_HUGE_PAGE: usize = 64 << 10;
/// A shorter span is not worth a system call of its own on the path of `free` or `fork`.
pub(super) const WORTH_RELEASING: usize = 256 << 10;
/// Empty addresses are unmapped in runs of this size, since limits on address space and commit count them.
pub(super) const UNMAP_FROM: usize = 64 << 20;

// The memory limit.

/// A smaller heap that cannot spill does not look for a limit.
pub(super) const LIMIT_FROM: usize = 4 << 20;
/// Growth from this size is shown to other threads and processes before it is committed.
pub(super) const PROMISED_FROM: usize = 1 << 20;

/// After how many bytes of growth, or how many milliseconds, a measurement is out of date.
pub(super) fn next_measurement(level: &Level) -> (usize, u64) {
    let bytes = (level.room().max(0).cast_unsigned() / 32).max(HEADROOM);
    match level.limit {
        0 => (usize::MAX, u64::MAX),
        limit => (bytes, if level.promised < limit / 3 { 200 } else { 10 }),
    }
}

/// How long the helper may leave idle pages unwatched, while other processes of the job may grow at a few GiB a second.
pub(super) fn limit_pause_ms(level: &Level) -> u64 {
    (level.spare(level.resident).max(0).cast_unsigned() as u64 >> 23).clamp(10, 200)
}

// Large blocks.

/// glibc unmaps every longer block when it is freed, and may reuse shorter ones as they are.
pub(super) const GLIBC_UNMAPS_ABOVE: usize = 32 << 20;
/// Where the program's own `mprotect` and `madvise` cannot be seen, a freed block of this size has its protection and
/// advice reset. The calls cost little beside filling it.
pub(super) const RESET_FROM: usize = 2 << 20;
/// `calloc` clears shorter spans without asking whether they are resident.
pub(super) const ALWAYS_CLEAR: usize = 256 << 10;
/// With one page in this many resident, writing zeros costs less than faulting those pages in again.
pub(super) const WRITE_FROM_ONE_IN: usize = 32;
/// The most blocks of one size in a cache.
pub(super) const DEPTH: usize = if cfg!(all(test, loom)) { 2 } else { 16 };

/// How much may lie unused in partly used chunks before it is worth breaking huge pages for.
pub(super) fn slack(in_use: usize, arenas: usize) -> usize {
    arenas * CHUNK + in_use / 16
}

/// The same for the gaps between blocks. Work that lately took `refilled` bytes of purged gaps again earns more.
pub(super) fn gap_slack(in_use: usize, arenas: usize, refilled: usize) -> usize {
    slack(in_use, arenas) + (refilled / 4).min(in_use / 8)
}

/// What is remembered of `refilled` after some ticks.
pub(super) fn fade(refilled: usize, in_use: usize, ticks: u32) -> usize {
    let refilled = refilled.min(in_use);
    refilled - refilled / 32 * ticks.min(32) as usize
}

/// What one purge counts as. A short one costs about as much as this, since it interrupts every thread of the process.
pub(super) fn purge_cost(bytes: usize) -> usize {
    bytes.max(CHUNK / 2)
}

/// Kinds of block that take turns would purge each other's pages without end. So much purging earns a few unused ones.
pub(super) fn earned_by(purged: usize) -> usize {
    (purged / 4).min(KEPT_WITHOUT_HELPER)
}

/// What is remembered of `purged` after some ticks.
pub(super) fn fade_purged(purged: usize, ticks: u32) -> usize {
    purged.min(4 * KEPT_WITHOUT_HELPER) / 8 * 8usize.saturating_sub(ticks as usize)
}

/// The size at which the peaks are sampled next, after a sample at `bytes`.
pub(super) fn next_sample(bytes: usize) -> usize {
    bytes + bytes / 256 + HEADROOM
}

/// How many addresses a zone maps at a time. Limits on address space count them, so it is a small share of a large zone.
pub(super) fn region_step(mapped: usize) -> usize {
    mapped.clamp(CHUNK, (mapped / 16).clamp(32 << 20, 1 << 30)).next_multiple_of(CHUNK)
}

/// The unit at which a block outside the dense zone starts and ends: at most an eighth of its length.
///
/// With few places to start at, blocks of which only the head is written keep using the same pages. The units are also
/// those of the page map's levels, so that the map stays far smaller than the written heads.
pub(super) fn sparse_unit(len: usize) -> usize {
    GRANULE << (4 * ((len / (8 * GRANULE)).max(1).ilog2() / 4).min(3))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparse_unit_wastes_an_eighth_at_most() {
        let units = [GRANULE, 508 << 10, 512 << 10, 8 << 20, 127 << 20, 128 << 20, 1 << 40].map(sparse_unit);
        assert_eq!(units, [GRANULE, GRANULE, 64 << 10, 1 << 20, 1 << 20, 16 << 20, 16 << 20]);
    }

    #[test]
    fn many_short_purges_earn_a_little_which_then_fades() {
        let purged = 1000 * purge_cost(GRANULE);
        assert_eq!([0, 1, 4, 8].map(|ticks| earned_by(fade_purged(purged, ticks)) >> 20), [8, 7, 4, 0]);
        assert!(earned_by(purge_cost(GRANULE)) <= HEADROOM);
    }

    #[test]
    fn regions_grow_with_the_zone() {
        let steps = [0, 6 << 20, 100 << 20, 1 << 30, 1 << 40].map(|mapped| region_step(mapped) >> 20);
        assert_eq!(steps, [2, 6, 32, 64, 1024]);
    }
}
