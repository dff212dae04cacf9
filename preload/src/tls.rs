//! A word of initial-exec thread-local storage.
//!
//! In a shared library `thread_local!` goes through `__tls_get_addr`, which is slow and may call `malloc`.

use core::arch::{asm, global_asm};
use heap::__private::heap::Slot;

/// The zeroed bytes that follow the word, for the sampler.
pub(crate) const EXTRA_BYTES: usize = if cfg!(feature = "stacks") { 832 } else { 0 };

global_asm!(
    ".pushsection .tbss,\"awT\",@nobits",
    ".balign 8",
    ".globl millpond_thread_word",
    ".hidden millpond_thread_word",
    ".type millpond_thread_word, @tls_object",
    ".size millpond_thread_word, {len}",
    "millpond_thread_word: .zero {len}",
    ".popsection",
    len = const size_of::<usize>() + EXTRA_BYTES,
);

pub(crate) struct Tls;

// SAFETY: the word is in `.tbss`, so each thread has its own, zeroed, for all its life. Nothing else names it.
#[cfg(target_arch = "x86_64")]
unsafe impl Slot for Tls {
    #[inline(always)]
    fn get() -> usize {
        let word;
        // SAFETY: this is the ABI's initial-exec sequence, and only reads.
        unsafe {
            asm!(
                "mov {0}, qword ptr [rip + millpond_thread_word@GOTTPOFF]",
                "mov {0}, qword ptr fs:[{0}]",
                out(reg) word,
                options(nostack, readonly, pure, preserves_flags),
            );
        }
        word
    }

    fn address() -> *mut usize {
        let address;
        // SAFETY: this is the ABI's initial-exec sequence, and only reads.
        unsafe {
            asm!(
                "mov {0}, qword ptr fs:[0]",
                "add {0}, qword ptr [rip + millpond_thread_word@GOTTPOFF]",
                out(reg) address,
                options(nostack, readonly, pure),
            );
        }
        address
    }
}

// SAFETY: the word is in `.tbss`, so each thread has its own, zeroed, for all its life. Nothing else names it.
#[cfg(target_arch = "aarch64")]
unsafe impl Slot for Tls {
    #[inline(always)]
    fn get() -> usize {
        // SAFETY: the word is this thread's own.
        unsafe { Self::address().read() }
    }

    #[inline(always)]
    fn address() -> *mut usize {
        let address;
        // SAFETY: this is the ABI's initial-exec sequence, and only reads.
        unsafe {
            asm!(
                "mrs {0}, tpidr_el0",
                "adrp {1}, :gottprel:millpond_thread_word",
                "ldr {1}, [{1}, :gottprel_lo12:millpond_thread_word]",
                "add {0}, {0}, {1}",
                out(reg) address,
                out(reg) _,
                options(nostack, readonly, pure, preserves_flags),
            );
        }
        address
    }
}
