//! Reading memory through the kernel, which makes a bad address an error and not a crash. These calls change `errno`.

/// Copies the `pieces`, each an address and a length, from the process of `thread` into `room`, up to the first byte that
/// cannot be read. Returns how many bytes that was, or the error number.
pub(crate) fn read(thread: i32, pieces: &[[usize; 2]], room: &mut [u8]) -> Result<usize, i32> {
    let local = libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
    // SAFETY: a pair of words is an `iovec`, `room` is valid for writing, and the kernel checks the other addresses.
    let count = unsafe {
        libc::syscall(
            libc::SYS_process_vm_readv,
            thread,
            &raw const local,
            1usize,
            pieces.as_ptr(),
            pieces.len(),
            0usize,
        )
    };
    usize::try_from(count).map_err(|_| errno())
}

pub(crate) fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// The id by which the caller reads its own process. The process's id fails once the main thread has ended.
#[cfg(feature = "sampler")]
pub(crate) fn this_thread() -> i32 {
    // SAFETY: the call takes no arguments.
    unsafe { libc::syscall(libc::SYS_gettid) as i32 }
}
