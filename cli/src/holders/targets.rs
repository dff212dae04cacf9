//! The memory whose holders are sought.

use std::collections::HashMap;

/// A sampled block, or a shared mapping.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub address: u64,
    /// As the program asked for it.
    pub size: u64,
    /// The bytes that it stands for.
    pub weight: u64,
    /// The number of its line's site in the recording.
    pub site: Option<u32>,
}

pub struct Targets {
    /// In order of address.
    pub all: Vec<Target>,
    pub weight: u64,
    /// The size of every sampled block, wanted or not. A small one has a whole page, whose rest holds old contents.
    sizes: HashMap<u64, u64>,
}

impl Targets {
    pub fn new(mut all: Vec<Target>, sizes: HashMap<u64, u64>) -> Self {
        // A sample that was taken while sampling was thinned stands for many blocks that may lie anywhere else. It must not
        // outvote the others.
        all.sort_unstable_by_key(|target| target.weight);
        let most = all.get(all.len() / 2).map_or(0, |median| 2 * median.weight);
        all.iter_mut().for_each(|target| target.weight = target.weight.min(most.max(2 * target.size)));
        all.sort_unstable_by_key(|target| target.address);
        Self { weight: all.iter().map(|target| target.weight).sum(), all, sizes }
    }

    /// The index of the one that holds an address.
    #[inline]
    pub fn at(&self, address: u64) -> Option<usize> {
        let index = self.all.partition_point(|target| target.address <= address).checked_sub(1)?;
        (address - self.all[index].address < self.all[index].size.max(1)).then_some(index)
    }

    pub fn sampled_size(&self, block: u64) -> Option<u64> {
        self.sizes.get(&block).copied()
    }
}
