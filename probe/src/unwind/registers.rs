//! The registers that unwinding follows.

use core::arch::naked_asm;
use gimli::Register;

#[cfg(target_arch = "x86_64")]
pub(super) const STACK_POINTER: Register = gimli::X86_64::RSP;
#[cfg(target_arch = "x86_64")]
pub(super) const FRAME_POINTER: Register = gimli::X86_64::RBP;
#[cfg(target_arch = "x86_64")]
pub(super) const RETURN_ADDRESS: Register = gimli::X86_64::RA;
#[cfg(target_arch = "aarch64")]
pub(super) const STACK_POINTER: Register = gimli::AArch64::SP;
#[cfg(target_arch = "aarch64")]
pub(super) const FRAME_POINTER: Register = gimli::AArch64::X29;
#[cfg(target_arch = "aarch64")]
pub(super) const RETURN_ADDRESS: Register = gimli::AArch64::X30;

/// On aarch64 the bits above these may hold a signature.
pub(super) const ADDRESS_BITS: usize = if cfg!(target_arch = "aarch64") { (1 << 48) - 1 } else { usize::MAX };

/// Those of a function at a call.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Registers {
    /// Where the call returns to.
    pub(super) address: usize,
    pub(super) stack: usize,
    pub(super) frame: usize,
}

#[unsafe(naked)]
extern "C" fn store(registers: &mut Registers) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "mov rax, [rsp]",
        "mov [rdi], rax",
        "lea rax, [rsp + 8]",
        "mov [rdi + 8], rax",
        "mov [rdi + 16], rbp",
        "ret"
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x1, sp", "stp x30, x1, [x0]", "str x29, [x0, 16]", "ret");
}

impl Registers {
    /// They lead to the callers for as long as the function that this is inlined in has not returned.
    #[inline(always)]
    pub(crate) fn here() -> Self {
        let mut registers = Self::default();
        store(&mut registers);
        registers
    }
}
