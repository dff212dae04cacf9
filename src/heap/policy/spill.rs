//! Which new blocks go to a spill file, and how much of the files may be resident.
//!
//! A block can never be moved to a file once it is handed out. So the last part of the limit is kept for blocks that come and go,
//! for memory outside the heap, and for the files' own pages. A job that never reaches that part pays nothing.

use crate::limit::Level;
use crate::os::backing::CHUNK;

/// Four to each doubling, up to the longest block.
const SIZES: usize = 4 * 44;
/// With less of a limit left, the kernel cannot write pages out as fast as they are filled.
const LEAST_KEPT: usize = 12 * CHUNK;
/// A shorter block gets its disk space at once, unless it is zeroed. Its neighbours will write to the same chunks anyway.
pub(in crate::heap) const RESERVED_BELOW: usize = CHUNK / 2;

/// Where growth goes at a job's present size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub(in crate::heap) enum Stage {
    /// To RAM.
    Far,
    /// To RAM, while it is learned which sizes keep rising.
    Learning,
    /// To a file if its size keeps rising.
    Selective,
    /// To a file.
    Full,
}

impl Stage {
    /// For a job that needs `used` bytes without its idle pages, and asks for `growth` more. The kernel's limits also count
    /// the pages of `other_files`, such as code. A job that `has_overflowed` keeps the room that its temporaries leave at times.
    pub(in crate::heap) fn of(
        level: &Level,
        [used, growth]: [usize; 2],
        other_files: usize,
        has_overflowed: bool,
    ) -> Self {
        let (limit, most) = (level.limit, level.limit / 5 * 2);
        let kept = ((limit / 10).max(LEAST_KEPT) + if level.is_stated { 0 } else { other_files }).min(most);
        match limit {
            0 => Self::Far,
            _ if used.saturating_add(growth) > limit - kept / 2 => Self::Full,
            _ if used > limit - if has_overflowed { most } else { kept } => Self::Selective,
            _ if used > limit / 2 => Self::Learning,
            _ => Self::Far,
        }
    }
}

#[derive(Clone, Copy)]
struct Trend {
    /// How far the live bytes are below their highest.
    below_high: usize,
    /// By how much the highest has risen.
    rise: usize,
    /// The bytes that have been allocated since it last did.
    since_high: usize,
}

/// For each size, whether its live bytes keep rising.
pub(in crate::heap) struct Trends([Trend; SIZES]);

impl Trends {
    pub(in crate::heap) const fn new() -> Self {
        Self([Trend { below_high: 0, rise: 0, since_high: 0 }; _])
    }

    fn of(&mut self, size: usize) -> &mut Trend {
        let doubling = size.max(4).ilog2() as usize;
        &mut self.0[(4 * doubling + (size >> (doubling - 2)) % 4).min(SIZES - 1)]
    }

    /// Counts `bytes` for blocks of `size`, and returns whether that size has lately reached a new high.
    pub(in crate::heap) fn note_alloc(&mut self, size: usize, bytes: usize) -> bool {
        let trend = self.of(size);
        let rise = bytes.saturating_sub(trend.below_high);
        trend.below_high -= bytes - rise;
        trend.rise = trend.rise.saturating_add(rise);
        trend.since_high = if rise > 0 { 0 } else { trend.since_high.saturating_add(bytes) };
        // A long rise earns a long memory, so that a leak which grows once in each epoch stays known.
        trend.since_high < (trend.rise / 4).max(4 * bytes)
    }

    pub(in crate::heap) fn note_free(&mut self, size: usize, bytes: usize) {
        let trend = self.of(size);
        trend.below_high = trend.below_high.saturating_add(bytes);
    }
}

/// With less in its files, a process needs no helper thread to page them out or to give their space back.
pub(in crate::heap) const HELPED_FROM_SPILLED: usize = 6 * CHUNK;

/// The length of the next file, for a process whose files have `total` bytes and may have `most`. Doubling keeps the
/// mappings few.
pub(in crate::heap) fn file_len(total: usize, most: usize) -> usize {
    total.clamp((most / 16).min(1 << 30), 256 << 30).next_multiple_of(CHUNK)
}

/// How much free space the files keep for reuse. More of it would be on disk by now, and be read only to be overwritten.
pub(in crate::heap) fn kept_in_files(limit: usize) -> usize {
    (limit / 12).max(4 * CHUNK)
}

/// How much of a job's spill files may be resident under a stated limit, beside `other_files`. A job that is full of other
/// memory still needs some to make progress.
pub(in crate::heap) fn resident_in_files(level: &Level, other_files: usize) -> usize {
    let spare = level.spare(level.resident + other_files).max(0).cast_unsigned();
    spare.max(level.limit / 16).max(6 * CHUNK)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stage_follows_the_size_and_a_block_that_cannot_fit_always_spills() {
        let level = Level { limit: 1000 << 20, ..Level::UNLIMITED };
        let stage = |mib: [usize; 2], other_files: usize, has_overflowed| {
            Stage::of(&level, mib.map(|mib| mib << 20), other_files << 20, has_overflowed)
        };
        let stages = [[100, 800], [890, 50], [910, 10], [940, 20], [100, 900]].map(|mib| stage(mib, 0, false));
        assert_eq!(stages, [Stage::Far, Stage::Learning, Stage::Selective, Stage::Full, Stage::Full]);
        assert_eq!([stage([650, 1], 0, true), stage([750, 1], 200, false)], [Stage::Selective; 2]);
        assert_eq!(Stage::of(&Level::UNLIMITED, [1 << 40; 2], 0, true), Stage::Far);
    }

    #[test]
    fn a_leaking_size_keeps_rising_beside_temporaries_that_do_not() {
        let (mut trends, [leak, mixed, temporary]) = (Trends::new(), [1 << 20, 3 << 20, 5 << 20]);
        for step in 0..200 {
            let rising = [leak, mixed, mixed, mixed, temporary, temporary].map(|size| trends.note_alloc(size, size));
            [mixed, mixed, temporary, temporary].into_iter().for_each(|size| trends.note_free(size, size));
            assert!(step < 4 || rising == [true, true, true, true, false, false], "{step}: {rising:?}");
        }
    }
}
