//! Tables keyed by address. A device's memory cannot hold them, and its range is too wide for an array.

use crate::os::fatal;
use crate::space::{Id, Tags};
use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

pub(super) type ByAddress<T> = HashMap<usize, T, BuildHasherDefault<AddressHasher>>;

/// One multiplication, since placing a block takes dozens of look-ups and the keys are the pool's own.
#[derive(Default)]
pub(super) struct AddressHasher(u64);

impl Hasher for AddressHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("keys are addresses");
    }

    fn write_usize(&mut self, address: usize) {
        let product = address as u128 * 0x9e37_79b9_7f4a_7c15;
        self.0 = (product >> 64) as u64 ^ product as u64;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

impl Tags for ByAddress<Id> {
    fn get(&self, granule: usize) -> Id {
        HashMap::get(self, &granule).copied().unwrap_or(0)
    }

    fn set(&mut self, granule: usize, id: Id) {
        self.insert(granule, id);
    }

    fn clear(&mut self, granule: usize) {
        self.remove(&granule);
    }
}

/// Ends the process when a table cannot grow, as the standard collections do.
pub(super) fn require_room(has_room: bool) {
    if !has_room {
        fatal(format_args!("no memory for a pool's tables"));
    }
}
