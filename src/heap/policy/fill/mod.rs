//! Decides which pages a block may get, from measurements of what the program has left unwritten.
//!
//! Resident pages and huge pages are wasted on a block that stays unwritten. Nobody knows at `malloc` which block will, so
//! blocks are sampled by their bytes, and each *probe* stays in its size range's table until it is seen written, or is freed.
//! The table thus measures the range's live bytes that are unwritten. Past an allowance, the range gets no such pages.

mod probe;
mod range;
mod repeats;

pub(in crate::heap) use probe::Probe;
pub(in crate::heap) use range::{Call, SizeRange};

use super::{AGE, GLIBC_UNMAPS_ABOVE, MAX_BATCH};
use crate::os::Span;
use crate::space::GRANULE;
use range::{EXACT, RANGES};
use repeats::{Repeats, Sighting};

/// The probes that one range can have, and the places at which each is looked at.
const PROBES: usize = 8;
const PLACES: usize = 4;
/// The bytes between two probes, at least. A range's allowance is twice this, a 32nd of the heap, and what it fills late.
const SPACING: usize = 1 << 20;
/// Shares are in 256ths. A range counts as filled from the first of these, and until it falls below the second.
const WHOLE: usize = 256;
const FILLED: [usize; 2] = [224, 160];
/// That share is a mean over about this many probes.
const REMEMBERED: u8 = 8;
/// So many filled probes in a row end the doubt about a range.
const TRUSTED_FROM: u8 = 32;

/// The pages that a block may get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::heap) enum Supply {
    /// Any, also huge ones and those that are brought in ahead.
    Dense,
    /// Those that the program has written before.
    Idle,
    /// Only those that it writes itself.
    Fresh,
}

/// The most idle bytes that a free run may have, to count as the gap of a block of `len` bytes.
pub(in crate::heap) fn longest_gap(len: usize) -> usize {
    4 * len + SPACING
}

/// Spaces out work that keeps being in vain: the pause doubles each time, but ends with the tick.
#[derive(Clone, Copy, Default)]
struct Backoff {
    until: usize,
    tick: u32,
    doublings: u8,
}

impl Backoff {
    fn is_over(self, taken: usize, now: u32) -> bool {
        taken >= self.until || self.tick != now
    }

    fn pause(&mut self, taken: usize, unit: usize, now: u32) {
        (self.until, self.tick) = (taken + (unit << self.doublings) - unit, now);
    }

    fn note(&mut self, was_in_vain: bool) {
        self.doublings = if was_in_vain { (self.doublings + 2).min(12) } else { self.doublings / 2 };
    }
}

#[derive(Clone, Copy, Default)]
struct History {
    /// The bytes of all its blocks so far, and of those that are live.
    taken: usize,
    live: usize,
    /// For each quarter, how far the live bytes are below their highest.
    spare: [usize; 4],
    /// The bytes that were freed into gaps, less the longer runs that were freed. glibc would reuse those whatever is in
    /// them, and faulting them in again would be a cliff in time.
    gaps: usize,
    /// How far the live bytes have risen in one go, as they do in a batch.
    climb: usize,
    /// The released pages that it has earned by rising. Blocks that stay would get the heads of all that went before them, so
    /// each rise pays for as many faults as its own pages would cost if they were filled.
    earned: usize,
    /// What the probes stand for that is unwritten, and the part of it that takes memory.
    unwritten: usize,
    wasted: usize,
    /// The ticks for which that counts as too much, once it has been. The next batch would only show the same again.
    wasteful_until: u32,
    /// How much the program has been seen to allocate before it fills a block.
    late: usize,
    before_look: Backoff,
    before_probe: Backoff,
    /// The written share of its last probes, and how many those are.
    fill: u16,
    verdicts: u8,
    /// How many probes in a row were filled.
    streak: u8,
    is_filled: bool,
    needs_markers: bool,
    count: u8,
    probes: [Probe; PROBES],
}

impl History {
    fn allowance(&self, dense_bytes: usize) -> usize {
        2 * SPACING + dense_bytes / 32 + if self.is_filled { self.late } else { 0 }
    }

    fn is_wasteful(&self, now: u32) -> bool {
        (1..=AGE.into()).contains(&self.wasteful_until.wrapping_sub(now))
    }

    /// Whether its waste is past the allowance, or would go unmeasured.
    fn wastes_too_much(&self, dense_bytes: usize) -> bool {
        self.wasted >= self.allowance(dense_bytes) || (usize::from(self.count) == PROBES && self.wasted > 0)
    }

