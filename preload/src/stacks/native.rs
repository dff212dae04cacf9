//! Return addresses, by the unwind tables, which code has with or without frame pointers.

use core::ffi::{c_int, c_void};
use heap::__private::Resource;
use heap::__private::board::Slot;

const GO_ON: c_int = 0;
const STOP: c_int = 5;

// The copy of GCC's unwinder that is linked into this library. It shares no state with the program's, so code that a
// JIT has registered ends a stack, and its registry's lock is never taken here.
unsafe extern "C" {
    fn _Unwind_Backtrace(visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int, walk: *mut c_void) -> c_int;
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = at_load;

/// The unwinder's first use goes through `pthread_once`, which is better done outside `malloc`.
extern "C" fn at_load() {
    add_callers(&mut Slot::new(Resource::Private, &[], 0), 1);
}

struct Walk<'a> {
    slot: &'a mut Slot,
    most: usize,
}

/// Adds up to `most` return addresses, innermost first and without this library's own.
pub(super) fn add_callers(slot: &mut Slot, most: usize) {
    let mut walk = Walk { slot, most };
    if most > 0 {
        // SAFETY: the unwinder only hands the pointer to `visit`.
        unsafe { _Unwind_Backtrace(visit, (&raw mut walk).cast()) };
    }
}

extern "C" fn visit(context: *mut c_void, walk: *mut c_void) -> c_int {
    // SAFETY: the context is the unwinder's and the walk is that of `add_callers`. Both are valid during this call.
    let (address, Walk { slot, most }) = unsafe { (_Unwind_GetIP(context), &mut *walk.cast::<Walk<'_>>()) };
    let is_passed_over = address == 0 || crate::symbol::is_ours(address);
    if is_passed_over || (slot.push_address(address as u64) && slot.addresses().len() < *most) { GO_ON } else { STOP }
}
