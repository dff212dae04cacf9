//! A process's first blocks, which are cut from a small static area by first fit.
//!
//! Setting up the heap takes a table and several pages for each size, which is half the life of a program such as `cat`. Most
//! processes of a build or a script never need more than this area, and so never pay that. A shell can stay here for good,
//! and each of its forks then has few pages to copy.
//!
//! Rule 3 (one cutter): only the thread that allocates first cuts blocks, so threads share no cache lines here. Any thread may
//! free one, and changes only that block's bits.

use crate::tls::Tls;
use core::cell::UnsafeCell;
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};
use heap::__private::heap::{MAX_SMALL, MIN_ALIGN, Slot};
use heap::__private::system::fatal;

/// Enough for the buffers of GNU's tools, and for the C++ runtime's reserve for exceptions.
const AREA_BYTES: usize = 384 << 10;
const UNITS: usize = AREA_BYTES / MIN_ALIGN;
const MAX_ALIGN: usize = 4096;
/// A program that allocates more often than this between two forks is better served by the heap's caches.
const MAX_CALLS: usize = 4096;
const WORD: usize = u64::BITS as usize;

/// Cutters that are no thread. A forked child may begin again after the first.
const STOPPED: usize = 1;
const CLOSED: usize = 2;

#[repr(C, align(4096))]
struct Area(UnsafeCell<[u8; AREA_BYTES]>);

// SAFETY: the bytes are reached only through blocks, and each block has one owner.
unsafe impl Sync for Area {}

/// A bit for each unit of [`MIN_ALIGN`] bytes.
#[repr(C)]
struct Bits {
    used: AtomicU64,
    /// Of each live block.
    first: AtomicU64,
    last: AtomicU64,
}

/// In one piece, so that a short program touches one page for it.
#[repr(C, align(4096))]
struct State {
    /// The address of the cutting thread's word, or 0 before the first block. Only that thread writes the next two.
    cutter: AtomicUsize,
    calls: AtomicUsize,
    /// The units from here on have never been used, and are zeroed.
    fresh: AtomicUsize,
    live_units: AtomicUsize,
    bits: [Bits; UNITS / WORD],
}

static AREA: Area = Area(UnsafeCell::new([0; _]));
static STATE: State = State {
    cutter: AtomicUsize::new(0),
    calls: AtomicUsize::new(0),
    fresh: AtomicUsize::new(0),
    live_units: AtomicUsize::new(0),
    bits: [const { Bits { used: AtomicU64::new(0), first: AtomicU64::new(0), last: AtomicU64::new(0) } }; _],
};

/// For the command, which follows pointers through these blocks too: the area, its units and their bits.
#[cfg(feature = "stacks")]
#[repr(C)]
struct Description(&'static Area, usize, &'static [Bits; UNITS / WORD]);

#[cfg(feature = "stacks")]
#[unsafe(export_name = "millpond_first_blocks")]
static DESCRIPTION: Description = Description(&AREA, UNITS, &STATE.bits);

/// The words that have `units`, each with the bits of those.
fn masks(units: Range<usize>) -> impl Iterator<Item = (&'static Bits, u64)> {
    (units.start / WORD..units.end.div_ceil(WORD)).map(move |word| {
        let (start, end) = (units.start.saturating_sub(word * WORD), (units.end - word * WORD).min(WORD));
        (&STATE.bits[word], u64::MAX << start & u64::MAX >> (WORD - end))
    })
}

fn bit(unit: usize) -> (&'static Bits, u64) {
    (&STATE.bits[unit / WORD], 1 << (unit % WORD))
}

/// The first of `units` whose bit is set in what `read` gives.
fn find(units: Range<usize>, read: impl Fn(&Bits) -> u64) -> Option<usize> {
    let found = (units.start / WORD..).zip(masks(units)).map(|(word, (bits, mask))| (word, read(bits) & mask));
    found.filter(|&(_, bits)| bits != 0).map(|(word, bits)| word * WORD + bits.trailing_zeros() as usize).next()
}

fn first_fit(len: usize, align: usize) -> Option<Range<usize>> {
    let mut from = 0;
    loop {
        let start = find(from..UNITS, |bits| !bits.used.load(Relaxed))?.next_multiple_of(align);
        let units = Some(start..start + len).filter(|units| units.end <= UNITS)?;
        // What a block's last owner wrote comes before what its next one does.
        match find(units.clone(), |bits| bits.used.load(Acquire)) {
            Some(used) => from = used,
            None => return Some(units),
        }
    }
}

