//! Which idle pages go back: in a trade for new ones, or because they stayed unused.

use super::{Flight, Pages, chunks};
use crate::heap::map::{CHUNK, MAP};
use crate::os::Span;
use crate::space::{Extent, GRANULE, State, Tour};

/// The least that is worth breaking a huge page for, while little lies idle.
const WORTH_A_HUGE_PAGE: usize = 64 << 10;
/// How many extents are looked at while the lock is held once.
const VISITS: usize = 64;

/// One pass over the idle extents, made in many flights.
pub(in crate::heap) struct Sweep {
    tour: Tour,
    /// The ticks for which a page has to have been idle. With 0 every page goes, whatever it costs.
    age: u8,
    /// Bounds the pass where releases fail, or other threads keep freeing.
    bytes_left: Option<usize>,
    pub(in crate::heap) is_done: bool,
}

impl Sweep {
    pub(in crate::heap) fn new(age: u8, min_len: usize) -> Self {
        Self { tour: Tour::down_to(min_len), age, bytes_left: None, is_done: false }
    }
}

fn longer([below, above]: [Span; 2]) -> Span {
    if below.len() > above.len() { below } else { above }
}

impl Pages {
    /// Up to `wanted` bytes of whole idle chunks, from the top of the longest extent that has any.
    pub(super) fn idle_chunks(&self, wanted: usize) -> Option<(Extent, Span)> {
        self.top_of_longest(wanted, CHUNK, |idle| longer(idle.around(self.ahead)).inner(CHUNK))
    }

    fn top_of_longest(&self, wanted: usize, min_len: usize, usable: impl Fn(Span) -> Span) -> Option<(Extent, Span)> {
        let long = self.extents.longest(State::Idle).take(VISITS).take_while(|idle| idle.span.len() >= min_len);
        let (idle, span) = long.map(|idle| (idle, usable(idle.span))).find(|(_, span)| !span.is_empty())?;
        // Rounded up, since what was left of a short extent would only be a worse gap.
        let len = wanted.next_multiple_of(CHUNK).min(span.len());
        Some((idle, Span::at(span.end - len, len)))
    }

    /// Chooses about `wanted` bytes of whole idle chunks, which cost no huge page that is partly in use.
    pub(in crate::heap) fn choose_chunks(&mut self, wanted: usize, flight: &mut Flight) {
        self.choose(wanted, flight, Self::idle_chunks);
    }

    /// Chooses about `wanted` bytes of any idle pages, if too many lie between the blocks.
    pub(in crate::heap) fn choose_gaps(&mut self, wanted: usize, flight: &mut Flight) {
        if self.extents.bytes(State::Idle) > self.gap_slack() {
            self.choose(wanted, flight, |pages, wanted| {
                pages.top_of_longest(wanted, GRANULE, |idle| {
                    longer(longer(idle.around(pages.frontier)).around(pages.ahead))
                })
            });
        }
    }

    fn choose(&mut self, wanted: usize, flight: &mut Flight, next: impl Fn(&Self, usize) -> Option<(Extent, Span)>) {
        while flight.bytes() < wanted && flight.room() > 0 {
            let found = next(self, (wanted - flight.bytes()).min(flight.room()));
            if !found.is_some_and(|(idle, span)| self.detach(idle, span, flight)) {
                return;
            }
        }
    }

    /// Chooses the next pages of a sweep.
    pub(in crate::heap) fn choose_old(&mut self, sweep: &mut Sweep, flight: &mut Flight) {
        let bytes_left = sweep.bytes_left.get_or_insert(self.idle());
        for _ in 0..VISITS {
            let Some(idle) = self.extents.visit(&mut sweep.tour).filter(|_| *bytes_left > 0) else {
                sweep.is_done = true;
                return;
            };
            let span = self.old_part(idle, sweep.age, flight.room());
            if self.detach(idle, span, flight) {
                *bytes_left = bytes_left.saturating_sub(span.len());
                if span != idle.span {
                    sweep.tour.revisit();
                }
            }
            if flight.room() == 0 {
                return;
            }
        }
    }

    /// The highest run of pages in `idle` that should go, cut to about `room` bytes.
    fn old_part(&self, idle: Extent, age: u8, room: usize) -> Span {
        let age_of = |granule: usize| (self.now as u8).wrapping_sub(MAP.stamp(granule));
        // A heap that has stopped taking pages has less use for gaps than a busy one.
        let is_quiet = self.now.wrapping_sub(self.taken_at) >= age.into();
        let is_frugal = age == 0 || self.extents.bytes(State::Idle) > self.slack() / if is_quiet { 8 } else { 1 };
        let stride = if idle.span.len() < CHUNK { GRANULE } else { WORTH_A_HUGE_PAGE };
        let mut end = idle.span.end;
        while end > idle.span.start {
            if age_of(end - GRANULE) < age {
                end = end.saturating_sub(stride);
                continue;
            }
            let lowest = (end.saturating_sub(room) / CHUNK * CHUNK).max(idle.span.start);
            let young = (lowest / GRANULE..end / GRANULE).rev().find(|&granule| age_of(granule * GRANULE) < age);
            let run = Span { start: young.map_or(lowest, |granule| (granule + 1) * GRANULE), end };

            // An edge that would break a huge page stays if it is short, or if its neighbour will soon be old too.
            let goes = |edge: Span, has_young_neighbour: bool| {
                let is_ripe = !has_young_neighbour || age_of(edge.start) >= 2 * age;
                !chunks::is_huge(edge.start) || (is_ripe && (is_frugal || edge.len() >= WORTH_A_HUGE_PAGE))
            };
            let whole = run.inner(CHUNK);
            let (young_below, young_above) = (young.is_some(), end < idle.span.end);
            let span = if whole.start > run.end {
                if goes(run, young_below || young_above) { run } else { Span::EMPTY }
            } else {
                let [low, high] = run.around(whole);
                let start = if goes(low, young_below) { run.start } else { whole.start };
                Span::between(start, if goes(high, young_above) { run.end } else { whole.end })
            };
            if !span.is_empty() {
                return span;
            }
            end = run.start;
        }
        Span::EMPTY
    }
}
