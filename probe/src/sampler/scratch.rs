//! Stacks to take samples on, each with its own unwinder. A sample needs some 30 KiB, and a coroutine may have 16 in all.

use crate::unwind::Unwinder;
use core::alloc::Layout;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};
use millpond::__private::system::run_on_stack;

const STACK_BYTES: usize = 128 << 10;
/// A thread that finds them all in use takes no sample.
const COUNT: usize = 64;

/// Valid when zeroed.
#[repr(C, align(4096))]
struct Scratch {
    stack: [u8; STACK_BYTES],
    unwinder: Unwinder,
}

struct Place {
    is_taken: AtomicBool,
    /// Null until its first use. Only the thread that has taken the place uses it.
    scratch: AtomicPtr<Scratch>,
}

static PLACES: [Place; COUNT] =
    [const { Place { is_taken: AtomicBool::new(false), scratch: AtomicPtr::new(null_mut()) } }; _];

/// Runs `work` on another stack, if one is free.
pub(super) fn run(mut work: impl FnMut(&mut Unwinder)) {
    let Some(place) = PLACES.iter().find(|place| !place.is_taken.load(Relaxed) && !place.is_taken.swap(true, Acquire))
    else {
        return;
    };
    if place.scratch.load(Relaxed).is_null() {
        // SAFETY: the layout is not empty.
        place.scratch.store(unsafe { std::alloc::alloc_zeroed(Layout::new::<Scratch>()) }.cast(), Relaxed);
    }
    let scratch = place.scratch.load(Relaxed);
    if !scratch.is_null() {
        // SAFETY: this thread has taken the place.
        let unwinder = unsafe { &mut (*scratch).unwinder };
        // SAFETY: as above, and the stack ends on a page boundary.
        unsafe { run_on_stack(scratch.cast::<u8>().wrapping_add(STACK_BYTES), || work(unwinder)) };
    }
    place.is_taken.store(false, Release);
}

/// The threads that had taken places are gone, and may have left their unwinders half written.
pub(super) fn reset_in_child() {
    for place in PLACES.iter().filter(|place| place.is_taken.load(Relaxed)) {
        place.scratch.store(null_mut(), Relaxed);
        place.is_taken.store(false, Relaxed);
    }
}