/// `None` if the heap has to serve the request.
#[inline(always)]
pub(crate) fn alloc(size: usize, align: usize, zeroed: bool) -> Option<*mut u8> {
    if matches!(STATE.cutter.load(Relaxed), STOPPED | CLOSED) { None } else { cut(size, align, zeroed) }
}

#[inline(never)]
fn cut(size: usize, align: usize, zeroed: bool) -> Option<*mut u8> {
    let this_thread = Tls::address().addr();
    if STATE.cutter.compare_exchange(0, this_thread, Relaxed, Relaxed).is_err_and(|cutter| cutter != this_thread) {
        return None;
    }
    let may_fit = size <= AREA_BYTES / 2 && align <= MAX_ALIGN && STATE.calls.fetch_add(1, Relaxed) < MAX_CALLS;
    let Some(units) = may_fit.then(|| first_fit(size.max(1).div_ceil(MIN_ALIGN), align.div_ceil(MIN_ALIGN))).flatten()
    else {
        // Once the heap is needed, its cost has to be paid anyway.
        STATE.cutter.store(STOPPED, Relaxed);
        return None;
    };
    masks(units.clone()).for_each(|(bits, mask)| _ = bits.used.fetch_or(mask, Relaxed));
    let ((first, first_bit), (last, last_bit)) = (bit(units.start), bit(units.end - 1));
    first.first.fetch_or(first_bit, Relaxed);
    last.last.fetch_or(last_bit, Relaxed);
    STATE.live_units.fetch_add(units.len(), Relaxed);

    let block = AREA.0.get().cast::<u8>().wrapping_add(units.start * MIN_ALIGN);
    let used_before = STATE.fresh.fetch_max(units.end, Relaxed).clamp(units.start, units.end) - units.start;
    if zeroed {
        // SAFETY: the block is ours until we return it.
        unsafe { block.write_bytes(0, used_before * MIN_ALIGN) };
    }
    Some(block)
}

#[inline(always)]
pub(crate) fn owns(block: *const u8) -> bool {
    block.addr().wrapping_sub(AREA.0.get().addr()) < AREA_BYTES
}

/// For an address that [`owns`] accepts. Ends the process unless it is a live block.
fn units_of(block: *const u8) -> Range<usize> {
    let start = (block.addr() - AREA.0.get().addr()) / MIN_ALIGN;
    let (bits, mask) = bit(start);
    let is_block = block.addr().is_multiple_of(MIN_ALIGN) && bits.first.load(Relaxed) & mask != 0;
    let last = find(start..UNITS, |bits| bits.last.load(Relaxed)).filter(|_| is_block);
    start..1 + last.unwrap_or_else(|| {
        fatal(format_args!("double free, or an invalid pointer into the middle of a block: {block:p}"))
    })
}

/// As for [`units_of`].
pub(crate) fn usable_size(block: *const u8) -> usize {
    units_of(block).len() * MIN_ALIGN
}

/// As for [`units_of`].
#[inline(never)]
pub(crate) fn free(block: *mut u8) {
    let units = units_of(block);
    let ((first, first_bit), (last, last_bit)) = (bit(units.start), bit(units.end - 1));
    first.first.fetch_and(!first_bit, Relaxed);
    last.last.fetch_and(!last_bit, Relaxed);
    STATE.live_units.fetch_sub(units.len(), Relaxed);
    // A program may leave a longer one protected, so its pages are not used again.
    if units.len() * MIN_ALIGN <= MAX_SMALL {
        masks(units).for_each(|(bits, mask)| _ = bits.used.fetch_and(!mask, Release));
    }
}

/// The bytes that have ever been used, and those in live blocks.
pub(crate) fn usage() -> [usize; 2] {
    let live = STATE.live_units.load(Relaxed);
    [STATE.fresh.load(Relaxed).max(live), live].map(|units| units * MIN_ALIGN)
}

/// For the constructor of a process that is sure to need the heap. Its forked children take nothing here either.
pub(crate) fn close() {
    STATE.cutter.store(CLOSED, Relaxed);
}

pub(crate) extern "C" fn after_fork_in_parent() {
    if STATE.cutter.load(Relaxed) == Tls::address().addr() {
        STATE.calls.store(0, Relaxed);
    }
}

/// A child mostly calls `exec` after a few more blocks, for which the heap would make new slabs.
pub(crate) extern "C" fn after_fork_in_child() {
    // Another thread may have been half way through cutting a block.
    let may_go_on = [0, STOPPED, Tls::address().addr()].contains(&STATE.cutter.load(Relaxed));
    STATE.calls.store(0, Relaxed);
    STATE.cutter.store(if may_go_on { 0 } else { CLOSED }, Relaxed);
}
