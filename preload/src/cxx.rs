//! The 20 forms of `operator new` and `operator delete`.
//!
//! Only success is handled here. On failure the C++ runtime's own form takes over: it calls `malloc` again, runs
//! the new-handler and throws. A program may replace some forms and rely on the others to call them, so each form
//! is defined by the one that the standard names, reached through the dynamic linker.

use crate::blocks;
use crate::objects::is_ours;
use crate::symbol::{Home, Symbol, c_name};
use crate::tls::Tls;
use core::ffi::c_void;
use core::ptr::null_mut;
use heap::__private::heap::{MIN_ALIGN, free_cached_sized};
use heap::__private::system::fatal;

const RUNTIMES: &[Home] = &[Home::Anywhere, Home::Loaded(c"libstdc++.so.6"), Home::Loaded(c"libc++.so.1")];

type Block = *mut c_void;
type Nothrow = *const c_void;

/// The definition of an exported function that the process uses, which is the program's if it has one.
macro_rules! in_force {
    ($name:ident: $signature:ty) => {{
        static DEFINITION: $signature = $name;
        // SAFETY: the static is valid. The read is volatile so that it sees what the dynamic linker wrote there.
        unsafe { (&raw const DEFINITION).read_volatile() }
    }};
}

/// The C++ runtime's definition.
macro_rules! runtimes {
    ($name:ident: $signature:ty) => {{
        // SAFETY: the signature is the one that the mangled name spells.
        static SYMBOL: Symbol<$signature> = unsafe { Symbol::new(c_name!($name), RUNTIMES) };
        SYMBOL.get()
    }};
}

/// Defines the ten forms that take an alignment, or the ten that do not.
macro_rules! operators {
    (
        ($($align:ident: $usize:ty)?) $alignment:expr,
        new: $new:ident $new_nothrow:ident, new[]: $new_array:ident $new_array_nothrow:ident,
        delete: $delete:ident $delete_sized:ident $delete_nothrow:ident,
        delete[]: $delete_array:ident $delete_array_sized:ident $delete_array_nothrow:ident,
    ) => {
        const _: () = {
            type New = unsafe extern "C-unwind" fn(usize $(, $usize)?) -> Block;
            type NewNothrow = unsafe extern "C" fn(usize $(, $usize)?, Nothrow) -> Block;
            type Delete = unsafe extern "C" fn(Block $(, $usize)?);

            #[inline(never)]
            extern "C-unwind" fn new_slow(size: usize $(, $align: $usize)?) -> Block {
                let block = blocks::alloc_slow(size, $alignment, false);
                if !block.is_null() {
                    return block.cast();
                }
                let Some(new) = runtimes!($new: New) else {
                    fatal(format_args!("no memory for {size} bytes, and no C++ runtime found to throw bad_alloc"))
                };
                // SAFETY: any size is valid, and no frame of ours has anything to drop.
                unsafe { new(size $(, $align)?) }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $new(size: usize $(, $align: $usize)?) -> Block {
                blocks::alloc_cached(size, $alignment).map_or_else(|| new_slow(size $(, $align)?), <*mut u8>::cast)
            }

            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $new_array(size: usize $(, $align: $usize)?) -> Block {
                let new = in_force!($new: New);
                // SAFETY: any size is valid.
                unsafe { new(size $(, $align)?) }
            }

            /// Only the runtime can catch what a replaced `new` throws.
            fn new_nothrow(forms: &[New], runtimes: fn() -> Option<NewNothrow>, size: usize $(, $align: $usize)?, tag: Nothrow) -> Block {
                let is_plain = forms.iter().all(|&form| is_ours(form as usize));
                let block = if is_plain { blocks::alloc(size, $alignment).cast() } else { null_mut::<c_void>() };
                if !block.is_null() {
                    return block;
                }
                // SAFETY: any size is valid, and the tag is our caller's.
                unsafe {
                    match runtimes() {
                        Some(new) => new(size $(, $align)?, tag),
                        None if is_plain => null_mut(),
                        None => forms[0](size $(, $align)?),
                    }
                }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $new_nothrow(size: usize $(, $align: $usize)?, tag: Nothrow) -> Block {
                new_nothrow(&[in_force!($new: New)], || runtimes!($new_nothrow: NewNothrow), size $(, $align)?, tag)
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $new_array_nothrow(size: usize $(, $align: $usize)?, tag: Nothrow) -> Block {
                let forms = [in_force!($new_array: New), in_force!($new: New)];
                new_nothrow(&forms, || runtimes!($new_array_nothrow: NewNothrow), size $(, $align)?, tag)
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $delete(block: Block $(, _: $usize)?) {
                // SAFETY: rule 1 (the C contract).
                unsafe { blocks::free(block.cast()) }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $delete_sized(block: Block, size: usize $(, $align: $usize)?) {
                let delete = in_force!($delete: Delete);
                // SAFETY: rule 1 (the C contract).
                unsafe {
                    if !(is_ours(delete as usize) && free_cached_sized::<Tls>(block.cast(), size, $alignment)) {
                        delete(block $(, $align)?);
                    }
                }
            }

            forward!($delete_nothrow(block: Block $(, $align: $usize)?, _: Nothrow) => $delete(block $(, $align)?));
            forward!($delete_array(block: Block $(, $align: $usize)?) => $delete(block $(, $align)?));
            forward!($delete_array_sized(block: Block, _: usize $(, $align: $usize)?) => $delete_array(block $(, $align)?));
            forward!($delete_array_nothrow(block: Block $(, $align: $usize)?, _: Nothrow) => $delete_array(block $(, $align)?));
        };
    };
}

/// Defines one form of `delete` by another.
macro_rules! forward {
    ($name:ident $parameters:tt => $target:ident $arguments:tt) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name $parameters {
            let delete = in_force!($target: Delete);
            // SAFETY: rule 1 (the C contract).
            unsafe { delete $arguments }
        }
    };
}

operators! {
    () MIN_ALIGN,
    new: _Znwm _ZnwmRKSt9nothrow_t, new[]: _Znam _ZnamRKSt9nothrow_t,
    delete: _ZdlPv _ZdlPvm _ZdlPvRKSt9nothrow_t,
    delete[]: _ZdaPv _ZdaPvm _ZdaPvRKSt9nothrow_t,
}

operators! {
    (align: usize) align,
    new: _ZnwmSt11align_val_t _ZnwmSt11align_val_tRKSt9nothrow_t,
    new[]: _ZnamSt11align_val_t _ZnamSt11align_val_tRKSt9nothrow_t,
    delete: _ZdlPvSt11align_val_t _ZdlPvmSt11align_val_t _ZdlPvSt11align_val_tRKSt9nothrow_t,
    delete[]: _ZdaPvSt11align_val_t _ZdaPvmSt11align_val_t _ZdaPvSt11align_val_tRKSt9nothrow_t,
}
