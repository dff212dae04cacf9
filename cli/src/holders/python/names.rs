//! How Python code would reach one object from another.

use super::dicts::Table;
use super::layout::{flag, of_type};
use super::objects::{Kind, Object, Objects};
use crate::secrets;

const MAX_KEY_CHARS: usize = 40;
/// A `PyMemberDef` has a name, a kind and an offset, and is this long.
const MEMBER_BYTES: u64 = 40;
const MAX_MEMBERS: u64 = 256;

#[derive(Clone, Debug, PartialEq)]
pub enum Access {
    /// The other object is this one's `__dict__`.
    Dict,
    Attribute(String),
    /// A frame's variable.
    Local(String),
    /// `None` for a key that may be the job's data.
    Key(Option<String>),
    Index(u64),
    Unknown,
}

fn is_name(text: &str) -> bool {
    text.chars().all(|one| one.is_alphanumeric() || "_.".contains(one)) && secrets::masked(text) == text
}

impl Objects<'_> {
    fn key(&self, table: Table, slot: u64) -> Option<u64> {
        Some(self.memory.word(table.slots(table.index_of_value(slot)?)[0]))
    }

    /// The name of the entry at `slot` in a dictionary of attributes or of globals.
    pub fn attribute_name(&self, table: Table, slot: u64) -> Option<String> {
        self.string(self.key(table, slot)?).filter(|name| is_name(name))
    }

    /// Whether the first keys are all names from the program's code.
    pub fn has_names_for_keys(&self, table: Table) -> bool {
        let mut keys =
            (0..table.len.min(64)).map(|index| self.memory.word(table.slots(index)[0])).filter(|&key| key != 0);
        keys.all(|key| self.type_of(key).is_some_and(|class| class.kind == Kind::Str) && self.is_interned(key))
    }

    /// A key is shown only if it is a constant of the program's code, or a digit or two.
    fn key_name(&self, key: u64) -> Option<String> {
        let is_number = |text: &str| text.len() <= 2 && text.bytes().all(|byte| byte.is_ascii_digit());
        let is_code = |text: &String| (self.is_interned(key) || is_number(text)) && text.len() <= MAX_KEY_CHARS;
        self.string(key).filter(|text| is_code(text) && is_name(text))
    }

    /// The name of a field that its type declares, as it does for `__slots__`.
    fn member(&self, object: &Object, slot: u64) -> Option<String> {
        let members = self.bases(object.class.address).flat_map(|class| {
            let first = self.memory.field(class, of_type::MEMBERS);
            let each = (0..MAX_MEMBERS).map(move |index| first.wrapping_add(index * MEMBER_BYTES));
            each.take_while(move |&member| first != 0 && self.memory.word_now(member).is_some_and(|name| name != 0))
        });
        let mut members =
            members.filter(|member| self.memory.word_now(member + 16) == slot.checked_sub(object.address));
        self.memory.text(self.memory.word_now(members.next()?)?).filter(|name| is_name(name))
    }

    /// Fields that have only a function to read them are told by what they hold.
    fn computed_attribute(&self, object: &Object, child: Option<&Object>) -> Option<&'static str> {
        let is_exception = |object: &Object| object.class.flags & flag::EXCEPTION != 0;
        Some(match (object.class.kind, child?.class.kind) {
            (Kind::Traceback, Kind::Traceback) => "tb_next",
            (Kind::Traceback, Kind::Frame) => "tb_frame",
            (Kind::Frame, Kind::Frame) => "f_back",
            (Kind::Function, Kind::Tuple) => "__defaults__",
            (Kind::Array, _) => "base",
            (_, Kind::Traceback) if is_exception(object) => "__traceback__",
            (_, Kind::Tuple) if is_exception(object) => "args",
            _ if is_exception(object) && is_exception(child?) => "__context__",
            _ => return None,
        })
    }

    pub fn access(&self, object: &Object, slot: u64, child: Option<&Object>) -> Access {
        let index_from = |first: u64| {
            slot.checked_sub(first).map(|offset| offset / 8).filter(|&index| Some(index) < self.length(object))
        };
        let as_item = || match object.class.kind {
            Kind::List => index_from(self.memory.field(object.address, 24)).map(Access::Index),
            Kind::Tuple => index_from(object.address + self.layout.tuple_items).map(Access::Index),
            Kind::Dict => Some(Access::Key(self.key_name(self.key(self.table(object.address)?, slot)?))),
            _ => self.local_name(self.frame_in(object)?, slot).map(Access::Local),
        };
        let as_attribute = || {
            let name = self.attributes(object).and_then(|table| self.attribute_name(table, slot));
            let name = name.or_else(|| (slot == object.address + 8).then(|| "__class__".to_owned()));
            name.or_else(|| self.member(object, slot))
                .or_else(|| self.computed_attribute(object, child).map(str::to_owned))
        };
        if self.dict_slot(object) == Some(slot) {
            return Access::Dict;
        }
        // A named tuple's fields are both.
        let is_tuple = object.class.kind == Kind::Tuple;
        let attribute = as_attribute().map(Access::Attribute);
        if is_tuple { attribute.or_else(as_item) } else { as_item().or(attribute) }.unwrap_or(Access::Unknown)
    }
}
