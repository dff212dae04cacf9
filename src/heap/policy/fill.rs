//! Predicts whether the program will fill a block, from what it did with earlier blocks of that size.
//!
//! A block that will be filled is best placed on resident pages and on huge ones. For any other block those are wasted.
//! So a few blocks of each size range are *probes*, which the heap later looks at. Each range may have only so many
//! bytes out beyond its newest filled probe, and that limit bounds what a wrong prediction can waste.

use super::AGE;
use crate::os::Span;
use crate::space::GRANULE;

/// The probes that one range can have out.
pub(in crate::heap) const PROBES: usize = 4;
/// A range for each doubling above a page. The last takes all longer blocks too.
const DOUBLINGS: usize = 20;

/// A filled probe adds 1 to its range's score and any other takes this much off. So the score rises while more than
/// four probes in five are filled.
const PENALTY: u8 = 4;
const MAX_SCORE: u8 = 12;
/// Blocks are expected to be filled from this score up. A first probe that is filled is enough.
const FILLED_FROM: u8 = 7;

/// Every range's limit starts at this much, plus a 32nd of the heap.
const BASE_LIMIT: usize = 1 << 20;
/// It rises by an eighth of the bytes that were confirmed in a row, up to this much.
const MAX_EARNED: usize = 6 << 20;
/// Where several threads allocate, it allows for three more blocks that they are still filling, up to this much.
const MAX_IN_PROGRESS: usize = 64 << 20;
/// Blocks that only replace others get a probe after this many bytes, to notice when the program's habits change.
const RECHECK_BYTES: usize = 64 << 20;
/// After each look that finds no probe filled, the pause doubles, up to this many blocks or one tick.
const MAX_PAUSE_LOG: u8 = 12;

/// Blocks that are predicted together. `calloc` has ranges of its own, since sparse tables come from there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::heap) struct SizeRange(u8);

impl SizeRange {
    /// `None` up to a page, where the head of each block makes the whole resident.
    pub(in crate::heap) fn of(len: usize, is_zeroed: bool) -> Option<Self> {
        let doubling = (len.checked_sub(1)? / GRANULE).checked_ilog2()? as usize;
        Some(Self((doubling.min(DOUBLINGS - 1) + usize::from(is_zeroed) * DOUBLINGS) as u8))
    }

    pub(in crate::heap) fn is_zeroed(self) -> bool {
        self.0 as usize >= DOUBLINGS
    }

    /// A byte that is 0 for `None`.
    pub(in crate::heap) fn pack(range: Option<Self>) -> u8 {
        range.map_or(0, |range| range.0 + 1)
    }

    pub(in crate::heap) fn unpack(byte: u8) -> Option<Self> {
        byte.checked_sub(1).filter(|&index| (index as usize) < 2 * DOUBLINGS).map(Self)
    }
}

/// What a new block is likely to become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::heap) enum Expect {
    Filled,
    /// Nothing is known yet, and little is at stake. It may use idle pages, but none is brought in for it.
    Unknown,
    /// It may well stay partly unwritten.
    Partial,
    /// Earlier blocks stayed unwritten, but for their heads.
    Untouched,
}

/// What an arena is being used for, against which a prediction's risk is measured.
#[derive(Clone, Copy, Default)]
pub(in crate::heap) struct Load {
    pub(in crate::heap) filled_bytes: usize,
    pub(in crate::heap) has_several_threads: bool,
}

/// What a look at a probe has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::heap) enum Fill {
    Full,
    Partial,
    Untouched,
}

/// A block that is being watched, or none if its span is empty.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::heap) struct Probe {
    /// The bytes that the program asked for.
    pub(in crate::heap) block: Span,
    /// A bit for each sampled place that had no page at first.
    pub(in crate::heap) fresh_places: u8,
    placed_at: u32,
    /// The range's `taken` when it was placed.
    position: usize,
    /// How many bytes were unconfirmed when it was last seen unfilled.
    lag: usize,
}

impl Probe {
    const NONE: Self = Self { block: Span::EMPTY, fresh_places: 0, placed_at: 0, position: 0, lag: 0 };
}

