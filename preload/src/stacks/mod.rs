//! The heap's calls, with sampling. Only the library that `millpond run --stacks` loads is built with them.
//!
//! A sampled block is cut to size, however small, so that freeing it takes the slow path and no other `free` has to
//! look for it.

mod gate;
mod native;
mod pace;
mod python;
mod sites;

pub(crate) use gate::register_fork_handlers;
pub(crate) use heap::__private::{MIN_ALIGN, fatal, free_cached, owns, page_size, usable_size};
pub(crate) use pace::Pace;

use heap::__private::{self as raw, GRANULE, MAX_MEDIUM, Slot, keeping_errno};

#[inline(always)]
pub(crate) fn alloc_cached<S: Slot>(size: usize, align: usize) -> Option<*mut u8> {
    if Pace::own().count(raw::index_for(size, align)?.into(), size) {
        None
    } else {
        raw::alloc_cached::<S>(size, align)
    }
}

/// For a request that [`alloc_cached`] has turned down.
#[inline(never)]
pub(crate) fn alloc_slow<S: Slot>(size: usize, align: usize, zeroed: bool) -> *mut u8 {
    let Some(draw) = Pace::own().draw(size, align) else { return raw::alloc_slow::<S>(size, align, zeroed) };
    // No size class has such an alignment.
    let block = raw::alloc_slow::<S>(size, if size > MAX_MEDIUM { align } else { align.max(2 * GRANULE) }, zeroed);
    sample(block, draw);
    block
}

#[inline(always)]
pub(crate) fn alloc<S: Slot>(size: usize, align: usize) -> *mut u8 {
    alloc_cached::<S>(size, align).unwrap_or_else(|| alloc_slow::<S>(size, align, false))
}

#[inline(always)]
pub(crate) fn alloc_zeroed<S: Slot>(size: usize, align: usize) -> *mut u8 {
    let Some(block) = alloc_cached::<S>(size, align) else { return alloc_slow::<S>(size, align, true) };
    // SAFETY: the block is ours until we return it.
    unsafe { block.write_bytes(0, size) };
    block
}

/// # Safety
/// `block` is a block of the heap that the caller gives up.
pub(crate) unsafe fn free_slow<S: Slot>(block: *mut u8) {
    forget(block);
    // SAFETY: the caller's promise.
    unsafe { raw::free_slow::<S>(block) }
}

/// Counts as a free and an allocation.
///
/// # Safety
/// `block` is a block of the heap that the caller owns.
pub(crate) unsafe fn realloc<S: Slot>(block: *mut u8, size: usize, align: usize) -> *mut u8 {
    // First, because another thread may be given the address as soon as the block has moved.
    forget(block);
    if let Some(class) = raw::index_for(size, align) {
        Pace::own().count(class.into(), size);
    }
    let draw = Pace::own().draw(size, align);
    let new = if draw.is_none() || size > MAX_MEDIUM {
        // SAFETY: the caller's promise.
        unsafe { raw::realloc::<S>(block, size, align) }
    } else {
        let new = raw::alloc_slow::<S>(size, 2 * GRANULE, false);
        if !new.is_null() {
            // SAFETY: both blocks are ours, and both hold the bytes that are copied.
            unsafe { new.copy_from_nonoverlapping(block, size.min(usable_size(block))) };
            // SAFETY: the caller's promise.
            unsafe { raw::free_slow::<S>(block) };
        }
        new
    };
    if let Some(draw) = draw {
        sample(new, draw);
    }
    new
}

/// Enters `block` under the calling thread's stack.
#[inline(never)]
fn sample(block: *mut u8, draw: pace::Draw) {
    let record = || {
        let Some(_inside) = gate::enter().filter(|_| !block.is_null()) else { return };
        let (native, python) = (native::Stack::capture(), python::Stack::capture());
        sites::add(block.addr(), draw.weight, &native, &python);
    };
    keeping_errno(|| Pace::own().pay_for(draw, record));
}

fn forget(block: *mut u8) {
    if raw::is_cut_to_size(block) {
        keeping_errno(|| sites::remove(block.addr()));
    }
}
