//! Recognising CPython's objects and their types.

use super::layout::{Layout, SIZE, TYPE, flag, of_type};
use crate::holders::blocks::{Block, Blocks};
use crate::holders::memory::Memory;
use millpond_probe::cpython::Python;
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

/// How far into its block an object starts: after nothing, the collector's links, or those and a managed dictionary.
const HEADERS: [u64; 3] = [16, 0, 32];
const RECENT_TYPES: usize = 4096;
const MAX_BASES: usize = 64;
const MAX_NAME_CHARS: u64 = 200;

/// The built-in type that an object's type is derived from, if it matters here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Other,
    /// Numbers and `bytes`.
    Plain,
    Str,
    List,
    Tuple,
    Dict,
    Set,
    Deque,
    WeakReference,
    Module,
    Class,
    Function,
    Cell,
    Frame,
    Generator,
    Traceback,
    Capsule,
    Array,
    Tensor,
}

impl Kind {
    fn of_builtin(name: &str) -> Option<Self> {
        Some(match name {
            "int" | "float" | "complex" | "bytes" => Self::Plain,
            "str" => Self::Str,
            "list" => Self::List,
            "tuple" => Self::Tuple,
            "dict" | "frozendict" => Self::Dict,
            "set" | "frozenset" => Self::Set,
            "collections.deque" => Self::Deque,
            "weakref" | "weakproxy" | "weakcallableproxy" => Self::WeakReference,
            "weakref.ReferenceType" | "weakref.ProxyType" | "weakref.CallableProxyType" => Self::WeakReference,
            "module" => Self::Module,
            "type" => Self::Class,
            "function" => Self::Function,
            "cell" => Self::Cell,
            "frame" => Self::Frame,
            "generator" | "coroutine" | "async_generator" => Self::Generator,
            "traceback" => Self::Traceback,
            "PyCapsule" => Self::Capsule,
            "numpy.ndarray" => Self::Array,
            "torch._C.TensorBase" | "torch._C._TensorBase" => Self::Tensor,
            _ => return None,
        })
    }
}

pub struct Type {
    pub address: u64,
    /// With its module only if it is written in C.
    pub name: String,
    pub kind: Kind,
    pub flags: u64,
    pub basic_size: u64,
    pub item_size: u64,
    /// That of the built-in type which gives it its kind. A subclass's own fields follow.
    pub builtin_size: u64,
    pub weak_list_offset: u64,
    pub dict_offset: u64,
}

#[derive(Clone)]
pub struct Object {
    pub address: u64,
    pub class: Rc<Type>,
    pub block: Block,
}

/// One interpreter's objects.
pub struct Objects<'a> {
    pub memory: &'a Memory,
    pub blocks: &'a Blocks<'a>,
    pub python: Python,
    pub layout: Layout,
    type_of_types: u64,
    types: RefCell<HashMap<u64, Rc<Type>>>,
    /// By a hash: words that were lately taken for a type's address, each with the answer.
    recent: RefCell<Vec<(u64, Option<Rc<Type>>)>>,
}

impl<'a> Objects<'a> {
    /// `None` for a version whose objects cannot be read.
    pub fn new(memory: &'a Memory, blocks: &'a Blocks<'a>, python: Python) -> Option<Self> {
        let layout = Layout::of(python.minor_version).filter(|_| !python.is_free_threaded)?;
        let type_of_types = memory.word_now((python.code_type as u64).checked_add(TYPE)?)?;
        let (types, recent) = (RefCell::default(), RefCell::new(vec![(0, None); RECENT_TYPES]));
        Some(Self { memory, blocks, python, layout, type_of_types, types, recent })
    }

    /// A type and its bases, as far as they give its instances their layout.
    pub fn bases(&self, class: u64) -> impl Iterator<Item = u64> {
        let base = |&class: &u64| Some(self.memory.field(class, of_type::BASE)).filter(|&base| base != 0);
        std::iter::successors(Some(class), base).take(MAX_BASES)
    }

    /// Whether the word is the address of a type. Its own type is `type`, or a subclass whose type is, and so on.
    fn is_type(&self, address: u64) -> bool {
        let is_readable = |at: u64| at.is_multiple_of(8) && (self.blocks.is_in_heap(at) || self.is_static(at));
        let mut at = address;
        for _ in 0..4 {
            at = if is_readable(at) { self.memory.field(at, TYPE) } else { return false };
            if at == self.type_of_types {
                return true;
            } else if !is_readable(at) || self.memory.field(at, of_type::FLAGS) & flag::METATYPE == 0 {
                return false;
            }
        }
        false
    }

    /// A static that starts as zeros may lie in the anonymous pages after its file.
    fn is_static(&self, address: u64) -> bool {
        let follows_module = |map: &procfs::process::MemoryMap| self.memory.is_in_module(map.address.0.wrapping_sub(1));
        self.memory.is_in_module(address) || self.memory.mapping(address).is_some_and(follows_module)
    }

