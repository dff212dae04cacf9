//! The quantities that are followed over time.

use serde::{Deserialize, Serialize};

/// The order is that of the recording's arrays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gauge {
    Resident,
    Live,
    Cached,
    Stranded,
    Idle,
    Metadata,
    CopyOnWrite,
    OutsideHeap,
    SharedMemory,
    FileCache,
    Device,
    /// The part of the heap's terms that is not resident.
    Unwritten,
    Threads,
    Descriptors,
    SharedDescriptors,
    /// The part of the heap's terms that lies in spill files. From version 4.
    Spilled,
}

impl Gauge {
    /// The terms that host memory is divided into, each with its name and meaning.
    pub const TERMS: [(Self, &str, &str); 9] = [
        (Self::FileCache, "file_cache", "mapped files"),
        (Self::OutsideHeap, "outside_heap", "anonymous memory outside millpond's heap"),
        (Self::SharedMemory, "shared_memory", "shared segments"),
        (Self::CopyOnWrite, "copy_on_write", "pages that forked workers have copied"),
        (Self::Live, "live", "blocks that the program holds"),
        (Self::Stranded, "stranded", "free space between small blocks"),
        (Self::Cached, "cached", "free blocks in caches"),
        (Self::Idle, "idle", "free pages, kept for reuse"),
        (Self::Metadata, "metadata", "the heap's tables"),
    ];

    pub const SPILLED: (Self, &str, &str) = (Self::Spilled, "spilled", "the heap's memory that lies in spill files");

    fn unit(self) -> u64 {
        if matches!(self, Self::Threads | Self::Descriptors | Self::SharedDescriptors) { 1 } else { 1024 }
    }
}

/// Sizes in KiB, and counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<u32>")]
pub struct Gauges([u32; 16]);

/// Versions before 4 lack the last.
impl TryFrom<Vec<u32>> for Gauges {
    type Error = &'static str;

    fn try_from(mut values: Vec<u32>) -> Result<Self, Self::Error> {
        values.extend((values.len() == Gauge::Spilled as usize).then_some(0));
        values.try_into().map(Self).map_err(|_| "a list of gauges has the wrong length")
    }
}

pub fn kib(bytes: u64) -> u32 {
    (bytes / 1024).try_into().unwrap_or(u32::MAX)
}

impl Gauges {
    /// In bytes, or as a count.
    pub fn get(&self, gauge: Gauge) -> u64 {
        u64::from(self.0[gauge as usize]) * gauge.unit()
    }

    pub fn set(&mut self, gauge: Gauge, value: u64) {
        self.0[gauge as usize] = (value / gauge.unit()).try_into().unwrap_or(u32::MAX);
    }

    pub fn add(&mut self, gauge: Gauge, value: u64) {
        self.set(gauge, self.get(gauge).saturating_add(value));
    }

    pub fn combine(self, other: Self, combine: impl Fn(u32, u32) -> u32) -> Self {
        Self(std::array::from_fn(|index| combine(self.0[index], other.0[index])))
    }

    /// The bytes that are in use, as opposed to those that the heap keeps for later and will give back.
    pub fn held(&self) -> u64 {
        use Gauge::*;
        [Live, Stranded, CopyOnWrite, OutsideHeap, SharedMemory, FileCache, Device]
            .map(|term| self.get(term))
            .iter()
            .sum()
    }
}
