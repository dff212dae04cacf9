//! Idle pages on their way back to the kernel: detached under the lock, released outside it.

use super::Pages;
use crate::heap::map::CHUNK;
use crate::os::Span;
use crate::os::memory::{self, Replaced};
use crate::space::{Extent, State};

/// The most that is chosen for one flight, so that those who wait for it do not wait long.
const MAX_BYTES: usize = 4 * CHUNK;
const MAX_SPANS: usize = 8;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Outcome {
    #[default]
    Kept,
    Released,
    Renewed,
    Lost,
}

#[derive(Default)]
pub(in crate::heap) struct Flight {
    spans: [(Span, Outcome); MAX_SPANS],

    count: usize,
    bytes: usize,
    may_renew: bool,
}

impl Flight {
    pub(in crate::heap) fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many more bytes it should take.
    pub(super) fn room(&self) -> usize {
        if self.count == self.spans.len() { 0 } else { MAX_BYTES.saturating_sub(self.bytes) }
    }

    pub(in crate::heap) fn release(&mut self) {
        for (span, outcome) in &mut self.spans[..self.count] {
            // SAFETY: rule 1 (one owner). The span is in flight, and `detach` made it whole pages.
            if unsafe { memory::release(*span) } {
                *outcome = Outcome::Released;
            } else if self.may_renew && span.len() >= CHUNK / 2 {
                // The pages are locked, or `madvise` is refused. Short spans would leave too many mappings.
                // SAFETY: as above.
                *outcome = match unsafe { memory::renew(*span) } {
                    Replaced::Done => Outcome::Renewed,
                    Replaced::Refused => Outcome::Kept,
                    Replaced::Lost => Outcome::Lost,
                };
            }
        }
    }
}

impl Pages {
    /// Moves the whole pages of `span`, a part of the extent `idle`, into a flight that has room. False if none went.
    pub(in crate::heap) fn detach(&mut self, idle: Extent, span: Span, flight: &mut Flight) -> bool {
        let span = span.inner(memory::page_size());
        if span.is_empty() || !span.overlap(self.ahead).is_empty() || !self.has_room() {
            return false;
        }

        self.before_hole(span);
        self.extents.take(idle, span);
        self.spans_out += 1;
        self.in_flight += span.len();
        flight.spans[flight.count] = (span, Outcome::Kept);
        flight.count += 1;
        flight.bytes += span.len();
        flight.may_renew = self.may_replace();
        true
    }

    /// Takes a flight's spans back, and returns how many bytes are no longer committed.
    pub(in crate::heap) fn land(&mut self, flight: &Flight) -> usize {
        let before = self.committed();
        for &(span, outcome) in &flight.spans[..flight.count] {
            self.spans_out -= 1;
            self.in_flight -= span.len();
            match outcome {
                Outcome::Kept => _ = self.put_idle(span, self.now),
                Outcome::Released => self.put_released(span),
                Outcome::Renewed => {
                    self.chunks.adopt(span);
                    self.put(span, State::Released);
                }
                Outcome::Lost => self.lose(span),
            }
        }
        self.helper_base = self.helper_base.map(|base| base.min(self.committed()));
        before - self.committed()
    }
}
