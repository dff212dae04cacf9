//! One file, mapped three times side by side, so that it still works when the program has closed its descriptor.
//!
//! - Blocks lie in the *main* view. It is shared, so the kernel writes its pages to the file.
//! - Holes are punched through the *second* view, which stays shared.
//! - The *private* view is never touched where it is. *Sealing* moves a part of it over the main view in one call, so no
//!   write of another thread's is lost. Later writes there go to anonymous copies, as `fork` needs.
//!
//! Rule 1 (own pages): a span given to a method is page-aligned, lies in the main view, and is the caller's.
//!
//! Space is reserved in whole chunks, because one write may make the kernel allocate disk blocks for up to 2 MiB around it.

use super::folder::{Folder, file_system};
use crate::os::backing::CHUNK;
use crate::os::raw::{RawDescriptor, address_of, call, for_each_line, open_at, resource_limit};
use crate::os::{Errno, Span, checked, descriptor, memory};
use core::ffi::c_int;
use core::mem::MaybeUninit;
use std::io::Write;

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
/// Descriptors are kept from this number up, away from those that programs pick for themselves.
const LOWEST_DESCRIPTOR: u64 = 700;
/// A fiftieth of the disk, but no more than this, is left for the job's own files.
const MOST_LEFT_FREE: usize = 256 << 20;

#[derive(Clone, Copy)]
pub(crate) struct SpillFile {
    /// The main view.
    pub(crate) span: Span,
    descriptor: usize,
    /// The device and the inode.
    identity: [u64; 2],
}

fn identity(descriptor: usize) -> Result<[u64; 2], Errno> {
    let mut found = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `found` is valid for writing.
    checked(|| unsafe { libc::fstat(descriptor as _, found.as_mut_ptr()) } as isize)?;
    // SAFETY: the call has filled it.
    let found = unsafe { found.assume_init() };
    Ok([found.st_dev, found.st_ino])
}

/// # Safety
/// If the call drops or replaces contents, the pages are the caller's.
unsafe fn on_pages(number: libc::c_long, span: Span, value: c_int) -> Result<(), Errno> {
    // SAFETY: the caller's promise.
    unsafe { call(number, [span.start, span.len(), value as usize, 0, 0]) }.map(drop)
}

/// Takes the pages of files out of this process, and out of memory if they are written already. Needs Linux 5.4.
pub(crate) fn page_out(span: Span) {
    // SAFETY: this advice leaves contents alone, whatever is mapped there.
    let _ = unsafe { on_pages(libc::SYS_madvise, span, libc::MADV_PAGEOUT) };
}

/// Takes pages out of this process, many times faster than [`page_out`]. A shared view's stay in the file. The anonymous
/// copies that writes have made in a sealed one are lost.
///
/// # Safety
/// The span lies in a shared view throughout the call, or is the caller's and holds nothing.
pub(crate) unsafe fn unmap_pages(span: Span) {
    // SAFETY: the caller's promise.
    let _ = unsafe { on_pages(libc::SYS_madvise, span.inner(memory::page_size()), libc::MADV_DONTNEED) };
}

/// Whether this process has more than a sixteenth of a chunk's pages in its page tables. False if that cannot be told.
pub(crate) fn is_in_use(chunk: Span) -> bool {
    const IS_PRESENT: u64 = 1 << 63;
    let (mut entries, page) = ([0u64; CHUNK >> 12], memory::page_size());
    let count = (chunk.len() / page).min(entries.len());
    let _ = open_at(libc::AT_FDCWD, c"/proc/self/pagemap", libc::O_RDONLY).and_then(|table| {
        let arguments = [table.0, address_of(entries.as_mut_ptr()), 8 * count, 8 * (chunk.start / page), 0];
        // SAFETY: `entries` is valid for writing that much.
        unsafe { call(libc::SYS_pread64, arguments) }
    });
    entries.iter().filter(|&entry| entry & IS_PRESENT != 0).count() > count / 16
}

impl SpillFile {
    pub(crate) const NONE: Self = Self { span: Span::EMPTY, descriptor: 0, identity: [0; 2] };

    /// How many bytes a file may have before the kernel raises `SIGXFSZ`.
    pub(crate) fn size_limit() -> Result<usize, Errno> {
        resource_limit(libc::RLIMIT_FSIZE as _).map(|bytes| bytes as usize)
    }

    /// How long a process's files may be together, so that they take at most half of `ulimit -v` and of `ulimit -d`.
    pub(crate) fn address_limit() -> Result<usize, Errno> {
        let (all, data) = (resource_limit(libc::RLIMIT_AS as _)?, resource_limit(libc::RLIMIT_DATA as _)?);
        Ok(((all / 3).min(data) / 2) as usize)
    }

