//! How many small blocks a thread keeps, and whose slabs it takes them from.

use crate::space::classes::Class;

/// Under loom the limits are low, so that a model reaches each in a few steps.
const fn unless_loom(value: usize, modelled: usize) -> usize {
    if cfg!(all(test, loom)) { modelled } else { value }
}

/// A thread gets a cache after this many slow paths, which cost about as much as setting one up and emptying it. So a
/// tiny program or a short-lived thread has none, and neither do glibc's own few calls to `free` after a thread's exit
/// hooks have run.
#[cfg_attr(all(test, loom), expect(dead_code))]
pub(in crate::heap) const UNCACHED_CALLS: usize = 200;
/// The most blocks and bytes in a bin, at first and once it has grown. A thread that seldom allocates holds almost nothing.
pub(in crate::heap) const BIN_BLOCKS: [usize; 2] = [unless_loom(32, 1), unless_loom(1024, 2)];
pub(in crate::heap) const BIN_BYTES: [usize; 2] = [2 << 10, 64 << 10];
/// The most blocks that pass between a bin and the slabs at once.
pub(in crate::heap) const BATCH: usize = unless_loom(128, 2);
/// The most that waits for a thread, of the blocks that others have freed.
pub(in crate::heap) const INBOX_BATCHES: usize = unless_loom(48, 1);
pub(in crate::heap) const INBOX_BYTES: usize = 512 << 10;
/// A bin grows when it sends its thread down the slow path this often within so many milliseconds. From its first growth
/// on, the thread has its own slabs of that class.
pub(in crate::heap) const EARN_MISSES: u8 = unless_loom(64, 1) as u8;
pub(in crate::heap) const EARN_MS: u32 = unless_loom(50, u32::MAX as usize) as u32;
/// The other threads share this many sets of slabs, so that those which run side by side seldom share a cache line.
pub(in crate::heap) const SHARDS: usize = unless_loom(8, 2);
/// The most sets of slabs. Threads beyond that use the shared ones.
pub(in crate::heap) const MAX_OWNERS: usize = unless_loom(1024, 6);
/// An owner keeps as many unused slabs of a class as it has had to fetch again, up to this many.
pub(in crate::heap) const MAX_SPARE_SLABS: u32 = 1024;
/// From this many bytes, they go back before the heap grows.
pub(in crate::heap) const SPARE_WORTH_TAKING: usize = 1 << 20;
/// Longer blocks from `calloc` get pages of their own while such blocks stay unwritten, since fresh pages need no clearing.
pub(in crate::heap) const ZEROED_ON_PAGES_ABOVE: usize = 6 << 10;
/// A forked child leaves its parent's slabs alone, since a write there copies a page. Once it has itself freed one in
/// this many of a slab's blocks, reusing them is leaner than growing.
pub(in crate::heap) const ADOPT_ONE_IN: usize = 12;

/// The shard of `class` for a thread or a processor with this number. From 512 bytes, every block is whole cache lines.
pub(in crate::heap) fn shard_of(class: &Class, number: usize) -> usize {
    if class.size < 512 { number % SHARDS } else { 0 }
}

/// The free bytes in an owner's partly used slabs of a class, from which others take blocks there instead of making a slab.
pub(in crate::heap) fn lends_from(class: &Class, has_thread: bool) -> usize {
    if has_thread { 2 << 20 } else { 2 * class.slab_bytes }
}
