//! A sampled block, and what is known about its pages.

use crate::heap::policy::AGE;
use crate::os::Span;
use crate::space::GRANULE;

/// A block that is being watched, or none if its span is empty. The masks have a bit for each place.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::heap) struct Probe {
    pub(in crate::heap) span: Span,
    pub(in crate::heap) unwritten: u8,
    /// Places that have a page, or get one with their neighbours, whatever the program does. Those of them that hold a marker.
    pub(in crate::heap) lent: u8,
    pub(in crate::heap) marked: u8,
    /// Places that had no page at the last look.
    pub(in crate::heap) vacant: u8,
    /// Whether the kernel can drop the pages that stay unwritten.
    pub(in crate::heap) is_lazy: bool,
    /// Whether even a page that has to be faulted in for it should get a marker.
    pub(in crate::heap) needs_markers: bool,
    /// Whether it matters only for the pages that were resident before.
    pub(super) is_for_waste: bool,
    /// Whether its range has had few filled probes in a row.
    pub(in crate::heap) is_doubtful: bool,
    pub(super) is_judged: bool,
    pub(super) places: u8,
    pub(super) placed_at: u32,
    pub(super) seed: u64,
    /// The bytes that each place stands for, in the sum of what is unwritten and in that of what is wasted.
    pub(super) weight: usize,
    pub(super) waste: usize,
    /// The range's `taken` before it, and by how much that had risen when it was last seen unwritten.
    pub(super) position: usize,
    pub(super) lag: usize,
}

impl Probe {
    /// The places that are not known to be written, with their bits. Each is a random page of one part of the span.
    pub(in crate::heap) fn open_places(self) -> impl Iterator<Item = (u8, Span)> {
        (0..self.places).filter(move |index| self.unwritten >> index & 1 == 1).map(move |index| {
            let share = usize::from(index) << 16 | usize::from((self.seed >> (16 * index)) as u16);
            let page = (share * (self.span.len() / GRANULE) / usize::from(self.places)) >> 16;
            (1 << index, Span::at(self.span.start + page * GRANULE, GRANULE))
        })
    }

    pub(in crate::heap) fn is_old(&self, now: u32) -> bool {
        now.wrapping_sub(self.placed_at) >= AGE.into()
    }
}
