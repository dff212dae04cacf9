//! Finding the threads that wait on a futex without the private flag, as libstdc++ and robust mutexes do.
//!
//! The kernel knows such a waiter by the file's page. Once its address is mapped privately, no wake-up there finds it.

use crate::os::Errno;
use crate::os::raw::{address_of, call, open_at};
use core::ffi::CStr;
use std::io::Write;

/// Where an entry of a folder has its length and its name.
const LENGTH_AT: usize = 16;
const NAME_AT: usize = 19;

/// Calls `visit` with the address of each. One that is just entering its call is missed.
#[inline(never)]
pub(crate) fn for_each(visit: &mut dyn FnMut(usize)) -> Result<(), Errno> {
    let threads = open_at(libc::AT_FDCWD, c"/proc/self/task", libc::O_RDONLY | libc::O_DIRECTORY)?;
    // SAFETY: the call takes no pointers.
    let own = unsafe { call(libc::SYS_gettid, [0; 5]) }?;
    let mut entries = [0u8; 256];
    loop {
        // SAFETY: `entries` is valid for writing its length.
        let len =
            unsafe { call(libc::SYS_getdents64, [threads.0, address_of(entries.as_mut_ptr()), entries.len(), 0, 0]) }?;
        let mut rest = &entries[..len];
        while let Some(&[low, high]) = rest.get(LENGTH_AT..LENGTH_AT + 2) {
            let name = CStr::from_bytes_until_nul(&rest[NAME_AT..]).unwrap_or_default().to_str().unwrap_or_default();
            if let Some(thread) = name.parse().ok().filter(|&thread: &usize| thread != own) {
                match waits_at(threads.0, thread) {
                    Err(libc::ENOENT | libc::ESRCH) => {}
                    Err(libc::EACCES) if is_helper(threads.0, thread) => {}
                    address => address?.into_iter().for_each(&mut *visit),
                }
            }
            rest = &rest[u16::from_ne_bytes([low, high]).into()..];
        }
        if len == 0 {
            return Ok(());
        }
    }
}

/// Reads the start of a thread's file, and returns how many bytes that is.
fn read(threads: usize, thread: usize, name: &str, text: &mut [u8]) -> Result<usize, Errno> {
    let mut path = [0; 32];
    let _ = write!(&mut path[..31], "{thread}/{name}");
    open_at(threads as _, CStr::from_bytes_until_nul(&path).unwrap_or_default(), libc::O_RDONLY)?.read(text)
}

/// The heap's own thread waits on no block. Its name can be read even where its call cannot.
fn is_helper(threads: usize, thread: usize) -> bool {
    let mut name = [0; 16];
    thread != std::process::id() as usize
        && read(threads, thread, "comm", &mut name).is_ok_and(|len| &name[..len] == b"millpond\n")
}

fn waits_at(threads: usize, thread: usize) -> Result<Option<usize>, Errno> {
    let mut text = [0; 64];
    let len = read(threads, thread, "syscall", &mut text)?;
    let mut fields = str::from_utf8(&text[..len]).unwrap_or_default().split(' ');
    // A call that goes on after a stop has another number, and its old arguments.
    let is_futex = matches!(fields.next().map(str::parse), Some(Ok(libc::SYS_futex | libc::SYS_restart_syscall)));
    let mut argument = || usize::from_str_radix(fields.next()?.strip_prefix("0x")?, 16).ok();
    let (address, operation) = (argument(), argument());
    let is_shared = operation.is_some_and(|operation| operation & libc::FUTEX_PRIVATE_FLAG as usize == 0);
    Ok(address.filter(|address| is_futex && is_shared && address.is_multiple_of(4)))
}
