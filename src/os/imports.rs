//! Sending the calls that this program or library makes to a C function through another one first.

use super::raw::call;
use super::{Span, memory};
use crate::sync::{Relaxed, keeping_errno};
use core::ffi::{CStr, c_char, c_int, c_void};
use core::sync::atomic::AtomicUsize;

/// Tags of the dynamic section: the names and the symbols, and two tables of relocations with their lengths.
const NAMES: usize = 5;
const SYMBOLS: usize = 6;
const RELOCATIONS: [[usize; 2]; 2] = [[7, 8], [23, 2]];
/// The kinds of relocation that fill in a function's address.
const KINDS: [u32; 2] = if cfg!(target_arch = "x86_64") { [6, 7] } else { [1025, 1026] };

/// The loaded file that holds this code.
#[derive(Default)]
struct Own {
    bias: usize,
    dynamic: usize,
    /// What the loader has made read-only after relocating it.
    protected: Span,
}

unsafe extern "C" fn find_own(info: *mut libc::dl_phdr_info, _: usize, own: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid record with that many headers.
    let (bias, headers) = unsafe {
        ((*info).dlpi_addr as usize, core::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into()))
    };
    let segments = |kind| {
        let headers = headers.iter().filter(move |header| header.p_type == kind);
        headers.map(|header| Span::at(bias + header.p_vaddr as usize, header.p_memsz as usize))
    };
    let is_own = segments(libc::PT_LOAD).any(|segment| segment.contains((find_own as *const ()).addr()));
    if is_own {
        let [dynamic, protected] =
            [libc::PT_DYNAMIC, libc::PT_GNU_RELRO].map(|kind| segments(kind).next().unwrap_or_default());
        let [start, end] = [protected.start, protected.end].map(|edge| edge - edge % memory::page_size());
        // SAFETY: `redirect` passes one.
        unsafe { own.cast::<Own>().write(Own { bias, dynamic: dynamic.start, protected: Span { start, end } }) };
    }
    is_own.into()
}

impl Own {
    fn value(&self, tag: usize) -> usize {
        // SAFETY: the section is pairs of words, and ends with the tag 0.
        let entry = |index| unsafe { Span::at(self.dynamic, 0).as_ptr::<[usize; 2]>().add(index).read() };
        (0..).map(entry).take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map_or(0, |entry| entry[1])
    }

    /// glibc has added the bias to such entries, and musl has not.
    fn table<T>(&self, tag: usize) -> *const T {
        let address = self.value(tag);
        Span::at(if address < self.bias { address + self.bias } else { address }, 0).as_ptr()
    }

    fn protect(&self, protection: c_int) -> bool {
        // SAFETY: the pages stay readable.
        unsafe { call(libc::SYS_mprotect, [self.protected.start, self.protected.len(), protection as _, 0, 0]) }.is_ok()
    }
}

/// The definition of `name` that comes after this file's in the search order, or 0.
pub(crate) fn next_definition(name: &CStr) -> usize {
    // SAFETY: the name is a C string. `dlerror` clears the error that a failed search leaves.
    keeping_errno(|| unsafe { (libc::dlsym(libc::RTLD_NEXT, name.as_ptr()), libc::dlerror()).0 }).0.expose_provenance()
}

/// Points each of this file's imports at what `replacement` gives for its name, if anything. A static program has none.
///
/// # Safety
/// Each replacement can be called as the function that it stands for. No other thread is in this function.
pub(crate) unsafe fn redirect(replacement: impl Fn(&CStr) -> Option<usize>) {
    let mut own = Own::default();
    // SAFETY: the callback gets the type that it expects.
    unsafe { libc::dl_iterate_phdr(Some(find_own), (&raw mut own).cast()) };
    if own.dynamic == 0 || !own.protect(libc::PROT_READ | libc::PROT_WRITE) {
        return;
    }
    let (symbols, names) = (own.table::<libc::Elf64_Sym>(SYMBOLS), own.table::<c_char>(NAMES));
    for [table, len] in RELOCATIONS {
        // SAFETY: the table has that many bytes of entries: a place, a symbol with a kind, and an addend.
        let entry = |index| unsafe { own.table::<[usize; 3]>(table).add(index).read() };
        for [place, info, _] in (0..own.value(len) / 24).map(entry).filter(|entry| KINDS.contains(&(entry[1] as u32))) {
            // SAFETY: the loader has used this symbol and its name.
            let name = unsafe { CStr::from_ptr(names.add((*symbols.add(info >> 32)).st_name as usize)) };
            if let Some(address) = replacement(name) {
                // SAFETY: the place is an aligned word that is writable now, and callers read it whole.
                unsafe { AtomicUsize::from_ptr(Span::at(own.bias + place, 0).as_ptr()) }.store(address, Relaxed);
            }
        }
    }
    own.protect(libc::PROT_READ);
}
