//! Reservations, granules, mappings and registrations.

use crate::{DEVICES, INVALID_VALUE, OUT_OF_MEMORY};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

pub const GRANULE: usize = 2 << 20;
pub const TOTAL: usize = 12 << 30;
/// Device addresses begin above every host address.
const BASE: usize = 1 << 57;
/// What a new granule holds. The driver promises nothing.
const JUNK: u8 = 0xa5;

struct Granule {
    device: usize,
    /// Empty until its first use.
    bytes: Vec<u8>,
    /// Its handle and its mappings.
    holders: usize,
}

#[derive(Default)]
pub struct Memory {
    reserved: BTreeMap<usize, usize>,
    reserved_ever: usize,
    granules: HashMap<usize, Granule>,
    granules_ever: usize,
    pub used: [usize; DEVICES],
    /// A handle, and whether access has been allowed.
    mapped: HashMap<usize, (usize, bool)>,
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
        self.reserved.len() + self.granules.len() + self.mapped.len() + self.registered.len()
    }

    pub fn reserve(&mut self, len: usize) -> Result<usize, u32> {
        assert!(len > 0 && len.is_multiple_of(GRANULE), "a reservation of {len} bytes");
        if len > 1 << 46 {
            return Err(OUT_OF_MEMORY);
        }
        let start = BASE + self.reserved_ever;
        self.reserved_ever += len;
        self.reserved.insert(start, start + len);
        Ok(start)
    }

    pub fn unreserve(&mut self, span: Range<usize>) {
        assert_eq!(self.reserved.remove(&span.start), Some(span.end), "not a reservation");
        assert!(!self.mapped.keys().any(|start| span.contains(start)), "a reservation was freed with mappings in it");
    }

    pub fn create(&mut self, device: usize, len: usize) -> Result<usize, u32> {
        assert_eq!(len, GRANULE, "only single granules are simulated");
        if self.used[device] + len > TOTAL {
            return Err(OUT_OF_MEMORY);
        }
        self.used[device] += len;
        self.granules_ever += 1;
        self.granules.insert(self.granules_ever, Granule { device, bytes: Vec::new(), holders: 1 });
        Ok(self.granules_ever)
    }

    pub fn release(&mut self, handle: usize) {
        let granule = self.granules.get_mut(&handle).expect("a handle that was released");
        granule.holders -= 1;
        if granule.holders == 0 {
            self.used[granule.device] -= GRANULE;
            self.granules.remove(&handle);
        }
    }

    pub fn map(&mut self, span: Range<usize>, handle: usize) {
        assert!(span.len() == GRANULE && span.start.is_multiple_of(GRANULE) && is_inside(&self.reserved, &span));
        self.granules.get_mut(&handle).expect("a handle that was released").holders += 1;
        assert!(self.mapped.insert(span.start, (handle, false)).is_none(), "mapped twice");
    }

    pub fn unmap(&mut self, span: Range<usize>) {
        for start in span.step_by(GRANULE) {
            let (handle, _) = self.mapped.remove(&start).expect("unmapping what is not mapped");
            self.release(handle);
        }
    }

    pub fn allow_access(&mut self, span: Range<usize>, device: usize) {
        for start in span.step_by(GRANULE) {
            let (handle, is_allowed) = self.mapped.get_mut(&start).expect("access to what is not mapped");
            assert_eq!(self.granules[handle].device, device, "access for another device");
            *is_allowed = true;
        }
    }

    /// Calls `visit` with each granule's part of `span`, and with that part's offset in it.
    pub fn visit(&mut self, span: Range<usize>, device: usize, mut visit: impl FnMut(&mut [u8], usize)) {
        assert!(span.is_empty() || is_inside(&self.reserved, &span), "a use outside a reservation, or across two");
        let mut at = span.start;
        while at < span.end {
            let (start, len) = (at / GRANULE * GRANULE, (GRANULE - at % GRANULE).min(span.end - at));
            let Some(&(handle, true)) = self.mapped.get(&start) else { panic!("a use of {at:#x}, which is unmapped") };
            let granule = self.granules.get_mut(&handle).unwrap();
            assert_eq!(granule.device, device, "a use of another device's memory");
            granule.bytes.resize(GRANULE, JUNK);
            visit(&mut granule.bytes[at - start..][..len], at - span.start);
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
