//! Bare system calls on files, for code inside `malloc`: libc's are cancellation points, and other preloaded libraries
//! replace them.

use super::{Errno, descriptor};
use core::ffi::{CStr, c_int, c_long};

const LINE_BYTES: usize = 512;

/// Closed on drop.
pub(super) struct RawDescriptor(pub(super) usize);

impl Drop for RawDescriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { descriptor::close(self.0 as _) };
    }
}

/// Not even through libc's `syscall`, where the heap listens to the program's calls.
///
/// # Safety
/// The arguments suit the call.
pub(super) unsafe fn call(number: c_long, [a, b, c, d, e]: [usize; 5]) -> Result<usize, Errno> {
    #[cfg(any(test, fuzzing))]
    super::faults::next()?;
    let result: isize;
    // SAFETY: the caller's promise. These are the kernel's registers.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        core::arch::asm!(
            "syscall", inlateout("rax") number => result, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e,
            in("r9") 0usize, lateout("rcx") _, lateout("r11") _, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!(
            "svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d, in("x4") e,
            in("x5") 0usize, options(nostack),
        );
    }
    if (-4095..0).contains(&result) { Err(-result as Errno) } else { Ok(result.cast_unsigned()) }
}

pub(super) fn address_of<T>(value: *const T) -> usize {
    value.expose_provenance()
}

/// A file that this makes is its owner's alone.
pub(super) fn open_at(folder: c_int, path: &CStr, flags: c_int) -> Result<RawDescriptor, Errno> {
    let arguments = [folder as usize, address_of(path.as_ptr()), (flags | libc::O_CLOEXEC) as usize, 0o600, 0];
    // SAFETY: `path` is a C string.
    unsafe { call(libc::SYS_openat, arguments) }.map(RawDescriptor)
}

impl RawDescriptor {
    pub(super) fn read(&self, room: &mut [u8]) -> Result<usize, Errno> {
        // SAFETY: `room` is valid for writing its length.
        unsafe { call(libc::SYS_read, [self.0, room.as_mut_ptr().expose_provenance(), room.len(), 0, 0]) }
    }
}

/// The soft limit on a resource.
pub(super) fn resource_limit(resource: usize) -> Result<u64, Errno> {
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for writing.
    unsafe { call(libc::SYS_prlimit64, [0, resource, 0, address_of(&raw mut limit), 0]) }?;
    Ok(limit.rlim_cur)
}

/// Calls `visit` with each line of a file, of a very long one with its start. False if the file could not be read whole.
#[inline(never)]
pub(crate) fn for_each_line(path: &CStr, visit: &mut dyn FnMut(&[u8])) -> bool {
    let Ok(file) = open_at(libc::AT_FDCWD, path, libc::O_RDONLY) else { return false };
    let (mut text, mut len, mut is_cut) = ([0; LINE_BYTES], 0, false);
    loop {
        match file.read(&mut text[len..]) {
            Ok(count @ 1..) => len += count,
            end => return end.is_ok(),
        }
        let mut start = 0;
        while let Some(length) = text[start..len].iter().position(|&byte| byte == b'\n') {
            if !core::mem::take(&mut is_cut) {
                visit(&text[start..][..length]);
            }
            start += length + 1;
        }
        if len - start == LINE_BYTES {
            if !core::mem::replace(&mut is_cut, true) {
                visit(&text);
            }
            start = len;
        }
        text.copy_within(start..len, 0);
        len -= start;
    }
}

/// For each of `names`, the number that follows it at the start of a line. An empty name is for a file of one number.
pub(crate) fn read_numbers<const N: usize>(path: &CStr, names: [&str; N]) -> [Option<usize>; N] {
    let mut numbers = [None; N];
    for_each_line(path, &mut |line| {
        for (name, number) in names.iter().zip(&mut numbers) {
            let rest = line.strip_prefix(name.as_bytes()).and_then(|rest| str::from_utf8(rest).ok());
            *number = rest.and_then(|rest| rest.split_ascii_whitespace().next()?.parse().ok()).or(*number);
        }
    });
    numbers
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use std::ffi::CString;
    use std::os::unix::ffi::OsStrExt;

    #[test]
    fn lines_of_any_length_leave_the_next_ones_whole() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let lines = [0, 511, 3, 512, 513, 2000, 7, 400, 400].map(|len| "x".repeat(len) + "\n");
        std::fs::write(&file, lines.concat() + "file_dirty 1\nfile 22\nRssAnon:\t  333 kB\n").unwrap();
        let (path, mut lengths) = (CString::new(file.path().as_os_str().as_bytes()).unwrap(), Vec::new());
        assert!(for_each_line(&path, &mut |line| lengths.push(line.len())));
        assert_eq!(lengths[..9], [0, 511, 3, 512, 512, 512, 7, 400, 400]);
        assert_eq!(read_numbers(&path, ["file ", "RssAnon:", "none "]), [Some(22), Some(333), None]);
    }
}