    /// Whether a new block only takes the place of one that was freed.
    fn replaces(&self, len: usize, dense_bytes: usize) -> bool {
        (self.gaps >= len || self.climb <= 2 * SPACING + len || self.outlives_batches(dense_bytes)) && self.earned < len
    }

    /// Whether many blocks stay when a batch goes, its own or filled ones of any size. They would keep glibc from trimming its
    /// heap. It only counts if enough is written for the faults to matter.
    fn outlives_batches(&self, dense_bytes: usize) -> bool {
        let highest = self.live + self.spare.iter().sum::<usize>();
        let has_own = usize::from(self.fill) >= WHOLE / 4 && self.live.saturating_sub(self.climb) >= highest / 8;
        has_own || (usize::from(self.fill) >= WHOLE / 8 && dense_bytes >= highest / 8)
    }

    fn probes(&self) -> &[Probe] {
        &self.probes[..self.count.into()]
    }

    /// The unit of its pauses. Before the first verdict they are short, for a program that has few blocks.
    fn unit(&self, len: usize) -> usize {
        if self.verdicts == 0 { len.min(SPACING) } else { SPACING }
    }

    fn judge(&mut self, probe: &Probe) {
        let share = WHOLE - WHOLE * probe.unwritten.count_ones() as usize / usize::from(probe.places);
        self.verdicts = (self.verdicts + 1).min(REMEMBERED);
        let fill = (usize::from(self.fill) * usize::from(self.verdicts - 1) + share) / usize::from(self.verdicts);
        (self.fill, self.is_filled) = (fill as u16, fill >= FILLED[usize::from(self.is_filled)]);
        // Twice, since the pause before the next look might have doubled the lag.
        self.late = if share == WHOLE { self.late.max(2 * probe.lag) } else { self.late / 2 };
        self.before_probe.note(share < WHOLE);
        self.streak = if share == WHOLE { self.streak.saturating_add(1) } else { 0 };
    }

    /// Drops the probes that have nothing left to show, and adds up the others.
    fn recount(&mut self) {
        (self.unwritten, self.wasted) = (0, 0);
        for index in 0..core::mem::take(&mut self.count) {
            let probe = self.probes[usize::from(index)];
            self.probes[usize::from(self.count)] = probe;
            self.count += u8::from(probe.unwritten != 0);
            self.unwritten += probe.unwritten.count_ones() as usize * probe.weight;
            self.wasted += (probe.unwritten & probe.lent).count_ones() as usize * probe.waste;
        }
    }
}

/// Valid when zeroed.
pub(in crate::heap) struct FillMeter {
    random: u64,
    /// For each call, the longest probe that was filled.
    longest_filled: [usize; 3],
    repeats: [Repeats; EXACT],
    ranges: [History; RANGES],
}

impl FillMeter {
    pub(in crate::heap) const fn new() -> Self {
        // SAFETY: it is all integers and flags.
        unsafe { core::mem::zeroed() }
    }

