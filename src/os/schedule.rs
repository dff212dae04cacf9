//! Where the calling thread runs, and with what priority.

use super::{checked, read_start};
use crate::sync::Relaxed;
use crate::sync::plain::{AtomicIsize, AtomicU8};
use core::ffi::{c_int, c_long};

/// A seeded run, and loom's replay of a schedule, have to take the same steps wherever the kernel puts their threads.
const IS_SIMULATED: bool = cfg!(any(test, fuzzing));

#[cfg(any(test, fuzzing))]
crate::sync::per_thread! {
    static SIMULATED_CPU: core::cell::Cell<usize> = core::cell::Cell::new(0);
}

#[cfg(any(test, fuzzing))]
pub(crate) fn simulate_cpu(cpu: usize) {
    SIMULATED_CPU.with(|simulated| simulated.set(cpu));
}

#[cfg(any(test, fuzzing))]
pub(crate) fn cpu() -> usize {
    SIMULATED_CPU.with(core::cell::Cell::get)
}

/// The processor that this thread is on, or 0 if that is unknown. It usually takes no system call.
#[cfg(not(any(test, fuzzing)))]
pub(crate) fn cpu() -> usize {
    // SAFETY: the call has no preconditions.
    crate::sync::keeping_errno(|| unsafe { libc::sched_getcpu() }).0.max(0) as usize
}

/// Whether the machine has several NUMA nodes.
pub(crate) fn has_several_nodes() -> bool {
    /// 0 until it is known, and then 1 or 2.
    static NODES: AtomicU8 = AtomicU8::new(0);
    if NODES.load(Relaxed) == 0 {
        let mut text = [0u8; 8];
        read_start(c"/sys/devices/system/node/online", &mut text);
        NODES.store(1 + u8::from(text.contains(&b'-') || text.contains(&b',')), Relaxed);
    }
    NODES.load(Relaxed) == 2 && !IS_SIMULATED
}

/// The NUMA node that this thread is on. The kernel is asked once for each processor.
#[inline]
pub(crate) fn node() -> u8 {
    /// A processor's node plus 1, or 0 until it is known.
    static BY_CPU: [AtomicU8; 4096] = [const { AtomicU8::new(0) }; _];
    if !has_several_nodes() {
        return 0;
    }
    let known = BY_CPU.get(cpu()).and_then(|node| node.load(Relaxed).checked_sub(1));
    known.unwrap_or_else(|| {
        let (mut cpu, mut node) = (0u32, 0u32);
        // SAFETY: both words are valid for writing.
        if checked(|| unsafe { libc::syscall(libc::SYS_getcpu, &raw mut cpu, &raw mut node, 0usize) } as _).is_ok() {
            BY_CPU.get(cpu as usize).inspect(|entry| entry.store((node as u8).wrapping_add(1), Relaxed));
        }
        node as u8
    })
}

/// Makes a call that takes no pointers.
fn call(number: c_long, first: usize, second: usize, third: isize) -> Option<usize> {
    // SAFETY: the callers' calls take integers only.
    checked(|| unsafe { libc::syscall(number, first, second, third) } as isize).ok()
}

/// Of a thread, where 0 is the calling one.
fn nice(thread: u32) -> Option<isize> {
    // The bare call answers with 20 minus the value.
    call(libc::SYS_getpriority, libc::PRIO_PROCESS as _, thread as _, 0).map(|answer| 20 - answer as isize)
}

fn policy(thread: u32) -> Option<c_int> {
    call(libc::SYS_sched_getscheduler, thread as _, 0, 0).map(|policy| policy as c_int & !libc::SCHED_RESET_ON_FORK)
}

/// The nice value with which the program started.
static FIRST_NICE: AtomicIsize = AtomicIsize::new(0);

/// To be called when this code is loaded.
pub(crate) fn note_first_nice() {
    FIRST_NICE.store(nice(std::process::id()).unwrap_or(0), Relaxed);
}

/// Whether this thread has given up priority that the main thread has kept, and a new thread could not regain it.
pub(crate) fn is_stuck_below_main_thread() -> bool {
    let (main, idle) = (std::process::id(), Some(libc::SCHED_IDLE));
    let is_nicer = nice(0).zip(nice(main)).is_some_and(|(own, main)| own > main);
    (is_nicer || (policy(0) == idle && policy(main) != idle)) && call(libc::SYS_geteuid, 0, 0, 0) != Some(0)
}

/// Undoes what a new thread has inherited from its maker, as far as the kernel allows. It gets the ordinary policy, the
/// nice value with which the program started, and the main thread's processors beside its own.
pub(crate) fn become_ordinary() {
    let (main, first_nice) = (std::process::id(), FIRST_NICE.load(Relaxed));
    if nice(0) != Some(first_nice) {
        call(libc::SYS_setpriority, libc::PRIO_PROCESS as _, 0, first_nice);
    }
    if policy(0) != Some(libc::SCHED_OTHER) {
        let priority: c_int = 0;
        // SAFETY: the kernel's `sched_param` is one integer.
        let _ =
            checked(|| unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_OTHER, &priority) } as _);
    }
    let [own, mains] = [0, main].map(|thread| {
        let mut set = [0u64; 64];
        // SAFETY: `set` is valid for writing its length.
        let _ =
            checked(
                || unsafe { libc::syscall(libc::SYS_sched_getaffinity, thread, size_of_val(&set), &raw mut set) } as _
            );
        set
    });
    let both: [u64; 64] = core::array::from_fn(|word| own[word] | mains[word]);
    if both != own {
        // SAFETY: `both` is valid for reading its length.
        let _ = checked(|| unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(&both), &both) } as _);
    }
}
