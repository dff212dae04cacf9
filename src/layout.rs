//! The one form in which snapshots pass between processes, and between copies of this crate: a run of 64-bit words.
//!
//! | Words | Hold |
//! |---|---|
//! | 4 | Hits, misses, waits, and the nanoseconds waited |
//! | 4 | The budget's limit, room, waiting requests and wanted bytes. Without a budget the limit is 0 |
//! | 7 and 7 | The current terms and their peaks, in the order of [`Usage`] |
//! | 1 | The number of size classes |
//! | 5 for each | The fields of [`ClassStats`] |
//!
//! A heap's snapshot has zeros for the first eight. The wheel's `_stats.py` reads this too.

use crate::metrics::{Budget, ClassStats, PoolStats, Stats, Usage};
use crate::space::classes::ROWS;
use core::time::Duration;

/// The most words of one snapshot.
pub const STATS_WORDS: usize = 23 + 5 * (ROWS - 1);
/// No size is this large, so sums of those that are read cannot overflow. A budget may be.
const SIZE_LIMIT: u64 = 1 << 48;

/// The words are made one at a time, so that a call inside `malloc` needs little stack.
pub fn stats_to_words(stats: &PoolStats) -> impl Iterator<Item = u64> {
    let PoolStats { memory, hits, misses, waits, waited, budget } = stats;
    let terms = [&memory.current, &memory.peak].into_iter().flat_map(|usage| usage.terms());
    let rows = memory.classes().iter().flat_map(|row| [row.size, row.slabs, row.live, row.cached, row.stranded]);
    let sizes = terms.chain([memory.classes().len()]).chain(rows);
    let counts = [*hits, *misses, *waits, waited.as_nanos() as u64].into_iter();
    counts.chain(budget_to_words(*budget)).chain(sizes.map(|size| size as u64))
}

/// No budget has the limit 0.
pub(crate) fn budget_to_words(budget: Option<Budget>) -> [u64; 4] {
    budget.map_or([0; 4], |budget| [budget.limit, budget.room, budget.waiting, budget.wanted].map(|value| value as u64))
}

pub(crate) fn budget_from_words(words: &[u64; 4]) -> Option<Budget> {
    let [limit, room, waiting, wanted] = words.map(|word| word as usize);
    (limit != 0).then_some(Budget { limit, room, waiting, wanted })
}

/// `None` for words that are no size.
pub fn usage_from_words(words: &[u64; 7]) -> Option<Usage> {
    let [committed, live, cached, stranded, idle, metadata, spilled] = sizes_from_words(words)?;
    Some(Usage { committed, live, cached, stranded, idle, metadata, spilled })
}

/// `None` unless `words` begins with a whole snapshot.
pub fn stats_from_words(words: &[u64]) -> Option<PoolStats> {
    let (&[hits, misses, waits, waited], words) = words.split_first_chunk()?;
    let (budget, words) = words.split_first_chunk()?;
    let (current, words) = words.split_first_chunk()?;
    let (peak, words) = words.split_first_chunk()?;
    let (&class_count, words) = words.split_first().filter(|&(&count, _)| count < ROWS as u64)?;
    let class = |row| {
        sizes_from_words(row).map(|[size, slabs, live, cached, stranded]| ClassStats {
            size,
            slabs,
            live,
            cached,
            stranded,
        })
    };
    let rows: Option<Vec<_>> = words.as_chunks().0.get(..class_count as usize)?.iter().map(class).collect();
    let memory = Stats::new(usage_from_words(current)?, usage_from_words(peak)?, &rows?);
    let budget = budget_from_words(budget);
    Some(PoolStats { memory, hits, misses, waits, waited: Duration::from_nanos(waited), budget })
}

/// `None` if one is too large to be a size.
pub fn sizes_from_words<const N: usize>(words: &[u64; N]) -> Option<[usize; N]> {
    words.iter().all(|&word| word < SIZE_LIMIT).then(|| words.map(|word| word as usize))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_snapshot_comes_back_whole_or_not_at_all() {
        let usage = |first: u64| usage_from_words(&core::array::from_fn(|term| first + term as u64)).unwrap();
        let rows: Vec<_> =
            (1..ROWS).map(|size| ClassStats { size, slabs: 1, live: 2, cached: 3, stranded: 4 * size }).collect();
        let stats = PoolStats {
            memory: Stats::new(usage(10), usage(20), &rows),
            hits: u64::MAX,
            misses: 2,
            waits: 3,
            waited: Duration::from_nanos(4),
            budget: Some(Budget { limit: 1 << 55, room: 6, waiting: 7, wanted: 8 }),
        };
        let mut words: Vec<_> = stats_to_words(&stats).collect();
        assert_eq!((words.len(), stats_from_words(&words)), (STATS_WORDS, Some(stats)));
        assert!((0..STATS_WORDS).all(|len| stats_from_words(&words[..len]).is_none()));
        words[9] = SIZE_LIMIT;
        assert_eq!(stats_from_words(&words), None);
    }
}
