//! Names for native memory: the symbols of globals, threads' stacks, and C++ classes.

use super::memory::Memory;
use crate::kernel::images::Image;
use crate::kernel::listing;
use procfs::process::{MMapPath, MemoryMap};
use std::fs;

const MAX_CLASS_CHARS: usize = 100;

/// The program or library that has an address, in its file or in the zeroed data after that.
pub fn image_around(memory: &Memory, address: u64) -> Option<Image<'_>> {
    let mut before = memory.mappings.iter().rev().filter(|map| map.address.0 <= address);
    let first = before.find(|map| map.offset == 0 && memory.is_in_module(map.address.0))?;
    Image::read(first).filter(|image| image.addresses.contains(&address))
}

/// The name of the thread whose stack is this mapping. The kernel shows where a stack is only while its thread waits.
pub fn thread_of(process: i32, stack: &MemoryMap) -> Option<String> {
    if stack.pathname == MMapPath::Stack {
        return Some("the main thread".to_owned());
    }
    listing::numbers(&format!("/proc/{process}/task")).find_map(|thread| {
        let read = |name: &str| fs::read_to_string(format!("/proc/{process}/task/{thread}/{name}")).ok();
        let pointer =
            u64::from_str_radix(read("syscall")?.split_whitespace().nth_back(1)?.strip_prefix("0x")?, 16).ok()?;
        (stack.address.0..stack.address.1).contains(&pointer).then_some(())?;
        Some(format!("thread {thread} ({})", read("comm")?.trim_end()))
    })
}

/// The class of the C++ object at an address, from the type information before its table of virtual functions.
pub fn class_name(memory: &Memory, object: u64) -> Option<String> {
    let in_module = |address: u64| Some(address).filter(|&address| memory.is_in_module(address));
    let table = in_module(memory.word(object)).filter(|table| table.is_multiple_of(8))?;
    let information = in_module(memory.word_now(table - 8)?)?;
    let mangled = memory.text(in_module(memory.word_now(information + 8)?)?)?;
    let demangled = addr2line::demangle(
        &format!("_ZTS{}", mangled.trim_start_matches('*')),
        addr2line::gimli::DW_LANG_C_plus_plus,
    )?;
    Some(without_wrapper(demangled.strip_prefix("typeinfo name for ")?).chars().take(MAX_CLASS_CHARS).collect())
}

/// `make_shared` puts an object inside its counter, whose first argument is then the object's class.
fn without_wrapper(class: &str) -> &str {
    let wrappers = ["std::_Sp_counted_ptr_inplace<", "std::__1::__shared_ptr_emplace<"];
    let Some(arguments) = wrappers.iter().find_map(|wrapper| class.strip_prefix(wrapper)) else { return class };
    let mut depth = 0;
    let end = arguments.find(|one| {
        depth += i32::from(one == '<') - i32::from(one == '>');
        depth <= 0 && one == ','
    });
    &arguments[..end.unwrap_or(arguments.len())]
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_shared_object_is_named_without_its_counter() {
        let name = "std::_Sp_counted_ptr_inplace<Table<int, long>, std::allocator<void>, (__gnu_cxx::_Lock_policy)2>";
        assert_eq!([name, "Node<int, int>"].map(super::without_wrapper), ["Table<int, long>", "Node<int, int>"]);
    }
}
