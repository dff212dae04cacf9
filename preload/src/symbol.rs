//! Other libraries' definitions of the functions that this one replaces.

use core::ffi::{CStr, c_void};
use core::marker::PhantomData;
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use heap::__private::keeping_errno;

#[derive(Clone, Copy)]
pub(crate) enum Home {
    /// The next definition in the search order.
    Next,
    /// A library that is loaded, even out of the search order, as Python loads its extensions' libraries.
    Loaded(&'static CStr),
}

/// A function of the type `F`, looked up at its first use.
pub(crate) struct Symbol<F> {
    name: &'static CStr,
    homes: &'static [Home],
    address: AtomicPtr<c_void>,
    signature: PhantomData<F>,
}

impl<F: Copy> Symbol<F> {
    /// # Safety
    /// `F` is the function pointer type of `name`.
    pub(crate) const unsafe fn new(name: &'static CStr, homes: &'static [Home]) -> Self {
        Self { name, homes, address: AtomicPtr::new(core::ptr::null_mut()), signature: PhantomData }
    }

    /// The function, if it has been looked up.
    pub(crate) fn found(&self) -> Option<F> {
        let address = self.address.load(Relaxed);
        // SAFETY: the promise of `new`.
        (!address.is_null()).then(|| unsafe { core::mem::transmute_copy(&address) })
    }

    /// May allocate.
    pub(crate) fn get(&self) -> Option<F> {
        self.found().or_else(|| {
            let mut found = self.homes.iter().map(|&home| keeping_errno(|| self.look_up(home)).0);
            self.address.store(found.find(|address| !address.is_null())?, Relaxed);
            self.found()
        })
    }

    fn look_up(&self, home: Home) -> *mut c_void {
        let handle = match home {
            Home::Next => libc::RTLD_NEXT,
            // SAFETY: the name is a C string, and `RTLD_NOLOAD` runs no new code. The handle is never closed.
            Home::Loaded(library) => unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) },
        };
        // SAFETY: the handle is valid, and the name is a C string.
        if handle.is_null() { handle } else { unsafe { libc::dlsym(handle, self.name.as_ptr()) } }
    }
}

/// Whether a code address lies in this library.
pub(crate) fn is_ours(function: usize) -> bool {
    unsafe extern "C" {
        static __ehdr_start: u8;
    }
    /// Data lies above code, and this library's segments are adjacent.
    static ABOVE_CODE: core::sync::atomic::AtomicU8 = core::sync::atomic::AtomicU8::new(0);
    ((&raw const __ehdr_start).addr()..ABOVE_CODE.as_ptr().addr()).contains(&function)
}
