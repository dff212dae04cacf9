//! A name for every committed byte.

use crate::space::classes::ROWS;
use core::fmt::{self, Display};
use core::time::Duration;

/// Bytes by what they are used for: `committed = live + cached + stranded + idle + metadata`.
///
/// In [`Stats::peak`] each term has its own highest value, so there they do not add up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Usage {
    /// Everything below. The kernel reports less where the program has not yet written to its blocks.
    pub committed: usize,
    /// The usable size of the blocks that the program holds, rounding included.
    pub live: usize,
    /// Free blocks that wait in threads' caches, and the empty slabs that threads keep.
    pub cached: usize,
    /// Free space in slabs that still hold other blocks. Only the slab's own size class can use it.
    pub stranded: usize,
    /// Free resident pages, which any request can use and which go back when they stay unused.
    pub idle: usize,
    /// The allocator's own tables.
    pub metadata: usize,
    /// The part of `committed` that lies in [spill files](crate::spill_to), and needs no RAM. It is no term of the sum.
    pub spilled: usize,
}

impl Usage {
    pub(crate) const ZERO: Self =
        Self { committed: 0, live: 0, cached: 0, stranded: 0, idle: 0, metadata: 0, spilled: 0 };

    pub(crate) fn terms(self) -> [usize; 7] {
        [self.committed, self.live, self.cached, self.stranded, self.idle, self.metadata, self.spilled]
    }

    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            committed: self.committed.max(other.committed),
            live: self.live.max(other.live),
            cached: self.cached.max(other.cached),
            stranded: self.stranded.max(other.stranded),
            idle: self.idle.max(other.idle),
            metadata: self.metadata.max(other.metadata),
            spilled: self.spilled.max(other.spilled),
        }
    }
}

/// The slabs of one size class. Every field but `size` and `slabs` is a total in bytes, as in [`Usage`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ClassStats {
    /// The usable size of each block.
    pub size: usize,
    /// How many slabs the class has.
    pub slabs: usize,
    /// Blocks that the program holds.
    pub live: usize,
    /// Free blocks in caches.
    pub cached: usize,
    /// The rest of the slabs' resident pages.
    pub stranded: usize,
}

/// A snapshot of an allocator. It is exact when no other thread is allocating or freeing.
///
/// `Display` prints it as a short table, whose layout may change.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The terms as they are now.
    pub current: Usage,
    /// The highest value seen of each term. Peaks are sampled as the allocator grows and as it reclaims.
    pub peak: Usage,
    classes: [ClassStats; ROWS - 1],
    class_count: usize,
}

impl Stats {
    pub(crate) const EMPTY: Self = {
        let classes = [ClassStats { size: 0, slabs: 0, live: 0, cached: 0, stranded: 0 }; ROWS - 1];
        Self { current: Usage::ZERO, peak: Usage::ZERO, classes, class_count: 0 }
    };

    /// Sets the number of rows, and returns them to be filled in place.
    pub(crate) fn rows_mut(&mut self, count: usize) -> &mut [ClassStats] {
        self.class_count = count;
        &mut self.classes[..count]
    }

    pub(crate) fn new(current: Usage, peak: Usage, rows: &[ClassStats]) -> Self {
        let mut stats = Self { current, peak, ..Self::EMPTY };
        stats.rows_mut(rows.len()).copy_from_slice(rows);
        stats
    }

    /// The share of committed memory that is free but held (cached, stranded or idle), from 0 to 1.
    pub fn fragmentation(&self) -> f64 {
        let Usage { committed, cached, stranded, idle, .. } = self.current;
        (cached + stranded + idle) as f64 / committed.max(1) as f64
    }

    /// A row for each size class, smallest first. Blocks that were cut to size belong to no class.
    pub fn classes(&self) -> &[ClassStats] {
        &self.classes[..self.class_count]
    }
}

/// As `current`, `peak`, `fragmentation` and `classes`.
#[cfg(feature = "serde")]
impl serde::Serialize for Stats {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeStruct;
        let mut fields = serializer.serialize_struct("Stats", 4)?;
        fields.serialize_field("current", &self.current)?;
        fields.serialize_field("peak", &self.peak)?;
        fields.serialize_field("fragmentation", &self.fragmentation())?;
        fields.serialize_field("classes", self.classes())?;
        fields.end()
    }
}

/// Without the size classes, which would fill a page.
impl fmt::Debug for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stats").field("current", &self.current).field("peak", &self.peak).finish_non_exhaustive()
    }
}

impl Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "MiB       committed      live    cached  stranded      idle  metadata   spilled")?;
        for (name, usage) in [("current", self.current), ("peak", self.peak)] {
            write!(f, "{name:9}")?;
            for bytes in usage.terms() {
                write!(f, "{:10.1}", bytes as f64 / (1 << 20) as f64)?;
            }
            writeln!(f)?;
        }
        write!(f, "fragmentation {:.1}%", 100.0 * self.fragmentation())
    }
}

/// A pool's budget at one moment. See [`Pool::budget`](crate::Pool::budget).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Budget {
    /// The budget in bytes, as it was set.
    pub limit: usize,
    /// The bytes of it, in whole pages, that no buffer holds. Requests that wait have the first claim to them.
    pub room: usize,
    /// How many requests wait for room now.
    pub waiting: usize,
    /// The bytes that they ask for together.
    pub wanted: usize,
}

impl Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { limit, room, waiting, wanted } = self;
        write!(f, "{room} of the budget's {limit} bytes are free, and ")?;
        match waiting {
            0 => write!(f, "no request is waiting"),
            1 => write!(f, "1 request is waiting for {wanted} bytes"),
            _ => write!(f, "{waiting} requests are waiting for {wanted} bytes"),
        }
    }
}

/// A snapshot of a [`Pool`](crate::Pool).
///
/// `Display` prints it as a short table, whose layout may change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct PoolStats {
    /// The pool's own memory. `cached` includes buffers that a CUDA stream has yet to finish with, and the pages
    /// that are kept free behind growing buffers. `metadata` is 0, since a pool keeps its tables in ordinary memory.
    pub memory: Stats,
    /// Requests that were served from memory that the pool already had.
    pub hits: u64,
    /// Requests for which it had to add or move pages.
    pub misses: u64,
    /// Requests that had to wait.
    pub waits: u64,
    /// The length of the waits that have ended, summed.
    pub waited: Duration,
    /// `None` for a pool without a budget.
    pub budget: Option<Budget>,
}

impl PoolStats {
    pub(crate) const EMPTY: Self =
        Self { memory: Stats::EMPTY, hits: 0, misses: 0, waits: 0, waited: Duration::ZERO, budget: None };
}

impl Default for PoolStats {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl Display for PoolStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { memory, hits, misses, waits, waited, budget } = self;
        write!(f, "{memory}, {hits} hits, {misses} misses, {waits} waits ({waited:.2?})")?;
        budget.map_or(Ok(()), |budget| write!(f, "\n{budget}"))
    }
}
