//! One file, mapped three times side by side, so that it still works when the program has closed its descriptor.
//!
//! - Blocks lie in the *main* view. It is shared, so the kernel writes its pages to the file.
//! - Holes are punched through the *second* view, which stays shared.
//! - The *private* view is never touched where it is. *Sealing* moves a part of it over the main view in one call, so no
//!   write of another thread's is lost. Later writes there go to anonymous copies, as `fork` needs.
//!
//! The views are inaccessible, and left out of core dumps, until chunks are *opened*.
//!
//! Rule 1 (own pages): a span given to a method is page-aligned, lies in the main view, and is the caller's.

use super::folder::{Folder, file_system};
use super::pages::{self, READ_WRITE, Traits, on_pages, protect, put_over};
use crate::os::backing::CHUNK;
use crate::os::raw::{RawDescriptor, address_of, call, resource_limit};
use crate::os::{Errno, Span, checked, descriptor, memory};
use core::mem::MaybeUninit;

/// Descriptors are kept from this number up, away from those that programs pick for themselves.
const LOWEST_DESCRIPTOR: u64 = 700;
const OVERLAY: u32 = 0x794c_7630;

#[derive(Clone, Copy)]
pub(crate) struct SpillFile {
    /// The main view.
    pub(crate) span: Span,
    /// One more shared page of it, through which failed writes are reported. A child keeps it.
    witness: usize,
    descriptor: u32,
    /// There a descriptor is not that of the file which is written.
    is_on_overlay: bool,
    /// The device and the inode.
    identity: [u64; 2],
}

fn status(descriptor: usize) -> Result<libc::stat, Errno> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: `found` is valid for writing.
    checked(|| unsafe { libc::fstat(descriptor as _, found.as_mut_ptr()) } as isize)?;
    // SAFETY: the call has filled it.
    Ok(unsafe { found.assume_init() })
}

impl SpillFile {
    pub(crate) const NONE: Self =
        Self { span: Span::EMPTY, witness: 0, descriptor: 0, is_on_overlay: false, identity: [0; 2] };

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
        let identity = status(file.0).map(|found| [found.st_dev, found.st_ino])?;
        let is_on_overlay = file_system(file.0)?.f_type as u32 == OVERLAY;
        super::failure::share_with_children()?;

