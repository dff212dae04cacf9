//! A zone: one address range of an arena, with its free extents and the count of what is out of them.

use super::addresses::Addresses;
use crate::heap::map::{FORMER, MAP, MapTags, SEALED};
use crate::heap::policy;
use crate::os::backing::{CHUNK, Outcome};
use crate::os::{Mapping, Span};
use crate::space::{Extent, Extents, Pieces, State};

/// Extent records that are kept beyond one for each span that is out. The first number is asked for, and below the
/// second nothing more is handed out. Releasing and then unmapping go on further, or a zone that has used up the process's
/// addresses could never get more records.
const WANTED_RECORDS: usize = 96;
const NEEDED_RECORDS: usize = 48;
const NEEDED_TO_RELEASE: usize = 16;
const NEEDED_TO_UNMAP: usize = 4;

/// Blocks that may stay unwritten are kept apart, so that they never occupy pages that others made resident.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::heap) enum ZoneKind {
    /// For blocks that are expected to be filled. It uses huge pages, and its idle pages are resident.
    Dense,
    /// For blocks that are partly written, or not yet measured. Only the program's own writes make a page resident here.
    Sparse,
    /// The same for blocks that get little more than a header. They would otherwise inherit the pages of half-filled ones.
    NearlyEmpty,
}

impl ZoneKind {
    pub(in crate::heap) const COUNT: u8 = 3;
    pub(in crate::heap) const ALL: [Self; Self::COUNT as usize] = [Self::Dense, Self::Sparse, Self::NearlyEmpty];

    /// The span that a large block occupies here.
    #[inline]
    pub(in crate::heap) fn padded(self, block: Span) -> Span {
        match self {
            Self::Dense => block,
            Self::Sparse | Self::NearlyEmpty => {
                Span { end: block.outer(policy::sparse_unit(block.len())).end, ..block }
            }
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
        Self { arena: index / ZoneKind::COUNT, kind: ZoneKind::ALL[usize::from(index % ZoneKind::COUNT)] }
    }

    /// Enters newly mapped chunks in the page map.
    pub(in crate::heap) fn own(self, chunks: Span) {
        MAP.set_owner(chunks, ZoneKind::COUNT * self.arena + self.kind as u8 + 1);
    }
}

/// What a span is out for.
#[derive(Clone, Copy)]
pub(in crate::heap::pages) enum Role {
    /// A large block with this many usable bytes.
    Block(usize),
    /// A slab, or pages that are being readied.
    Pages,
    /// To be released, moved away or unmapped. It no longer counts as committed.
    Leaving,
}

/// A span that is out of its zone's extents. It carries its share of the zone's counts, and only the zone can change or end it.
#[must_use]
pub(in crate::heap::pages) struct Lease {
    kind: ZoneKind,
    span: Span,
    role: Role,
}

impl Lease {
    #[inline]
    pub(in crate::heap::pages) fn kind(&self) -> ZoneKind {
        self.kind
    }

    #[inline]
    pub(in crate::heap::pages) fn span(&self) -> Span {
        self.span
    }

    /// For a block or a slab that is handed out. The page map then holds what [`Self::resume`] needs.
    #[inline]
    pub(in crate::heap::pages) fn suspend(self) {
        let _ended = core::mem::ManuallyDrop::new(self);
    }

    #[inline]
    pub(in crate::heap::pages) fn resume(kind: ZoneKind, span: Span, role: Role) -> Self {
        Self { kind, span, role }
    }

