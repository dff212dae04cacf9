//! Files in memory that can be made unchangeable. Python's own calls for them are missing from builds for old systems.

use pyo3::prelude::*;
use std::io::{Error, Result};
use std::os::fd::RawFd;

fn checked(result: libc::c_int) -> Result<libc::c_int> {
    if result < 0 { Err(Error::last_os_error()) } else { Ok(result) }
}

/// The caller owns the descriptor.
#[pyfunction]
pub fn open_memory_file() -> Result<RawFd> {
    // SAFETY: the name is a C string.
    checked(unsafe { libc::memfd_create(c"millpond-share".as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING) })
}

#[pyfunction]
pub fn seal_memory_file(descriptor: RawFd) -> Result<()> {
    let seals = libc::F_SEAL_WRITE | libc::F_SEAL_GROW | libc::F_SEAL_SHRINK | libc::F_SEAL_SEAL;
    // SAFETY: the call takes no pointers.
    checked(unsafe { libc::fcntl(descriptor, libc::F_ADD_SEALS, seals) }).map(drop)
}
