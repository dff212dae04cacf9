//! The calling thread's return addresses, by the unwind tables, which code has with or without frame pointers.
//!
//! The C++ runtime's unwinder trusts every return address and may take the loader's lock. This one takes no lock, and
//! copies the stack, the loader's list and the tables through the kernel. So a coroutine's junk, generated code or a library
//! that is being unloaded only ends the stack. gimli reads the tables, and what they say of each address is cached.

// The layers, bottom up. Each imports only from those before it.
mod checked;
mod registers;

mod objects;
mod rule;

#[cfg(test)]
mod tests;

pub(crate) use registers::Registers;

use checked::Checked;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use objects::Objects;
use rule::Rule;

const CACHED_RULES: usize = 1024;
/// A damaged table could lead in a circle.
const MAX_STEPS: usize = 256;

static UNLOADS: AtomicU32 = AtomicU32::new(0);

/// Tells every [`Unwinder`] that other code may now come to addresses that it knows.
pub fn note_unload() {
    UNLOADS.fetch_add(1, Relaxed);
}

/// What is remembered between stacks. It is valid when zeroed.
pub(crate) struct Unwinder {
    unloads: u32,
    objects: Objects,
    /// By a hash of the return address, which each entry has too.
    rules: [(usize, Rule); CACHED_RULES],
}

impl Unwinder {
    /// Gives `visit` each return address from `registers` outwards, while it returns true. It stops at the first that lies
    /// in no loaded file.
    pub(crate) fn walk(&mut self, mut registers: Registers, mut visit: impl FnMut(usize) -> bool) {
        let unloads = UNLOADS.load(Relaxed);
        if core::mem::replace(&mut self.unloads, unloads) != unloads {
            self.objects.clear();
            self.rules.fill((0, Rule::NO_CODE));
        }
        let thread = crate::memory::this_thread();
        let stack = Checked::<4096, 1>::new(thread);
        for _ in 0..MAX_STEPS {
            let rule = self.rule(thread, registers.address);
            if !rule.is_code() || !visit(registers.address) {
                return;
            }
            match rule.caller(registers, |address| stack.word(address)) {
                Some(caller) if caller != registers => registers = caller,
                _ => return,
            }
        }
    }

    fn rule(&mut self, thread: i32, address: usize) -> Rule {
        let index = address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - CACHED_RULES.ilog2());
        if self.rules[index].0 != address {
            // A return address is just after its call, which may be the function's last instruction.
            let (memory, call) = (Checked::new(thread), address.wrapping_sub(1));
            let object = self.objects.find(&memory, call);
            self.rules[index] =
                (address, object.map_or(Rule::NO_CODE, |object| Rule::read(&memory, object.tables, call)));
        }
        self.rules[index].1
    }
}
