//! Where a zone asks the kernel for its next region.
//!
//! It starts far from where the kernel puts other mappings, and grows upwards from there. So its regions join into one
//! range without being reserved ahead, which `ulimit -v` would count. These are only hints: another mapping may be there.

use crate::heap::map::ADDRESS_LIMIT;
use crate::os::Span;

/// How many unmapped ranges are remembered for reuse.
const VACANCIES: usize = 32;
/// The zone starts at a multiple of the page map's coarsest level.
const BASE_ALIGN: usize = 16 << 20;

pub(in crate::heap::pages) struct Addresses {
    /// From the first address that it has asked for to the last. Empty until a place has been chosen.
    range: Span,
    vacancies: [Span; VACANCIES],
}

impl Addresses {
    pub(super) const fn new() -> Self {
        Self { range: Span::EMPTY, vacancies: [Span::EMPTY; _] }
    }

    pub(in crate::heap::pages) fn range(&self) -> Span {
        self.range
    }

    /// Sets aside `len` bytes: in the shortest vacancy that holds them, or else, and always with `at_top`, at the top.
    pub(in crate::heap::pages) fn reserve(&mut self, len: usize, at_top: bool) -> Span {
        let fitting = self.vacancies.iter_mut().filter(|vacancy| !at_top && vacancy.len() >= len);
        if let Some(vacancy) = fitting.min_by_key(|vacancy| vacancy.len()) {
            vacancy.start += len;
            return Span::at(vacancy.start - len, len);
        }
        if self.range.start == 0 {
            // The stack is near the top of the address space, however wide that is, and its place is random.
            let stack = core::ptr::from_ref(&len).addr();
            let quarter = stack.next_power_of_two().min(ADDRESS_LIMIT) / 4;
            let seed = stack ^ core::ptr::from_ref(self).addr().rotate_left(17) ^ self.range.end;
            let base = quarter + (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16) % quarter;
            self.range = Span::at(base.next_multiple_of(BASE_ALIGN), 0);
        }
        self.range.end += len;
        Span::at(self.range.end - len, len)
    }

    /// Notes that the kernel has put a region elsewhere than at `hint`. If that was the top, the zone starts anew.
    pub(in crate::heap::pages) fn note_taken_by_others(&mut self, hint: Span) {
        if hint.end == self.range.end {
            self.range.start = 0;
        }
    }

    /// Takes back addresses that were unmapped, or that could not be mapped.
    pub(in crate::heap::pages) fn vacate(&mut self, mut span: Span) {
        for vacancy in self.vacancies.iter_mut().filter(|vacancy| !vacancy.is_empty()) {
            if vacancy.end == span.start || vacancy.start == span.end {
                span = Span { start: span.start.min(vacancy.start), end: span.end.max(vacancy.end) };
                *vacancy = Span::EMPTY;
            }
        }
        if span.end == self.range.end {
            self.range.end = span.start.max(self.range.start);
        } else if let Some(shortest) = self.vacancies.iter_mut().min_by_key(|vacancy| vacancy.len())
            && shortest.len() < span.len()
        {
            *shortest = span;
        }
    }
}
