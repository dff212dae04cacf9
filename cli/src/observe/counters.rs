//! Reading what heaps, pools and programs send: boards of counters, and marks. Nothing in them is trusted.

use millpond::__private::layout::{sizes_from_words, stats_from_words, usage_from_words};
use millpond::__private::watch::{Counters, HeapPlaces, MARK, Origin, checksum};

/// `None` unless the words are one whole snapshot.
pub fn decode(words: &[u64]) -> Option<Counters> {
    let (_, words) = words.split_first().filter(|&(&sum, words)| sum == checksum(words))?;
    let (sizes, words) = words.split_first_chunk()?;
    let [origin, low_water_gap, unwritten, unwritten_counts, map, map_len, state, state_len] = sizes_from_words(sizes)?;
    let (inherited, words) = words.split_first_chunk()?;
    let origin = *[Origin::Heap, Origin::HostPool, Origin::SharedPool, Origin::DevicePool].get(origin)?;
    Some(Counters {
        origin,
        low_water_gap,
        unwritten,
        unwritten_counts,
        places: HeapPlaces { map, map_len, state, state_len },
        inherited: usage_from_words(inherited)?,
        stats: stats_from_words(words)?,
    })
}

/// A mark's time by `now_ms`, and its label. `None` for any other message.
pub fn decode_mark(message: &[u8]) -> Option<(u64, &str)> {
    let (&clock, label) = message.strip_prefix(MARK)?.split_first_chunk()?;
    Some((u64::from_ne_bytes(clock), str::from_utf8(label).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use millpond::__private::watch::COUNTER_WORDS;

    #[test]
    fn a_board_comes_back_whole_or_not_at_all() {
        let pool = millpond::Pool::builder().budget(1 << 20).host().unwrap();
        let (_buffer, inherited) = (pool.take(100).unwrap(), usage_from_words(&[1, 2, 3, 4, 5, 6, 7]).unwrap());
        let counters = Counters {
            origin: Origin::SharedPool,
            low_water_gap: 6,
            unwritten: 7,
            unwritten_counts: 8,
            places: HeapPlaces { map: 9, map_len: 10, state: 11, state_len: 12 },
            inherited,
            stats: pool.stats(),
        };
        let mut words = [0; COUNTER_WORDS];
        assert_eq!(decode(&words), None);
        counters.write(|index, value| words[index] = value);
        assert_eq!(decode(&words), Some(counters));
        for index in 0..COUNTER_WORDS {
            let mut torn = words;
            torn[index] ^= 1 << (index % 64);
            assert_eq!(decode(&torn), None);
        }
    }
}
