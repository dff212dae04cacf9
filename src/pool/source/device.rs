//! A device's memory, in pages that are mapped wherever a buffer needs them.

use super::{Fences, Refusal, Source, Style, Traits};
use crate::cuda::{Allocation, Context, Scope, VirtualMemory};
use crate::error::{Error, ErrorKind};
use crate::os::Span;
use crate::pool::own_threads::may_wait_for_device;
use crate::space::GRANULE;
use crate::sync::{Relaxed, plain::AtomicUsize};
use crate::watch::Origin;
use core::ops::Range;
use std::collections::HashMap;
use std::sync::Arc;

/// What `cuMemAlloc` promises, and so what kernels expect.
const ALIGN: usize = 256;

/// Knows what a device may still be doing with a pool's free memory.
pub trait DeviceWork: Send + Sync {
    /// Whether [`Self::wait_for`] may wait for the whole device. The pool's own thread then releases nothing.
    const WAITS_FOR_DEVICE: bool;

    /// The device's.
    fn context(&self) -> &Context;

    /// Waits for all that has used these addresses, which are whole pages.
    fn wait_for(&self, scope: &Scope, addresses: Range<usize>);
}

/// The bytes that one or more sources have taken from a device.
#[derive(Default)]
pub struct Quota {
    /// Now.
    pub used: AtomicUsize,
    /// At most.
    pub peak: AtomicUsize,
    /// How much of the device they have to leave alone.
    pub withheld: AtomicUsize,
}

pub(in crate::pool) struct DeviceSource<W: DeviceWork = Fences> {
    pub(in crate::pool) fences: Arc<W>,
    memory: VirtualMemory,
    traits: Traits,
    quota: Arc<Quota>,
    regions: Vec<Span>,
    /// Each page's own allocation, by its address.
    mapped: HashMap<usize, Allocation>,
}

impl DeviceSource {
    /// With the shortest pages that the driver has, so that a budget is kept closely.
    pub(in crate::pool) fn new(context: Context) -> Result<Self, Error> {
        // A move has to wait for the device, so it pays to keep more spare memory than on the host.
        Self::with(Arc::new(Fences::new(context)), Arc::default(), GRANULE, (8, 48 << 20))
    }
}

impl<W: DeviceWork> DeviceSource<W> {
    /// The last argument is the slack of [`Traits`].
    pub(in crate::pool) fn with(
        fences: Arc<W>,
        quota: Arc<Quota>,
        least_page: usize,
        (slack_percent, slack_bytes): (usize, usize),
    ) -> Result<Self, Error> {
        let memory = VirtualMemory::new(&fences.context().enter()?, fences.context())?;
        let page = memory.granule.max(least_page).next_power_of_two();
        let traits = Traits { style: Style::Movable, page, align: ALIGN, slack_percent, slack_bytes };
        Ok(Self { fences, memory, traits, quota, regions: Vec::new(), mapped: HashMap::new() })
    }

    /// Waits for the work that used `span`, and adds its allocations to `unmapped`.
    ///
    /// # Safety
    /// Rule 3 (free pages).
    unsafe fn unmap(&mut self, scope: &Scope, span: Span, unmapped: &mut Vec<Allocation>) {
        self.fences.wait_for(scope, span.start..span.end);
        for page in span.pieces(self.traits.page) {
            // SAFETY: the caller's promise, and the work on it has finished.
            if self.mapped.contains_key(&page.start) && unsafe { self.memory.unmap(scope, page) } {
                unmapped.extend(self.mapped.remove(&page.start));
            }
        }
    }

    /// Adds new allocations to `unmapped` until it has `count`.
    fn create(&mut self, scope: &Scope, count: usize, unmapped: &mut Vec<Allocation>) -> Result<(), Error> {
        let (page, limit) = (self.traits.page, self.memory.total.saturating_sub(self.quota.withheld.load(Relaxed)));
        if self.quota.used.load(Relaxed) + count.saturating_sub(unmapped.len()) * page > limit {
            return Err(Error::new(ErrorKind::OutOfMemory, format_args!("the device allows {limit} bytes")));
        }
        while unmapped.len() < count {
            unmapped.push(self.memory.create(scope, page)?);
            self.quota.used.fetch_add(page, Relaxed);
        }
        self.quota.peak.fetch_max(self.quota.used.load(Relaxed), Relaxed);
        Ok(())
    }

    fn destroy(&self, scope: &Scope, unmapped: Vec<Allocation>) {
        self.quota.used.fetch_sub(unmapped.len() * self.traits.page, Relaxed);
        unmapped.into_iter().for_each(|allocation| self.memory.destroy(scope, allocation));
    }

    /// Maps allocations from `unmapped`, and new ones where those do not suffice. After a failure it has mapped none.
    ///
    /// # Safety
    /// Rule 3 (free pages).
    unsafe fn map(&mut self, scope: &Scope, span: Span, unmapped: &mut Vec<Allocation>) -> Result<(), Error> {
        // A page whose unmapping was refused is still there.
        let missing: Vec<_> =
            span.pieces(self.traits.page).filter(|page| !self.mapped.contains_key(&page.start)).collect();
        self.create(scope, missing.len(), unmapped)?;
        let mapped = missing.into_iter().try_for_each(|page| {
            // SAFETY: the caller's promise.
            unsafe { self.memory.map(scope, page, &unmapped[unmapped.len() - 1]) }?;
            self.mapped.extend(unmapped.pop().map(|allocation| (page.start, allocation)));
            Ok(())
        });
        let outcome = mapped.and_then(|()| self.memory.allow_access(scope, span));
        // SAFETY: the caller's promise.
        outcome.inspect_err(|_| unsafe { self.unmap(scope, span, unmapped) })
    }
}

impl<W: DeviceWork> Source for DeviceSource<W> {
    fn origin(&self) -> Origin {
        Origin::DevicePool
    }

    fn traits(&self) -> Traits {
        self.traits
    }

    fn reserve(&mut self, len: usize) -> Result<Span, Error> {
        let region = self.memory.reserve(&self.fences.context().enter()?, len, self.traits.chunk())?;
        self.regions.push(region);
        Ok(region)
    }

    unsafe fn commit(&mut self, span: Span, donors: &[Span]) -> Result<(), Refusal> {
        let (scope, mut unmapped) = (self.fences.context().enter()?, Vec::new());
        // SAFETY: the caller's promise.
        donors.iter().for_each(|&donor| unsafe { self.unmap(&scope, donor, &mut unmapped) });
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.map(&scope, span, &mut unmapped) };
        self.destroy(&scope, unmapped);
        Ok(outcome?)
    }

    fn may_release(&self) -> bool {
        !W::WAITS_FOR_DEVICE || may_wait_for_device()
    }

    unsafe fn try_release(&mut self, span: Span) -> bool {
        let (Ok(scope), mut unmapped) = (self.fences.context().enter(), Vec::new()) else { return false };
        // SAFETY: the caller's promise.
        unsafe { self.unmap(&scope, span, &mut unmapped) };
        self.destroy(&scope, unmapped);
        true
    }
}

impl<W: DeviceWork> Drop for DeviceSource<W> {
    fn drop(&mut self) {
        for start in self.mapped.keys().copied().collect::<Vec<_>>() {
            // SAFETY: rule 2 (the engine outlives its blocks).
            _ = unsafe { self.try_release(Span::at(start, self.traits.page)) };
        }
        if let Ok(scope) = self.fences.context().enter() {
            // SAFETY: rule 2 (the engine outlives its blocks), and nothing is mapped.
            self.regions.iter().for_each(|&region| unsafe { self.memory.unreserve(&scope, region) });
        }
    }
}
