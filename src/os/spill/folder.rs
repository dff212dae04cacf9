//! The folder that holds the files, and what makes one unfit.

use crate::os::raw::{RawDescriptor, address_of, call, open_at};
use crate::os::{Errno, Mapping, checked, memory, now_ns, trials};
use core::ffi::{CStr, c_char};
use core::fmt::{self, Display};
use core::mem::MaybeUninit;
use std::io::Write;

const PATH_BYTES: usize = 4096;
/// Stands for a file system in memory. No call that we make fails with it.
pub(super) const IN_MEMORY: Errno = libc::EMEDIUMTYPE;
/// Stands likewise for a system that only pretends to punch holes.
pub(super) const PRETENDS: Errno = libc::EPROTO;
/// And these for files that would pass the limit that was set for them, or else their share of the disk.
pub(crate) const OVER_ITS_LIMIT: Errno = libc::ENOSR;
pub(crate) const OVER_ITS_SHARE: Errno = libc::ENOANO;

/// The magic numbers of tmpfs, ramfs and hugetlbfs.
const MEMORY_SYSTEMS: [u32; 3] = [0x0102_1994, 0x8584_58f6, 0x9584_58f6];
/// Those of NFS, SMB in three forms, Lustre, GPFS, Ceph, BeeGFS, AFS, 9P and FUSE.
const REMOTE_SYSTEMS: [u32; 11] = [
    0x6969,
    0x517b,
    0xfe53_4d42,
    0xff53_4d42,
    0x0bd0_0bd0,
    0x4750_4653,
    0x00c3_6400,
    0x1983_0326,
    0x5346_414f,
    0x0102_1997,
    0x6573_5546,
];
const BTRFS: u32 = 0x9123_683e;

/// An error number, in words that need no allocation.
pub(crate) struct Reason(pub(crate) Errno);

impl Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            libc::ENOENT => "the folder does not exist",
            libc::ENOTDIR => "it is not a folder",
            libc::ENAMETOOLONG => "its path is too long",
            libc::EACCES | libc::EPERM => "this user may not write there",
            libc::EROFS => "its file system is read-only",
            IN_MEMORY => {
                "it is in memory itself (tmpfs, or an overlay on one), so its files would count against the limit"
            }
            PRETENDS => "this system ignores MADV_REMOVE, as emulators do, so freed blocks could not be cleared",
            OVER_ITS_LIMIT => "the limit on spill files (--spill-limit) is reached",
            OVER_ITS_SHARE => "less than a fifth of the disk would stay free (--spill-limit sets another bound)",
            libc::EIO => "the disk has an I/O error",
            libc::ENOSPC => "the disk is full",
            libc::EDQUOT => "the disk quota is used up",
            libc::EFBIG => "the limit on file sizes (ulimit -f) is reached",
            libc::EMFILE | libc::ENFILE => "too many files are open",
            libc::ENOMEM => "no more memory can be mapped",
            libc::EOPNOTSUPP | libc::ENOSYS | libc::ENODEV => "its file system cannot map files or punch holes in them",
            libc::EFAULT => "the disk is full or failing",
            other => return write!(f, "system error {other}"),
        })
    }
}

