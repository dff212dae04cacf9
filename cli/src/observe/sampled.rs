//! The job's sampled blocks themselves, for finding what holds them and what one stretch of its code has allocated.

use super::sampler::Sampler;
use super::stacks::{Holdings, Stack};
use crate::recording::Memory;
use millpond::__private::watch::{HeapPlaces, Origin};
use millpond_probe::board::Sampled;
use millpond_probe::cpython::Python;
use std::sync::Arc;

/// One process that samples its allocations.
pub struct SampledProcess {
    pub id: i32,
    pub python: Option<Python>,
    pub heaps: Vec<HeapPlaces>,
    pub resident_bytes: u64,
    /// Each with a time by which it had been forked.
    pub forked_children: Vec<(i32, u64)>,
    /// The live ones, each with the site of its line if that has been recorded.
    pub blocks: Vec<(Sampled, Option<u32>)>,
}

/// A stretch of one process's time, by `CLOCK_MONOTONIC`.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Stretch {
    pub process: i32,
    pub from_ns: u64,
    /// When its live bytes were highest.
    pub peak_ns: u64,
    pub until_ns: u64,
}

impl Stretch {
    pub fn has_made(&self, block: &Sampled) -> bool {
        (self.from_ns..=self.until_ns).contains(&block.born_ns)
    }
}

impl Sampler {
    fn blocks_of(&mut self, process: i32, wants_freed: bool) -> Vec<(Sampled, Arc<Stack>)> {
        let readers = self.readers.iter_mut().filter(|reader| reader.board.process == process);
        let blocks = readers.filter_map(|reader| reader.blocks(wants_freed, self.code.of(process), &mut self.projects));
        blocks.flatten().filter(|(_, stack)| stack.memory != Memory::Threads).collect()
    }

    /// The ids of the processes that sample.
    pub fn sampled_ids(&self) -> Vec<i32> {
        self.readers.iter().map(|reader| reader.board.process).collect()
    }

    pub fn sampled(&mut self, id: i32) -> Option<SampledProcess> {
        let blocks =
            self.blocks_of(id, false).into_iter().map(|(block, stack)| (block, self.sites.of(&stack))).collect();
        let readings = self.boards.as_ref()?.readings();
        let heaps = readings.filter(|(board, reading)| board.process == id && reading.origin == Origin::Heap);
        let tick_ns = 1_000_000_000 / procfs::ticks_per_second();
        let children = self.tree.members.iter().filter(|(_, member)| member.parent == id && member.is_forked);
        Some(SampledProcess {
            id,
            python: self.readers.iter().filter(|reader| reader.board.process == id).find_map(|reader| reader.python),
            heaps: heaps.map(|(_, reading)| reading.places).collect(),
            resident_bytes: self.tree.members.get(&id)?.resident(),
            forked_children: children.map(|(&child, member)| (child, (member.start_time + 1) * tick_ns)).collect(),
            blocks,
        })
    }

    /// The sites with their KiB, of what a stretch had allocated at its peak, and of what is left of it now.
    pub fn lines_of(&mut self, stretch: Stretch) -> [Vec<(u32, u32)>; 2] {
        let mut blocks = self.blocks_of(stretch.process, true);
        blocks.retain(|(block, stack)| stretch.has_made(block) && stack.memory == Memory::Heap);
        let was_at_peak =
            |block: &Sampled| block.born_ns <= stretch.peak_ns && !(1..stretch.peak_ns).contains(&block.freed_ns);
        let tests: [&dyn Fn(&Sampled) -> bool; 2] = [&was_at_peak, &|block| block.freed_ns == 0];
        tests.map(|counts| {
            let holdings: Holdings = blocks
                .iter()
                .filter(|(block, _)| counts(block))
                .map(|(block, stack)| (stack.clone(), block.weight))
                .collect();
            self.sites.rows(&holdings, &mut self.recorder)
        })
    }
}
