//! The programs and libraries that a process has loaded, and their symbols.

use object::{Object, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind};
use procfs::process::{MMapPath, MemoryMap};
use std::fs::{self, File};
use std::ops::Range;
use std::path::Path;

/// A program or a library, as it is loaded.
pub struct Image<'a> {
    pub path: &'a Path,
    /// With the zeroed data that follows its file.
    pub addresses: Range<u64>,
    /// What is added to the addresses in its file.
    bias: u64,
}

fn with_file<T>(path: &Path, read: impl FnOnce(&object::File<'_, &ReadCache<File>>) -> Option<T>) -> Option<T> {
    fs::metadata(path).ok().filter(|found| found.is_file())?;
    read(&object::File::parse(&ReadCache::new(File::open(path).ok()?)).ok()?)
}

impl<'a> Image<'a> {
    /// `first` is the mapping of its file's start.
    pub fn read(first: &'a MemoryMap) -> Option<Self> {
        let MMapPath::Path(path) = &first.pathname else { return None };
        let (low, high) = with_file(path, |file| {
            let ends =
                || file.segments().map(|segment| (segment.address(), segment.address().saturating_add(segment.size())));
            Some((ends().map(|ends| ends.0).min()?, ends().map(|ends| ends.1).max()?))
        })?;
        let bias = first.address.0.wrapping_sub(low / procfs::page_size() * procfs::page_size());
        Some(Self { path, addresses: first.address.0..high.wrapping_add(bias), bias })
    }

    pub fn file_name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The address of an exported symbol.
    pub fn export(&self, name: &str) -> Option<u64> {
        let address = with_file(self.path, |file| {
            Some(file.dynamic_symbols().find(|symbol| symbol.name() == Ok(name) && symbol.is_definition())?.address())
        });
        Some(address?.wrapping_add(self.bias))
    }

    /// The variable that has an address, with its addresses.
    pub fn variable(&self, address: u64) -> Option<(String, Range<u64>)> {
        with_file(self.path, |file| {
            let mut variables =
                file.symbols().chain(file.dynamic_symbols()).filter(|symbol| symbol.kind() == SymbolKind::Data);
            let symbol = variables
                .find(|symbol| address.wrapping_sub(self.bias).wrapping_sub(symbol.address()) < symbol.size())?;
            let (name, start) =
                (addr2line::demangle_auto(symbol.name().ok()?.into(), None), symbol.address().wrapping_add(self.bias));
            // C compilers add a number to the name of a function's static variable, and C++ compilers a tag in brackets.
            Some((name.split(['.', '[']).next()?.to_owned(), start..start + symbol.size()))
        })
    }
}
