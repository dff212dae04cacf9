//! Starting a thread.

use super::Errno;
use core::ffi::CStr;
use std::thread::{Builder, JoinHandle};

/// A thread that is waited for on drop.
pub(crate) struct Thread(Option<JoinHandle<()>>);

impl Thread {
    pub(crate) fn start(name: &'static CStr, work: impl FnOnce() + Send + 'static) -> Result<Self, Errno> {
        let thread = Builder::new().name(name.to_string_lossy().into()).spawn(work);
        thread.map(|thread| Self(Some(thread))).map_err(|error| error.raw_os_error().unwrap_or(libc::EAGAIN))
    }
}

impl Drop for Thread {
    /// Its owner has told the thread to end, and may be running on it.
    fn drop(&mut self) {
        let other = self.0.take().filter(|thread| thread.thread().id() != std::thread::current().id());
        drop(other.map(JoinHandle::join));
    }
}
