//! Which libraries have mapped a process's anonymous memory, from the preloaded library's log of calls to `mmap`.

use crate::kernel::images::Image;
use crate::kernel::maps;
use millpond_probe::mapped::{self, Log};
use procfs::process::{MMapPath, MemoryMap};
use std::collections::HashMap;

const OURS: &str = "libmillpond.so";
/// The kernel joins neighbouring mappings, so each is looked up at this many places.
const PLACES: u64 = 16;
const LEAST_BYTES: u64 = 128 << 10;

pub fn file_name(map: &MemoryMap) -> Option<&str> {
    let MMapPath::Path(path) = &map.pathname else { return None };
    path.file_name()?.to_str()
}

fn log_address(mappings: &[MemoryMap]) -> Option<u64> {
    Image::read(mappings.iter().find(|map| file_name(map) == Some(OURS))?)?.export(mapped::SYMBOL)
}

/// The resident bytes that each file's code has mapped, but for the heap's. `None` for a process that keeps no log.
pub fn resident_by_caller(id: i32, mappings: &[MemoryMap]) -> Option<HashMap<String, u64>> {
    let (log, mut bytes) = (Log::read(id, log_address(mappings)? as usize)?, HashMap::new());
    let caller_at = |address: u64| {
        let caller = log.iter().find(|entry| (address as usize).wrapping_sub(entry.start) < entry.len)?.caller as u64;
        let code = mappings.get(mappings.partition_point(|map| map.address.1 <= caller))?;
        file_name(code).filter(|&name| code.address.0 <= caller && name != OURS)
    };
    for map in mappings.iter().filter(|map| file_name(map).is_none()) {
        let (resident, (start, end)) = (maps::field(map, "Anonymous").unwrap_or(0), map.address);
        let places =
            (0..PLACES).map(|place| start + (end - start) / PLACES * place).filter(|_| resident >= LEAST_BYTES);
        places.filter_map(caller_at).for_each(|name| *bytes.entry(name.to_owned()).or_default() += resident / PLACES);
    }
    Some(bytes)
}
