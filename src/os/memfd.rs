//! A file of shared pages that has no name, and goes with its last holder.

use super::raw::resource_limit;
use super::{Descriptor, Errno, Span, checked, memory, restarting};

pub(crate) fn create() -> Result<Descriptor, Errno> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string.
    let file = Descriptor::from_call(|| unsafe { libc::memfd_create(c"millpond".as_ptr(), flags) })?;
    // Otherwise one holder could make the others' mappings fault.
    // SAFETY: the call takes no pointers.
    checked(|| unsafe { libc::fcntl(file.number, libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) } as isize)?;
    Ok(file)
}

/// Fails with `EFBIG` above `ulimit -f`, where the kernel would raise `SIGXFSZ`.
pub(crate) fn lengthen(file: &Descriptor, len: usize) -> Result<(), Errno> {
    if resource_limit(libc::RLIMIT_FSIZE as _).is_ok_and(|limit| len as u64 > limit) {
        return Err(libc::EFBIG);
    }
    // SAFETY: the call takes no pointers.
    restarting(|| unsafe { libc::ftruncate(file.number, len as libc::off_t) } as isize).map(drop)
}

/// Maps the part of the file at `offsets`, at a multiple of a huge page.
pub(crate) fn map(file: &Descriptor, offsets: Span) -> Result<Span, Errno> {
    let (len, offset) = (offsets.len(), offsets.start as libc::off_t);
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let map = |span: Span, flags, offset| {
        // SAFETY: with `MAP_FIXED` it replaces only our own mapping, which nobody has seen.
        let map =
            || unsafe { libc::mmap(span.as_ptr(), span.len(), access, libc::MAP_SHARED | flags, file.number, offset) };
        checked(|| map() as isize).map(|start| Span::at(start, span.len()))
    };
    let padded = map(Span::at(0, len + memory::HUGE_PAGE), 0, 0)?;
    let aligned = Span::at(padded.start.next_multiple_of(memory::HUGE_PAGE), len);
    // SAFETY: nobody has seen the padding. After a failure the rest may not be ours, and is left alone.
    padded.around(aligned).into_iter().for_each(|padding| _ = unsafe { memory::unmap(padding) });
    map(aligned, libc::MAP_FIXED, offset)
}

/// Sets pages aside, so that a shortage is an error here and not a `SIGBUS` later.
pub(crate) fn allocate(file: &Descriptor, offsets: Span) -> Result<(), Errno> {
    // A signal undoes a whole call, so a long one might never end.
    offsets.pieces(memory::HUGE_PAGE).try_for_each(|piece| fallocate(file, 0, piece))
}

/// Takes the pages away from every process that maps them.
///
/// # Safety
/// No process still needs their contents.
pub(crate) unsafe fn punch(file: &Descriptor, offsets: Span) -> Result<(), Errno> {
    fallocate(file, libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE, offsets)
}

fn fallocate(file: &Descriptor, mode: libc::c_int, offsets: Span) -> Result<(), Errno> {
    let (offset, len) = (offsets.start as libc::off_t, offsets.len() as libc::off_t);
    // SAFETY: the call takes no pointers.
    restarting(|| unsafe { libc::fallocate(file.number, mode, offset, len) } as isize).map(drop)
}
