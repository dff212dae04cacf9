//! What is asked of the page layer, and what it answers.

use super::arena::{ZoneId, ZoneKind};
use crate::heap::policy::{Call, Probe, SizeRange, Supply};
use crate::os::Span;
use crate::os::backing::PageSize;
use crate::space::classes::Class;
use crate::space::{GRANULE, Pieces, Shape, State};

#[derive(Clone, Copy)]
pub(in crate::heap) struct Request {
    pub(in crate::heap) shape: Shape,
    pub(in crate::heap) call: Call,
    pub(in crate::heap) is_slab: bool,
    /// The offsets that the program has asked for and is yet to write.
    pub(in crate::heap) blank: Span,
    /// The range that it is measured with.
    pub(in crate::heap) range: Option<SizeRange>,
    /// The zone, if it is not to follow from the measurements.
    pub(in crate::heap) zone: Option<ZoneKind>,
    /// The only pages that it may be placed on, if any will not do.
    pub(in crate::heap) only: Option<State>,
    /// The offsets that other pages will be moved to.
    pub(in crate::heap) moving_in: Span,
    /// The addresses to leave free on each side, for the block and the one below it to grow into. Only on released pages.
    pub(in crate::heap) margin: usize,
    /// Whether it will be written from the front. Its empty chunks then get huge pages, however few of them are reached.
    pub(in crate::heap) is_appended: bool,
}

impl Request {
    pub(in crate::heap) fn block(shape: Shape, blank: Span, call: Call) -> Self {
        // The space between blocks of such an alignment is mostly unusable, and a huge page would make it resident.
        let range = SizeRange::of(shape.len, call).filter(|_| shape.align <= shape.len);
        Self {
            shape,
            call,
            is_slab: false,
            blank,
            range,
            zone: None,
            only: None,
            moving_in: Span::EMPTY,
            margin: 0,
            is_appended: false,
        }
    }

    /// `call` is the one that needs it.
    pub(in crate::heap) fn slab(class: &Class, call: Call) -> Self {
        let (shape, blank) = (Shape::new(class.slab_bytes, GRANULE), Span::at(0, class.slab_bytes));
        Self { is_slab: true, range: SizeRange::of(class.size, call), ..Self::block(shape, blank, Call::Plain) }
    }
}

/// What the measurements say of a request, before it is made.
pub(in crate::heap) struct Forecast {
    pub(in crate::heap) supply: Supply,
    pub(in crate::heap) stays_unwritten: bool,
    /// Its zone, if it gets no dense pages.
    pub(in crate::heap) sparse_zone: ZoneKind,
}

/// A new block or slab. It is filled in place, since `malloc` has too little stack to pass it on.
pub(in crate::heap) struct Placed {
    /// Its usable bytes.
    pub(in crate::heap) span: Span,
    pub(in crate::heap) zone: ZoneId,
    pub(in crate::heap) supply: Supply,
    /// Which parts were idle, and which released.
    pub(in crate::heap) pieces: Pieces,
    /// For a slab, a bit for each granule that is not resident.
    pub(in crate::heap) holes: u64,
    pub(in crate::heap) growth: Growth,
    /// What has left the extents for it, with any padding.
    pub(super) taken: Span,
    pub(super) is_slab: bool,
    /// The range that it is measured with.
    pub(super) range: Option<SizeRange>,
    /// For its empty chunks.
    pub(super) page_size: PageSize,
    pub(super) can_prefault: bool,
    pub(super) probe: Option<Probe>,
}

impl Placed {
    pub(in crate::heap) const NONE: Self = Self {
        span: Span::EMPTY,
        zone: ZoneId { arena: 0, kind: ZoneKind::Dense },
        supply: Supply::Dense,
        pieces: Pieces::NONE,
        holes: 0,
        growth: Growth::NONE,
        taken: Span::EMPTY,
        is_slab: false,
        range: None,
        page_size: PageSize::Small,
        can_prefault: false,
        probe: None,
    };
}

/// What a thread still has to do after the heap has grown: to purge for it, and then to bring in the new pages.
#[derive(Clone, Copy)]
#[must_use]
pub(in crate::heap) struct Growth {
    /// The bytes that were added to the committed ones, and their zone if they are likely to stay unwritten.
    pub(in crate::heap) bytes: usize,
    pub(in crate::heap) untouched_in: Option<ZoneKind>,
    pub(in crate::heap) is_new_peak: bool,
    pub(super) arena: u8,
    pub(super) has_planned_ahead: bool,
    /// The pages to bring in. One call is cheaper than a fault for each.
    pub(super) prefault: Span,
}

impl Growth {
    pub(in crate::heap) const NONE: Self = Self::of(0);

    /// A block on a spill file takes no pages, but may be a new peak of the heap's terms.
    pub(in crate::heap) const SPILLED: Self = Self { is_new_peak: true, ..Self::NONE };

    /// For pages that will be filled, and need nothing more done to them.
    pub(in crate::heap) const fn of(bytes: usize) -> Self {
        Self {
            bytes,
            untouched_in: None,
            is_new_peak: false,
            arena: 0,
            has_planned_ahead: false,
            prefault: Span::EMPTY,
        }
    }

    #[inline]
    pub(in crate::heap) fn needs_work(&self) -> bool {
        self.bytes > 0 || self.is_new_peak || !self.prefault.is_empty()
    }
}
