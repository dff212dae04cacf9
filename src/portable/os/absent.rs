//! What shared and CUDA pools need, and only Linux has. The call that would make each thing fails, so that code which
//! names these pools still builds. Nothing else here can be reached.

use super::{Errno, Span};

/// No value of it exists.
pub(crate) enum Descriptor {}

pub(crate) mod memfd {
    use super::{Descriptor, Errno, Span};

    pub(crate) fn create() -> Result<Descriptor, Errno> {
        Err(libc::ENOSYS)
    }

    pub(crate) fn lengthen(file: &Descriptor, _: usize) -> Result<(), Errno> {
        match *file {}
    }

    pub(crate) fn map(file: &Descriptor, _: Span) -> Result<Span, Errno> {
        match *file {}
    }

    pub(crate) fn allocate(file: &Descriptor, _: Span) -> Result<(), Errno> {
        match *file {}
    }

    pub(crate) unsafe fn punch(file: &Descriptor, _: Span) -> Result<(), Errno> {
        match *file {}
    }
}

pub(crate) mod socket {
    use super::{Descriptor, Errno};

    pub(crate) struct Socket(pub(crate) Descriptor);

    pub(crate) struct Watch(Descriptor);

    impl Socket {
        pub(crate) fn listen(_: &str) -> Result<Self, Errno> {
            Err(libc::ENOSYS)
        }

        pub(crate) fn connect(_: &str) -> Result<Self, Errno> {
            Err(libc::ECONNREFUSED)
        }

        pub(crate) fn pair() -> Result<[Self; 2], Errno> {
            Err(libc::ENOSYS)
        }

        pub(crate) fn accept(&self) -> Result<Self, Errno> {
            match self.0 {}
        }

        pub(crate) fn is_own_user(&self) -> bool {
            match self.0 {}
        }

        pub(crate) fn send(&self, _: &[u8], _: Option<[&Descriptor; 2]>) -> Result<(), Errno> {
            match self.0 {}
        }

        pub(crate) fn receive<'a>(&self, _: &'a mut [u8]) -> Result<&'a [u8], Errno> {
            match self.0 {}
        }

        pub(crate) fn receive_descriptors(&self, _: &mut [u8]) -> Result<[Descriptor; 2], Errno> {
            match self.0 {}
        }

        pub(crate) fn shut_down(&self) {
            match self.0 {}
        }

        pub(crate) fn watch(&self) -> Watch {
            match self.0 {}
        }
    }

    impl Watch {
        pub(crate) fn is_ready(&self) -> bool {
            match self.0 {}
        }
    }

    pub(crate) fn wait_for_any(_: &mut [Watch], _: i32) -> Result<bool, Errno> {
        Err(libc::ENOSYS)
    }
}

pub(crate) mod memory {
    use super::Span;

    pub(crate) fn has_huge_pages() -> bool {
        false
    }

    pub(crate) fn map(_: usize, _: usize) -> Option<Span> {
        None
    }

    pub(crate) fn collapse(_: Span) -> bool {
        false
    }

    pub(crate) fn populate_shared(_: Span) {}

    #[cfg(feature = "cuda")]
    pub(crate) fn keep_from_children(_: Span) {}

    #[cfg(feature = "cuda")]
    pub(crate) unsafe fn release(_: Span) -> bool {
        false
    }
}

#[cfg(feature = "cuda")]
pub(crate) mod process {
    use core::ffi::{CStr, c_void};

    pub(crate) enum Library {}

    pub(crate) fn open_library(_: &CStr) -> Option<Library> {
        None
    }

    impl Library {
        pub(crate) fn symbol(&self, _: &CStr) -> Option<core::ptr::NonNull<c_void>> {
            match *self {}
        }
    }

    pub(crate) fn at_exit(_: extern "C" fn()) {}
}

#[cfg(feature = "cuda")]
pub(crate) mod thread {
    use core::ffi::{CStr, c_void};

    pub(crate) fn spawn(_: extern "C" fn(*mut c_void) -> *mut c_void) -> bool {
        false
    }

    pub(crate) fn set_name(_: &CStr) {}
}