    #[inline]
    fn next_random(&mut self) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let product = u128::from(self.random) * u128::from(self.random ^ 0xe703_7ed1_a0b4_28db);
        (product >> 64) as u64 ^ product as u64
    }

    /// The range that a new block of `size` bytes is measured with: `general`, unless its size keeps being asked for.
    #[inline]
    pub(in crate::heap) fn range_for(&mut self, general: SizeRange, size: usize) -> SizeRange {
        let Some(exact) = general.exact() else { return general };
        let (random, history) = (self.next_random(), &self.ranges[exact.index()]);
        match self.repeats[general.index()].note(size, history.live == 0 && history.count == 0, random) {
            Sighting::Other => return general,
            Sighting::NewlyRepeated => self.split_off(general, exact),
            Sighting::Repeated => {}
        }
        exact
    }

    /// An exact size starts with its range's verdict, which counts as one probe.
    #[cold]
    fn split_off(&mut self, general: SizeRange, exact: SizeRange) {
        let History { fill, verdicts, is_filled, needs_markers, late, .. } = self.ranges[general.index()];
        self.ranges[exact.index()] =
            History { fill, verdicts: verdicts.min(1), is_filled, needs_markers, late, ..History::default() };
    }

    /// For a block of `len` bytes, in an arena that has `dense_bytes` of blocks on dense pages.
    #[inline]
    pub(in crate::heap) fn supply(&self, range: SizeRange, len: usize, dense_bytes: usize, now: u32) -> Supply {
        let history = &self.ranges[range.index()];
        let is_allowed = history.unwritten <= history.allowance(dense_bytes) && usize::from(history.count) < PROBES;
        // A range without a verdict follows blocks of a quarter of its size or more.
        let is_like_filled = history.verdicts == 0 && len / 4 <= self.longest_filled[range.call() as usize];
        // The sizes of one quarter differ by up to a fifth, so a block that is only longer than a freed one still replaces it.
        let is_a_new_high = len - len / 5 > history.spare[range.quarter()];
        if (history.is_filled || is_like_filled) && is_allowed {
            Supply::Dense
        } else if is_a_new_high || len > GLIBC_UNMAPS_ABOVE {
            Supply::Fresh
        } else if history.replaces(len, dense_bytes) || !history.is_wasteful(now) {
            Supply::Idle
        } else {
            Supply::Fresh
        }
    }

    /// Whether more than a few of its blocks are live.
    pub(in crate::heap) fn is_piling_up(&self, range: SizeRange) -> bool {
        self.ranges[range.index()].live > SPACING
    }

    /// Whether a new block is likely to stay mostly unwritten.
    #[inline]
    pub(in crate::heap) fn is_untouched(&self, range: SizeRange) -> bool {
        let history = &self.ranges[range.index()];
        history.verdicts > 0 && usize::from(history.fill) < WHOLE / 4
    }

    /// Whether a block of `len` bytes is likely to have much less than `part` written.
    pub(in crate::heap) fn leaves_unwritten(&self, range: SizeRange, len: usize, part: usize) -> bool {
        let history = &self.ranges[range.index()];
        history.verdicts > 0 && len / WHOLE * usize::from(history.fill) < part - part / 4
    }

    /// Whether it is likely to get little more than a header. One verdict is too few, since a range would change zones by chance.
    #[inline]
    pub(in crate::heap) fn is_nearly_empty(&self, range: SizeRange) -> bool {
        let history = &self.ranges[range.index()];
        history.verdicts > 1 && usize::from(history.fill) < WHOLE / 16
    }

    /// Whether the probes should be looked at, before a block is refused dense pages.
    #[inline]
    pub(in crate::heap) fn is_look_due(&self, range: SizeRange, dense_bytes: usize, now: u32) -> bool {
        let history = &self.ranges[range.index()];
        let is_urgent = || history.wastes_too_much(dense_bytes) && !history.is_wasteful(now);
        history.count > 0 && (history.before_look.is_over(history.taken, now) || is_urgent())
    }

    /// The next probe of a range, in the order of their places, from `address` on.
    #[inline]
    pub(in crate::heap) fn next_probe(&self, range: SizeRange, address: usize) -> Option<Probe> {
        let probes = self.ranges[range.index()].probes().iter().filter(|probe| probe.span.end > address);
        probes.min_by_key(|probe| probe.span.start).copied()
    }

    /// Takes what a look has found, and returns whether all was written. The look `is_last` if the block is going. A
    /// younger block may still be filled, and an old one stays only for the memory that it wastes.
    pub(in crate::heap) fn record(&mut self, range: SizeRange, mut probe: Probe, is_last: bool, now: u32) -> bool {
        let history = &mut self.ranges[range.index()];
        let is_same = |own: &Probe| (own.span, own.position) == (probe.span, probe.position);
        let Some(slot) = history.probes().iter().position(is_same) else { return false };
        let (is_full, is_old) = (probe.unwritten == 0, probe.is_old(now));
        // Unless `calloc` has promised them, zeros on a fresh huge page may have been written. Only markers can tell from now on.
        let unclear =
            if range.call() == Call::Zeroed { 0 } else { probe.unwritten & probe.lent & !probe.marked & !probe.vacant };
        let is_unclear = unclear != 0;
        history.needs_markers |= is_unclear;
        if (is_full && !probe.is_for_waste) || (!probe.is_judged && !is_unclear && (is_last || is_old)) {
            history.judge(&probe);
            probe.is_judged = true;
        }
        if is_full && !probe.is_for_waste {
            let longest = &mut self.longest_filled[range.call() as usize];
            *longest = probe.span.len().max(*longest);
        }
        probe.lag = (history.taken - probe.position).min(history.live);
        probe.unwritten &= if is_last {
            0
        } else if is_old {
            probe.lent & !probe.vacant
        } else {
            u8::MAX
        };
        probe.unwritten &= !unclear;
        history.probes[slot] = probe;
        history.recount();
        is_full
    }

    /// Ends a look at all of a range's probes, for a block of `len` bytes.
    pub(in crate::heap) fn end_look(
        &mut self,
        range: SizeRange,
        len: usize,
        was_in_vain: bool,
        dense_bytes: usize,
        now: u32,
    ) {
        let history = &mut self.ranges[range.index()];
        if history.wastes_too_much(dense_bytes) {
            history.wasteful_until = now.wrapping_add(AGE.into());
        }
        history.before_look.note(was_in_vain);
        history.before_look.pause(history.taken, history.unit(len), now);
    }

    /// Counts a new block of `len` bytes, of which the program has yet to write `span`. Returns the probe that it should
    /// become. It is sampled on dense pages, and on idle ones unless it only replaces another.
    #[inline]
    pub(in crate::heap) fn note_taken(
        &mut self,
        range: SizeRange,
        (len, span): (usize, Span),
        supply: Supply,
        dense_bytes: usize,
        now: u32,
    ) -> Option<Probe> {
        let seed = self.next_random();
        let history = &mut self.ranges[range.index()];
        let (position, is_lent) = (history.taken, supply == Supply::Idle && !history.replaces(len, dense_bytes));
        (history.gaps, history.climb) = (history.gaps.saturating_sub(len), history.climb + len);
        (history.taken, history.live) = (position + span.len(), history.live + len);
        let rise = len.saturating_sub(history.spare[range.quarter()]);
        let earned = history.earned + rise.saturating_mul(WHOLE / usize::from(history.fill).max(WHOLE / 32));
        history.earned = earned.saturating_sub(len).min(MAX_BATCH);
        history.spare[range.quarter()] = history.spare[range.quarter()].saturating_sub(len);

        let allowance = history.allowance(dense_bytes);
        // On idle pages most places are not resident, and those cost one call and no room.
        let spacing = if supply == Supply::Dense { (allowance / 4).max(SPACING) } else { allowance / 4 };
        let may_waste = supply == Supply::Dense || is_lent;
        let is_sampled = may_waste && (u128::from(seed.rotate_left(8)) * spacing as u128) >> 64 < span.len() as u128;
        // The other probes only show how such blocks are used.
        let is_wanted = (supply != Supply::Dense || history.verdicts == 0)
            && history.before_probe.is_over(position, now)
            && history.probes().iter().filter(|probe| !probe.is_judged).count() < PROBES / 2;
        ((is_sampled || is_wanted) && span.len() >= GRANULE).then_some(())?;
        if is_wanted {
            history.before_probe.pause(history.taken, history.unit(len), now);
        }
        let places = if is_wanted { PLACES } else { (span.len() / SPACING).clamp(1, PLACES) };
        let waste = span.len().max(usize::from(is_sampled) * spacing) / places;
        // Written blocks leave the table at once, so their verdicts come first. A range that has been refused waits for all.
        let weight = waste.max(usize::from(is_wanted && history.verdicts > 0) * spacing.max(SPACING));
        let (places, unwritten) = (places as u8, (1 << places) - 1);
        let is_doubtful = history.streak < TRUSTED_FROM;
        Some(Probe {
            span,
            unwritten,
            is_doubtful,
            needs_markers: history.needs_markers,
            is_for_waste: !is_wanted && supply != Supply::Dense,
            places,
            placed_at: now,
            seed,
            weight,
            waste,
            position,
            ..Probe::default()
        })
    }

    pub(in crate::heap) fn add_probe(&mut self, range: SizeRange, mut probe: Probe) {
        if probe.is_for_waste {
            (probe.unwritten, probe.is_judged) = (probe.lent, true);
        }
        let history = &mut self.ranges[range.index()];
        if let Some(slot) = history.probes.get_mut(usize::from(history.count)) {
            (*slot, history.count) = (probe, history.count + 1);
            // Its pages can come back, and should before the next such block is placed.
            history.before_look.until *= usize::from(!probe.is_lazy);
            history.recount();
        }
    }

    /// `is_gap` says whether the block has left no more than a gap.
    #[inline]
    pub(in crate::heap) fn note_freed(&mut self, range: SizeRange, len: usize, is_gap: bool) {
        let history = &mut self.ranges[range.index()];
        history.gaps = if is_gap { history.gaps + len } else { history.gaps.saturating_sub(longest_gap(len)) };
        history.climb = history.climb.saturating_sub(len + len / 4);
        history.live = history.live.saturating_sub(len);
        history.spare[range.quarter()] += len;
    }
}

#[cfg(test)]
mod tests;
