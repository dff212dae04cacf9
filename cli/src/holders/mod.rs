//! Finding what holds some blocks of a running process.
//!
//! The heap knows every block, Python's objects among them, so following pointers gives one graph across Python and native code.
//! It is read from outside while the job runs on: what has leaked lies still, and the few paths that matter are checked afterwards.
//! Nothing in the job is written, stopped or called.

// The layers, bottom up. Each imports only from those before it.
mod memory;
mod targets;

mod blocks;
mod native;

mod pointers;
mod python;

mod walk;

mod garbage;
mod piles;

mod roots;

mod describe;

mod search;

pub use memory::Residency;
pub use search::Subject;
pub use targets::{Target, Targets};

use crate::kernel::images::Image;
use blocks::Blocks;
use describe::Describer;
use memory::Memory;
use millpond::__private::watch::HeapPlaces;
use python::Objects;
use search::{Publish, Search};

const LIBRARY: &str = "libmillpond.so";

fn maps_of(heaps: &[HeapPlaces]) -> Vec<u64> {
    heaps.iter().map(|heap| heap.map as u64).collect()
}

/// Those of a process's sampled blocks that are in none of its heaps, and so are pools' buffers.
pub fn outside_heaps(process: i32, heaps: &[HeapPlaces], mut targets: Vec<Target>) -> Vec<Target> {
    let Some(memory) = Memory::open(process, 0) else { return Vec::new() };
    let blocks = Blocks::new(&memory, &maps_of(heaps), None);
    targets.retain(|target| !blocks.is_in_heap(target.address));
    targets
}

/// `None` if the process cannot be read.
pub fn search(subject: &Subject, targets: &Targets, publish: Publish) -> Option<()> {
    let memory = Memory::open(subject.process, subject.resident_bytes)?;
    let is_library = |map: &&procfs::process::MemoryMap| matches!(&map.pathname, procfs::process::MMapPath::Path(path) if path.ends_with(LIBRARY));
    let library = memory.mappings.iter().find(is_library).and_then(Image::read);
    let first_blocks = library.as_ref().and_then(|library| library.export(millpond_probe::board::FIRST_BLOCKS));
    let blocks = Blocks::new(&memory, &maps_of(subject.heaps), first_blocks);
    let objects = match subject.python {
        Some(python) => Some(Objects::new(&memory, &blocks, python)?),
        None => None,
    };
    let namespaces =
        objects.as_ref().map_or(Some(Vec::new()), Objects::modules)?.iter().map(|module| module.dict).collect();
    let records = subject.heaps.iter().flat_map(HeapPlaces::records).map(|range| range.start as u64..range.end as u64);
    let excluded = records.chain(library.map(|library| library.addresses)).collect();
    let describer = Describer {
        memory: &memory,
        blocks: &blocks,
        objects: objects.as_ref(),
        targets,
        is_own: subject.is_own,
        namespaces,
    };
    Search { subject, describer, excluded }.run(publish)
}
