//! The symbols of the files that the process started with, read from the loader's list.
//!
//! `dlsym` takes the loader's lock and may allocate. This does neither, so it works inside `malloc`, in a signal handler
//! and in the child of a `vfork`.
//!
//! Rule 2 (first files): the files that a process starts with come first in the list, in the order in which symbols are
//! searched for. They are never unloaded, and the C library's are among them.

use core::ffi::{CStr, c_char};
use libc::Elf64_Sym;

const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;
/// In a symbol's version: it is an old one, which new programs do not get.
const HIDDEN: u16 = 0x8000;
const STT_GNU_IFUNC: u8 = 10;

/// The public start of the loader's `link_map`.
#[repr(C)]
pub(crate) struct Object {
    /// What is added to the file's addresses.
    pub(crate) bias: usize,
    name: *const c_char,
    /// Pairs of a tag and a value, up to a tag of 0.
    dynamic: *const [usize; 2],
    next: *const Object,
}

unsafe extern "C" {
    /// Its second word points to the first object, the program.
    static _r_debug: [*const Object; 2];
    static __ehdr_start: u8;
}

/// Whether a code address lies in this library.
pub(crate) fn is_ours(function: usize) -> bool {
    /// Data lies above code, and this library's segments are adjacent.
    static ABOVE_CODE: core::sync::atomic::AtomicU8 = core::sync::atomic::AtomicU8::new(0);
    ((&raw const __ehdr_start).addr()..ABOVE_CODE.as_ptr().addr()).contains(&function)
}

/// This library, and then the objects after it.
pub(crate) fn from_ours() -> impl Iterator<Item = &'static Object> {
    // SAFETY: callers stop at the C library, so rule 2 (first files).
    unsafe { all() }.skip_while(|object| object.bias != (&raw const __ehdr_start).addr())
}

pub(crate) fn c_library() -> Option<&'static Object> {
    // SAFETY: rule 2 (first files). The search stops at the C library, and each name is a C string.
    unsafe { all().find(|object| CStr::from_ptr(object.name).to_bytes().ends_with(b"/libc.so.6")) }
}

/// # Safety
/// No object that the caller reaches is unloaded meanwhile.
pub(crate) unsafe fn all() -> impl Iterator<Item = &'static Object> {
    // SAFETY: the loader has set the word before it runs any of our code.
    let program = unsafe { _r_debug[1].as_ref() };
    // SAFETY: the caller's promise.
    core::iter::successors(program, |object| unsafe { object.next.as_ref() })
}

impl Object {
    fn table<T>(&self, tag: usize) -> Option<*const T> {
        // SAFETY: the entries go on up to a tag of 0.
        let entries = (0..).map(|index| unsafe { self.dynamic.add(index).read() });
        let [_, value] = entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag)?;
        // The loader has added the bias to most of them.
        Some(core::ptr::with_exposed_provenance(if value < self.bias { value + self.bias } else { value }))
    }

    /// The numbers of the symbols among which any of this name is.
    fn candidates(&self, name: &CStr) -> Option<core::ops::Range<usize>> {
        // SAFETY: each index is one that the table's format puts within it.
        let word = |table: *const u32, index: usize| unsafe { table.add(index).read() } as usize;
        let Some(table) = self.table(DT_GNU_HASH) else { return Some(0..word(self.table(DT_HASH)?, 1)) };
        let hash = name.to_bytes().iter().fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        let (bucket_count, first_hashed, buckets) = (word(table, 0), word(table, 1), 4 + 2 * word(table, 2));
        let first =
            Some(word(table, buckets + (hash as usize).checked_rem(bucket_count)?)).filter(|&first| first != 0)?;
        // The lowest bit of a symbol's hash marks the last of its bucket.
        let last = (first..).find(|symbol| word(table, buckets + bucket_count + symbol - first_hashed) & 1 != 0)?;
        Some(first..last + 1)
    }

    /// Its definitions of `name`, each with whether it is the default version.
    pub(crate) fn definitions(&self, name: &CStr) -> impl Iterator<Item = (*const Elf64_Sym, bool)> {
        let tables = self.table::<Elf64_Sym>(DT_SYMTAB).zip(self.table::<c_char>(DT_STRTAB));
        let versions = self.table::<u16>(DT_VERSYM);
        self.candidates(name).into_iter().flatten().filter_map(move |index| {
            let (symbols, names) = tables?;
            let symbol = symbols.wrapping_add(index);
            // SAFETY: the hash table has given the index, and the symbol's name is a C string in the table of those.
            let is_it =
                unsafe { (*symbol).st_shndx != 0 && CStr::from_ptr(names.add((*symbol).st_name as usize)) == name };
            // SAFETY: each symbol has a version, if any has.
            is_it.then(|| (symbol, versions.is_none_or(|versions| unsafe { versions.add(index).read() } & HIDDEN == 0)))
        })
    }

    /// The address of its function or variable of this name, unless that takes a resolver.
    pub(crate) fn address_of(&self, name: &CStr) -> Option<usize> {
        let (symbol, _) = self.definitions(name).find(|&(_, is_default)| is_default)?;
        // SAFETY: it is an entry of the symbol table.
        let Elf64_Sym { st_info, st_value, .. } = unsafe { symbol.read() };
        (st_info & 15 != STT_GNU_IFUNC).then(|| self.bias.wrapping_add(st_value as usize))
    }
}
