//! A span of a pool's memory that goes back when it is dropped, and where such spans come from.

#[cfg(native)]
mod leased;

use super::engine::{Engine, Unfinished};
use crate::error::Error;
use crate::metrics::Budget;
use crate::os::Span;
use crate::sampling;
use crate::space::GRANULE;
use core::mem::ManuallyDrop;
use core::num::NonZero;
use core::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;

#[derive(Clone)]
pub(super) enum Supplier {
    Local(Arc<Engine>),
    #[cfg(native)]
    Remote(Arc<super::remote::Worker>),
}

/// A block that a forked child has inherited stays its parent's: the child's copy never goes back.
pub struct Block {
    start: usize,
    /// Not the end: the class of a dropped block would then have to wait for the load of its address.
    size: usize,
    /// An engine, from `Arc::as_ptr` but not counted: rule 2 (the engine outlives its blocks). Or a boxed lease, with
    /// the bit [`LEASED`] set, which alone stands for no pool. As one word with no destructor of its own, it lets a
    /// buffer stay in registers.
    home: NonNull<Engine>,
}

const LEASED: usize = 1;

// SAFETY: the pointer stands for a shared reference to an engine or for a boxed lease, which any thread may use.
unsafe impl Send for Block where Engine: Sync {}
// SAFETY: as above.
unsafe impl Sync for Block where Engine: Sync {}

impl Supplier {
    /// A worker waits for the owner's answer until `deadline`.
    #[cfg_attr(not(native), allow(unused_variables))]
    pub(super) fn budget(&self, deadline: Option<Instant>) -> Option<Budget> {
        match self {
            Self::Local(engine) => engine.budget(),
            #[cfg(native)]
            Self::Remote(worker) => worker.budget(deadline),
        }
    }
}

impl Block {
    /// # Safety
    /// `engine` has handed out `span`, and the caller gives it to the block.
    #[inline(always)]
    pub(super) unsafe fn local(engine: &Arc<Engine>, span: Span) -> Self {
        sampling::note_buffer(span.start, span.len(), || Some(engine.origin));
        // SAFETY: the caller's promise.
        unsafe { Self::from_span(engine, span) }
    }

    /// [`Self::local`], for a span that the sampler has heard of.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(super) unsafe fn from_span(engine: &Arc<Engine>, span: Span) -> Self {
        // SAFETY: an `Arc` is never null.
        let home = unsafe { NonNull::new_unchecked(Arc::as_ptr(engine).cast_mut()) };
        Self { start: span.start, size: span.len(), home }
    }

    /// A block of no bytes that belongs to no pool.
    pub(super) fn empty() -> Self {
        let home = NonNull::without_provenance(const { NonZero::new(LEASED).unwrap() });
        Self { start: GRANULE, size: 0, home }
    }

    #[inline(always)]
    pub(super) fn span(&self) -> Span {
        Span::at(self.start, self.size)
    }

    /// Whether it has no engine: it is a worker's, or empty.
    #[inline(always)]
    pub(super) fn is_leased(&self) -> bool {
        self.home.addr().get() & LEASED != 0
    }

    /// Gives nothing back, to an engine or through a lease: that is left to the caller.
    fn into_bare_span(self) -> Span {
        sampling::forget_buffer(self.start);
        ManuallyDrop::new(self).span()
    }

    /// Its engine, if that is in this process.
    #[inline(always)]
    fn engine(&self) -> Option<&Engine> {
        if self.is_leased() {
            return None;
        }
        // SAFETY: rule 2 (the engine outlives its blocks).
        Some(unsafe { self.home.as_ref() }).filter(|engine| engine.generation.is_current())
    }

    /// The same, for calls that may outlast the block.
    fn counted_engine(&self) -> Option<Arc<Engine>> {
        // SAFETY: rule 2 (the engine outlives its blocks), and the borrowed count is never given up.
        self.engine().map(|_| Arc::clone(&ManuallyDrop::new(unsafe { Arc::from_raw(self.home.as_ptr()) })))
    }

    pub(super) fn supplier(&self) -> Result<Supplier, Error> {
        let supplier = self.counted_engine().map(Supplier::Local);
        #[cfg(native)]
        let supplier = supplier.or_else(|| Some(Supplier::Remote(self.current_lease()?.worker.clone())));
        supplier.ok_or_else(|| Error::invalid("the buffer belongs to the process that this one was forked from"))
    }

    /// Whether its pool clears what buffers show of earlier ones. One that was inherited through `fork` may.
    pub(super) fn is_zeroing(&self) -> bool {
        let is_zeroing = self.engine().map(|engine| engine.config.is_zeroing);
        #[cfg(native)]
        let is_zeroing = is_zeroing.or_else(|| Some(self.current_lease()?.is_zeroing));
        is_zeroing.unwrap_or(true)
    }

    /// Gives back the whole granules beyond `len` bytes, unless the block was inherited through `fork`.
    pub(super) fn shorten(&mut self, len: usize) {
        let old = self.span();
        if let Some(engine) = self.engine() {
            // SAFETY: rule 1 (one holder), and the span is replaced.
            self.size = unsafe { engine.shorten(self.span(), len) }.len();
        }
        #[cfg(native)]
        self.shorten_lease(len);
        self.note_change(old);
    }

    /// Tells the sampler that the block was `old`, unless it has only changed its size by less than an eighth.
    pub(super) fn note_change(&self, old: Span) {
        let rough = |size: usize| size.checked_ilog2().map(|bits| (bits, size >> bits.saturating_sub(3)));
        if (old.start, rough(old.len())) != (self.start, rough(self.size)) {
            sampling::forget_buffer(old.start);
            sampling::note_buffer(self.start, self.size, || self.engine().map(|engine| engine.origin));
        }
    }

    /// # Safety
    /// The block's pool has put `span` in place of its memory, or `span` is empty.
    pub(super) unsafe fn replace_span(&mut self, span: Span) {
        (self.start, self.size) = (span.start, span.len());
    }

    /// Gives the span to the caller, who makes a block of it again with [`Self::from_span`].
    #[cfg(feature = "allocator-api2")]
    pub(super) fn into_span(self) -> Span {
        ManuallyDrop::new(self).span()
    }

    /// Gives back a block that is not leased once `work` has finished.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(super) fn drop_after(self, work: Box<dyn Unfinished>) {
        if let Some(engine) = self.counted_engine() {
            // SAFETY: rule 1 (one holder), and the block is gone.
            unsafe { engine.put_after(self.into_bare_span(), work) };
        }
    }

    /// # Safety
    /// The arguments are those of a block that is going.
    #[cold]
    #[inline(never)]
    unsafe fn drop_slowly(span: Span, home: NonNull<Engine>) {
        let block = Self { start: span.start, size: span.len(), home };
        let engine = block.counted_engine();
        #[cfg(native)]
        let (span, _lease) = block.into_parts();
        #[cfg(not(native))]
        let span = block.into_bare_span();
        if let Some(engine) = engine {
            // SAFETY: rule 1 (one holder), and the block is gone.
            unsafe { engine.put(span) };
        }
    }
}

impl Drop for Block {
    #[inline(always)]
    fn drop(&mut self) {
        sampling::forget_buffer(self.start);
        // SAFETY: rule 1 (one holder), and the block is going.
        unsafe {
            if self.engine().is_none() || !Engine::put_cached(self.home.as_ptr(), self.span()) {
                Self::drop_slowly(self.span(), self.home);
            }
        }
    }
}
