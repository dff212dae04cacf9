//! The process's one heap, and the calls that `GlobalAlloc` and the C interface are made of.

pub(crate) mod changes;
mod first_use;
mod global;
pub(crate) mod helper;
mod hooks;
mod limits;
pub(crate) mod sampled;
mod thread;
mod ticks;

pub use global::Millpond;
pub use hooks::register_fork_handlers;
pub use limits::{check_spill_folder, set_memory_limit, spill_to};
pub use thread::Slot;

use super::large::copy;
use super::map::{FORMER, MAP};
use super::policy::resize::{BY_PAGES_FROM, is_roomy_enough};
use super::policy::{UNMAP_FROM, WORTH_TRIMMING};
use super::{Block, Heap};
use crate::metrics::Stats;
use crate::os::{self, Span, memory};
use crate::space::classes;
use crate::sync::{Relaxed, plain::AtomicUsize};
use core::ptr::{null_mut, with_exposed_provenance_mut};

static HEAP: Heap = Heap::new();

/// Takes a snapshot of the heap behind [`Millpond`].
///
/// It does not allocate, and takes a few microseconds plus a little for each thread.
///
/// ```
/// # #[global_allocator] static ALLOCATOR: millpond::Millpond = millpond::Millpond;
/// let batch = vec![1u8; 8 << 20];
/// assert!(millpond::stats().current.live >= batch.len());
/// ```
pub fn stats() -> Stats {
    first_use::announce();
    HEAP.stats()
}

/// The live bytes, quickly enough to ask after a large allocation.
pub fn live_bytes() -> usize {
    first_use::announce();
    HEAP.accounts().usage(super::stats::Effort::Bounded)[0].live
}

/// Gives all free memory of the heap behind [`Millpond`] back to the system now, and returns how many bytes went.
///
/// Unused memory goes back by itself after about a second, so few programs need this.
pub fn trim() -> usize {
    trim_with::<global::StdSlot>()
}

/// [`trim`], for the threads of `S`.
pub fn trim_with<S: Slot>() -> usize {
    first_use::announce();
    HEAP.trim(thread::cache::<S>(), UNMAP_FROM)
}

/// The same for `malloc_trim`, which some programs call after each request. It is skipped while that would gain little.
pub fn trim_if_worth_it<S: Slot>() -> usize {
    /// When the last one ended, and the free bytes that it left.
    static LAST: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; _];
    let free_bytes = || {
        let (small, _) = HEAP.classes.owners().totals();
        HEAP.pages().idle() + small.stranded + small.spare
    };
    let is_recent = os::now_ms() < LAST[0].load(Relaxed) as u64 + ticks::tick_ms();
    if is_recent && free_bytes() < LAST[1].load(Relaxed) + WORTH_TRIMMING {
        return 0;
    }
    let released = trim_with::<S>();
    LAST.iter().zip([os::now_ms() as usize, free_bytes()]).for_each(|(last, value)| last.store(value, Relaxed));
    released
}

/// A small block from the thread's cache, if one is at hand. `align` is a power of two, here and below.
#[inline(always)]
pub fn alloc_cached<S: Slot>(size: usize, align: usize) -> Option<*mut u8> {
    thread::cache::<S>()?.pop(size, align).map(with_exposed_provenance_mut)
}

/// A block, or null. As `extern "C"` it cannot unwind, so its callers need no frame.
#[inline(never)]
pub extern "C" fn alloc_slow<S: Slot>(size: usize, align: usize, zeroed: bool) -> *mut u8 {
    hooks::link_constructor();
    let cached = thread::cache::<S>().filter(|_| !zeroed).and_then(|cache| cache.large().pop(size, align));
    cached.map_or_else(|| alloc_from_heap::<S>(size, align, zeroed), with_exposed_provenance_mut)
}

#[inline(never)]
extern "C" fn alloc_from_heap<S: Slot>(size: usize, align: usize, zeroed: bool) -> *mut u8 {
    first_use::announce();
    let cache = thread::cache_for_slow_path::<S>();
    let block = ticks::around_slow_path(|| HEAP.alloc(cache, size, align, zeroed));
    thread::start_helper_if_wanted::<S>();
    block.map_or(null_mut(), with_exposed_provenance_mut)
}

/// A block, or null.
#[inline(always)]
pub fn alloc<S: Slot>(size: usize, align: usize) -> *mut u8 {
    alloc_cached::<S>(size, align).unwrap_or_else(|| alloc_slow::<S>(size, align, false))
}

/// A block whose first `size` bytes are zero, or null.
#[inline(always)]
pub fn alloc_zeroed<S: Slot>(size: usize, align: usize) -> *mut u8 {
    // SAFETY: the block is ours, and has that many bytes.
    unsafe { cleared(alloc_cached::<S>(size, align), size) }.unwrap_or_else(|| alloc_slow::<S>(size, align, true))
}

