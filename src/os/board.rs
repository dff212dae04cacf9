//! The calls that serve `millpond run`: shared pages that this process writes and the command reads.
//!
//! They are made from inside `malloc`, so they are bare system calls. No descriptor stays open there.

use super::raw::{RawDescriptor, address_of, call, open_at, resource_limit};
use super::socket::{self, Rights};
use super::{Errno, Span, memory};
use crate::sync::plain::AtomicU64;
use core::ffi::CStr;
use std::io::Write;
use std::os::fd::{FromRawFd, OwnedFd};

/// The name of every board's memfd.
pub const BOARD_NAME: &CStr = c"millpond-board";

/// A mapping of a file that only this process and its watcher hold.
pub struct Board {
    span: Span,
    process: usize,
}

fn process_id() -> usize {
    std::process::id() as usize
}

/// Fails unless the listener is this user or root: anyone can take a name that its watcher has left.
fn connect(name: &[u8]) -> Result<RawDescriptor, Errno> {
    let (address, len) = socket::abstract_address(name)?;
    let kind = libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
    // SAFETY: the call takes no pointers.
    let line = RawDescriptor(unsafe { call(libc::SYS_socket, [libc::AF_UNIX as _, kind as _, 0, 0, 0]) }?);
    // SAFETY: `address` is valid for reading `len` bytes.
    unsafe { call(libc::SYS_connect, [line.0, address_of(&address), len as _, 0, 0]) }?;
    let is_trusted = socket::peer_user(line.0 as _).is_some_and(|user| user == 0 || user == socket::own_user());
    is_trusted.then_some(line).ok_or(libc::EACCES)
}

/// Sends one message to the listener at the abstract `name`, and never waits.
pub(crate) fn tell(name: &[u8], message: &[u8]) -> Result<(), Errno> {
    let (line, flags) = (connect(name)?, libc::MSG_NOSIGNAL as usize);
    // SAFETY: `message` is valid for reading its length.
    unsafe { call(libc::SYS_sendto, [line.0, address_of(message.as_ptr()), message.len(), flags, 0]) }.map(drop)
}

fn create_file(len: usize) -> Result<RawDescriptor, Errno> {
    // Going past `ulimit -f` would raise a signal.
    (len as u64 <= resource_limit(libc::RLIMIT_FSIZE as _)?).then_some(()).ok_or(libc::EFBIG)?;
    let (name, flags) = (address_of(BOARD_NAME.as_ptr()), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING);
    // SAFETY: the name is a C string.
    let file = RawDescriptor(unsafe { call(libc::SYS_memfd_create, [name, flags as _, 0, 0, 0]) }?);
    let seal = [libc::F_ADD_SEALS as usize, libc::F_SEAL_SHRINK as _];
    for (number, [a, b]) in [(libc::SYS_fchmod, [0o600, 0]), (libc::SYS_ftruncate, [len, 0]), (libc::SYS_fcntl, seal)] {
        // SAFETY: these calls take no pointers.
        unsafe { call(number, [file.0, a, b, 0, 0]) }?;
    }
    Ok(file)
}

fn bytes_for(words: usize) -> usize {
    (words * size_of::<u64>()).next_multiple_of(memory::page_size())
}

/// For the command: the file of a board of `words` zeroed words, which cannot shrink. Others can attach to it while it is open.
pub fn create_board_file(words: usize) -> std::io::Result<OwnedFd> {
    let file = create_file(bytes_for(words)).map_err(std::io::Error::from_raw_os_error)?;
    // SAFETY: the descriptor is open, and has no other owner from now on.
    Ok(unsafe { OwnedFd::from_raw_fd(core::mem::ManuallyDrop::new(file).0 as _) })
}

impl Board {
    fn map(file: &RawDescriptor, words: usize) -> Result<Self, Errno> {
        let (len, access) = (bytes_for(words), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: without `MAP_FIXED` nothing is replaced.
        let start = unsafe { call(libc::SYS_mmap, [0, len, access as _, libc::MAP_SHARED as _, file.0]) }?;
        Ok(Self { span: Span::at(start, len), process: process_id() })
    }

    /// Maps a board that another process has open, if its first word is `key`. That process may have ended, and its id
    /// may be another's, so nothing else is opened.
    #[inline(never)]
    pub(crate) fn attach(process: u32, descriptor: u32, key: u64, words: usize) -> Result<Self, Errno> {
        const TARGET: &[u8] = b"/memfd:millpond-board";
        let (mut path, mut target, mut first) = ([0; 40], [0u8; TARGET.len()], [0; 8]);
        let _ = write!(&mut path[..39], "/proc/{process}/fd/{descriptor}");
        let path = CStr::from_bytes_until_nul(&path).unwrap_or_default();
        let room = target.as_mut_ptr().expose_provenance();
        // SAFETY: the path is a C string, and `target` is valid for writing its length.
        unsafe { call(libc::SYS_readlinkat, [libc::AT_FDCWD as _, address_of(path.as_ptr()), room, TARGET.len(), 0]) }?;
        (target == TARGET).then_some(()).ok_or(libc::ENOENT)?;
        let file = open_at(libc::AT_FDCWD, path, libc::O_RDWR)?;
        file.read(&mut first)?;
        // SAFETY: the call takes no pointers.
        let len = unsafe { call(libc::SYS_lseek, [file.0, 0, libc::SEEK_END as _, 0, 0]) }?;
        (first == key.to_ne_bytes() && len == bytes_for(words)).then_some(()).ok_or(libc::ENOENT)?;
        Self::map(&file, words)
    }

    /// Maps `words` zeroed words, and sends them with `greeting` to the listener at the abstract `name`.
    pub(crate) fn open(name: &[u8], greeting: &[u8], words: usize) -> Result<Self, Errno> {
        let (line, file) = (connect(name)?, create_file(bytes_for(words))?);
        let board = Self::map(&file, words)?;

        let mut part = libc::iovec { iov_base: greeting.as_ptr().cast_mut().cast(), iov_len: greeting.len() };
        let mut rights = Rights::new([file.0 as _]);
        let message = socket::message(&mut part, Some(&mut rights));
        // SAFETY: `message` points to `part`, `greeting` and `rights`, which the kernel only reads.
        unsafe { call(libc::SYS_sendmsg, [line.0, address_of(&message), libc::MSG_NOSIGNAL as _, 0, 0]) }?;
        Ok(board)
    }

    /// Anything may have written there, so safety never rests on what they hold.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping lives as long as `self`, cannot shrink, and any bytes are valid atomics.
        unsafe { core::slice::from_raw_parts(self.span.as_ptr(), self.span.len() / size_of::<u64>()) }
    }

    /// False in a child, even one that ran no `fork` handlers.
    pub(crate) fn is_this_process(&self) -> bool {
        self.process == process_id()
    }

    /// # Safety
    /// No forked child uses or drops this board.
    pub(crate) unsafe fn keep_from_children(&self) {
        memory::keep_from_children(self.span);
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and `&mut self` shows that nothing points into it.
        unsafe { memory::unmap(self.span) };
    }
}
