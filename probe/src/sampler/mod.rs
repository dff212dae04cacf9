//! Sampling a process's allocations by their bytes, each under the stack that made it.
//!
//! A sample runs inside `malloc`, on any stack. It takes no lock but that of its own tables, and follows the program's
//! pointers only through the kernel. The tables come from Rust's global allocator, which must not be `malloc`.

// The layers, bottom up. Each imports only from those before it.
mod budget;
mod growth;

mod countdown;
mod scratch;
pub mod tracking;

mod interpreter;
mod sites;

pub use crate::unwind::note_unload;
pub use countdown::Countdown;
pub use interpreter::follow_python;
pub use sites::forget;

use crate::board::Slot;
use crate::cpython::Stack;
use crate::unwind::{Registers, Unwinder};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use millpond::__private::sampling::{Pick, Resource};
use millpond::__private::system::{keeping_errno, now_ms};
use std::time::Instant;

/// How many threads are inside `fork`. A child has its parent's board until its handler has run, so no sample is taken then.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// Which native frames a sample gets.
#[derive(Clone, Copy)]
pub struct NativeFrames {
    /// The most for a stack that has Python frames.
    pub under_python: usize,
    /// Whether an address is in the allocator's own code, which is left out.
    pub is_ours: fn(usize) -> bool,
}

/// Enters `block`, unless it is 0, under the calling thread's stack. It is published before the caller can fill it.
#[inline(never)]
pub fn record(countdown: &Countdown, block: usize, pick: Pick, resource: Resource, native: NativeFrames) {
    if block == 0 || FORKS.load(Relaxed) > 0 || !sites::is_wanted(pick.weight) {
        return;
    }
    let (registers, size) = (Registers::here(), countdown.size.get());
    let capture = |unwinder: &mut Unwinder| {
        let sites = sites::open()?;
        let stack = interpreter::current().map_or(Stack::EMPTY, |(python, thread)| {
            sites.publish_interpreter(python);
            python.capture(thread, |frame| sites.name_frame(&python, frame))
        });
        let mut slot = Slot::new(resource, stack.frames(), stack.own);
        let most = if stack.frames().is_empty() { usize::MAX } else { native.under_python };
        if most > 0 {
            unwinder.walk(registers, |address| {
                (native.is_ours)(address) || (slot.push_address(address as u64) && slot.addresses().len() < most)
            });
        }
        sites.add(block, size, pick.weight, &slot)
    };
    keeping_errno(|| {
        let began = Instant::now();
        countdown.is_busy.set(true);
        scratch::run(|unwinder| _ = capture(unwinder));
        countdown.is_busy.set(false);
        let (took_ns, worked) = (began.elapsed().as_nanos() as u64, budget::worked_ns());
        let worked_ns = worked.saturating_sub(countdown.worked_ns.replace(worked));
        if countdown.is_for_growth.take() {
            growth::GROWTH.charge(took_ns, now_ms());
        } else {
            budget::charge(&budget::Sample { row: pick.row, size, took_ns, worked_ns });
        }
    });
}

/// A `fork` handler. It waits for no sample: the child leaves all that one may have been writing.
pub extern "C" fn before_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// A `fork` handler.
pub extern "C" fn after_fork_in_parent() {
    FORKS.fetch_sub(1, Relaxed);
}

/// For a `fork` handler, with the forking thread's state.
pub fn after_fork_in_child(countdown: &Countdown) {
    sites::reset_in_child();
    scratch::reset_in_child();
    interpreter::note_main_thread();
    countdown.restart_in_child();
    FORKS.store(0, Relaxed);
}
