//! Judging a folder by what a file in it does.

use super::file::SpillFile;
use super::folder::{Folder, IN_MEMORY, PRETENDS};
use crate::os::backing::CHUNK;
use crate::os::{Errno, Span, memory};

/// Another thread may hold a page for a moment.
const TRIES: usize = 3;

/// A page has to leave memory once it is written, and to read as zero once it is punched out. It takes one synchronous write.
#[cold]
#[inline(never)]
pub(crate) fn try_folder(folder: Folder) -> Result<(), Errno> {
    (SpillFile::size_limit()? >= CHUNK).then_some(()).ok_or(libc::EFBIG)?;
    let mut file = SpillFile::create(folder, CHUNK)?;
    let result = try_file(&file);
    // SAFETY: nobody else has seen the file.
    unsafe {
        file.close_unsealed(file.span.start);
        file.close();
    }
    result
}

fn try_file(file: &SpillFile) -> Result<(), Errno> {
    file.open(file.span)?;
    file.write_first_byte(1)?;
    let has_left = |_| {
        file.write_and_drop(file.span);
        memory::resident_bytes(Span::at(file.span.start, memory::page_size())) == Ok(0)
    };
    (0..TRIES).any(has_left).then_some(()).ok_or(IN_MEMORY)?;
    // SAFETY: nobody else has seen the file.
    unsafe { file.punch(file.span) }?;
    (file.read_first_byte()? == 0).then_some(()).ok_or(PRETENDS)
}
