//! A host pool as the allocator of `allocator-api2`'s collections and of hashbrown's.
//!
//! Nothing is recorded for an allocation: its layout gives the size of its block.

use super::{AfterFork, Pool};
use crate::os::Span;
use crate::pool::block::{Block, Supplier};
use crate::pool::request::Request;
use crate::pool::stock::classes;
use crate::space::GRANULE;
use allocator_api2::alloc::{AllocError, Allocator, Layout};
use core::ptr::NonNull;

/// The size of the block for `layout`. A block whose size is a multiple of the alignment is so aligned, up to a granule.
fn block_size(layout: Layout) -> Result<usize, AllocError> {
    (layout.align() <= GRANULE).then(|| classes::round_up(layout.pad_to_align().size())).ok_or(AllocError)
}

fn into_allocation(block: Block, layout: Layout) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(NonNull::new(block.into_span().as_ptr()).expect("no block is at 0"), layout.size())
}

/// Makes bytes count as initialised again, for rule 1 (one holder): a collection may have written padding to them.
///
/// # Safety
/// The caller holds `span`.
unsafe fn make_initialised(span: Span) {
    // The compiler has to assume that this writes any bytes to the span, such as those that are there.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: it is empty.
    unsafe {
        core::arch::asm!("/* {0} */", in(reg) span.as_ptr::<u8>(), options(nostack, preserves_flags))
    };
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    // SAFETY: the caller's promise.
    unsafe {
        span.as_ptr::<u8>().write_bytes(0, span.len())
    };
}

impl Pool {
    /// The block of an allocation, unless it has no bytes or was inherited through `fork`.
    ///
    /// # Safety
    /// This pool has allocated `start` with `layout`, and the caller gives it to the block.
    unsafe fn block_of(&self, start: NonNull<u8>, layout: Layout) -> Option<Block> {
        let span = Span::at(start.as_ptr().expose_provenance(), block_size(layout).ok().filter(|_| layout.size() > 0)?);
        let Ok(Supplier::Local(engine)) = self.handle.current() else { return None };
        (self.handle.made_in.is_current() || engine.contains(span.start)).then_some(())?;
        // SAFETY: the caller's promise.
        unsafe { make_initialised(span) };
        // SAFETY: the caller's promise.
        Some(unsafe { Block::from_span(engine, span) })
    }

    /// # Safety
    /// As for [`Allocator::grow`] or [`Allocator::shrink`].
    unsafe fn reallocate(&self, start: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let (old_size, size) = (block_size(old)?, block_size(new)?);
        // A slab's block cannot be cut, and a block that keeps its place keeps its alignment.
        let can_keep_block = new.size() > 0 && new.align() <= old.align() && (size >= old_size || size >= GRANULE);
        // SAFETY: the caller's promise. After a failure the block is the caller's again.
        if let Some(mut block) = can_keep_block.then(|| unsafe { self.block_of(start, old) }).flatten() {
            if size > old_size && !lengthen(&mut block, new, old.size()) {
                block.into_span();
                return Err(AllocError);
            }
            block.shorten(size);
            return Ok(into_allocation(block, new));
        }
        let moved = self.allocate(new)?;
        // SAFETY: both allocations are the caller's, and hold this many bytes.
        unsafe { start.copy_to_nonoverlapping(moved.cast(), old.size().min(new.size())) };
        // SAFETY: the caller's promise.
        unsafe { self.deallocate(start, old) };
        Ok(moved)
    }
}

fn lengthen(block: &mut Block, layout: Layout, kept: usize) -> bool {
    let len = layout.pad_to_align().size();
    block.supplier().and_then(|supplier| Request::lengthen(&supplier, block, len, kept).now()).is_ok()
}

/// Needs the feature `allocator-api2`, and a pool from [`Builder::host`](crate::Builder::host).
///
/// An allocation never waits. It fails where [`Pool::try_take`] would, and for an alignment above 4096. Collections end
/// the process on a failure, so use their `try_reserve` where the budget may run out.
///
/// ```
/// let pool = millpond::Pool::builder().budget(1 << 20).host()?;
/// let mut numbers = allocator_api2::vec::Vec::new_in(pool.clone());
/// numbers.extend(0..1000u32);
/// assert!(numbers.try_reserve(1 << 20).is_err());
/// # Ok::<(), millpond::Error>(())
/// ```
// SAFETY: clones are the same pool, and by rule 2 (the engine outlives its blocks) an allocation stays until it is
// given back. A forked child keeps its own copy of those that it inherited.
unsafe impl Allocator for Pool {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if layout.size() == 0 {
            let aligned = NonNull::new(core::ptr::without_provenance_mut(layout.align())).ok_or(AllocError)?;
            return Ok(NonNull::slice_from_raw_parts(aligned, 0));
        }
        // After `fork`, a collection in shared memory would be two processes' at once, and pinned memory is unmapped.
        if !matches!(self.handle.after_fork, AfterFork::NewHostPool(_)) || layout.align() > GRANULE {
            return Err(AllocError);
        }
        // An allocation counts as uninitialised, so safe code sees none of its old bytes.
        let block = self.take_block(layout.pad_to_align().size(), 0, |request| request.now());
        Ok(into_allocation(block.map_err(|_| AllocError)?, layout))
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        drop(unsafe { self.block_of(start, layout) });
    }

    unsafe fn grow(&self, start: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller's promise.
        unsafe { self.reallocate(start, old, new) }
    }

    unsafe fn shrink(&self, start: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller's promise.
        unsafe { self.reallocate(start, old, new) }
    }
}
