//! Address space: taken from the kernel in steps, and given back when much of it lies empty.
//!
//! The heap asks for addresses far from where the kernel puts other mappings, and grows upwards from there. So its
//! steps join into one range without being reserved ahead, which `ulimit -v` would count.

use super::{Pages, chunks};
use crate::heap::map::{ADDRESS_LIMIT, CHUNK, MAP};
use crate::os::Span;
use crate::os::memory::{self, Replaced};
use crate::space::{Extent, State};

const MAX_STEP: usize = 32 << 20;

impl Pages {
    /// Adds a released extent of at least `len` bytes.
    pub(super) fn grow(&mut self, len: usize) -> Option<()> {
        let needed = len.next_multiple_of(CHUNK);
        let step = self.mapped.next_multiple_of(CHUNK).clamp(CHUNK, MAX_STEP);
        let roomy = if step > needed { self.map_chunks(step) } else { None };
        let region = roomy.or_else(|| self.map_chunks(needed))?;
        if !MAP.cover(region) {
            // SAFETY: nobody has seen the region.
            unsafe { memory::unmap(region) };
            return None;
        }
        self.mapped += region.len();
        self.chunks.adopt(region);
        self.put(region, State::Released).map(drop)
    }

    fn map_chunks(&mut self, len: usize) -> Option<Span> {
        let hint = self.vacancy(len);
        let region = memory::map(hint, len)?;
        if region.start != hint {
            self.base = 0;
        }
        self.top = self.top.max(region.end);
        if region.start.is_multiple_of(CHUNK) {
            return Some(region);
        }
        // SAFETY: nobody has seen the region.
        unsafe { memory::unmap(region) };
        let padded = memory::map(0, len + CHUNK)?;
        let region = Span::at(padded.start.next_multiple_of(CHUNK), len);
        for padding in padded.around(region) {
            // SAFETY: nobody has seen the padding.
            unsafe { memory::unmap(padding) };
        }
        Some(region)
    }

    /// The lowest `len` bytes from the base up that we have not mapped.
    fn vacancy(&mut self, len: usize) -> usize {
        if self.base == 0 {
            // The stack is near the top of the address space, however wide that is, and its place is random.
            let stack = core::ptr::from_ref(&len).addr();
            let quarter = stack.next_power_of_two().min(ADDRESS_LIMIT) / 4;
            let seed = stack ^ core::ptr::from_ref(self).addr().rotate_left(17) ^ self.mapped;
            self.base = (quarter + (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16) % quarter).next_multiple_of(CHUNK);
            self.top = self.base;
        }
        let mut start = self.base;
        for chunk in Span::between(self.base, self.top).pieces(CHUNK) {
            if chunks::is_ours(chunk.start) {
                start = chunk.end;
            } else if chunk.end - start >= len {
                break;
            }
        }
        start
    }

    /// Unmaps the whole chunks of each released extent that has `min_len` bytes of them.
    pub(in crate::heap) fn unmap_released(&mut self, min_len: usize) {
        while self.has_room() {
            let is_worth_it = |extent: &Extent| extent.span.inner(CHUNK).len() >= min_len;
            let long = self.extents.longest(State::Released).take_while(|extent| extent.span.len() >= min_len);
            let Some(extent) = { long }.find(is_worth_it) else { return };
            let span = extent.span.inner(CHUNK);
            // First, because another thread's `free` may meet a foreign block here as soon as it is unmapped.
            self.chunks.disown(span);
            // SAFETY: rule 1 (one owner). The span is free, and we hold the lock.
            if !unsafe { memory::unmap(span) } {
                return self.chunks.adopt(span);
            }
            self.extents.take(extent, span);
            self.mapped -= span.len();
            MAP.forget(span);
        }
    }

    /// Maps anew the worn chunks that `span` touches, where they lie wholly in `released`.
    pub(super) fn heal(&mut self, released: Extent, span: Span) {
        let chunks = released.span.inner(CHUNK).overlap(span.outer(CHUNK));
        let worn = chunks.pieces(CHUNK).filter(|chunk| self.chunks.is_worn(chunk.start));
        let Some(worn) = worn.reduce(|low, high| Span { end: high.end, ..low }) else { return };
        if !self.may_replace() || !self.has_room() {
            return;
        }
        // SAFETY: rule 1 (one owner). The span is free, and we hold the lock.
        match unsafe { memory::renew(worn) } {
            Replaced::Done => self.chunks.adopt(worn),
            Replaced::Refused => self.failed_replacements += 1,
            Replaced::Lost => {
                self.extents.take(released, worn);
                self.lose(worn);
            }
        }
    }

    /// Each failed replacement of a mapping may cost its addresses, so a few failures end the attempts.
    pub(in crate::heap) fn may_replace(&self) -> bool {
        self.failed_replacements < 8
    }

    /// Writes off a span that may no longer be ours.
    pub(super) fn lose(&mut self, span: Span) {
        self.failed_replacements += 1;
        self.mapped -= span.len();
        self.chunks.disown(span);
    }
}