    #[inline]
    fn counts(&self) -> [usize; 4] {
        match self.role {
            Role::Block(usable) => [1, self.span.len(), usable, 0],
            Role::Pages => [1, self.span.len(), 0, 0],
            Role::Leaving => [1, 0, 0, self.span.len()],
        }
    }
}

#[cfg(any(test, fuzzing))]
impl Drop for Lease {
    fn drop(&mut self) {
        assert!(std::thread::panicking(), "{:x?} was never given back", self.span);
    }
}

/// What has become of pages that come back.
#[derive(Clone, Copy)]
pub(in crate::heap::pages) enum Fate {
    /// They were last used this many ticks ago.
    Idle(u8),
    Released,
    /// They may no longer be ours.
    Lost,
    Unmapped,
}

impl From<Outcome> for Fate {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Kept => Self::Idle(0),
            Outcome::Released => Self::Released,
            Outcome::Lost => Self::Lost,
        }
    }
}

pub(in crate::heap::pages) struct Zone {
    /// The sums of [`Lease::counts`], which the methods below name.
    counts: [usize; 4],
    /// What other threads were releasing at the last `fork`, and never will in this child.
    forgotten: usize,
    mapped: usize,
    pub(super) now: u32,
    pub(super) extents: Extents<MapTags>,
    pub(in crate::heap::pages) addresses: Addresses,
}

impl Zone {
    pub(super) const fn new() -> Self {
        Self {
            counts: [0; 4],
            forgotten: 0,
            mapped: 0,
            now: 0,
            extents: Extents::new(MapTags),
            addresses: Addresses::new(),
        }
    }

    /// Spans that will come back. An extent record is kept for each, so that `free` cannot fail.
    #[inline]
    pub(super) fn spans_out(&self) -> usize {
        self.counts[0]
    }

    /// The bytes of its large blocks and slabs, with their padding and holes.
    #[inline]
    pub(super) fn used(&self) -> usize {
        self.counts[1]
    }

    /// The usable bytes of its large blocks.
    #[inline]
    pub(super) fn usable(&self) -> usize {
        self.counts[2]
    }

    pub(super) fn leaving(&self) -> usize {
        self.counts[3] - self.forgotten
    }

    #[inline]
    pub(in crate::heap::pages) fn idle(&self) -> usize {
        self.extents.bytes(State::Idle)
    }

    pub(in crate::heap::pages) fn mapped(&self) -> usize {
        self.mapped
    }

    pub(super) fn restart(&mut self) {
        self.forgotten = self.counts[3];
    }

    /// Whether there are records for the splits that taking one more span can cause.
    #[inline]
    pub(in crate::heap::pages) fn has_records(&self) -> bool {
        self.extents.room() >= self.spans_out() + NEEDED_RECORDS
    }

    /// The same for giving back a part of an extent in this state.
    pub(super) fn has_records_to_give_back(&self, state: State) -> bool {
        self.extents.room() >= self.spans_out() + if state == State::Idle { NEEDED_TO_RELEASE } else { NEEDED_TO_UNMAP }
    }

    /// The length of the mapping that it wants for more records, if any.
    #[inline]
    pub(in crate::heap::pages) fn wanted_records(&mut self) -> Option<usize> {
        (self.extents.room() < self.spans_out() + WANTED_RECORDS).then(|| self.extents.table().next_segment_bytes())
    }

    /// Hands the mapping back if another thread was first.
    pub(in crate::heap::pages) fn add_records(&mut self, segment: Mapping) -> Option<Mapping> {
        self.extents.table().add_segment(segment)
    }

    pub(in crate::heap::pages) fn add_region(&mut self, region: Span) {
        self.mapped += region.len();
        self.list(region, Fate::Released);
    }

    /// The only place where the counts change.
    #[inline]
    fn count(&mut self, old: [usize; 4], new: [usize; 4]) {
        self.counts = core::array::from_fn(|index| self.counts[index] + new[index] - old[index]);
    }

    #[inline]
    fn change(&mut self, lease: &mut Lease, span: Span, role: Role) {
        let old = lease.counts();
        (lease.span, lease.role) = (span, role);
        self.count(old, lease.counts());
    }

