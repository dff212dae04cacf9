//! Another source's pages, registered with the CUDA driver.
//!
//! The driver refuses a copy that spans two registrations, and undoes one only whole. So each is a segment.

use super::{Refusal, Source, Style, Traits};
use crate::cuda::Context;
use crate::error::Error;
use crate::os::{Span, memory};
use crate::sync::Lock;
use crate::watch::Origin;
use core::mem::ManuallyDrop;
use std::collections::BTreeMap;
use std::sync::Arc;

pub(in crate::pool) struct PinnedSource<S> {
    /// Never dropped while any of its pages may still be registered.
    pages: ManuallyDrop<S>,
    /// Without one, segments wait for [`Segments::pin_around`].
    context: Option<Arc<Context>>,
    pub(in crate::pool) segments: Arc<Segments>,
}

/// By their starts.
pub(in crate::pool) struct Segments(Lock<BTreeMap<usize, Segment>>);

struct Segment {
    span: Span,
    pinned_by: Option<Arc<Context>>,
}

impl Segment {
    fn pin(&mut self, context: Arc<Context>) -> Result<(), Error> {
        // SAFETY: segments do not overlap, each is pinned once, and its pages stay until it is unpinned.
        unsafe { context.pin(&context.enter()?, self.span) }?;
        self.pinned_by = Some(context);
        Ok(())
    }

    /// # Safety
    /// No block of it is out in this process. A block is out until its copies have finished.
    unsafe fn unpin(&self) -> bool {
        let Some(context) = &self.pinned_by else { return true };
        // SAFETY: the caller's promise.
        context.enter().is_ok_and(|scope| unsafe { context.unpin(&scope, self.span) })
    }
}

impl Segments {
    /// Pins the segment of a block that is out, unless it is pinned.
    pub(in crate::pool) fn pin_around(&self, block: Span, ordinal: usize) -> Result<(), Error> {
        match self.0.lock().range_mut(..=block.start).next_back() {
            Some((_, segment)) if segment.pinned_by.is_none() => segment.pin(Arc::new(Context::open(ordinal)?)),
            _ => Ok(()),
        }
    }
}

impl<S: Source> PinnedSource<S> {
    pub(in crate::pool) fn new(pages: S, context: Option<Context>) -> Self {
        let segments = Arc::new(Segments(Lock::new(BTreeMap::new())));
        Self { pages: ManuallyDrop::new(pages), context: context.map(Arc::new), segments }
    }
}

impl<S: Source> Source for PinnedSource<S> {
    fn origin(&self) -> Origin {
        self.pages.origin()
    }

    fn traits(&self) -> Traits {
        Traits { style: Style::Segmented, slack_percent: 15, slack_bytes: 4 << 20, ..self.pages.traits() }
    }

    fn reserve(&mut self, len: usize) -> Result<Span, Error> {
        let region = self.pages.reserve(len)?;
        // `fork` would copy pinned private pages at once, and before Linux 5.9 could leave the device the wrong copy.
        if self.origin() != Origin::SharedPool {
            memory::keep_from_children(region);
        }
        Ok(region)
    }

    unsafe fn commit(&mut self, span: Span, _: &[Span]) -> Result<(), Refusal> {
        if self.segments.0.lock().range(..span.end).next_back().is_some_and(|(_, stuck)| stuck.span.end > span.start) {
            return Err(Refusal { error: Error::system("unpin memory")(libc::EBUSY), is_lost: true });
        }
        // SAFETY: the caller's promise.
        unsafe { self.pages.commit(span, &[]) }?;
        let mut segment = Segment { span, pinned_by: None };
        if let Some(Err(error)) = self.context.clone().map(|context| segment.pin(context)) {
            // SAFETY: the caller's promise.
            unsafe { self.pages.release(span) };
            return Err(error.into());
        }
        self.segments.0.lock().insert(span.start, segment);
        Ok(())
    }

    unsafe fn release(&mut self, span: Span) {
        let Some(segment) = self.segments.0.lock().remove(&span.start) else { return };
        // SAFETY: the caller's promise, and the pages go only once the driver has let go of them.
        unsafe {
            if segment.unpin() {
                return self.pages.release(span);
            }
        }
        self.segments.0.lock().insert(span.start, segment);
    }
}

impl<S> Drop for PinnedSource<S> {
    fn drop(&mut self) {
        let mut segments = self.segments.0.lock();
        // What is left is leased to workers, which keep the pages.
        // SAFETY: rule 2 (the engine outlives its blocks), and a worker's copies do not use our registration.
        segments.retain(|_, segment| !unsafe { segment.unpin() });
        if segments.is_empty() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.pages) };
        }
    }
}
