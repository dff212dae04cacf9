//! What an object refers to.
//!
//! Containers are read by their layouts, so their spare room and weak references are left out. In all other objects, each
//! word is taken for a pointer.

use super::dicts::Table;
use super::frames::TAGS;
use super::layout::SIZE;
use super::objects::{Kind, Object, Objects};
use std::ops::Range;

/// A long container is read in steps of this many items. It may have moved its items in between.
const STEP: u64 = 2048;
const MAX_ITEMS: u64 = 1 << 32;
/// A deque's block has a link, this many items, and another link.
const DEQUE_BLOCK: u64 = 64;

#[derive(Clone, Copy)]
pub enum Link {
    /// A word that may be a pointer, and where it is.
    Word { slot: u64, value: u64 },
    /// An address in a block that only holds the object's items.
    Storage(u64),
}

type Visit<'a> = &'a mut dyn FnMut(Link);

impl Objects<'_> {
    #[inline]
    fn words(&self, slots: Range<u64>, mask: u64, visit: Visit) {
        for slot in (slots.start..slots.end).step_by(8) {
            let value = self.memory.word(slot) & !mask;
            if value != 0 {
                visit(Link::Word { slot, value });
            }
        }
    }

    fn list_items(&self, list: u64, visit: Visit) {
        let (mut done, mut items, mut len) = (0, self.memory.field(list, 24), self.memory.field(list, SIZE));
        while done < len && len < MAX_ITEMS && items < 1 << 48 {
            let end = len.min(done + STEP);
            visit(Link::Storage(items));
            self.words(items + 8 * done..items + 8 * end, 0, visit);
            done = end;
            if done < len {
                items = self.memory.word_now(list + 24).unwrap_or(0);
                len = len.min(self.memory.word_now(list + SIZE).unwrap_or(0));
            }
        }
    }

    fn entries(&self, mut table: Table, dict: Option<u64>, visit: Visit) {
        let len = table.len;
        visit(Link::Storage(table.storage));
        for index in 0..len {
            if let Some(dict) = dict.filter(|_| index % STEP == STEP - 1) {
                table = self.table_now(dict).filter(|now| index < now.len).unwrap_or(table);
            }
            let [key, value] = table.slots(index);
            self.words(value..value.saturating_add(8), 0, visit);
            self.words(key..if table.has_own_keys() { key.saturating_add(8) } else { key }, 0, visit);
        }
    }

    fn set_items(&self, set: u64, visit: Visit) {
        let (mask, table) = (self.memory.field(set, 32), self.memory.field(set, 40));
        if mask < MAX_ITEMS && table < 1 << 48 {
            visit(Link::Storage(table));
            (0..=mask).for_each(|index| self.words(table + 16 * index..table + 16 * index + 8, 0, visit));
        }
    }

    fn deque_items(&self, deque: u64, visit: Visit) {
        let field = |offset| self.memory.field(deque, offset);
        let (mut left, mut block, mut first) = (field(SIZE).min(MAX_ITEMS), field(24), field(40));
        while left > 0 && first < DEQUE_BLOCK && self.blocks.find(block).is_some() {
            let (count, items) = (left.min(DEQUE_BLOCK - first), block + 8 + 8 * first);
            // The reader of a queue may free this block while its items are followed.
            let next = self.memory.field(block, 8 + 8 * DEQUE_BLOCK);
            visit(Link::Storage(block));
            self.words(items..items + 8 * count, 0, visit);
            (left, block, first) = (left - count, next, 0);
        }
    }

    fn frame_contents(&self, object: &Object, visit: Visit) {
        let Some(frame) = self.frame_in(object) else { return };
        let end = object.block.start + object.block.size;
        if frame.address != object.address {
            // Its code, its function and its namespaces. The link to its caller points at no object.
            self.words(frame.address..frame.address + 48, TAGS, visit);
        }
        let slots = self.slots_at_rest(frame);
        self.words(slots.start..slots.end.min(end), TAGS, visit);
    }

    /// The offsets of the fields that are not read by a layout.
    fn plain_fields(&self, Object { address, class, .. }: &Object) -> Range<u64> {
        let has_frames_apart = self.layout.minor_version >= 11;
        let items = || class.item_size * self.memory.field(*address, SIZE).min(MAX_ITEMS);
        match class.kind {
            Kind::List | Kind::Dict | Kind::Set | Kind::Deque | Kind::WeakReference => {
                class.builtin_size..class.basic_size
            }
            Kind::Plain => class.builtin_size.next_multiple_of(8)..class.basic_size,
            Kind::Frame if has_frames_apart => SIZE..self.layout.frame_in_object,
            Kind::Frame => 24..80,
            Kind::Generator if has_frames_apart => SIZE..self.layout.frame_in_generator,
            _ if class.item_size == 8 => SIZE..class.basic_size + items(),
            _ => SIZE..class.basic_size,
        }
    }

    /// Whether its native blocks are buffers. Their unused parts have old pointers, and their contents may look like some.
    pub fn has_only_buffers(&self, Object { address, class, .. }: &Object) -> bool {
        const BUFFERS: [&str; 5] = ["_io.", "bytearray", "array.array", "memoryview", "mmap.mmap"];
        match class.kind {
            // An array of objects, or of records that may have some.
            Kind::Array => !b"OV".contains(&self.memory.byte(self.memory.field(*address, 56).wrapping_add(24))),
            Kind::Other => BUFFERS.iter().any(|start| class.name.starts_with(start)),
            kind => kind == Kind::Str,
        }
    }

    /// Whether some live container keeps its items in this block.
    pub fn is_storage(&self, block: u64) -> bool {
        self.blocks.all().filter_map(|other| self.in_block(other)).any(|Object { address, class, .. }| {
            let offset = match class.kind {
                Kind::List => 24,
                Kind::Dict => 32,
                Kind::Set => 40,
                _ => return false,
            };
            self.memory.field(address, offset) == block && self.references(address) > 0
        })
    }

    pub fn each_link(&self, object: &Object, visit: Visit) {
        let &Object { address, ref class, block } = object;
        match class.kind {
            Kind::List => self.list_items(address, visit),
            Kind::Dict => self.table(address).into_iter().for_each(|table| self.entries(table, Some(address), visit)),
            Kind::Set => self.set_items(address, visit),
            Kind::Deque => self.deque_items(address, visit),
            Kind::Frame | Kind::Generator => self.frame_contents(object, visit),
            // Only its callback is its own.
            Kind::WeakReference => self.words(address + 24..address + 32, 0, visit),
            _ => {}
        }
        if let Some(table) = self.attributes(object) {
            self.entries(table, None, visit);
        }
        if let Some(slot) = self.dict_slot(object).filter(|&slot| slot < address) {
            self.words(slot..slot + 8, 0, visit);
        }
        let fields = self.plain_fields(object);
        let (start, end) = (address + fields.start, (address + fields.end).min(block.start + block.size) / 8 * 8);
        let weak_list = address.wrapping_add(class.weak_list_offset);
        if (start..end).contains(&weak_list) {
            self.words(start..weak_list, 0, visit);
            self.words(weak_list + 8..end, 0, visit);
        } else {
            self.words(start..end, 0, visit);
        }
        // A class that was made in a function may have nothing else to hold it.
        self.words(address + 8..address + 16, 0, visit);
    }
}
