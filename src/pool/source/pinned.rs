//! Another source's pages, registered with the CUDA driver.
//!
//! The driver refuses a copy that spans two registrations, and undoes one only whole. So each is a segment.
//!
//! cudarc treats a plain slice as pageable memory and does not wait for its copy, so a slice at a registered address would
//! let safe code race with the device. Pools whose buffers are slices therefore map their pages twice. The processor uses
//! the first mapping, and only the second, the *alias*, is registered.
//!
//! Undoing a registration may wait for the whole device, so [our own threads](crate::pool::own_threads) never do.

use super::{Refusal, SharedFile, SharedSource, Source, Style, Traits};
use crate::cuda::Context;
use crate::error::Error;
use crate::os::{Generation, Span, memfd, memory};
use crate::pool::own_threads::may_wait_for_device;
use crate::sync::Mutex;
use crate::watch::Origin;
use core::mem::ManuallyDrop;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

pub(in crate::pool) struct PinnedSource<S: Source + 'static> {
    /// Never dropped while any of its pages may still be registered.
    pages: ManuallyDrop<S>,
    /// Without one, segments wait for [`Segments::pin_around`].
    context: Option<Arc<Context>>,
    pub(in crate::pool) segments: Arc<Segments>,
    /// The pages' file, if they get aliases.
    file: Option<Arc<SharedFile>>,
    regions: Vec<Span>,
    is_for_children: bool,
}

/// Each region that has an alias, with the alias's start.
type Aliases = Mutex<Vec<(Span, usize)>>;

/// Only the process that loaded the driver has any.
static ALIASES: OnceLock<(Generation, Aliases)> = OnceLock::new();

fn aliases() -> Option<&'static Aliases> {
    ALIASES.get().filter(|(generation, _)| generation.is_current()).map(|(_, aliases)| aliases)
}

/// Sources whose pools ended on one of our own threads. Only the process that loaded the driver has any.
type LeftOver = Mutex<Vec<Box<dyn Source>>>;

static LEFT_OVER: OnceLock<(Generation, LeftOver)> = OnceLock::new();

/// For the program's calls that pin or unpin anyway.
fn drop_left_over() {
    if let Some((generation, sources)) = LEFT_OVER.get()
        && generation.is_current()
        && may_wait_for_device()
    {
        let sources = core::mem::take(&mut *sources.lock());
        drop(sources);
    }
}

/// The alias of an address, if it has one.
pub(in crate::pool) fn pinned_address(address: usize) -> Option<usize> {
    let aliases = aliases()?.lock();
    aliases.iter().find(|(region, _)| region.contains(address)).map(|(region, alias)| alias + (address - region.start))
}

/// By their starts.
pub(in crate::pool) struct Segments(Mutex<BTreeMap<usize, Segment>>);

struct Segment {
    span: Span,
    pinned_by: Option<Arc<Context>>,
}

impl Segment {
    fn registered(&self) -> Span {
        pinned_address(self.span.start).map_or(self.span, |alias| Span::at(alias, self.span.len()))
    }

    fn pin(&mut self, context: Arc<Context>) -> Result<(), Error> {
        let registered = self.registered();
        // SAFETY: segments do not overlap, each is pinned once, and its pages stay until it is unpinned.
        unsafe { context.pin(&context.enter()?, registered) }?;
        if registered != self.span {
            // Without the alias's page table entries, the process's resident size counts each page once.
            // SAFETY: the pages are a file's, so they keep their contents.
            unsafe { memory::release(registered) };
        }
        self.pinned_by = Some(context);
        Ok(())
    }

