//! Finding out whether the program has written to a page, without touching one that is in its use.
//!
//! A place that had no page is written once `mincore` shows one. One that had gets a marker before the block is handed out,
//! or is known to be zero, and the kernel later compares its first word for us, and if need be copies the rest. When the block comes
//! back, we compare it ourselves.

use super::{Pages, Placed};
use crate::heap::policy::{self, Call, GLIBC_UNMAPS_ABOVE, Probe, SizeRange, Supply};
use crate::os::backing::{self, CHUNK};
use crate::os::{Span, memory};
use crate::space::{GRANULE, State};

/// Any value that data seldom has.
const MARKER: u32 = 0x9d4c_a3b7;
const WORD: usize = size_of::<u32>();
/// How much of a page the kernel copies at a time, onto the little stack that `malloc` may use.
const COPIED: usize = 512;

fn is_resident(place: Span) -> bool {
    memory::resident_bytes(Span::at(place.start, 1).outer(memory::page_size())).is_ok_and(|bytes| bytes > 0)
}

/// Whether a block on small pages, which the caller owns, has pages well inside it.
pub(in crate::heap) fn looks_filled(block: Span) -> bool {
    [7, 4].into_iter().all(|eighths| is_resident(Span::at(block.start + block.len() / 8 * eighths - GRANULE, 1)))
}

/// Whether any of the [`COPIED`] bytes at `address` differs from `value`, or `None` if the kernel will not tell.
#[inline(never)]
fn differs(address: usize, value: u32) -> Option<bool> {
    let mut words = [value; COPIED / WORD];
    memory::read_words(address, &mut words).then(|| words.iter().any(|&word| word != value))
}

/// Whether a place that held `value` in every word has been written to.
///
/// # Safety
/// Rule 1 (one owner): with `is_owned`, the place is the caller's.
unsafe fn has_changed(place: Span, value: u32, is_owned: bool) -> bool {
    match memory::word_equals(place.start, value) {
        // SAFETY: the caller's promise. The place lies in one page, which the kernel has just been able to read. Its bytes may
        // be uninitialised, which matters to no function of C's.
        Some(true) if is_owned => unsafe {
            libc::memcmp(place.as_ptr(), place.as_ptr::<u32>().add(1).cast(), GRANULE - WORD) != 0
        },
        Some(true) => place.pieces(COPIED).map_while(|piece| differs(piece.start, value)).any(|differs| differs),
        is_equal => is_equal == Some(false),
    }
}

/// Finds which places are still unwritten.
///
/// # Safety
/// Rule 1 (one owner): with `is_owned`, the probe's span is the caller's.
unsafe fn inspect(mut probe: Probe, is_owned: bool) -> Probe {
    probe.vacant = 0;
    for (bit, place) in probe.open_places() {
        let is_marked = probe.marked & bit != 0;
        if (!is_marked || probe.is_lazy) && !is_resident(place) {
            probe.vacant |= bit;
            // The kernel has dropped the marker, and the page with it.
            (probe.marked, probe.lent) = (probe.marked & !bit, probe.lent & if is_marked { !bit } else { u8::MAX });
        // SAFETY: the caller's promise.
        } else if probe.lent & bit == 0 || unsafe { has_changed(place, u32::from(is_marked) * MARKER, is_owned) } {
            probe.unwritten &= !bit;
        }
    }
    probe
}

impl Pages {
    /// Makes a probe of a span that was just placed, if it was sampled.
    ///
    /// # Safety
    /// Rule 1 (one owner): the span is the caller's. What the request called blank holds nothing, but for `calloc`'s zeros.
    #[inline]
    pub(in crate::heap) unsafe fn watch(&self, placed: &mut Placed) {
        if let Some((range, probe)) = placed.range.zip(placed.probe) {
            // SAFETY: the caller's promise.
            unsafe { self.start_probe(placed, range, probe) };
        }
    }

    /// # Safety
    /// As for [`Self::watch`].
    #[inline(never)]
    unsafe fn start_probe(&self, placed: &mut Placed, range: SizeRange, mut probe: Probe) {
        let is_dense = placed.supply == Supply::Dense;
        // One such block would be past any allowance, so its pages must be able to come back. On small pages that triples the
        // time of filling it, which is still far less than glibc's faults.
        let chunks = probe.span.inner(CHUNK);
        let is_cheap =
            || chunks.pieces(CHUNK).filter(|at| !backing::is_huge(at.start)).count() <= chunks.len() / CHUNK / 8;
        let may_be_lazy = is_dense && probe.span.len() > GLIBC_UNMAPS_ABOVE && (probe.is_doubtful || is_cheap());
        if may_be_lazy {
            // Bringing a page in counts as a write.
            placed.growth.prefault = Span::EMPTY;
        }
        for (bit, place) in probe.open_places() {
            let granule = (place.start - placed.span.start) / GRANULE;
            let was_idle = placed.pieces.spans(State::Idle).any(|idle| idle.contains(place.start));
            // A hole has to read as zero.
            let is_hole = placed.holes.unbounded_shr(granule.min(64) as u32) & 1 == 1;
            let is_prefaulted = placed.growth.prefault.contains(place.start);
            let has_page = !is_hole && ((is_dense && was_idle) || is_prefaulted || is_resident(place));
            // On a fresh huge page, zeros that the program writes would not show. A long block's `malloc` has time for the fault.
            let wants_marker = is_dense && (probe.needs_markers || policy::prefaulted(probe.span.len()) >= CHUNK);
            let is_worth_a_fault = wants_marker && !is_hole && backing::is_huge(place.start);
            let is_marked = (has_page || may_be_lazy || is_worth_a_fault) && range.call() != Call::Zeroed;
            if is_marked {
                // SAFETY: the caller's promise. The place is a whole granule of the blank part.
                unsafe {
                    core::slice::from_raw_parts_mut(place.as_ptr::<core::mem::MaybeUninit<u32>>(), GRANULE / WORD)
                }
                .fill(core::mem::MaybeUninit::new(MARKER));
            }
            probe.marked |= if is_marked { bit } else { 0 };
            // `calloc` clears a slab's blocks by writing.
            let will_have_page = backing::is_huge(place.start) || (placed.is_slab && range.call() == Call::Zeroed);
            probe.lent |= if is_marked || has_page || will_have_page { bit } else { 0 };
        }
        // SAFETY: the caller's promise. A page that is dropped reads as zero.
        probe.is_lazy = may_be_lazy && unsafe { memory::free_lazily(chunks) };
        self.with_arena(placed.zone.arena, |arena| arena.meter.add_probe(range, probe));
    }

