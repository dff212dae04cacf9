//! Finds an exact size that a program keeps asking for. Such blocks tend to have one use, such as a receive buffer or a table,
//! and arrays of about their size another.

/// A size has to go unasked for while this many others are asked for, before another takes its place.
const STALE_AFTER: u8 = 64;
/// The sizes that do not repeat replace the candidate this seldom, so that it has time to come again.
const REPLACE_ONE_IN: u64 = 8;

/// What a request's size is.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Sighting {
    Repeated,
    /// It has just replaced the one that was.
    NewlyRepeated,
    Other,
}

/// Valid when zeroed.
#[derive(Clone, Copy, Default)]
pub(super) struct Repeats {
    size: usize,
    candidate: usize,
    /// For how many more requests of other sizes it keeps its size.
    credit: u8,
}

impl Repeats {
    /// Its size only changes while it `is_unused`, so that a block is freed from the range that counted it.
    #[inline]
    pub(super) fn note(&mut self, size: usize, is_unused: bool, random: u64) -> Sighting {
        if size == self.size {
            self.credit = STALE_AFTER;
            return Sighting::Repeated;
        }
        self.credit = self.credit.saturating_sub(1);
        if size == self.candidate && is_unused && self.credit == 0 {
            *self = Self { size, candidate: 0, credit: STALE_AFTER };
            return Sighting::NewlyRepeated;
        }
        if self.candidate == 0 || random.is_multiple_of(REPLACE_ONE_IN) {
            self.candidate = size;
        }
        Sighting::Other
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asks for `size` between sizes that never repeat, and counts how often it was recognised.
    fn count_repeats(repeats: &mut Repeats, size: usize, is_unused: bool) -> usize {
        let mut random = fastrand::Rng::with_seed(size as u64);
        let mut note = |size| repeats.note(size, is_unused, random.u64(..));
        (0..1000).filter(|turn| [note(size + 1 + turn), note(size)] == [Sighting::Other, Sighting::Repeated]).count()
    }

    #[test]
    fn one_size_is_found_among_others_and_replaced_only_when_its_blocks_are_gone() {
        let repeats = &mut Repeats::default();
        assert!(count_repeats(repeats, 100_000, true) > 900);
        assert_eq!(count_repeats(repeats, 110_000, false), 0);
        assert!(count_repeats(repeats, 110_000, true) > 900);
    }
}
