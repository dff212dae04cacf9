//! Running code on another stack, since the thread or coroutine that calls `malloc` may have only 16 KiB.

use crate::sync::keeping_errno;
use core::arch::naked_asm;

/// Calls `function(argument)` with the stack pointer at `top`. The unwind table leads back to the caller's stack.
///
/// # Safety
/// `top` is the aligned end of a stack that nothing else uses, and `function` accepts `argument`.
#[unsafe(naked)]
unsafe extern "C" fn call_on(argument: *mut u8, function: unsafe extern "C" fn(*mut u8), top: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rsp, rdx",
        "call rsi",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -16]!",
        "mov x29, sp",
        ".cfi_def_cfa x29, 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov sp, x2",
        "blr x1",
        "mov sp, x29",
        "ldp x29, x30, [sp], 16",
        ".cfi_def_cfa sp, 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
    );
}

/// Returns the mask that was in force. The call is raw because libc's sets are large, and a JVM replaces its call.
fn set_signal_mask(how: libc::c_int, mask: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: both sets are valid, and have the kernel's size.
    keeping_errno(|| unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, how, &raw const mask, &raw mut old, size_of::<u64>())
    });
    old
}

/// Runs `work` on the stack that ends at `top`. Signals wait meanwhile: a garbage collector's handler takes the thread's
/// stack to reach from the stack pointer to its base.
///
/// # Safety
/// `top` is the page-aligned end of a stack that nothing else uses, and that is long enough for `work`.
pub unsafe fn run_on_stack<F: FnMut()>(top: *mut u8, mut work: F) {
    unsafe extern "C" fn call<F: FnMut()>(work: *mut u8) {
        // SAFETY: `run_on_stack` passes its own closure.
        unsafe { (*work.cast::<F>())() }
    }
    let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];
    let old = set_signal_mask(libc::SIG_BLOCK, !faults.iter().fold(0, |set, signal| set | 1 << (signal - 1)));
    // SAFETY: the caller's promise.
    unsafe { call_on((&raw mut work).cast(), call::<F>, top) };
    set_signal_mask(libc::SIG_SETMASK, old);
}
