//! Where slabs and large blocks get their spans: on the pages, or near the memory limit on a spill file.

use super::map::MAP;
use super::pages::{Growth, Pages, Placed, Request};
use super::policy::{Call, SizeRange};
use super::pressure::{Limit, Pressure};
use super::spill::{Home, Spill, Spiller};
use crate::os::Span;
use crate::os::spill::Folder;
use crate::space::classes::Class;
use crate::sync::const_fn;
use crossbeam_utils::CachePadded;

pub(super) struct Store {
    pressure: CachePadded<Pressure>,
    pages: Pages,
    spill: Spill,
}

/// The span of a slab that has no owner.
#[derive(Clone, Copy)]
pub(super) struct SlabSpan {
    pub(super) span: Span,
    pub(super) holes: u64,
    pub(super) range: Option<SizeRange>,
}

impl Store {
    const_fn! {
        pub(super) fn new() -> Self {
            Self { pressure: CachePadded::new(Pressure::new()), pages: Pages::new(), spill: Spill::new() }
        }
    }

    #[inline]
    pub(super) fn pages(&self) -> &Pages {
        &self.pages
    }

    #[inline]
    pub(super) fn limit(&self) -> Limit<'_> {
        Limit { pressure: &self.pressure, pages: &self.pages }
    }

    #[inline]
    pub(super) fn files(&self) -> Spiller<'_> {
        Spiller { spill: &self.spill, limit: self.limit() }
    }

    /// Later files are made in that folder. Unless it `is_tried`, it is judged before the first of them.
    pub(super) fn spill_to(&self, folder: Folder, is_tried: bool) {
        self.spill.set_folder(folder, is_tried);
        self.pressure.allow_spilling();
    }

    #[inline(never)]
    pub(super) fn alloc_slab(&self, class: &Class, call: Call) -> Option<(SlabSpan, Growth)> {
        let request = Request::slab(class, call);
        if let Home::File = self.files().choose_home(class.size, class.slab_bytes, class.slab_bytes)
            && let Some((span, _)) = self.files().place_spilled(request.shape, false, &|_, _| ())
        {
            return Some((SlabSpan { span, holes: 0, range: None }, Growth::SPILLED));
        }
        let mut placed = Placed::NONE;
        self.pages.alloc(&request, &mut placed)?;
        // SAFETY: nobody has seen the slab.
        unsafe { self.pages.watch(&mut placed) };
        Some((SlabSpan { span: placed.span, holes: placed.holes, range: request.range }, placed.growth))
    }

    /// Takes back a slab that was last used `age` ticks ago.
    ///
    /// # Safety
    /// Rule 1 (one owner): the slab has left its owner and the page map, and none of its blocks is out.
    pub(super) unsafe fn free_slab(&self, class: &Class, SlabSpan { span, holes, range }: SlabSpan, age: u8) {
        self.files().note_freed_size(class.size, span.len());
        // SAFETY: the caller's promise.
        unsafe {
            if MAP.is_spilled(span.start) {
                self.files().free_spilled(span, true, &|_| ())
            } else {
                self.limit().after_free(self.pages.free_slab(range, span, holes, age))
            }
        }
    }

    /// Keeps other threads out across a `fork`, and seals the spill files.
    pub(super) fn freeze(&self) {
        self.pages.freeze();
        self.spill.space.freeze();
        // SAFETY: this thread has just frozen it.
        unsafe { self.files().prepare_fork() };
    }

    /// # Safety
    /// This thread has frozen the store, and is in none of its calls.
    pub(super) unsafe fn thaw(&self) {
        self.pages.upkeep().note_fork();
        // SAFETY: the caller's promise.
        unsafe {
            self.spill.space.thaw();
            self.pages.thaw();
        }
    }
}