/// Counts blocks until something is due.
#[derive(Clone, Copy)]
struct Pause {
    blocks: u16,
    tick: u32,
}

impl Pause {
    const OVER: Self = Self { blocks: 0, tick: 0 };

    fn is_over(self, now: u32) -> bool {
        self.blocks == 0 || self.tick != now
    }
}

#[derive(Clone, Copy)]
struct History {
    /// The bytes of all its blocks so far, and those of them that a verdict or a free has dealt with.
    taken: usize,
    confirmed: usize,
    /// `taken` when the newest probe was placed.
    probed: usize,
    /// What its limit has gained from probes that were filled, and from those that were filled late.
    earned: usize,
    proven_lag: usize,
    before_look: Pause,
    before_probe: Pause,
    score: u8,
    has_verdict: bool,
    is_untouched: bool,
    /// What the last look at a probe found, even if that was too young for a verdict.
    looked_untouched: bool,
    misses: u8,
    probe_count: u8,
    probes: [Probe; PROBES],
}

impl History {
    fn unconfirmed(&self) -> usize {
        self.taken - self.confirmed
    }

    fn limit(&self, len: usize, load: Load) -> usize {
        let in_progress = if load.has_several_threads { (3 * len).min(MAX_IN_PROGRESS) } else { 0 };
        BASE_LIMIT + load.filled_bytes / 32 + self.earned + self.proven_lag + in_progress
    }

    fn pause(&self, now: u32) -> Pause {
        Pause { blocks: (1 << self.misses) / 2, tick: now }
    }

    fn note_miss(&mut self) {
        self.misses = (self.misses + 1).min(MAX_PAUSE_LOG + 1);
    }

    fn remove(&mut self, slot: usize) -> Probe {
        self.probe_count -= 1;
        core::mem::replace(&mut self.probes[slot], Probe::NONE)
    }

    fn judge(&mut self, probe: Probe, fill: Fill) {
        let newly_confirmed = probe.position.saturating_sub(self.confirmed);
        self.confirmed += newly_confirmed;
        if fill == Fill::Full {
            self.score = if self.has_verdict { (self.score + 1).min(MAX_SCORE) } else { FILLED_FROM + 1 };
            self.earned = (self.earned + newly_confirmed / 8).min(MAX_EARNED);
            // Twice, since the pause before the next look might have doubled the lag.
            self.proven_lag = self.proven_lag.max(2 * probe.lag);
            (self.misses, self.before_look, self.before_probe) = (0, Pause::OVER, Pause::OVER);
        } else {
            (self.score, self.earned, self.proven_lag) = (self.score.saturating_sub(PENALTY), 0, 0);
            self.note_miss();
        }
        (self.has_verdict, self.is_untouched) = (true, fill == Fill::Untouched && self.score == 0);
        self.looked_untouched = fill == Fill::Untouched;
    }
}

pub(in crate::heap) struct FillPredictor {
    /// The longest probe that was filled, for `malloc` and for `calloc`.
    longest_filled: [usize; 2],
    ranges: [History; 2 * DOUBLINGS],
}

impl FillPredictor {
    pub(in crate::heap) const fn new() -> Self {
        let history = History {
            taken: 0,
            confirmed: 0,
            probed: 0,
            earned: 0,
            proven_lag: 0,
            before_look: Pause::OVER,
            before_probe: Pause::OVER,
            score: 0,
            has_verdict: false,
            is_untouched: false,
            looked_untouched: false,
            misses: 0,
            probe_count: 0,
            probes: [Probe::NONE; _],
        };
        Self { longest_filled: [0; 2], ranges: [history; _] }
    }

