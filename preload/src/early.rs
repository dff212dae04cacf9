//! A process's first blocks, cut one after another from a static area.
//!
//! Setting up the heap takes a table and several pages for each size, which is half the life of a program such as `cat`. Most
//! processes of a build or a script end before they have used up this area, and so never pay that.
//!
//! Only the thread that allocates first cuts blocks, so threads share no cache lines here. Any thread may free one. Freed
//! blocks are not used again, so every new one is zeroed.

use crate::tls::Tls;
use core::cell::UnsafeCell;
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use heap::__private::heap::{MIN_ALIGN, Slot};
use heap::__private::system::fatal;

const AREA_BYTES: usize = 1 << 20;
/// What a process may take of it. A forked child may take as much again, while the area lasts.
const SHARE_BYTES: usize = 320 << 10;
/// Enough for the buffers of GNU's tools, and for the C++ runtime's reserve for exceptions.
const MAX_BLOCK: usize = 160 << 10;
const MAX_ALIGN: usize = 4096;
const WORD_BYTES: usize = MIN_ALIGN * u64::BITS as usize;

#[repr(C, align(4096))]
struct Area(UnsafeCell<[u8; AREA_BYTES]>);

// SAFETY: nothing here reads or writes the bytes, and each block has one owner.
unsafe impl Sync for Area {}

/// A bit for each unit of [`MIN_ALIGN`] bytes.
struct Bits {
    /// Set where a block ends.
    ends: AtomicU64,
    /// Set where a block begins that has not been freed.
    live: AtomicU64,
}

/// In one piece, so that a short program touches one page for it.
#[repr(C)]
struct State {
    /// The address of the cutting thread's word, or 0 before the first block. Only that thread writes the next three.
    owner: AtomicUsize,
    used: AtomicUsize,
    /// Where this process's share began.
    share_start: AtomicUsize,
    cut_bytes: AtomicUsize,
    freed_bytes: AtomicUsize,
    bits: [Bits; AREA_BYTES / WORD_BYTES + 1],
}

/// Owners that are no thread. A forked child may begin again after the first.
const USED_UP: usize = 1;
const CLOSED: usize = 2;

static AREA: Area = Area(UnsafeCell::new([0; _]));
static STATE: State = State {
    owner: AtomicUsize::new(0),
    used: AtomicUsize::new(0),
    share_start: AtomicUsize::new(0),
    cut_bytes: AtomicUsize::new(0),
    freed_bytes: AtomicUsize::new(0),
    bits: [const { Bits { ends: AtomicU64::new(0), live: AtomicU64::new(0) } }; _],
};

fn bit_at(offset: usize) -> (&'static Bits, u64) {
    (&STATE.bits[offset / WORD_BYTES], 1 << (offset % WORD_BYTES / MIN_ALIGN))
}

/// A zeroed block, or `None` if the heap has to serve the request.
#[inline(always)]
pub(crate) fn alloc(size: usize, align: usize) -> Option<*mut u8> {
    if matches!(STATE.owner.load(Relaxed), USED_UP | CLOSED) { None } else { cut(size, align) }
}

#[inline(never)]
fn cut(size: usize, align: usize) -> Option<*mut u8> {
    let this_thread = Tls::address().addr();
    let owner = STATE.owner.compare_exchange(0, this_thread, Relaxed, Relaxed).err().unwrap_or(this_thread);
    if owner != this_thread {
        return None;
    }
    let start = STATE.used.load(Relaxed).next_multiple_of(align.clamp(MIN_ALIGN, MAX_ALIGN));
    let end = start + size.clamp(1, MAX_BLOCK).next_multiple_of(MIN_ALIGN);
    // Once the heap is needed, its cost has to be paid anyway.
    if size > MAX_BLOCK || align > MAX_ALIGN || end > AREA_BYTES.min(STATE.share_start.load(Relaxed) + SHARE_BYTES) {
        STATE.owner.store(USED_UP, Relaxed);
        return None;
    }
    let ((first, first_bit), (last, last_bit)) = (bit_at(start), bit_at(end));
    first.live.fetch_or(first_bit, Relaxed);
    last.ends.fetch_or(last_bit, Relaxed);
    STATE.used.store(end, Relaxed);
    STATE.cut_bytes.store(STATE.cut_bytes.load(Relaxed) + (end - start), Relaxed);
    Some(AREA.0.get().cast::<u8>().wrapping_add(start))
}

#[inline(always)]
pub(crate) fn owns(block: *const u8) -> bool {
    block.addr().wrapping_sub(AREA.0.get().addr()) < AREA_BYTES
}

/// For an address that [`owns`] accepts. Ends the process unless it is a block that has not been freed.
pub(crate) fn usable_size(block: *const u8) -> usize {
    let start = block.addr() - AREA.0.get().addr();
    let (first, first_bit) = bit_at(start);
    if !start.is_multiple_of(MIN_ALIGN) || first.live.load(Relaxed) & first_bit == 0 {
        no_block(block);
    }
    let (mut word, mut ends) = (start / WORD_BYTES, first.ends.load(Relaxed) & !(first_bit | (first_bit - 1)));
    while ends == 0 {
        word += 1;
        ends = STATE.bits[word].ends.load(Relaxed);
    }
    word * WORD_BYTES + ends.trailing_zeros() as usize * MIN_ALIGN - start
}

/// As for [`usable_size`].
#[inline(never)]
pub(crate) fn free(block: *mut u8) {
    let (size, (first, first_bit)) = (usable_size(block), bit_at(block.addr() - AREA.0.get().addr()));
    first.live.fetch_and(!first_bit, Relaxed);
    STATE.freed_bytes.fetch_add(size, Relaxed);
}

#[cold]
fn no_block(block: *const u8) -> ! {
    fatal(format_args!("double free, or an invalid pointer into the middle of a block: {block:p}"))
}

/// The bytes that have been used, and those of them in live blocks.
pub(crate) fn usage() -> [usize; 2] {
    let live = STATE.cut_bytes.load(Relaxed).saturating_sub(STATE.freed_bytes.load(Relaxed));
    [STATE.used.load(Relaxed).max(live), live]
}

/// For the constructor of a process that is sure to need the heap. Its forked children take nothing here either.
pub(crate) fn close() {
    STATE.owner.store(CLOSED, Relaxed);
}

/// A shell's child mostly calls `exec` after a few more blocks, for which the heap would make new slabs.
pub(crate) extern "C" fn restart_in_child() {
    // A cutting thread that is not the forking one may have been half way through a block.
    let owner = STATE.owner.load(Relaxed);
    let may_go_on = [0, USED_UP, Tls::address().addr()].contains(&owner);
    STATE.share_start.store(STATE.used.load(Relaxed), Relaxed);
    STATE.owner.store(if may_go_on { 0 } else { CLOSED }, Relaxed);
}