    /// # Safety
    /// No block of it is out in this process. A block is out until its copies have finished.
    unsafe fn unpin(&self) -> bool {
        let Some(context) = &self.pinned_by else { return true };
        // SAFETY: the caller's promise.
        context.enter().is_ok_and(|scope| unsafe { context.unpin(&scope, self.registered()) })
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

impl<S: Source + 'static> PinnedSource<S> {
    /// Registers the pages at their own addresses.
    pub(in crate::pool) fn new(pages: S, context: Option<Context>) -> Self {
        drop_left_over();
        let (segments, is_for_children) = (Arc::new(Segments(Mutex::default())), pages.origin() == Origin::SharedPool);
        let (pages, context) = (ManuallyDrop::new(pages), context.map(Arc::new));
        Self { pages, context, segments, file: None, regions: Vec::new(), is_for_children }
    }
}

impl PinnedSource<SharedSource> {
    /// Registers the pages at their aliases. Forked children have the first mapping only if `is_for_children`.
    pub(in crate::pool) fn aliased(pages: SharedSource, context: Context, is_for_children: bool) -> Self {
        let file = pages.file.clone();
        let mut source = Self::new(pages, Some(context));
        (source.file, source.is_for_children) = (Some(file), is_for_children);
        source
    }
}

impl<S: Source + 'static> Source for PinnedSource<S> {
    fn origin(&self) -> Origin {
        self.pages.origin()
    }

    fn traits(&self) -> Traits {
        Traits { style: Style::Segmented, slack_percent: 15, slack_bytes: 4 << 20, ..self.pages.traits() }
    }

    fn reserve(&mut self, len: usize) -> Result<Span, Error> {
        let region = self.pages.reserve(len)?;
        // `fork` would copy pinned private pages at once, and before Linux 5.9 could leave the device the wrong copy.
        if !self.is_for_children {
            memory::keep_from_children(region);
        }
        if let Some(file) = &self.file {
            let alias = memfd::map(&file.descriptor, file.locate(region).span).map_err(Error::system("map memory"))?;
            memory::keep_from_children(alias);
            ALIASES.get_or_init(|| (Generation::current(), Mutex::default())).1.lock().push((region, alias.start));
            self.regions.push(region);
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
            _ = unsafe { self.pages.try_release(span) };
            return Err(error.into());
        }
        self.segments.0.lock().insert(span.start, segment);
        Ok(())
    }

    fn may_release(&self) -> bool {
        may_wait_for_device() || self.segments.0.lock().values().all(|segment| segment.pinned_by.is_none())
    }

    fn commits_zeros(&self) -> bool {
        self.pages.commits_zeros()
    }

    unsafe fn try_release(&mut self, span: Span) -> bool {
        drop_left_over();
        let Some(mut segment) = self.segments.0.lock().remove(&span.start) else { return true };
        // SAFETY: the caller's promise.
        if unsafe { segment.unpin() } {
            // SAFETY: the caller's promise, and the driver has let go of the pages.
            if unsafe { self.pages.try_release(span) } {
                return true;
            }
            // If this fails too, copies from the segment are slower but still right.
            let _ = segment.pinned_by.take().map(|context| segment.pin(context));
        }
        self.segments.0.lock().insert(span.start, segment);
        false
    }
}

impl<S: Source + 'static> Drop for PinnedSource<S> {
    fn drop(&mut self) {
        if !self.may_release() {
            let heir = Self {
                // SAFETY: it is not used again.
                pages: ManuallyDrop::new(unsafe { ManuallyDrop::take(&mut self.pages) }),
                context: self.context.take(),
                segments: self.segments.clone(),
                file: self.file.take(),
                regions: core::mem::take(&mut self.regions),
                is_for_children: self.is_for_children,
            };
            return LEFT_OVER.get_or_init(|| (Generation::current(), Mutex::default())).1.lock().push(Box::new(heir));
        }
        let mut segments = self.segments.0.lock();
        // What is left is leased to workers, which keep the pages.
        // SAFETY: rule 2 (the engine outlives its blocks), and a worker's copies do not use our registration.
        segments.retain(|_, segment| !unsafe { segment.unpin() });
        if segments.is_empty() {
            if let Some(mut aliases) = aliases().map(Mutex::lock) {
                for (region, alias) in aliases.extract_if(.., |(region, _)| self.regions.contains(region)) {
                    // SAFETY: the mapping is ours, and no block is out.
                    unsafe { memory::unmap(Span::at(alias, region.len())) };
                }
            }
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.pages) };
        }
    }
}
