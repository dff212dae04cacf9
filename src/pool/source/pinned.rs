//! Another source's pages, registered with the CUDA driver.
//!
//! The driver refuses a copy that spans two registrations, and undoes one only whole. So each is a segment.

use super::{Refusal, Source, Style, Traits};
use crate::cuda::Context;
use crate::error::Error;
use crate::os::{Span, memory};
use crate::watch::Origin;
use core::mem::ManuallyDrop;
use std::collections::BTreeMap;

pub(in crate::pool) struct PinnedSource<S> {
    /// Never dropped while any of its pages may still be registered.
    pages: ManuallyDrop<S>,
    context: Context,
    pinned: BTreeMap<usize, Span>,
}

impl<S: Source> PinnedSource<S> {
    pub(in crate::pool) fn new(pages: S, context: Context) -> Self {
        Self { pages: ManuallyDrop::new(pages), context, pinned: BTreeMap::new() }
    }
}

impl<S> PinnedSource<S> {
    /// # Safety
    /// Rule 3 (free pages). A block is out until its copies have finished.
    unsafe fn unpin(&mut self, segment: Span) -> bool {
        // SAFETY: the caller's promise.
        let is_done = self.context.enter().is_ok_and(|scope| unsafe { self.context.unpin(&scope, segment) });
        is_done && self.pinned.remove(&segment.start).is_some()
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
        // `fork` would copy pinned private pages at once, and before Linux 5.9 could leave the device the wrong copy.
        self.pages.reserve(len).inspect(|&region| memory::keep_from_children(region))
    }

    unsafe fn commit(&mut self, segment: Span, _: &[Span]) -> Result<(), Refusal> {
        let scope = self.context.enter()?;
        if self.pinned.range(..segment.end).next_back().is_some_and(|(_, stuck)| stuck.end > segment.start) {
            return Err(Refusal { error: Error::system("unpin memory")(libc::EBUSY), is_lost: true });
        }
        // SAFETY: the caller's promise.
        unsafe { self.pages.commit(segment, &[]) }?;
        // SAFETY: the caller's promise, and the pages stay until they are unpinned.
        if let Err(error) = unsafe { self.context.pin(&scope, segment) } {
            // SAFETY: the caller's promise.
            unsafe { self.pages.release(segment) };
            return Err(error.into());
        }
        self.pinned.insert(segment.start, segment);
        Ok(())
    }

    unsafe fn release(&mut self, segment: Span) {
        // SAFETY: the caller's promise, and the driver has let go of the pages.
        unsafe {
            if self.unpin(segment) {
                self.pages.release(segment);
            }
        }
    }
}

impl<S> Drop for PinnedSource<S> {
    fn drop(&mut self) {
        // What is left is leased to workers, which keep the pages.
        // SAFETY: rule 2 (the engine outlives its blocks).
        self.pinned.clone().into_values().for_each(|segment| _ = unsafe { self.unpin(segment) });
        if self.pinned.is_empty() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.pages) };
        }
    }
}
