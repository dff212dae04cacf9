//! Bookkeeping that never calls an allocator and never touches the memory that it describes.

mod bins;
pub(crate) mod classes;
mod extents;
mod fit;
mod list;
mod records;
mod slab;
mod sweep;

pub(crate) use extents::{Extent, Extents, Pieces, State, Tags, Tour};
pub(crate) use fit::Shape;
pub(crate) use list::{Link, Linked, List};
pub(crate) use records::{Id, Records};
pub(crate) use slab::{BadFree, Slab, granule_runs};
pub(crate) use sweep::{Stamp, Sweep, donor, highest_run};

/// Has the compiler lay a branch out of the way of the fast path.
#[cold]
#[inline(always)]
pub(crate) fn cold_path() {}

/// The unit in which addresses are handed out. The system's pages may be larger.
pub const GRANULE: usize = 4096;