    /// For `len` more bytes of this range.
    #[inline]
    pub(in crate::heap) fn expect(&self, range: SizeRange, len: usize, load: Load) -> Expect {
        let history = &self.ranges[range.0 as usize];
        let is_within_limit = history.unconfirmed() <= history.limit(len, load);
        // A range without a verdict follows blocks of a quarter of its size or more.
        let is_like_filled = len / 4 <= self.longest_filled[usize::from(range.is_zeroed())];
        match history.has_verdict {
            true if history.score >= FILLED_FROM && is_within_limit => Expect::Filled,
            true if history.is_untouched => Expect::Untouched,
            false if is_within_limit && is_like_filled => Expect::Filled,
            false if is_within_limit && !range.is_zeroed() && len <= BASE_LIMIT + load.filled_bytes / 8 => {
                Expect::Unknown
            }
            _ => Expect::Partial,
        }
    }

    pub(in crate::heap) fn is_untouched(&self, range: SizeRange) -> bool {
        self.ranges[range.0 as usize].is_untouched
    }

    /// The same by the last look alone. A cache that keeps the probes delays their verdicts by a second.
    pub(in crate::heap) fn seems_untouched(&self, range: SizeRange) -> bool {
        self.ranges[range.0 as usize].looked_untouched
    }

    /// The probes to look at before a block is placed with the expectation `expect`, if any are due.
    #[inline]
    pub(in crate::heap) fn due(&self, range: SizeRange, expect: Expect, now: u32) -> Option<&[Probe; PROBES]> {
        let history = &self.ranges[range.0 as usize];
        let is_needed = expect != Expect::Filled || history.probe_count as usize == PROBES;
        (history.probe_count > 0 && is_needed && history.before_look.is_over(now)).then_some(&history.probes)
    }

    /// Takes what was found in the probes from [`Self::due`]. One that is not filled yet may still be, until it is old.
    pub(in crate::heap) fn record(&mut self, range: SizeRange, found: impl Iterator<Item = (Probe, Fill)>, now: u32) {
        let mut has_found_any = false;
        for (probe, fill) in found {
            let history = &mut self.ranges[range.0 as usize];
            let Some(slot) = history.probes.iter().position(|own| *own == probe) else { continue };
            if fill == Fill::Full || now.wrapping_sub(probe.placed_at) >= AGE.into() {
                history.remove(slot);
                self.judge(range, probe, fill);
            } else {
                history.probes[slot].lag = history.unconfirmed().min(history.taken - probe.position);
                history.looked_untouched = fill == Fill::Untouched;
            }
            has_found_any |= fill == Fill::Full;
        }
        let history = &mut self.ranges[range.0 as usize];
        if !has_found_any {
            history.note_miss();
            history.before_look = history.pause(now);
        }
    }

    /// Counts a new block, and returns whether it should become a probe.
    #[inline]
    pub(in crate::heap) fn note_taken(&mut self, range: SizeRange, len: usize, load: Load, now: u32) -> bool {
        let history = &mut self.ranges[range.0 as usize];
        history.taken += len;
        for pause in [&mut history.before_look, &mut history.before_probe] {
            pause.blocks = pause.blocks.saturating_sub(1);
        }
        let (unprobed, spacing) = (history.taken - history.probed, history.limit(len, load) / 3);
        let is_due = if history.score >= FILLED_FROM {
            unprobed >= RECHECK_BYTES || unprobed.min(history.unconfirmed()) >= spacing
        } else {
            history.before_probe.is_over(now)
        };
        let is_probe = is_due && (history.probe_count as usize) < PROBES;
        if is_probe {
            (history.probed, history.before_probe) = (history.taken, history.pause(now));
        }
        is_probe
    }

    pub(in crate::heap) fn add_probe(&mut self, range: SizeRange, block: Span, fresh_places: u8, now: u32) {
        let history = &mut self.ranges[range.0 as usize];
        if let Some(slot) = history.probes.iter_mut().find(|probe| probe.block.is_empty()) {
            *slot = Probe { block, fresh_places, placed_at: now, position: history.probed, lag: 0 };
            history.probe_count += 1;
        }
    }

    /// Counts the end of the block at `start`. If it is a probe, it is returned for a last look and [`Self::judge`].
    #[inline]
    pub(in crate::heap) fn note_freed(&mut self, range: SizeRange, start: usize, len: usize) -> Option<Probe> {
        let history = &mut self.ranges[range.0 as usize];
        history.confirmed += len.min(history.unconfirmed());
        (history.probe_count > 0).then_some(())?;
        let slot = history.probes.iter().position(|probe| probe.block.start == start)?;
        Some(history.remove(slot))
    }

