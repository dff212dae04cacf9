//! Reservations, allocations, mappings and registrations.

use crate::{DEVICES, INVALID_VALUE, OUT_OF_MEMORY};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

pub const GRANULE: usize = 2 << 20;
pub const TOTAL: usize = 12 << 30;
/// Device addresses begin above every host address.
const BASE: usize = 1 << 57;
/// What new memory holds. The driver promises nothing.
const JUNK: u8 = 0xa5;

struct Allocation {
    device: usize,
    /// Each is empty until its first use.
    granules: Vec<Vec<u8>>,
    /// Its handle and its mappings.
    holders: usize,
    /// Whether RDMA and export to other processes were asked for.
    is_shareable: bool,
}

struct Mapping {
    end: usize,
    handle: usize,
    /// By device.
    has_access: [bool; DEVICES],
}

#[derive(Default)]
pub struct Memory {
    reserved: BTreeMap<usize, usize>,
    reserved_ever: usize,
    allocations: HashMap<usize, Allocation>,
    pub allocations_ever: usize,
    pub used: [usize; DEVICES],
    mapped: BTreeMap<usize, Mapping>,
    registered: BTreeMap<usize, usize>,
}

/// The range in `ranges` that overlaps `span`, or the highest of several.
fn overlapping(ranges: &BTreeMap<usize, usize>, span: &Range<usize>) -> Option<Range<usize>> {
    ranges.range(..span.end).next_back().map(|(&start, &end)| start..end).filter(|found| found.end > span.start)
}

fn is_inside(ranges: &BTreeMap<usize, usize>, span: &Range<usize>) -> bool {
    overlapping(ranges, span).is_some_and(|found| found.start <= span.start && span.end <= found.end)
}

impl Memory {
    pub fn objects(&self) -> usize {
        self.reserved.len() + self.allocations.len() + self.mapped.len() + self.registered.len()
    }

    pub fn reserve(&mut self, len: usize, align: usize) -> Result<usize, u32> {
        assert!(len > 0 && len.is_multiple_of(GRANULE), "a reservation of {len} bytes");
        if len > 1 << 46 {
            return Err(OUT_OF_MEMORY);
        }
        self.reserved_ever = self.reserved_ever.next_multiple_of(align.max(GRANULE));
        let start = BASE + self.reserved_ever;
        self.reserved_ever += len;
        self.reserved.insert(start, start + len);
        Ok(start)
    }

    pub fn unreserve(&mut self, span: Range<usize>) {
        assert_eq!(self.reserved.remove(&span.start), Some(span.end), "not a reservation");
        assert!(!self.mapped.keys().any(|start| span.contains(start)), "a reservation was freed with mappings in it");
    }

    pub fn create(&mut self, device: usize, len: usize, is_shareable: bool) -> Result<usize, u32> {
        assert!(len > 0 && len.is_multiple_of(GRANULE), "an allocation of {len} bytes");
        if self.used[device] + len > TOTAL {
            return Err(OUT_OF_MEMORY);
        }
        self.used[device] += len;
        self.allocations_ever += 1;
        let granules = vec![Vec::new(); len / GRANULE];
        self.allocations.insert(self.allocations_ever, Allocation { device, granules, holders: 1, is_shareable });
        Ok(self.allocations_ever)
    }

    pub fn release(&mut self, handle: usize) {
        let allocation = self.allocations.get_mut(&handle).expect("a handle that was released");
        allocation.holders -= 1;
        if allocation.holders == 0 {
            self.used[allocation.device] -= allocation.granules.len() * GRANULE;
            self.allocations.remove(&handle);
        }
    }

    pub fn map(&mut self, span: Range<usize>, handle: usize) {
        let allocation = self.allocations.get_mut(&handle).expect("a handle that was released");
        assert_eq!(span.len(), allocation.granules.len() * GRANULE, "a mapping of a part of an allocation");
        assert!(span.start.is_multiple_of(GRANULE) && is_inside(&self.reserved, &span));
        assert!(
            self.mapped.range(..span.end).next_back().is_none_or(|(_, last)| last.end <= span.start),
            "mapped twice"
        );
        allocation.holders += 1;
        self.mapped.insert(span.start, Mapping { end: span.end, handle, has_access: [false; _] });
    }

    /// The starts of the mappings that make up `span`.
    fn whole_mappings(&self, span: Range<usize>) -> Vec<usize> {
        let (mut starts, mut at) = (Vec::new(), span.start);
        while at < span.end {
            starts.push(at);
            at = self.mapped.get(&at).expect("not the start of a mapping").end;
        }
        assert_eq!(at, span.end, "not the end of a mapping");
        starts
    }

    pub fn unmap(&mut self, span: Range<usize>) {
        for start in self.whole_mappings(span) {
            let handle = self.mapped.remove(&start).unwrap().handle;
            self.release(handle);
        }
    }

    pub fn allow_access(&mut self, span: Range<usize>, device: usize) {
        for start in self.whole_mappings(span) {
            self.mapped.get_mut(&start).unwrap().has_access[device] = true;
        }
    }

    fn mapping_at(&self, at: usize) -> (usize, &Mapping) {
        let found = self.mapped.range(..=at).next_back().filter(|(_, mapping)| at < mapping.end);
        found.map(|(&start, mapping)| (start, mapping)).unwrap_or_else(|| panic!("a use of {at:#x}, which is unmapped"))
    }

    pub fn is_shareable(&self, at: usize) -> bool {
        self.allocations[&self.mapping_at(at).1.handle].is_shareable
    }

    /// Calls `visit` with each granule's part of `span`, and with that part's offset in it.
    pub fn visit(&mut self, span: Range<usize>, device: usize, mut visit: impl FnMut(&mut [u8], usize)) {
        assert!(span.is_empty() || is_inside(&self.reserved, &span), "a use outside a reservation, or across two");
        let mut at = span.start;
        while at < span.end {
            let len = (GRANULE - at % GRANULE).min(span.end - at);
            let (start, &Mapping { handle, has_access, .. }) = self.mapping_at(at);
            assert!(has_access[device], "device {device} has no access to {at:#x}");
            let granule = &mut self.allocations.get_mut(&handle).unwrap().granules[(at - start) / GRANULE];
            granule.resize(GRANULE, JUNK);
            visit(&mut granule[at % GRANULE..][..len], at - span.start);
            at += len;
        }
    }

    pub fn register(&mut self, span: Range<usize>) {
        assert!(overlapping(&self.registered, &span).is_none(), "registered twice");
        // SAFETY: this advice leaves contents alone. It makes the pages resident, as pinning does.
        let populated = unsafe { libc::madvise(span.start as _, span.len(), libc::MADV_POPULATE_WRITE) };
        assert_eq!(populated, 0, "registering what is not mapped");
        self.registered.insert(span.start, span.end);
    }

    pub fn unregister(&mut self, start: usize) -> Range<usize> {
        start..self.registered.remove(&start).expect("not the start of a registration")
    }

    /// The driver refuses a copy that is partly in a registration.
    pub fn is_pinned(&self, span: &Range<usize>) -> Result<bool, u32> {
        let is_pinned = is_inside(&self.registered, span);
        if is_pinned || overlapping(&self.registered, span).is_none() { Ok(is_pinned) } else { Err(INVALID_VALUE) }
    }
}