    /// Takes out `span`, which begins in `first` unless it is empty.
    #[inline]
    pub(super) fn take(&mut self, kind: ZoneKind, first: Extent, span: Span, role: Role) -> (Lease, Pieces) {
        let pieces = if span.is_empty() { Pieces::NONE } else { self.extents.take(first, span) };
        let lease = Lease { kind, span, role };
        self.count([0; 4], lease.counts());
        (lease, pieces)
    }

    /// Adds `part` of the extent `neighbour`, which touches the lease.
    pub(super) fn widen(&mut self, lease: &mut Lease, neighbour: Extent, part: Span) {
        self.extents.take(neighbour, part);
        let span = Span { start: lease.span.start.min(part.start), end: lease.span.end.max(part.end) };
        self.change(lease, span, lease.role);
    }

    #[inline]
    pub(in crate::heap::pages) fn recast(&mut self, lease: &mut Lease, role: Role) {
        self.change(lease, lease.span, role);
    }

    /// Makes a lease of what lies above `at`.
    pub(in crate::heap::pages) fn split(&mut self, lease: &mut Lease, at: usize, role: Role) -> Lease {
        let upper = Lease { kind: lease.kind, span: Span { start: at, ..lease.span }, role };
        self.change(lease, Span { end: at, ..lease.span }, lease.role);
        self.count([0; 4], upper.counts());
        upper
    }

    /// Adds the lease that lies right above.
    pub(in crate::heap::pages) fn join(&mut self, lease: &mut Lease, upper: Lease, role: Role) {
        self.change(lease, Span { end: upper.span.end, ..lease.span }, role);
        self.count(upper.counts(), [0; 4]);
        upper.suspend();
    }

    /// Takes back `part`, which is empty or lies at one end of the lease.
    #[inline]
    pub(in crate::heap::pages) fn give_back(&mut self, lease: &mut Lease, part: Span, fate: Fate) {
        if !part.is_empty() {
            let [below, above] = lease.span.around(part);
            debug_assert!(below.is_empty() || above.is_empty());
            self.change(lease, if below.is_empty() { above } else { below }, lease.role);
            self.list(part, fate);
        }
    }

    /// Takes back all of it.
    #[inline]
    pub(in crate::heap::pages) fn finish(&mut self, lease: Lease, fate: Fate) {
        self.count(lease.counts(), [0; 4]);
        if !lease.span.is_empty() {
            self.list(lease.span, fate);
        }
        lease.suspend();
    }

    /// The same, where `middle` has one fate and the rest is idle.
    pub(in crate::heap::pages) fn finish_around(&mut self, mut lease: Lease, middle: Span, fate: Fate) {
        lease.span.around(middle).into_iter().for_each(|part| self.give_back(&mut lease, part, Fate::Idle(0)));
        self.finish(lease, fate);
    }

    /// Whether a span that is about to be freed will leave no more than the gap of a few such blocks.
    #[inline]
    pub(super) fn leaves_gap(&self, kind: ZoneKind, span: Span) -> bool {
        kind == ZoneKind::Dense
            || self.extents.is_gap(Extent { span, state: State::Idle }, policy::longest_gap(span.len()))
    }

    #[inline]
    fn list(&mut self, span: Span, fate: Fate) {
        match fate {
            Fate::Idle(age) if self.extents.room() > 0 => {
                MAP.note_freed(span, self.now, age);
                self.extents.put(span, State::Idle);
            }
            Fate::Released if self.extents.room() > 0 => _ = self.extents.put(span, State::Released),
            _ => self.write_off(span, fate),
        }
    }

    /// For addresses that are gone, or that there is no record for, which the reserve all but rules out.
    #[cold]
    fn write_off(&mut self, span: Span, fate: Fate) {
        self.mapped -= span.len();
        match fate {
            Fate::Lost => MAP.set_owner(span.inner(CHUNK), FORMER),
            Fate::Unmapped => self.addresses.vacate(span),
            Fate::Idle(_) | Fate::Released => {}
        }
    }
}
