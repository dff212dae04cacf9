//! A zone: one address range of an arena, with its free extents.

use super::addresses::Addresses;
use crate::heap::map::{FORMER, MAP, MapTags, SEALED};
use crate::heap::policy::{self, Trim};
use crate::os::Span;
use crate::os::backing::CHUNK;
use crate::space::{Extents, State};

/// Extent records that are kept beyond one for each span that is out. The first number is asked for, and below the
/// second nothing more is taken.
const WANTED_RECORDS: usize = 96;
const NEEDED_RECORDS: usize = 48;

/// Blocks that may stay unwritten are kept apart, so that they never occupy pages that others made resident.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::heap) enum ZoneKind {
    /// For blocks that are expected to be filled. It uses huge pages, and its idle pages are resident.
    Dense,
    /// For the others. Only the program's own writes make a page resident here.
    Sparse,
}

impl ZoneKind {
    pub(in crate::heap) const BOTH: [Self; 2] = [Self::Dense, Self::Sparse];

    /// The span that a large block occupies here.
    #[inline]
    pub(in crate::heap) fn padded(self, block: Span) -> Span {
        match self {
            Self::Dense => block,
            Self::Sparse => Span { end: block.outer(policy::sparse_unit(block.len())).end, ..block },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::heap) struct ZoneId {
    pub(in crate::heap) arena: u8,
    pub(in crate::heap) kind: ZoneKind,
}

impl ZoneId {
    /// The zone that has mapped `address`.
    #[inline]
    pub(in crate::heap) fn at(address: usize) -> Option<Self> {
        let index = Some(MAP.owner(address)).filter(|&owner| owner < SEALED)?.checked_sub(1)?;
        Some(Self::from_index(index))
    }

    #[inline]
    pub(in crate::heap) fn from_index(index: u8) -> Self {
        Self { arena: index / 2, kind: ZoneKind::BOTH[index as usize % 2] }
    }

    /// Enters newly mapped chunks in the page map.
    pub(in crate::heap) fn own(self, chunks: Span) {
        MAP.set_owner(chunks, 2 * self.arena + self.kind as u8 + 1);
    }
}

pub(in crate::heap) struct Zone {
    /// Spans that will come back. An extent record is kept for each, so that `free` cannot fail.
    pub(in crate::heap) spans_out: usize,
    /// The bytes of its large blocks and slabs, with their padding and holes.
    pub(in crate::heap) used: usize,
    /// The most that `used` has been, and the bytes that its growth has earned for cleaning.
    most_used: usize,
    cleaning: usize,
    pub(in crate::heap) trim: Trim,
    pub(in crate::heap) mapped: usize,
    /// The bytes that other threads are releasing, moving away or unmapping.
    pub(in crate::heap) releasing: usize,
    pub(in crate::heap) extents: Extents<MapTags>,
    pub(in crate::heap) addresses: Addresses,
}

impl Zone {
    pub(super) const fn new() -> Self {
        Self {
            spans_out: 0,
            used: 0,
            most_used: 0,
            cleaning: 0,
            trim: Trim::new(),
            mapped: 0,
            releasing: 0,
            extents: Extents::new(MapTags),
            addresses: Addresses::new(),
        }
    }

    #[inline]
    pub(super) fn note_use(&mut self) {
        let growth = self.used.saturating_sub(self.most_used);
        self.most_used += growth;
        self.cleaning = (self.cleaning + growth * policy::CLEANED_PER_BYTE).min(policy::MAX_BATCH);
    }

    /// Whether a freed block of `len` bytes, of which only the head was written, should be released.
    #[inline]
    pub(in crate::heap) fn take_cleaning(&mut self, len: usize) -> bool {
        self.cleaning.checked_sub(len).inspect(|&left| self.cleaning = left).is_some()
    }

    /// Whether there are records for the splits that taking one more span can cause.
    #[inline]
    pub(in crate::heap) fn has_records(&self) -> bool {
        self.extents.room() >= self.spans_out + NEEDED_RECORDS
    }

    #[inline]
    pub(in crate::heap) fn wants_records(&self) -> bool {
        self.extents.room() < self.spans_out + WANTED_RECORDS
    }

    /// Lists a span, which may be empty. Without a record for it, which the reserve all but rules out, it is written off.
    #[inline]
    pub(in crate::heap) fn put(&mut self, span: Span, state: State) {
        if self.extents.room() == 0 {
            self.mapped -= span.len();
        } else if !span.is_empty() {
            self.extents.put(span, state);
        }
    }

    #[inline]
    pub(super) fn put_idle(&mut self, span: Span, now: u32, age: u8) {
        MAP.note_freed(span, now, age);
        self.put(span, State::Idle);
    }

    /// Writes off a span that may no longer be ours.
    pub(in crate::heap) fn lose(&mut self, span: Span) {
        self.mapped -= span.len();
        MAP.set_owner(span.inner(CHUNK), FORMER);
    }
}
