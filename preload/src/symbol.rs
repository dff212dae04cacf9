//! Other libraries' definitions of the functions that this one replaces.

use crate::objects;
use core::ffi::{CStr, c_void};
use core::marker::PhantomData;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use heap::__private::system::keeping_errno;

#[derive(Clone, Copy)]
pub(crate) enum Home {
    /// The next definition in the search order, of a function that the C library has. The search takes no lock.
    Next,
    /// The C library's own. Nor does this one.
    Glibc,
    /// The next definition of any function. This search and the one below take the loader's lock, and may allocate.
    Anywhere,
    /// A library that is loaded, even out of the search order, as Python loads its extensions' libraries.
    Loaded(&'static CStr),
}

/// A function of the type `F`, looked up at its first use.
pub(crate) struct Symbol<F> {
    name: &'static CStr,
    homes: &'static [Home],
    address: AtomicUsize,
    signature: PhantomData<F>,
}

impl<F: Copy> Symbol<F> {
    /// # Safety
    /// `F` is the function pointer type of `name`.
    pub(crate) const unsafe fn new(name: &'static CStr, homes: &'static [Home]) -> Self {
        Self { name, homes, address: AtomicUsize::new(0), signature: PhantomData }
    }

    pub(crate) fn name(&self) -> &'static CStr {
        self.name
    }

    pub(crate) fn address(&self) -> Option<usize> {
        Some(self.address.load(Relaxed)).filter(|&address| address != 0).or_else(|| {
            let address = self.homes.iter().find_map(|&home| self.look_up(home))?;
            // The first to be found stays: `redirect` may have changed the C library's table since.
            Some(self.address.compare_exchange(0, address, Relaxed, Relaxed).err().unwrap_or(address))
        })
    }

    pub(crate) fn get(&self) -> Option<F> {
        // SAFETY: the promise of `new`.
        self.address().map(|address| unsafe { core::mem::transmute_copy(&address) })
    }

    fn look_up(&self, home: Home) -> Option<usize> {
        let ask_loader = |handle: *mut c_void| {
            // SAFETY: the handle is valid, and the name is a C string.
            let address = (!handle.is_null()).then(|| unsafe { libc::dlsym(handle, self.name.as_ptr()) });
            address.map(<*mut c_void>::expose_provenance).filter(|&address| address != 0)
        };
        // SAFETY: the name is a C string, and `RTLD_NOLOAD` runs no new code. The handle is never closed.
        let open = |library: &CStr| unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        match home {
            Home::Next => objects::from_ours().skip(1).find_map(|object| object.address_of(self.name)),
            Home::Glibc => objects::c_library()?.address_of(self.name),
            Home::Anywhere => keeping_errno(|| ask_loader(libc::RTLD_NEXT)).0,
            Home::Loaded(library) => keeping_errno(|| ask_loader(open(library))).0,
        }
    }
}

/// The name of a function as a C string.
macro_rules! c_name {
    ($name:ident) => {
        const {
            match core::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            }
        }
    };
}
pub(crate) use c_name;