    pub(in crate::heap) fn judge(&mut self, range: SizeRange, probe: Probe, fill: Fill) {
        self.ranges[range.0 as usize].judge(probe, fill);
        let longest = &mut self.longest_filled[usize::from(range.is_zeroed())];
        *longest = if fill == Fill::Full { probe.block.len().max(*longest) } else { *longest };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 1 << 20;

    /// A program's blocks of one size, each with what has been written to it so far.
    struct Program {
        predictor: FillPredictor,
        range: SizeRange,
        blocks: Vec<Fill>,
        looks: usize,
    }

    impl Program {
        fn new() -> Self {
            let range = SizeRange::of(LEN, false).unwrap();
            Self { predictor: FillPredictor::new(), range, blocks: Vec::new(), looks: 0 }
        }

        /// Allocates `count` blocks, and returns how many were expected to be filled.
        fn alloc(&mut self, count: usize, fill: impl Fn(usize) -> Fill) -> usize {
            let is_expected = |&index: &usize| {
                let expect = self.predictor.expect(self.range, LEN, Load::default());
                if let Some(&probes) = self.predictor.due(self.range, expect, 0) {
                    let probes = probes.into_iter().filter(|probe| !probe.block.is_empty());
                    self.predictor.record(self.range, probes.map(|at| (at, self.blocks[at.block.start / LEN - 1])), 0);
                    self.looks += 1;
                }
                let expect = self.predictor.expect(self.range, LEN, Load::default());
                self.blocks.push(fill(index));
                if self.predictor.note_taken(self.range, LEN, Load::default(), 0) {
                    self.predictor.add_probe(self.range, Span::at(self.blocks.len() * LEN, LEN), 0, 0);
                }
                expect == Expect::Filled
            };
            (0..count).filter(is_expected).count()
        }

        fn free_all(&mut self) {
            for (index, fill) in (1..).zip(self.blocks.drain(..)) {
                if let Some(probe) = self.predictor.note_freed(self.range, index * LEN, LEN) {
                    self.predictor.judge(self.range, probe, fill);
                }
            }
        }
    }

    #[test]
    fn one_filled_block_is_enough_and_few_looks_follow() {
        let mut program = Program::new();
        assert_eq!(program.alloc(1000, |_| Fill::Full), 999);
        assert!(program.looks < 180, "{}", program.looks);
    }

    #[test]
    fn a_change_of_habit_wastes_no_more_than_the_limit() {
        let mut program = Program::new();
        program.alloc(1000, |_| Fill::Full);
        let looks = program.looks;
        assert!(program.alloc(10_000, |_| Fill::Untouched) * LEN <= BASE_LIMIT + MAX_EARNED + LEN);
        assert!(program.looks - looks < 20);
    }

    #[test]
    fn blocks_that_are_filled_only_after_all_are_made_count_from_the_second_round() {
        let mut program = Program::new();
        let rounds = [(); 3].map(|()| {
            let expected = program.alloc(300, |_| Fill::Untouched);
            program.blocks.fill(Fill::Full);
            program.free_all();
            expected
        });
        assert_eq!(rounds, [0, 300, 300]);
    }

    #[test]
    fn a_size_that_is_filled_half_the_time_is_not_expected_to_be() {
        let fill = |index| if fastrand::Rng::with_seed(index as u64).bool() { Fill::Full } else { Fill::Untouched };
        assert!(Program::new().alloc(10_000, fill) < 100);
    }

    #[test]
    fn scratch_buffers_are_known_as_untouched_and_can_recover() {
        let mut program = Program::new();
        let mut churn = |count, fill| {
            for _ in 0..count {
                program.alloc(1, |_| fill);
                program.free_all();
            }
            program.predictor.expect(program.range, LEN, Load::default())
        };
        assert_eq!([churn(100, Fill::Untouched), churn(100, Fill::Full)], [Expect::Untouched, Expect::Filled]);
    }
}
