//! The table of a process's spill files.

use crate::os::Span;
use crate::os::spill::SpillFile;

const MAX_FILES: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct File {
    pub(super) disk: SpillFile,
    /// Whether it is an ancestor's, of which this process has only the sealed part.
    pub(super) is_inherited: bool,
    pub(super) sealed_to: usize,
    /// The end of the highest chunk that has been handed out.
    pub(super) top: usize,
    /// The bytes that are out, idle or waiting to be punched. A file with none can go.
    pub(super) held: usize,
}

impl File {
    /// All of it that has ever been handed out.
    pub(super) fn used(&self) -> Span {
        Span { end: self.top, ..self.disk.span }
    }
}

pub(super) struct Files {
    count: usize,
    files: [File; MAX_FILES],
}

impl Files {
    pub(super) const fn new() -> Self {
        let none = File { disk: SpillFile::NONE, is_inherited: false, sealed_to: 0, top: 0, held: 0 };
        Self { count: 0, files: [none; _] }
    }

    pub(super) fn all(&self) -> &[File] {
        &self.files[..self.count]
    }

    pub(super) fn all_mut(&mut self) -> &mut [File] {
        &mut self.files[..self.count]
    }

    /// The file of an address that it holds.
    pub(super) fn at(&mut self, address: usize) -> &mut File {
        let found = self.all_mut().iter_mut().find(|file| file.disk.span.contains(address));
        found.unwrap_or_else(|| crate::heap::misuse::no_block(address))
    }

    /// False if the table is full.
    pub(super) fn add(&mut self, disk: SpillFile) -> bool {
        let Some(slot) = self.files.get_mut(self.count) else { return false };
        *slot = File { disk, is_inherited: false, sealed_to: disk.span.start, top: disk.span.start, held: 0 };
        self.count += 1;
        true
    }

    /// Takes out a file that holds nothing.
    pub(super) fn pop_unused(&mut self) -> Option<File> {
        let index = self.all().iter().position(|file| file.held == 0)?;
        self.count -= 1;
        self.files.swap(index, self.count);
        Some(self.files[self.count])
    }

    /// Up to `len` used bytes from `address` on, or from the next file above it.
    pub(super) fn next_used(&self, address: usize, len: usize) -> Option<(File, Span)> {
        let rests = self.all().iter().map(|&file| (file, Span::between(address.max(file.disk.span.start), file.top)));
        let (file, rest) = rests.filter(|(_, rest)| !rest.is_empty()).min_by_key(|(_, rest)| rest.start)?;
        Some((file, Span::at(rest.start, rest.len().min(len))))
    }
}
