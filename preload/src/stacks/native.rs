//! Return addresses, by the unwind tables, which code has with or without frame pointers.

use core::ffi::{c_int, c_void};
use heap::__private::stacks::MAX_FRAMES;

const GO_ON: c_int = 0;
const STOP: c_int = 5;

// The copy of GCC's unwinder that is linked into this library. It shares no state with the program's.
unsafe extern "C" {
    fn _Unwind_Backtrace(visit: extern "C" fn(*mut c_void, &mut Stack) -> c_int, stack: &mut Stack) -> c_int;
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = at_load;

/// The unwinder's first use goes through `pthread_once`, which is better done outside `malloc`.
extern "C" fn at_load() {
    Stack::capture();
}

#[repr(C)]
pub(super) struct Stack {
    len: usize,
    addresses: [u64; MAX_FRAMES],
}

impl Stack {
    #[inline(always)]
    pub(super) fn capture() -> Self {
        let mut stack = Self { len: 0, addresses: [0; MAX_FRAMES] };
        // SAFETY: the unwinder only hands the reference to `visit`.
        unsafe { _Unwind_Backtrace(visit, &mut stack) };
        stack
    }

    /// Innermost first, without this library's own.
    pub(super) fn addresses(&self) -> &[u64] {
        &self.addresses[..self.len]
    }
}

extern "C" fn visit(context: *mut c_void, stack: &mut Stack) -> c_int {
    // SAFETY: the context is the unwinder's, and valid during this call.
    let address = unsafe { _Unwind_GetIP(context) };
    if address != 0 && !crate::symbol::is_ours(address) {
        stack.addresses[stack.len] = address as u64;
        stack.len += 1;
    }
    if stack.len == MAX_FRAMES { STOP } else { GO_ON }
}