        let all = 3 * len + memory::page_size();
        let (flags, padded) = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, all + CHUNK);
        // SAFETY: without `MAP_FIXED` nothing is replaced.
        let room = Span::at(unsafe { call(libc::SYS_mmap, [0, padded, 0, flags as _, usize::MAX]) }?, padded);
        let span = Span::at(room.start.next_multiple_of(CHUNK), len);
        let made = Self { span, witness: span.start + 3 * len, descriptor: file.0 as u32, is_on_overlay, identity };
        // SAFETY: nobody has seen these addresses.
        let mapped = unsafe { made.map_views() };
        let unused = if mapped.is_ok() { room.around(Span::at(span.start, all)) } else { [room, Span::EMPTY] };
        // SAFETY: as above.
        unused.into_iter().for_each(|span| _ = unsafe { memory::unmap(span) });
        mapped?;
        core::mem::forget(file);
        Ok(made)
    }

    /// # Safety
    /// The addresses of all views are the caller's.
    unsafe fn map_views(&self) -> Result<(), Errno> {
        let views = [self.span, self.second(self.span), self.private(self.span), self.witness()];
        for (view, kind) in
            views.into_iter().zip([libc::MAP_SHARED, libc::MAP_SHARED, libc::MAP_PRIVATE, libc::MAP_SHARED])
        {
            let flags = kind | libc::MAP_FIXED | libc::MAP_NORESERVE;
            // SAFETY: the caller's promise.
            unsafe { call(libc::SYS_mmap, [view.start, view.len(), 0, flags as _, self.descriptor as _]) }?;
        }
        let all = Span { end: self.witness().end, ..self.span };
        // Or `mlockall` would read in each chunk that is opened.
        pages::unlock(all);
        // SAFETY: neither advice changes contents.
        unsafe {
            let _ = on_pages(libc::SYS_madvise, all, libc::MADV_NOHUGEPAGE);
            let _ = on_pages(libc::SYS_madvise, all, libc::MADV_DONTDUMP);
        }
        self.count_as_data(self.span.start)
    }

    /// `ulimit -d` counts only private pages that may be written. So it holds for the file too, and cannot refuse a seal.
    fn count_as_data(&self, sealed_to: usize) -> Result<(), Errno> {
        let is_limited = resource_limit(libc::RLIMIT_DATA as _)? != libc::RLIM64_INFINITY;
        if is_limited { protect(self.private(Span { start: sealed_to, ..self.span }), READ_WRITE) } else { Ok(()) }
    }

    fn second(&self, span: Span) -> Span {
        Span::at(span.start + self.span.len(), span.len())
    }

    fn private(&self, span: Span) -> Span {
        Span::at(span.start + 2 * self.span.len(), span.len())
    }

    fn witness(&self) -> Span {
        Span::at(self.witness, memory::page_size())
    }

    /// `None` once the program has closed its descriptor.
    fn status(&self) -> Option<libc::stat> {
        status(self.descriptor as _).ok().filter(|found| [found.st_dev, found.st_ino] == self.identity)
    }

    /// Its number may be reused even after this check, so it serves only calls that change no file's contents.
    fn descriptor(&self) -> Option<usize> {
        self.status().map(|_| self.descriptor as _)
    }

    /// The bytes that it takes on the disk, or will once its changed pages are written. 0 if that cannot be told.
    pub(crate) fn disk_bytes(&self) -> usize {
        self.status().map_or(0, |found| found.st_blocks as usize * 512)
    }

    /// Lets blocks lie in these chunks.
    pub(crate) fn open(&self, chunks: Span) -> Result<(), Errno> {
        Traits::default().apply(chunks).and_then(|()| protect(self.second(chunks), READ_WRITE))
    }

    /// Gives whole chunks their disk space, where the file system can. One write may need that for up to 2 MiB around it.
    pub(crate) fn reserve(&self, chunks: Span) -> Result<(), Errno> {
        let Some(descriptor) = self.descriptor() else { return Ok(()) };
        let arguments = [descriptor, libc::FALLOC_FL_KEEP_SIZE as _, chunks.start - self.span.start, chunks.len(), 0];
        loop {
            // SAFETY: the call takes no pointers.
            match unsafe { call(libc::SYS_fallocate, arguments) } {
                Err(libc::EINTR) => {}
                Ok(_) | Err(libc::EOPNOTSUPP) => return Ok(()),
                Err(why) => return Err(why),
            }
        }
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

    /// For a file that has just been made. It returns once the byte is on the disk.
    pub(super) fn write_first_byte(&self, byte: u8) -> Result<(), Errno> {
        // SAFETY: `byte` is valid for reading, and syncing changes no contents.
        unsafe {
            call(libc::SYS_pwrite64, [self.descriptor as _, address_of(&byte), 1, 0, 0])?;
            on_pages(libc::SYS_msync, self.witness(), libc::MS_SYNC)
        }
    }

    pub(super) fn read_first_byte(&self) -> Result<u8, Errno> {
        let mut byte = 0;
        // SAFETY: `byte` is valid for writing.
        unsafe { call(libc::SYS_pread64, [self.descriptor as _, address_of(&raw mut byte), 1, 0, 0]) }.map(|_| byte)
    }

    /// Why the kernel could not write some page since the last call, if so. That page may read as anything by now.
    pub(crate) fn take_write_error(&self) -> Option<Errno> {
        // This one waits for nothing, while the other also commits the journal.
        let wait = |descriptor| [descriptor, isize::MAX as usize / 2, 1, libc::SYNC_FILE_RANGE_WAIT_BEFORE as _, 0];
        let is_no_answer = |why| {
            [libc::EPERM, libc::ENOSYS, libc::EINVAL, libc::ENOMEM, libc::EAGAIN, libc::EBADF, libc::EINTR]
                .contains(&why)
        };
        let descriptor = self.descriptor().filter(|_| !self.is_on_overlay);
        // SAFETY: neither call takes a pointer to data, or changes contents.
        let answer = unsafe {
            let quick = descriptor.map(|descriptor| call(libc::SYS_sync_file_range, wait(descriptor)).map(drop));
            quick
                .filter(|answer| !answer.is_err_and(is_no_answer))
                .unwrap_or_else(|| on_pages(libc::SYS_msync, self.witness(), libc::MS_SYNC))
        };
        answer.err().filter(|&why| !is_no_answer(why))
    }

    /// Wakes the threads that began to wait at `address` while it was shared. `EINVAL` is for those that inherit priority.
    pub(crate) fn wake_shared_waiters(&self, address: usize) -> Result<usize, Errno> {
        let word = self.second(Span::at(address, 0)).start;
        // SAFETY: the call writes nothing, and waiters expect to be woken for no reason.
        unsafe { call(libc::SYS_futex, [word, libc::FUTEX_WAKE as _, i32::MAX as _, 0, 0]) }
    }

    /// Makes the main view private where it is still shared in `span`, which was last known to have these traits.
    ///
    /// # Safety
    /// The span starts where the last seal ended.
    pub(crate) unsafe fn seal(&self, span: Span, traits: Traits) -> Result<(), Errno> {
        let (mut result, mut rest) = (Ok(()), span);
        let mut seal_listed = |listed: Span, protection| {
            let part = listed.overlap(rest);
            if !part.is_empty() {
                // SAFETY: the caller's promise, and `rest` moves past both.
                result = result.and(unsafe {
                    self.skip_seal(Span { end: part.start, ..rest });
                    self.seal_as(part, traits.with_protection(protection))
                });
                rest.start = part.end;
            }
        };
        // SAFETY: the caller's promise, in each case.
        unsafe {
            if pages::is_one_mapping(span) {
                return self.seal_as(span, traits);
            } else if !pages::for_each_shared(self.span.start, &mut seal_listed) {
                return result.and(self.seal_as(rest, traits));
            }
            self.skip_seal(rest);
        }
        result
    }

    /// # Safety
    /// As for [`Self::seal`], and the main view is not shared there.
    pub(crate) unsafe fn skip_seal(&self, span: Span) {
        // SAFETY: the caller's promise. Nothing else would use that part of the private view.
        unsafe { memory::unmap(self.private(span)) };
    }

    /// # Safety
    /// As for [`Self::seal`].
    unsafe fn seal_as(&self, span: Span, traits: Traits) -> Result<(), Errno> {
        let from = self.private(span);
        // SAFETY: without the pages that `mlockall` may have given it, the private view shows what the main one does.
        unsafe {
            pages::unlock(from);
            pages::unmap(from);
            if span.is_empty() { Ok(()) } else { traits.apply(from).and_then(|()| put_over(from, span)) }
        }
    }

    /// Makes a shared part of the main view private ahead of any seal, with no write lost. It needs the descriptor.
    ///
    /// # Safety
    /// Rule 1 (own pages).
    pub(crate) unsafe fn make_private(&self, span: Span, traits: Traits) -> Result<(), Errno> {
        let (flags, descriptor) = (libc::MAP_PRIVATE | libc::MAP_NORESERVE, self.descriptor().ok_or(libc::EBADF)?);
        let offset = span.start - self.span.start;
        // SAFETY: without `MAP_FIXED` nothing is replaced.
        let start =
            checked(
                || unsafe { libc::mmap(core::ptr::null_mut(), span.len(), 0, flags, descriptor as _, offset as _) }
                    as isize,
            )?;
        let new = Span::at(start, span.len());
        // SAFETY: the descriptor was ours before and after the call, so the new mapping shows what the span does.
        unsafe {
            pages::unlock(new);
            let moved =
                self.descriptor().ok_or(libc::EBADF).and_then(|_| traits.apply(new)).and_then(|()| put_over(new, span));
            moved.inspect_err(|_| _ = memory::unmap(new))
        }
    }

    /// Makes a part of the main view that is not sealed an ordinary one again, whatever was mapped there.
    ///
    /// # Safety
    /// Rule 1 (own pages), and the span holds nothing.
    pub(crate) unsafe fn make_shared(&self, span: Span) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        unsafe { put_over(Span::at(self.second(span).start, 0), span) }?;
        let _ = Traits::default().apply(span);
        Ok(())
    }

    /// Keeps `mlockall` from reading in any but the main view, until [`Self::reveal`].
    pub(crate) fn hide(&self, sealed_to: usize) {
        let _ = protect(self.second(self.span), libc::PROT_NONE);
        let _ = protect(self.private(Span { start: sealed_to, ..self.span }), libc::PROT_NONE);
    }

    /// Also unlocks all that is not sealed.
    pub(crate) fn reveal(&self, sealed_to: usize) {
        let open = Span { start: sealed_to, ..self.span };
        [open, self.second(self.span), self.private(open)].into_iter().for_each(pages::unlock);
        let _ = protect(self.second(self.span), READ_WRITE).and(self.count_as_data(sealed_to));
    }

    /// Unmaps all views but the main one below `sealed_to`, which is its span from now on.
    ///
    /// # Safety
    /// The main view is sealed up to there, and holds nothing above. Afterwards it is only asked for errors, and closed.
    pub(crate) unsafe fn close_unsealed(&mut self, sealed_to: usize) {
        let open = Span { start: sealed_to, ..self.span };
        // SAFETY: the caller's promise. Where the private view was moved from, there may be others' mappings by now.
        unsafe {
            memory::unmap(Span { end: self.second(self.span).end, ..open });
            memory::unmap(self.private(open));
        }
        self.span.end = sealed_to;
    }

    /// # Safety
    /// It holds nothing, and has been through [`Self::close_unsealed`].
    pub(crate) unsafe fn close(self) {
        // SAFETY: the caller's promise, and the descriptor was just found to be ours.
        unsafe {
            memory::unmap(self.span);
            memory::unmap(self.witness());
            self.descriptor().inspect(|&number| descriptor::close(number as _));
        }
    }
}