/// An absolute path, so that the program may change its working folder.
#[derive(Clone, Copy)]
pub(crate) struct Folder(&'static CStr);

impl Folder {
    /// Keeps a copy of the path for the rest of the process. It fails for a folder that is plainly unfit, and writes nothing.
    pub(crate) fn new(path: &[u8]) -> Result<Self, Errno> {
        (!path.is_empty() && !path.contains(&0)).then_some(()).ok_or(libc::ENOENT)?;
        let mapping = Mapping::new(PATH_BYTES).ok_or(libc::ENOMEM)?;
        // SAFETY: the mapping is ours and this long. Its last byte stays zero.
        let text = unsafe { core::slice::from_raw_parts_mut(mapping.span().as_ptr::<u8>(), PATH_BYTES - 1) };
        let mut start = 0;
        if !path.starts_with(b"/") {
            // SAFETY: `text` is valid for writing its length.
            start = unsafe { call(libc::SYS_getcwd, [text.as_mut_ptr().expose_provenance(), text.len(), 0, 0, 0]) }?;
            text[start - 1] = b'/';
        }
        text[start..].get_mut(..path.len()).ok_or(libc::ENAMETOOLONG)?.copy_from_slice(path);
        // SAFETY: the text ends with a zero. The folder is returned only together with a leak of the mapping.
        let folder = Self(unsafe { CStr::from_ptr(mapping.span().as_ptr()) });

        let opened = folder.open()?;
        // SAFETY: the path is a C string.
        checked(|| unsafe { libc::access(folder.0.as_ptr(), libc::W_OK | libc::X_OK) } as isize)?;
        (!MEMORY_SYSTEMS.contains(&(file_system(opened.0)?.f_type as u32))).then_some(()).ok_or(IN_MEMORY)?;
        trials::punched_holes_are_zero(memory::page_size()).then_some(()).ok_or(PRETENDS)?;
        mapping.leak();
        Ok(folder)
    }

    pub(crate) fn as_ptr(self) -> *mut c_char {
        self.0.as_ptr().cast_mut()
    }

    /// # Safety
    /// `pointer` is null, or came from [`Self::as_ptr`].
    pub(crate) unsafe fn from_ptr(pointer: *mut c_char) -> Option<Self> {
        // SAFETY: the caller's promise.
        (!pointer.is_null()).then(|| Self(unsafe { CStr::from_ptr(pointer) }))
    }

    fn open(self) -> Result<RawDescriptor, Errno> {
        open_at(libc::AT_FDCWD, self.0, libc::O_PATH | libc::O_DIRECTORY)
    }

    /// What its user should know about its file system.
    pub(crate) fn warning(self) -> Option<&'static str> {
        let is_remote = REMOTE_SYSTEMS.contains(&(file_system(self.open().ok()?.0).ok()?.f_type as u32));
        is_remote.then_some("is on a network or FUSE file system, where spilling is slow and an outage ends the job")
    }

    /// The size of its disk, and the bytes that are free there.
    #[inline(never)]
    pub(crate) fn disk(self) -> Result<[usize; 2], Errno> {
        let mut found = MaybeUninit::<libc::statfs>::uninit();
        // SAFETY: the path is a C string, and `found` is valid for writing, which the call does if it succeeds.
        let disk = unsafe {
            call(libc::SYS_statfs, [address_of(self.0.as_ptr()), address_of(found.as_mut_ptr()), 0, 0, 0])?;
            found.assume_init()
        };
        Ok([disk.f_blocks, disk.f_bavail].map(|blocks| blocks as usize * disk.f_bsize as usize))
    }

    /// Makes an empty file that has no name, and that cannot be given one.
    pub(super) fn create_file(self) -> Result<RawDescriptor, Errno> {
        let folder = self.open()?;
        let file = match open_at(folder.0 as _, c".", libc::O_TMPFILE | libc::O_EXCL | libc::O_RDWR) {
            Err(libc::EOPNOTSUPP | libc::EISDIR) => create_and_unlink(&folder),
            other => other,
        }?;
        if file_system(file.0)?.f_type as u32 == BTRFS {
            // Otherwise each rewrite of a page needs new space, which nothing has reserved.
            const NO_COPY_ON_WRITE: usize = 0x80_0000;
            let (request, flags) = (libc::FS_IOC_SETFLAGS as u32 as usize, NO_COPY_ON_WRITE);
            // SAFETY: `flags` is valid for reading.
            unsafe { call(libc::SYS_ioctl, [file.0, request, address_of(&flags), 0, 0]) }?;
        }
        Ok(file)
    }
}

impl Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_bytes().utf8_chunks().try_for_each(|part| write!(f, "{}", part.valid().escape_debug()))
    }
}

/// For file systems without `O_TMPFILE`, such as overlayfs before Linux 6.10.
fn create_and_unlink(folder: &RawDescriptor) -> Result<RawDescriptor, Errno> {
    let mut name = [0; 48];
    let _ = write!(&mut name[..47], ".millpond-{}-{}", std::process::id(), now_ns());
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
    let file = open_at(folder.0 as _, name, libc::O_CREAT | libc::O_EXCL | libc::O_RDWR)?;
    // SAFETY: the name is a C string.
    unsafe { call(libc::SYS_unlinkat, [folder.0, address_of(name.as_ptr()), 0, 0, 0]) }?;
    Ok(file)
}

pub(super) fn file_system(descriptor: usize) -> Result<libc::statfs, Errno> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: `found` is valid for writing.
    checked(|| unsafe { libc::fstatfs(descriptor as _, found.as_mut_ptr()) } as isize)?;
    // SAFETY: the call has filled it.
    Ok(unsafe { found.assume_init() })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::MetadataExt;

    #[test]
    fn a_file_has_no_name_and_no_other_reader_by_either_method() {
        let place = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let folder = Folder::new(place.path().as_os_str().as_bytes()).unwrap();
        for file in [folder.create_file().unwrap(), create_and_unlink(&folder.open().unwrap()).unwrap()] {
            let found = std::fs::metadata(format!("/proc/self/fd/{}", file.0)).unwrap();
            assert_eq!((found.nlink(), found.mode() & 0o777), (0, 0o600));
            assert_eq!(std::fs::read_dir(&place).unwrap().count(), 0);
        }
    }
}