    #[cold]
    fn read_type(&self, address: u64) -> Option<Rc<Type>> {
        if let Some(known) = self.types.borrow().get(&address) {
            return Some(known.clone());
        }
        let field = |class, offset| self.memory.field(class, offset);
        if !self.is_type(address) || !(16..1 << 20).contains(&field(address, of_type::BASIC_SIZE)) {
            return None;
        }
        let name = self.memory.text(field(address, of_type::NAME))?;
        // A class in Python may be called `list` too. Its name has no module, and it is on the heap.
        let builtin = self.bases(address).find_map(|base| {
            let name = if base == address { name.clone() } else { self.memory.text(field(base, of_type::NAME))? };
            let is_in_c = name.contains('.') || field(base, of_type::FLAGS) & flag::HEAP_TYPE == 0;
            Some((Kind::of_builtin(&name).filter(|_| is_in_c)?, field(base, of_type::BASIC_SIZE)))
        });
        let (kind, builtin_size) = builtin.unwrap_or((Kind::Other, SIZE));
        let class = Rc::new(Type {
            address,
            name,
            kind,
            flags: field(address, of_type::FLAGS),
            basic_size: field(address, of_type::BASIC_SIZE),
            item_size: field(address, of_type::ITEM_SIZE),
            builtin_size,
            weak_list_offset: field(address, of_type::WEAK_LIST_OFFSET),
            dict_offset: field(address, of_type::DICT_OFFSET),
        });
        self.types.borrow_mut().insert(address, class.clone());
        Some(class)
    }

    /// The type of what may be an object, alive or not, on the heap or static.
    #[inline]
    pub fn type_of(&self, object: u64) -> Option<Rc<Type>> {
        let address = Some(self.memory.field(object, TYPE)).filter(|address| (1 << 16..1 << 48).contains(address))?;
        let place = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % RECENT_TYPES;
        let recent = &mut self.recent.borrow_mut()[place];
        if recent.0 != address {
            *recent = (address, self.read_type(address));
        }
        recent.1.clone()
    }

    /// 0 for an object that has been freed. From 3.14, one that waits for reuse has a pointer in this word.
    #[inline]
    pub fn references(&self, object: u64) -> u32 {
        let word = self.memory.word(object);
        if word >> 32 & 0xffff == 0 { word as u32 } else { 0 }
    }

    /// The object that a block holds, or held before it was freed.
    #[inline]
    pub fn in_block(&self, block: Block) -> Option<Object> {
        HEADERS.into_iter().filter(|header| header + SIZE <= block.size).find_map(|header| {
            let address = block.start + header;
            let class = self.is_count(address).then(|| self.type_of(address))??;
            let has_links = class.flags & flag::COLLECTED != 0;
            // An object's fields may point to types too, so its place has to be the one that its type gives it.
            (has_links == (header > 0)).then_some(Object { address, class, block })
        })
    }

    /// Whether a word could be a count of references. A table of types has other pointers in its place.
    fn is_count(&self, address: u64) -> bool {
        self.layout.minor_version >= 14 || self.memory.word(address) >> 32 == 0
    }

    /// The live object at exactly this address of the heap.
    pub fn at(&self, address: u64) -> Option<Object> {
        self.in_block(self.blocks.find(address)?)
            .filter(|found| found.address == address && self.references(address) > 0)
    }

    pub fn class_name(&self, class: u64) -> Option<String> {
        self.memory.text(self.memory.field(class, of_type::NAME))
    }

    /// Whether the collector knows of it.
    pub fn is_tracked(&self, object: &Object) -> bool {
        object.class.flags & flag::COLLECTED != 0 && self.memory.word(object.address - 16) != 0
    }

    /// Whether it can refer to nothing.
    #[inline]
    pub fn is_leaf(&self, Object { address, class, .. }: &Object) -> bool {
        const COMPACT_ASCII: u64 = 0x60;
        let is_builtin = class.flags & flag::COLLECTED == 0;
        let is_ascii = || self.memory.field(*address, 32) & COMPACT_ASCII == COMPACT_ASCII;
        is_builtin && (class.kind == Kind::Plain || (class.kind == Kind::Str && is_ascii()))
    }

    /// The text of a short `str`, which need not be on the heap.
    pub fn string(&self, address: u64) -> Option<String> {
        let (len, state) = (self.memory.field(address, SIZE), self.memory.field(address, 32) >> 2);
        let (width, is_compact, is_ascii) = (state & 7, state & 8 != 0, state & 16 != 0);
        let is_short = self.type_of(address)?.kind == Kind::Str && len <= MAX_NAME_CHARS;
        if !(is_short && is_compact && matches!(width, 1 | 2 | 4)) {
            return None;
        }
        let first = address + self.python.layout().characters[usize::from(!is_ascii)] as u64;
        let point = |index| {
            (0..width)
                .rev()
                .fold(0, |point, byte| point << 8 | u32::from(self.memory.byte(first + index * width + byte)))
        };
        (0..len).map(|index| char::from_u32(point(index))).collect()
    }

    /// Whether a `str` is one that the interpreter keeps for names and for constants in code.
    pub fn is_interned(&self, string: u64) -> bool {
        self.memory.field(string, 32) & 3 != 0
    }

    /// How many items a container has.
    pub fn length(&self, object: &Object) -> Option<u64> {
        let offset = match object.class.kind {
            Kind::List | Kind::Tuple | Kind::Dict | Kind::Deque => SIZE,
            Kind::Set => 24,
            _ => return None,
        };
        Some(self.memory.field(object.address, offset)).filter(|&len| len < 1 << 40)
    }

    /// The items of a short tuple, which need not be on the heap.
    pub fn tuple(&self, address: u64) -> impl Iterator<Item = u64> {
        let first = address.wrapping_add(self.layout.tuple_items);
        (0..self.memory.field(address, SIZE).min(1 << 12)).map(move |index| self.memory.field(first, 8 * index))
    }
}