    /// Looks at the probes of a range that `is_due`, and takes back what it can of those that are unwritten. Returns whether any
    /// was found written.
    fn look(&self, index: u8, range: SizeRange, is_due: impl Fn(&Probe) -> bool) -> bool {
        let (mut from, mut has_found_any) = (0, false);
        while let Some(probe) = self.with_arena(index, |arena| arena.meter.next_probe(range, from)) {
            from = probe.span.end;
            if is_due(&probe) {
                // SAFETY: nothing is claimed to be ours.
                let mut found = unsafe { inspect(probe, false) };
                if found.is_lazy && found.unwritten & found.lent & !found.vacant != 0 {
                    memory::page_out(found.span.inner(CHUNK));
                    // SAFETY: as above.
                    found = unsafe { inspect(found, false) };
                    found.is_lazy = false;
                }
                has_found_any |= self.with_arena(index, |arena| arena.meter.record(range, found, false, arena.now()));
            }
        }
        has_found_any
    }

    /// For a request of `len` bytes, which would be refused dense pages as things stand.
    #[cold]
    pub(super) fn look_for_request(&self, index: u8, range: SizeRange, len: usize) {
        let has_found_any = self.look(index, range, |_| true);
        self.with_arena(index, |arena| {
            arena.meter.end_look(range, len, !has_found_any, arena.dense_bytes(), arena.now())
        });
    }

    /// Takes back what is still unwritten of an arena's old blocks, where the kernel can.
    pub(in crate::heap) fn take_back_unwritten(&self, index: u8) {
        let now = self.upkeep.now();
        let has_probes = |arena: &mut super::Arena| {
            SizeRange::above(GLIBC_UNMAPS_ABOVE).any(|range| arena.meter.next_probe(range, 0).is_some())
        };
        let has_probes = self.with_arena(index, has_probes);
        for range in SizeRange::above(GLIBC_UNMAPS_ABOVE).filter(|_| has_probes) {
            self.look(index, range, |probe| probe.is_lazy && probe.is_old(now));
        }
    }

    /// Takes a last look at the probes that overlap `part`, and then runs `work` on their arena.
    ///
    /// # Safety
    /// Rule 1 (one owner): with `is_owned`, the block that `part` belongs to is the caller's.
    #[inline]
    pub(super) unsafe fn end_probes<T>(
        &self,
        (index, range): (u8, Option<SizeRange>),
        (part, is_owned): (Span, bool),
        work: impl FnOnce(&mut super::Arena) -> T,
    ) -> T {
        let (mut work, mut found) = (Some(work), None);
        loop {
            let step = self.with_arena(index, |arena| {
                let next = range.and_then(|range| {
                    found.take().inspect(|&found| _ = arena.meter.record(range, found, true, arena.now()));
                    arena.meter.next_probe(range, part.start).filter(|probe| probe.span.start < part.end)
                });
                next.ok_or_else(|| work.take().map(|work| work(arena)))
            });
            match step {
                // SAFETY: the caller's promise. A probe lies in one block.
                Ok(probe) => found = Some(unsafe { inspect(probe, is_owned) }),
                Err(result) => return result.expect("the work is done once"),
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::os::Mapping;

    #[test]
    fn any_write_to_a_page_shows_and_an_unreadable_one_is_not_read() {
        let mapping = Mapping::new(memory::page_size()).unwrap();
        let place = Span::at(mapping.span().start, GRANULE);
        // SAFETY: the mapping is ours, and the offsets are inside it.
        unsafe {
            for (value, offset) in [0, MARKER].into_iter().flat_map(|value| [0, 100, GRANULE - 1].map(|at| (value, at)))
            {
                core::slice::from_raw_parts_mut(place.as_ptr::<u32>(), GRANULE / WORD).fill(value);
                assert!(!has_changed(place, value, true) && !has_changed(place, value, false));
                place.as_ptr::<u8>().add(offset).write(1);
                assert!(has_changed(place, value, true));
                assert!(has_changed(place, value, false) || differs(place.start, value).is_none());
            }
            assert_eq!(libc::mprotect(place.as_ptr(), GRANULE, libc::PROT_NONE), 0);
            assert!(!has_changed(place, MARKER, true));
        }
    }
}
