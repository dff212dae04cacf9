//! A global allocator that each process chooses for itself, so that one program can compare several.

/// The variable that names the allocator. Without it, the first is used.
pub const VARIABLE: &std::ffi::CStr = c"COMPARED_ALLOCATOR";

/// Installs a switch over `name => allocator` pairs, and defines `ALLOCATORS`, their names.
macro_rules! switch_between {
    ($($(#[$only:meta])* $name:ident => $allocator:expr,)+) => {
        const ALLOCATORS: &[&str] = &[$($(#[$only])* stringify!($name),)+];

        const _: () = {
            use std::alloc::{GlobalAlloc, Layout};
            use std::ffi::{CStr, c_char};
            use std::sync::OnceLock;

            #[derive(Clone, Copy)]
            #[allow(non_camel_case_types)]
            enum Choice { $($(#[$only])* $name,)+ }

            /// Reads the variable through C, because `std::env` would allocate.
            #[inline(always)]
            fn choice() -> Choice {
                unsafe extern "C" {
                    fn getenv(name: *const c_char) -> *const c_char;
                }
                static CHOICE: OnceLock<Choice> = OnceLock::new();
                *CHOICE.get_or_init(|| {
                    // SAFETY: nothing in this program changes its environment, and a value is a C string.
                    let name = unsafe { getenv($crate::switch::VARIABLE.as_ptr()).as_ref().map(|name| CStr::from_ptr(name)) };
                    let index = ALLOCATORS.iter().position(|known| name.is_some_and(|name| name.to_bytes() == known.as_bytes()));
                    [$($(#[$only])* Choice::$name,)+][index.unwrap_or(0)]
                })
            }

            struct Switch;

            #[global_allocator]
            static SWITCH: Switch = Switch;

            // SAFETY: every call in a process goes, unchanged, to the same allocator.
            unsafe impl GlobalAlloc for Switch {
                unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
                    // SAFETY: the caller's promises are passed on.
                    unsafe { match choice() { $($(#[$only])* Choice::$name => $allocator.alloc(layout),)+ } }
                }

                unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
                    // SAFETY: the caller's promises are passed on.
                    unsafe { match choice() { $($(#[$only])* Choice::$name => $allocator.alloc_zeroed(layout),)+ } }
                }

                unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
                    // SAFETY: the caller's promises are passed on.
                    unsafe { match choice() { $($(#[$only])* Choice::$name => $allocator.dealloc(block, layout),)+ } }
                }

                unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
                    // SAFETY: the caller's promises are passed on.
                    unsafe { match choice() { $($(#[$only])* Choice::$name => $allocator.realloc(block, layout, size),)+ } }
                }
            }
        };
    };
}

pub(crate) use switch_between;
