//! Stacks to take samples on. A sample needs some 20 KiB, and a coroutine may have 16 in all.

use super::mappings;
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

/// Runs `work` on another stack, if one is free.
pub(super) fn run(work: impl FnMut()) {
    let Some(stack) = STACKS.iter().find(|stack| !stack.is_taken.load(Relaxed) && !stack.is_taken.swap(true, Acquire))
    else {
        return;
    };
    if stack.base.load(Relaxed).is_null() {
        stack.base.store(mappings::map(STACK_BYTES), Relaxed);
    }
    let base = stack.base.load(Relaxed);
    if !base.is_null() {
        // SAFETY: this thread has taken the stack, whose end is on a page boundary.
        unsafe { heap::__private::run_on_stack(base.wrapping_add(STACK_BYTES), work) };
    }
    stack.is_taken.store(false, Release);
}

/// The threads that held stacks are gone.
pub(super) fn reset_in_child() {
    STACKS.iter().for_each(|stack| stack.is_taken.store(false, Relaxed));
}
