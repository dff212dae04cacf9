//! The entries of dictionaries, and the attributes that instances keep without one.

use super::layout::flag;
use super::objects::{Kind, Object, Objects};

/// A dictionary's keys, and its values if they lie apart.
#[derive(Clone, Copy)]
pub struct Table {
    /// The blocks that it has to itself.
    pub storage: u64,
    pub len: u64,
    first_key: u64,
    /// The bytes from one key to the next.
    stride: u64,
    values: Option<u64>,
}

impl Table {
    /// The addresses of an entry's key and of its value.
    #[inline]
    pub fn slots(&self, index: u64) -> [u64; 2] {
        let key = self.first_key.wrapping_add(index * self.stride);
        [key, self.values.map_or(key.wrapping_add(8), |values| values.wrapping_add(8 * index))]
    }

    /// The entry whose value is at `slot`.
    pub fn index_of_value(&self, slot: u64) -> Option<u64> {
        let stride = if self.values.is_some() { 8 } else { self.stride };
        let offset = slot.checked_sub(self.slots(0)[1]).filter(|offset| offset.is_multiple_of(stride))?;
        Some(offset / stride).filter(|&index| index < self.len)
    }

    pub fn has_own_keys(&self) -> bool {
        self.values.is_none()
    }
}

impl Objects<'_> {
    /// `values` is 0 if they lie beside the keys.
    fn read_table(&self, keys: u64, values: u64) -> Option<Table> {
        let (field, version) = (|offset| self.memory.field(keys, offset), self.layout.minor_version);
        let (entries, len, room, has_hashes) = if version == 10 {
            let size = Some(field(8)).filter(|&size| size < 1 << 32)?;
            let index_width = if size <= 0xff {
                1
            } else if size <= 0xffff {
                2
            } else {
                4
            };
            (40 + size * index_width, field(32), size, true)
        } else {
            let [log_size, log_index_bytes, kind, ..] = field(8).to_ne_bytes();
            (32 + 1u64.checked_shl(log_index_bytes.into())?, field(24), 1u64.checked_shl(log_size.into())?, kind == 0)
        };
        // From 3.13 the values follow a word that begins with their capacity.
        let len = if values != 0 && version >= 13 { len.min(self.memory.byte(values).into()) } else { len };
        let first_value = values.wrapping_add(if version >= 13 { 8 } else { 0 });
        (len <= room && room < 1 << 32).then_some(Table {
            storage: if values == 0 { keys } else { values },
            len,
            first_key: keys.wrapping_add(entries).wrapping_add(if has_hashes { 8 } else { 0 }),
            stride: if has_hashes { 24 } else { 16 },
            values: (values != 0).then_some(first_value),
        })
    }

    pub fn table(&self, dict: u64) -> Option<Table> {
        self.read_table(self.memory.field(dict, 32), self.memory.field(dict, 40))
    }

    /// The same, for a dictionary that may have grown into a new table since its page was cached.
    pub fn table_now(&self, dict: u64) -> Option<Table> {
        self.read_table(self.memory.word_now(dict + 32)?, self.memory.word_now(dict + 40)?)
    }

    /// The slot that holds an instance's `__dict__`, if it can have one.
    pub fn dict_slot(&self, Object { address, class, .. }: &Object) -> Option<u64> {
        if class.flags & flag::MANAGED_DICT != 0 && self.layout.minor_version >= 11 {
            Some(address - 24).filter(|&slot| self.memory.word(slot) & 1 == 0)
        } else {
            (16..class.basic_size).contains(&class.dict_offset).then(|| address + class.dict_offset)
        }
    }

    /// From 3.11, an instance has no `__dict__` until something asks for it.
    pub fn attributes(&self, Object { address, class, .. }: &Object) -> Option<Table> {
        if class.flags & flag::MANAGED_DICT == 0 {
            return None;
        }
        let values = match self.layout.minor_version {
            ..11 => None,
            11 => Some(self.memory.word(address - 32)).filter(|&values| values != 0),
            12 => Some(self.memory.word(address - 24))
                .filter(|tagged| tagged & 1 == 1)
                .map(|tagged| tagged.wrapping_add(1)),
            _ => {
                let is_valid = |&values: &u64| self.memory.byte(values + 3) != 0;
                (class.flags & flag::INLINE_VALUES != 0).then_some(address + class.basic_size).filter(is_valid)
            }
        };
        self.read_table(self.memory.field(class.address, self.layout.shared_keys), values?)
    }

    /// The keys of a dictionary that are short strings, each with the slot of its value.
    pub fn named_entries(&self, dict: u64) -> impl Iterator<Item = (String, u64)> {
        let slots = self.table(dict).into_iter().flat_map(|table| (0..table.len).map(move |index| table.slots(index)));
        slots.filter_map(|[key, value]| Some((self.string(self.memory.word(key))?, value)))
    }

    pub fn dict_at(&self, address: u64) -> Option<Object> {
        self.at(address).filter(|object| object.class.kind == Kind::Dict)
    }
}