    /// Makes a file of `len` bytes, whole chunks within the size limit. It takes no disk space yet.
    pub(crate) fn create(folder: Folder, len: usize) -> Result<Self, Errno> {
        let low = folder.create_file()?;
        let lowest = LOWEST_DESCRIPTOR.min(resource_limit(libc::RLIMIT_NOFILE as _)? / 2) as usize;
        // SAFETY: the call takes no pointers.
        let high = unsafe { call(libc::SYS_fcntl, [low.0, libc::F_DUPFD_CLOEXEC as _, lowest, 0, 0]) };
        let file = high.map_or(low, RawDescriptor);
        // SAFETY: as above.
        unsafe { call(libc::SYS_ftruncate, [file.0, len, 0, 0, 0]) }?;
        let identity = identity(file.0)?;

        let (flags, padded) = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, 3 * len + CHUNK);
        // SAFETY: without `MAP_FIXED` nothing is replaced.
        let room = Span::at(unsafe { call(libc::SYS_mmap, [0, padded, 0, flags as _, usize::MAX]) }?, padded);
        let made = Self { span: Span::at(room.start.next_multiple_of(CHUNK), len), descriptor: file.0, identity };
        // SAFETY: nobody has seen these addresses.
        let mapped = unsafe { made.map_views() };
        let unused = if mapped.is_ok() { room.around(Span::at(made.span.start, 3 * len)) } else { [room, Span::EMPTY] };
        // SAFETY: as above.
        unused.into_iter().for_each(|span| _ = unsafe { memory::unmap(span) });
        mapped?;
        core::mem::forget(file);
        Ok(made)
    }

    /// # Safety
    /// The addresses of all three views are the caller's.
    unsafe fn map_views(&self) -> Result<(), Errno> {
        let (main, second, private) = (self.span, self.second(self.span), self.private(self.span));
        for (view, kind) in [(main, libc::MAP_SHARED), (second, libc::MAP_SHARED), (private, libc::MAP_PRIVATE)] {
            let flags = kind | libc::MAP_FIXED | libc::MAP_NORESERVE;
            // SAFETY: the caller's promise.
            unsafe { call(libc::SYS_mmap, [view.start, view.len(), 0, flags as _, self.descriptor]) }?;
        }
        // `ulimit -d` counts only private pages that may be written. So it holds for the file too, and cannot refuse a seal.
        let writable = if resource_limit(libc::RLIMIT_DATA as _)? == libc::RLIM64_INFINITY { second } else { private };
        // SAFETY: none of these changes contents. Unlocked first, or `mlockall` would read the whole file in.
        unsafe {
            let _ = on_pages(libc::SYS_munlock, Span { end: private.end, ..main }, 0);
            let _ = on_pages(libc::SYS_madvise, Span { end: private.end, ..main }, libc::MADV_NOHUGEPAGE);
            let _ = on_pages(libc::SYS_madvise, second, libc::MADV_DONTDUMP);
            on_pages(libc::SYS_mprotect, Span { end: writable.end, ..main }, READ_WRITE)
        }
    }

    fn second(&self, span: Span) -> Span {
        Span::at(span.start + self.span.len(), span.len())
    }

    fn private(&self, span: Span) -> Span {
        Span::at(span.start + 2 * self.span.len(), span.len())
    }

    /// `None` once the program has closed it. Its number may be reused even after this check, so it serves only calls that
    /// change no file's contents.
    fn descriptor(&self) -> Option<usize> {
        (identity(self.descriptor) == Ok(self.identity)).then_some(self.descriptor)
    }

    /// Gives whole chunks their disk space, so that a full disk is an error here and never a `SIGBUS` later.
    pub(crate) fn reserve(&self, chunks: Span) -> Result<(), Errno> {
        let Some(descriptor) = self.descriptor() else { return self.reserve_by_writing(chunks) };
        let disk = file_system(descriptor)?;
        let [total, free] = [disk.f_blocks, disk.f_bavail].map(|blocks| blocks as usize * disk.f_bsize as usize);
        (free >= chunks.len() + (total / 50).min(MOST_LEFT_FREE)).then_some(()).ok_or(libc::ENOSPC)?;
        let arguments = [descriptor, libc::FALLOC_FL_KEEP_SIZE as _, chunks.start - self.span.start, chunks.len(), 0];
        loop {
            // SAFETY: the call takes no pointers.
            match unsafe { call(libc::SYS_fallocate, arguments) } {
                Err(libc::EINTR) => {}
                done => return done.map(drop),
            }
        }
    }

    /// Slower, since the pages may be written to disk twice. Needs Linux 5.14.
    fn reserve_by_writing(&self, chunks: Span) -> Result<(), Errno> {
        // SAFETY: on a shared view, neither advice changes contents.
        self.second(chunks).pieces(CHUNK).try_for_each(|chunk| unsafe {
            on_pages(libc::SYS_madvise, chunk, libc::MADV_POPULATE_WRITE).and(on_pages(
                libc::SYS_madvise,
                chunk,
                libc::MADV_DONTNEED,
            ))
        })
    }

    /// Gives disk space back. After success the file reads as zero there.
    ///
    /// # Safety
    /// Rule 1 (own pages). No process needs what the file holds there.
    pub(crate) unsafe fn punch(&self, span: Span) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        unsafe { on_pages(libc::SYS_madvise, self.second(span), libc::MADV_REMOVE) }
    }

    /// Starts writing changed pages, and drops from memory those that are written and that no process has mapped.
    pub(crate) fn write_and_drop(&self, span: Span) {
        if let Some(descriptor) = self.descriptor() {
            let arguments = [descriptor, span.start - self.span.start, span.len(), libc::POSIX_FADV_DONTNEED as _, 0];
            // SAFETY: the call takes no pointers.
            let _ = unsafe { call(libc::SYS_fadvise64, arguments) };
        }
    }

    /// Whether the main view is one mapping from `start` on: the program has protected none of it, and mapped nothing over it.
    pub(crate) fn is_intact_from(&self, start: usize) -> bool {
        let (mut path, mut target) = ([0; 64], [0u8]);
        let _ = write!(&mut path[..63], "/proc/self/map_files/{start:x}-{:x}", self.span.end);
        let arguments = [libc::AT_FDCWD as usize, address_of(path.as_ptr()), address_of(target.as_mut_ptr()), 1, 0];
        // SAFETY: `path` is a C string, and `target` is valid for writing.
        unsafe { call(libc::SYS_readlinkat, arguments) }.is_ok()
    }

    /// Makes the main view of `span` private. The program's protections stay, and so does what it has mapped there.
    ///
    /// # Safety
    /// The span starts where the last seal ended.
    pub(crate) unsafe fn seal(&self, mut span: Span) -> Result<(), Errno> {
        let mut result = Ok(());
        let is_intact = self.is_intact_from(span.start);
        let mut seal_changed = |line: &[u8]| {
            let Some(listed) = Listed::parse(line) else { return };
            let part = listed.span.overlap(span);
            let is_ours = listed.is_shared && listed.span.start.wrapping_sub(listed.offset) == self.span.start;
            if !part.is_empty() && (!is_ours || listed.protection != READ_WRITE) {
                let (below, own) = (Span { end: part.start, ..span }, if is_ours { part } else { Span::EMPTY });
                // SAFETY: the caller's promise, and `span` moves past both.
                result =
                    result.and(unsafe { self.seal_as(below, READ_WRITE).and(self.seal_as(own, listed.protection)) });
                span.start = part.end;
            }
        };
        if !is_intact {
            for_each_line(c"/proc/self/maps", &mut seal_changed);
        }
        // SAFETY: the caller's promise.
        result.and(unsafe { self.seal_as(span, READ_WRITE) })
    }

    /// # Safety
    /// As for [`Self::seal`].
    unsafe fn seal_as(&self, span: Span, protection: c_int) -> Result<(), Errno> {
        if span.is_empty() {
            return Ok(());
        }
        let (from, flags) = (self.private(span), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        // SAFETY: without the pages that `mlockall` may have given it, the private view shows what the main one does.
        unsafe {
            let _ = on_pages(libc::SYS_munlock, from, 0);
            let _ = on_pages(libc::SYS_madvise, from, libc::MADV_DONTNEED);
            on_pages(libc::SYS_mprotect, from, protection)?;
            call(libc::SYS_mremap, [from.start, from.len(), from.len(), flags as _, span.start]).map(drop)
        }
    }

    /// Closes the file, and unmaps all but the main view below `sealed_to`.
    ///
    /// # Safety
    /// The main view is sealed up to there, and holds nothing above. Only `span` is used afterwards.
    pub(crate) unsafe fn close(&mut self, sealed_to: usize) {
        let open = Span { start: sealed_to, ..self.span };
        // SAFETY: the caller's promise. Where the private view was moved from, there may be others' mappings by now.
        unsafe {
            memory::unmap(Span { end: self.second(self.span).end, ..open });
            memory::unmap(self.private(open));
        }
        // SAFETY: the descriptor was just found to be ours.
        self.descriptor().inspect(|&number| unsafe { descriptor::close(number as _) });
        *self = Self { span: Span { end: sealed_to, ..self.span }, ..Self::NONE };
    }
}

/// A line of `/proc/self/maps`.
struct Listed {
    span: Span,
    protection: c_int,
    is_shared: bool,
    offset: usize,
}

impl Listed {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(4, |&byte| byte == b' ').map_while(|field| str::from_utf8(field).ok());
        let ((start, end), letters) = (fields.next()?.split_once('-')?, fields.next()?);
        let [start, end, offset] = [start, end, fields.next()?].map(|number| usize::from_str_radix(number, 16).ok());
        let bits = letters.chars().zip([libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC]);
        let protection = bits.filter(|&(letter, _)| letter != '-').map(|(_, bit)| bit).sum();
        Some(Self { span: Span::between(start?, end?), protection, is_shared: letters.ends_with('s'), offset: offset? })
    }
}
