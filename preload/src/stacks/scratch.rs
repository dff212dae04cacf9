//! Stacks to take samples on. A sample needs some 20 KiB, and a coroutine may have 16 in all.

use super::mappings;
use core::arch::naked_asm;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};

const STACK_BYTES: usize = 128 << 10;
/// A thread that finds them all in use takes no sample.
const COUNT: usize = 64;

struct Stack {
    is_taken: AtomicBool,
    /// Null until its first use. Only the thread that has taken the stack uses it.
    base: AtomicPtr<u8>,
}

static STACKS: [Stack; COUNT] =
    [const { Stack { is_taken: AtomicBool::new(false), base: AtomicPtr::new(core::ptr::null_mut()) } }; _];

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
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &raw const mask, &raw mut old, size_of::<u64>()) };
    old
}

/// Runs `work` on another stack, if one is free. Signals wait meanwhile: a garbage collector's handler takes the
/// thread's stack to reach from the stack pointer to its base.
pub(super) fn run<F: FnMut()>(mut work: F) {
    unsafe extern "C" fn call<F: FnMut()>(work: *mut u8) {
        // SAFETY: `run` passes its own closure.
        unsafe { (*work.cast::<F>())() }
    }
    let Some(stack) = STACKS.iter().find(|stack| !stack.is_taken.load(Relaxed) && !stack.is_taken.swap(true, Acquire))
    else {
        return;
    };
    if stack.base.load(Relaxed).is_null() {
        stack.base.store(mappings::map(STACK_BYTES), Relaxed);
    }
    let base = stack.base.load(Relaxed);
    if !base.is_null() {
        let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];
        let old = set_signal_mask(libc::SIG_BLOCK, !faults.iter().fold(0, |set, signal| set | 1 << (signal - 1)));
        // SAFETY: this thread has taken the stack, whose end is on a page boundary.
        unsafe { call_on((&raw mut work).cast(), call::<F>, base.wrapping_add(STACK_BYTES)) };
        set_signal_mask(libc::SIG_SETMASK, old);
    }
    stack.is_taken.store(false, Release);
}

/// The threads that held stacks are gone.
pub(super) fn reset_in_child() {
    STACKS.iter().for_each(|stack| stack.is_taken.store(false, Relaxed));
}
