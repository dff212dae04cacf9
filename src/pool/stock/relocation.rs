//! Plans for moving a growing block when the budget cannot hold it twice.
//!
//! The new pages are committed and the old ones released in turn, a step at a time, so the accounts count the move as
//! made from the start.

use super::{Pages, Release};
use crate::os::Span;
use crate::space::Shape;

/// Spans that are out of the extents while a block moves.
pub(in crate::pool) struct Relocation {
    pub(in crate::pool) old: Span,
    /// The whole pages of `old`.
    pub(in crate::pool) old_pages: Span,
    /// It starts at a page, and already counts as held.
    pub(in crate::pool) new: Span,
    /// The pages that `new` touches.
    pub(in crate::pool) new_pages: Span,
    /// How many bytes may be committed before as many are released.
    pub(in crate::pool) step: usize,
    /// To be released first.
    pub(in crate::pool) evicted: Vec<Release>,
}

impl Pages {
    /// The free addresses that a move to `len` bytes takes. The block goes in the middle, so that both it and the
    /// block below can grow in place afterwards.
    pub(in crate::pool) fn addresses_for_relocation(&self, len: usize) -> usize {
        3 * len.next_multiple_of(self.traits.chunk())
    }

    /// Plans to replace `old` by a block of `len` bytes. `None` if that takes a new region.
    pub(in crate::pool) fn plan_relocation(&mut self, old: Span, len: usize) -> Option<Relocation> {
        let (page, chunk) = (self.traits.page, self.traits.chunk());
        let (released, range) = self.extents.find_released(Shape::new(self.addresses_for_relocation(len), chunk))?;
        let new = Span::at(range.start + range.len() / 3, len);
        let (old_pages, new_pages) = (old.inner(page), new.outer(page));
        self.cut_out(released, new_pages);
        self.add_use(new);
        self.regroup(&[old], &old.around(old_pages));
        self.peak_in_use = self.peak_in_use.max(self.in_use);
        self.committed = self.committed + new_pages.len() - old_pages.len();
        let evicted = self.evict_down_to(self.ceiling(), usize::MAX, page).into_iter().map(Release::from).collect();
        let headroom = self.limit.saturating_sub(self.committed) + new_pages.len() - old_pages.len();
        let step = 1 << headroom.clamp(page, chunk).ilog2();
        Some(Relocation { old, old_pages, new, new_pages, step, evicted })
    }

    /// Takes back the spans of a move that was made. `releases` cover the old pages.
    pub(in crate::pool) fn finish_relocation(&mut self, relocation: Relocation, releases: Vec<Release>) {
        let Relocation { old, old_pages, new, new_pages, evicted, .. } = relocation;
        old.around(old_pages).into_iter().for_each(|edge| self.put(edge));
        self.put_idle(Span { start: new.end, ..new_pages });
        evicted.into_iter().chain(releases).for_each(|release| self.put_after_release(release));
    }

    /// Takes back the spans of a move that failed, with the block back in its old place. `releases` cover the new
    /// pages, apart from any that are lost.
    pub(in crate::pool) fn undo_relocation(&mut self, relocation: Relocation, releases: Vec<Release>) {
        let Relocation { old, old_pages, new, new_pages, evicted, .. } = relocation;
        self.remove_use(new);
        self.regroup(&old.around(old_pages), &[old]);
        self.committed = self.committed + old_pages.len() - new_pages.len();
        evicted.into_iter().chain(releases).for_each(|release| self.put_after_release(release));
    }
}
