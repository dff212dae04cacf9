//! The meter on simulated programs.

use super::*;

/// A program's blocks of one size, each with whether it has been filled. Block `n` lies at `n` times its length.
struct Program {
    meter: Box<FillMeter>,
    len: usize,
    blocks: Vec<bool>,
    looks: usize,
}

impl Program {
    fn new(len: usize) -> Self {
        Self { meter: Box::new(FillMeter::new()), len, blocks: Vec::new(), looks: 0 }
    }

    fn range(&self) -> SizeRange {
        SizeRange::of(self.len, Call::Plain).unwrap()
    }

    fn look(&mut self, within: Span, is_last: bool) -> bool {
        let (range, mut from, mut has_found) = (self.range(), within.start, false);
        while let Some(probe) = self.meter.next_probe(range, from).filter(|probe| probe.span.start < within.end) {
            let unwritten = if self.blocks[probe.span.start / self.len] { 0 } else { probe.unwritten };
            let vacant = unwritten & !probe.lent;
            has_found |= self.meter.record(range, Probe { unwritten, vacant, ..probe }, is_last, 0);
            from = probe.span.end;
        }
        has_found
    }

    /// Returns whether the block got dense pages.
    fn alloc(&mut self, is_filled: bool) -> bool {
        let (range, len) = (self.range(), self.len);
        if self.meter.supply(range, len, 0, 0) != Supply::Dense && self.meter.is_look_due(range, 0, 0) {
            let has_found = self.look(Span::at(0, usize::MAX), false);
            self.meter.end_look(range, len, !has_found, 0, 0);
            self.looks += 1;
        }
        let (supply, span) = (self.meter.supply(range, len, 0, 0), Span::at(self.blocks.len() * len, len));
        self.blocks.push(is_filled);
        if let Some(probe) = self.meter.note_taken(range, (len, span), supply, 0, 0) {
            let lent = if supply == Supply::Dense { probe.unwritten } else { 0 };
            self.meter.add_probe(range, Probe { lent, marked: lent, ..probe });
        }
        supply == Supply::Dense
    }

    fn count_dense(&mut self, count: usize, is_filled: bool) -> usize {
        (0..count).filter(|_| self.alloc(is_filled)).count()
    }

    fn free(&mut self, index: usize) {
        self.look(Span::at(index * self.len, self.len), true);
        self.meter.note_freed(self.range(), self.len, true);
    }
}

const LENS: [usize; 4] = [20 << 10, 300 << 10, 1 << 20, 40 << 20];

#[test]
fn one_filled_block_is_enough() {
    assert_eq!(LENS.map(|len| Program::new(len).count_dense(1000, true)), [999; 4]);
}

#[test]
fn a_change_of_habit_wastes_little_and_takes_few_looks() {
    for len in LENS {
        let mut program = Program::new(len);
        program.count_dense(1000, true);
        let looks = program.looks;
        assert!(program.count_dense(10_000, false) * len <= 8 * SPACING + len);
        assert!((program.looks - looks) * 50 < 10_000 + 10_000 * len / SPACING);
    }
}

#[test]
fn filled_temporaries_do_not_excuse_unwritten_blocks_that_stay() {
    for len in LENS {
        let (mut program, mut wasted) = (Program::new(len), 0);
        for _ in 0..2000 {
            for _ in 0..7 {
                program.alloc(true);
                program.free(program.blocks.len() - 1);
            }
            wasted += usize::from(program.alloc(false)) * len;
        }
        assert!(wasted <= 8 * SPACING + len, "{wasted} bytes in blocks of {len}");
    }
}

#[test]
fn blocks_that_are_filled_only_after_all_are_made_count_from_the_second_round() {
    let mut program = Program::new(SPACING);
    let rounds = [0, 300, 600].map(|first| {
        let dense = program.count_dense(300, false);
        program.blocks.fill(true);
        (first..first + 300).for_each(|index| program.free(index));
        dense
    });
    assert!(matches!(rounds, [0, 200..=300, 300]), "{rounds:?}");
}

#[test]
fn zeros_on_fresh_huge_pages_are_not_held_against_a_size() {
    let mut program = Program::new(SPACING);
    program.count_dense(10, true);
    let (range, span) = (program.range(), Span::at(1 << 40, 8 * SPACING));
    let probe = program.meter.note_taken(range, (span.len(), span), Supply::Dense, 0, 0).unwrap();
    let probe = Probe { lent: probe.unwritten, ..probe };
    program.meter.add_probe(range, probe);
    assert!(!probe.needs_markers && program.meter.supply(range, SPACING, 0, 0) != Supply::Dense);
    program.meter.record(range, probe, false, 0);
    assert!(program.meter.next_probe(range, span.start).is_none());
    assert!(program.meter.note_taken(range, (span.len(), span), Supply::Dense, 0, 0).unwrap().needs_markers);
}

#[test]
fn scratch_buffers_reuse_their_pages_and_can_earn_dense_ones() {
    let mut program = Program::new(SPACING);
    let mut churn = |count, is_filled| {
        for _ in 0..count {
            program.alloc(is_filled);
            program.free(program.blocks.len() - 1);
        }
        program.meter.supply(program.range(), SPACING, 0, 0)
    };
    assert_eq!([churn(100, false), churn(5000, true)], [Supply::Idle, Supply::Dense]);
}

#[test]
fn a_somewhat_longer_temporary_takes_the_place_of_the_last() {
    let mut program = Program::new(1030 << 10);
    program.alloc(false);
    program.free(0);
    let supply = |len| program.meter.supply(SizeRange::of(len, Call::Plain).unwrap(), len, 0, 0);
    assert_eq!([1270 << 10, 1500 << 10].map(supply), [Supply::Idle, Supply::Fresh]);
}

#[test]
fn every_range_survives_the_byte_that_a_block_keeps() {
    let ranges: Vec<_> = SizeRange::above(GRANULE).collect();
    assert!(ranges.iter().map(|range| range.index()).eq(0..RANGES));
    assert!(ranges.iter().all(|&range| SizeRange::unpack(SizeRange::pack(Some(range))) == Some(range)));
    assert!(ranges.iter().all(|range| range.exact().is_none_or(|exact| exact.call() == range.call())));
}
