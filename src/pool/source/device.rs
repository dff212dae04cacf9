//! A device's memory, in granules that are mapped wherever a buffer needs them.

use super::{Fences, Refusal, Source, Style, Traits};
use crate::cuda::{Context, Granule, Scope};
use crate::error::{Error, ErrorKind};
use crate::os::Span;
use crate::space::GRANULE;
use crate::watch::Origin;
use std::collections::HashMap;
use std::sync::Arc;

/// What `cuMemAlloc` promises, and so what kernels expect.
const ALIGN: usize = 256;

pub(in crate::pool) struct DeviceSource {
    pub(in crate::pool) fences: Arc<Fences>,
    page: usize,
    total: usize,
    regions: Vec<Span>,
    mapped: HashMap<usize, Granule>,
}

impl DeviceSource {
    pub(in crate::pool) fn new(context: Context) -> Result<Self, Error> {
        let (granule, total) = context.geometry(&context.enter()?)?;
        let (fences, page) = (Arc::new(Fences::new(context)), granule.max(GRANULE).next_power_of_two());
        Ok(Self { fences, page, total, regions: Vec::new(), mapped: HashMap::new() })
    }

    /// Waits for the streams that used `span`, and adds its granules to `loose`.
    ///
    /// # Safety
    /// Rule 3 (free pages).
    unsafe fn unmap(&mut self, scope: &Scope, span: Span, loose: &mut Vec<Granule>) {
        self.fences.wait_for(scope, span);
        for page in span.pieces(self.page) {
            // SAFETY: the caller's promise, and every fence on it has been passed.
            if self.mapped.contains_key(&page.start) && unsafe { self.fences.context.unmap(scope, page) } {
                loose.extend(self.mapped.remove(&page.start));
            }
        }
    }

    /// # Safety
    /// Rule 3 (free pages).
    unsafe fn map(&mut self, scope: &Scope, span: Span, loose: &mut Vec<Granule>) -> Result<(), Error> {
        let context = &self.fences.context;
        if (self.mapped.len() * self.page).saturating_add(span.len()) > self.total {
            return Err(Error::new(ErrorKind::OutOfMemory, format_args!("the device has {} bytes", self.total)));
        }
        for page in span.pieces(self.page) {
            if !self.mapped.contains_key(&page.start) {
                if loose.is_empty() {
                    loose.push(context.create(scope, self.page)?);
                }
                // SAFETY: the caller's promise.
                unsafe { context.map(scope, page, &loose[loose.len() - 1]) }?;
                self.mapped.extend(loose.pop().map(|granule| (page.start, granule)));
            }
        }
        context.allow_access(scope, span)
    }
}

impl Source for DeviceSource {
    fn origin(&self) -> Origin {
        Origin::DevicePool
    }

    fn traits(&self) -> Traits {
        // A move has to wait for the device, so it pays to keep more in hand than on the host.
        Traits { style: Style::Movable, page: self.page, align: ALIGN, slack_percent: 8, slack_bytes: 48 << 20 }
    }

    fn reserve(&mut self, len: usize) -> Result<Span, Error> {
        let context = &self.fences.context;
        context.reserve(&context.enter()?, len, self.traits().chunk()).inspect(|&region| self.regions.push(region))
    }

    unsafe fn commit(&mut self, span: Span, donors: &[Span]) -> Result<(), Refusal> {
        let (scope, mut loose) = (self.fences.context.enter()?, Vec::new());
        // SAFETY: the caller's promise.
        donors.iter().for_each(|&donor| unsafe { self.unmap(&scope, donor, &mut loose) });
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.map(&scope, span, &mut loose) };
        if outcome.is_err() && span.len() <= self.total {
            // SAFETY: the caller's promise.
            unsafe { self.unmap(&scope, span, &mut loose) };
        }
        loose.into_iter().for_each(|granule| self.fences.context.destroy(&scope, granule));
        Ok(outcome?)
    }

    unsafe fn release(&mut self, span: Span) {
        let (Ok(scope), mut loose) = (self.fences.context.enter(), Vec::new()) else { return };
        // SAFETY: the caller's promise.
        unsafe { self.unmap(&scope, span, &mut loose) };
        loose.into_iter().for_each(|granule| self.fences.context.destroy(&scope, granule));
    }
}

impl Drop for DeviceSource {
    fn drop(&mut self) {
        for start in self.mapped.keys().copied().collect::<Vec<_>>() {
            // SAFETY: rule 2 (the engine outlives its blocks).
            unsafe { self.release(Span::at(start, self.page)) };
        }
        if let Ok(scope) = self.fences.context.enter() {
            // SAFETY: rule 2 (the engine outlives its blocks), and nothing is mapped.
            self.regions.iter().for_each(|&region| unsafe { self.fences.context.unreserve(&scope, region) });
        }
    }
}