/// # Safety
/// Rule 1 (one owner): the block is the caller's, and has `size` bytes.
#[inline(always)]
pub unsafe fn cleared(block: Option<*mut u8>, size: usize) -> Option<*mut u8> {
    // SAFETY: the caller's promise.
    block.inspect(|block| unsafe { block.write_bytes(0, size) })
}

/// Puts a small block in the thread's cache if there is room. False for any other address, null included.
///
/// # Safety
/// If `block` lies in the heap, it is a block that the caller gives up.
#[inline(always)]
pub unsafe fn free_cached<S: Slot>(block: *mut u8) -> bool {
    let Some(class) = MAP.class_if_mapped(block.addr()) else { return false };
    let Some(cache) = thread::cache::<S>() else { return false };
    // SAFETY: the caller's promise. The page map gives 0 for any address that is not in a slab.
    unsafe { cache.push(class, block.expose_provenance()) }
}

/// The same for a caller that knows the size. That finds the bin while the page map is still being read. The map has the last
/// word, since a block may be a sample or a foreign one, and programs get away with wrong sizes elsewhere.
///
/// # Safety
/// As for [`free_cached`].
#[inline(always)]
pub unsafe fn free_cached_sized<S: Slot>(block: *mut u8, size: usize, align: usize) -> bool {
    let Some((cache, class)) = thread::cache::<S>().zip(classes::index_for(size, align)) else { return false };
    // SAFETY: the caller's promise, and the class is the block's.
    MAP.class_if_mapped(block.addr()) == Some(class) && unsafe { cache.push(class, block.expose_provenance()) }
}

/// # Safety
/// `block` is a block of this heap that the caller gives up.
#[inline(never)]
pub unsafe extern "C" fn free_slow<S: Slot>(block: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe {
        if !thread::cache::<S>().is_some_and(|cache| cache.large().push_if_open(block.expose_provenance())) {
            free_to_heap::<S>(block);
        }
    }
}

/// # Safety
/// As for [`free_slow`].
#[inline(never)]
unsafe extern "C" fn free_to_heap<S: Slot>(block: *mut u8) {
    let cache = thread::cache_for_slow_path::<S>();
    // SAFETY: the caller's promise.
    ticks::around_slow_path(|| unsafe { HEAP.free(cache, block.expose_provenance()) });
}

/// The resized block, or null with the old one as it was.
///
/// # Safety
/// `block` is a block of this heap that the caller owns, made with the same `align` or a greater one.
#[inline(always)]
pub unsafe fn realloc<S: Slot>(block: *mut u8, size: usize, align: usize) -> *mut u8 {
    let old = Block::at(block.addr());
    match (&old, classes::index_for(size, align)) {
        (Block::Small(class), Some(index)) if class.index == index as usize => return block,
        (_, Some(_)) if size > S::SIZED_UP_TO && is_roomy_enough(old.size(), size) => return block,
        (&Block::Large(span), class) if class.is_none() || stays_large(span, size) => {
            // SAFETY: the caller's promise.
            return unsafe { resize_large::<S>(span.start, span.len(), size, align) };
        }
        _ => {}
    }
    let new = alloc::<S>(size, align);
    if !new.is_null() {
        let [from, to] = [block, new].map(|start| Span::at(start.expose_provenance(), size.min(old.size())));
        // SAFETY: rule 1 (one owner). Both blocks are ours, and both hold the bytes that are copied.
        unsafe { copy(from, from, to, from.len() >= BY_PAGES_FROM) };
        // SAFETY: the caller's promise.
        unsafe {
            if !free_cached::<S>(block) {
                free_slow::<S>(block);
            }
        }
    }
    new
}

/// Whether a block that shrinks to a small size should keep its pages. In a slab, its unwritten ones might become resident.
#[inline(never)]
fn stays_large(block: Span, size: usize) -> bool {
    (BY_PAGES_FROM.max(block.len() / 4)..block.len()).contains(&size) && HEAP.pages().leaves_unwritten(block, size)
}

/// # Safety
/// As for [`realloc`].
#[inline(never)]
unsafe extern "C" fn resize_large<S: Slot>(start: usize, len: usize, size: usize, align: usize) -> *mut u8 {
    let cache = thread::cache_for_slow_path::<S>();
    // SAFETY: the caller's promise.
    let block = ticks::around_slow_path(|| unsafe { HEAP.resize_large(cache, Span::at(start, len), size, align) });
    thread::start_helper_if_wanted::<S>();
    block.map_or(null_mut(), with_exposed_provenance_mut)
}

/// The bytes that the owner of `block`, a block of this heap, may use.
pub fn usable_size(block: *const u8) -> usize {
    Block::at(block.addr()).size()
}

/// Whether `address` lies in the heap, or in a part that the heap has unmapped and nobody has mapped since.
#[inline]
pub fn owns(address: *const u8) -> bool {
    let is_unmapped = || {
        let page = Span::at(address.addr(), 1).outer(memory::page_size());
        memory::resident_bytes(page) == Err(libc::ENOMEM)
    };
    match MAP.owner(address.addr()) {
        0 => false,
        FORMER => is_unmapped(),
        _ => true,
    }
}
