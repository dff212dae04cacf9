//! The program's own calls that change the pages of its blocks.
//!
//! glibc unmaps a large block when it is freed, so programs get away with not undoing those. We keep the pages, and reset
//! the blocks that were changed. On spilled pages, many such calls would mean something else.

use super::HEAP;
use crate::heap::map::{ADDRESS_LIMIT, MAP};
use crate::heap::pages::ZoneId;
use crate::heap::spill::Change;
use crate::os::backing::{self, CHUNK};
use crate::os::{Errno, Span, imports, memory, process};
use crate::sync::plain::{AtomicUsize, Status};
use crate::sync::{Relaxed, keeping_errno};
use core::ffi::{CStr, c_int, c_long};

/// Stands for `syscall`, whose first argument is the number.
const ANY: c_long = -1;
/// Stands for `clone`, whose child runs a function on a stack of its own.
const CLONE_FUNCTION: c_long = -2;
/// `_Fork` makes this call, or where there is none the `clone` that does the same.
#[cfg(target_arch = "x86_64")]
const FORK: c_long = libc::SYS_fork;
#[cfg(not(target_arch = "x86_64"))]
const FORK: c_long = -3;

/// The C functions that the heap has to hear of, with their system calls.
pub const HOOKED: [(&CStr, c_long); 14] = [
    (c"syscall", ANY),
    (c"mmap", libc::SYS_mmap),
    (c"mmap64", libc::SYS_mmap),
    (c"mprotect", libc::SYS_mprotect),
    (c"pkey_mprotect", libc::SYS_pkey_mprotect),
    (c"madvise", libc::SYS_madvise),
    (c"mlock", libc::SYS_mlock),
    (c"mlock2", libc::SYS_mlock2),
    (c"mlockall", libc::SYS_mlockall),
    (c"munlockall", libc::SYS_munlockall),
    (c"_exit", libc::SYS_exit_group),
    (c"_Exit", libc::SYS_exit_group),
    (c"_Fork", FORK),
    (c"clone", CLONE_FUNCTION),
];

/// Those that go to [`follow`].
const FOLLOWED: core::ops::Range<usize> = 1..12;

/// Each of those can be called as this, since they take and return only integers. A thread may be cancelled in one.
type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize, usize, usize) -> isize;

/// Where the calls go on to.
///
/// # Safety
/// An address is that of the function with this index in [`HOOKED`].
pub unsafe trait Next {
    /// `None` if there is no such function.
    fn address(index: usize) -> Option<usize>;
}

/// Takes the place of the function with this index in [`HOOKED`].
///
/// # Safety
/// As for that function.
pub unsafe extern "C-unwind" fn hook<N: Next, const INDEX: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    g: usize,
) -> isize {
    let Some(next) = N::address(INDEX) else { return to_c(Err(libc::ENOSYS)) };
    // SAFETY: the promises of `N` and of our caller.
    unsafe {
        let next = core::mem::transmute::<usize, Function>(next);
        let copies_memory = |flags: usize| flags & libc::CLONE_VM as usize == 0 && HEAP.store.files().spill.is_on();
        match HOOKED[INDEX].1 {
            CLONE_FUNCTION if a != 0 && copies_memory(c) => clone(a, d, &|run, with| next(run, b, c, with, e, f, g)),
            CLONE_FUNCTION => next(a, b, c, d, e, f, g),
            FORK if copies_memory(0) => fork(&|| next(a, b, c, d, e, f, g)),
            FORK => next(a, b, c, d, e, f, g),
            ANY if flags_of_fork(a as c_long, b, c).is_some_and(copies_memory) => fork(&|| next(a, b, c, d, e, f, g)),
            ANY if HOOKED[FOLLOWED].iter().all(|&(_, number)| number != a as c_long) => next(a, b, c, d, e, f, g),
            ANY => follow(a as c_long, [b, c, d, e], &|start, len| next(a, start, len, d, e, f, g)),
            number => follow(number, [a, b, c, d], &|start, len| next(start, len, c, d, e, f, g)),
        }
    }
}

fn to_c(result: Result<usize, Errno>) -> isize {
    // SAFETY: `errno` is this thread's own.
    result.inspect_err(|&error| unsafe { *libc::__errno_location() = error }).map_or(-1, usize::cast_signed)
}

/// The flags of a system call that makes a process or a thread.
///
/// # Safety
/// `first` and `second` are valid arguments of that call.
#[inline(always)]
unsafe fn flags_of_fork(number: c_long, first: usize, second: usize) -> Option<usize> {
    match number {
        FORK if FORK > 0 => Some(0),
        libc::SYS_clone => Some(first),
        // SAFETY: the flags are the first word of the record. Programs pass none to learn whether the call exists.
        libc::SYS_clone3 if first != 0 && second != 0 => Some(unsafe { *Span::at(first, 8).as_ptr() }),
        _ => None,
    }
}

/// For a call that returns 0 in a child, and runs no `fork` handlers.
#[inline(never)]
fn fork(call: &dyn Fn() -> isize) -> isize {
    let (result, error) = HEAP.store.files().fork_without_handlers(&|| keeping_errno(call));
    if result as c_int == -1 { to_c(Err(error)) } else { result }
}

/// What the child of `clone` finds in its copy of the caller's stack.
struct Start {
    function: unsafe extern "C-unwind" fn(usize) -> c_int,
    argument: usize,
    signals: libc::sigset_t,
}

/// `next` makes the call with another function and argument.
///
/// # Safety
/// `function` and `argument` are those of a call to `clone` that copies the memory.
#[inline(never)]
unsafe fn clone(function: usize, argument: usize, next: &dyn Fn(usize, usize) -> isize) -> isize {
    unsafe extern "C-unwind" fn in_child(start: &Start) -> c_int {
        // SAFETY: this is the child of the call below, which would have run that function with those signals.
        unsafe {
            HEAP.store.files().leave_fork_as_child();
            libc::pthread_sigmask(libc::SIG_SETMASK, &start.signals, core::ptr::null_mut());
            (start.function)(start.argument)
        }
    }
    // SAFETY: the caller's promise, and zero is a valid set of signals, which the call replaces.
    let start = unsafe {
        let mut signals = core::mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, core::ptr::null(), &mut signals);
        Start {
            function: core::mem::transmute::<usize, unsafe extern "C-unwind" fn(usize) -> c_int>(function),
            argument,
            signals,
        }
    };
    fork(&|| next(in_child as *const () as usize, core::ptr::from_ref(&start).expose_provenance()))
}

/// `next` makes the call with other values for its first two arguments.
///
/// # Safety
/// The program may make that call.
#[inline(never)]
unsafe fn follow(
    number: c_long,
    [start, len, third, fourth]: [usize; 4],
    next: &dyn Fn(usize, usize) -> isize,
) -> isize {
    let (files, value) = (HEAP.store.files(), third as c_int);
    let call = |start, len| match keeping_errno(|| next(start, len)) {
        // No address ends in these bits, and most of the functions leave the upper ones undefined.
        (result, error) if result as c_int == -1 => Err(error),
        (result, _) => Ok(if number == libc::SYS_mmap { result.cast_unsigned() } else { 0 }),
    };
    let change = match number {
        libc::SYS_mmap => (fourth as c_int & libc::MAP_FIXED != 0).then_some(Change::Replace),
        libc::SYS_pkey_mprotect if fourth as c_int != -1 => Some(Change::Other("pkey_mprotect")),
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => Some(Change::Protect(value)),
        libc::SYS_madvise => Some(Change::Advise(value)),
        libc::SYS_mlock | libc::SYS_mlock2 => Some(Change::Lock(number == libc::SYS_mlock || value == 0)),
        libc::SYS_mlockall => return to_c(files.lock_all(start as c_int, &|| call(start, len))),
        libc::SYS_munlockall => return to_c(files.lock_all(0, &|| call(start, len))),
        _ => {
            check_at_exit();
            None
        }
    };
    let Some(change) = change else { return next(start, len) };
    match change {
        Change::Protect(protection) => report_protection(start, len, protection),
        Change::Advise(advice) => report_advice(start, len, advice),
        _ => {}
    }
    // Only `mlock` takes an address that is not a page's.
    let is_valid = |&end: &usize| {
        len > 0
            && end <= ADDRESS_LIMIT
            && (matches!(change, Change::Lock(_)) || start.is_multiple_of(memory::page_size()))
    };
    let span = start.checked_add(len).filter(is_valid).map(|end| Span { start, end }.outer(memory::page_size()));
    match span.filter(|&span| files.has_any_of(span)) {
        // SAFETY: the caller's promise.
        Some(span) => to_c(unsafe { files.follow(span, change, &|part| call(part.start, part.len())) }),
        None => next(start, len),
    }
}

extern "C" fn check_at_exit() {
    if HEAP.store.files().spill.has_files() {
        HEAP.store.files().end_if_data_is_lost();
    }
}

/// The definitions that the imports of a Rust program or library had.
struct Imported;

static IMPORTED: [AtomicUsize; HOOKED.len()] = [const { AtomicUsize::new(0) }; _];

// SAFETY: each is found by its name.
unsafe impl Next for Imported {
    fn address(index: usize) -> Option<usize> {
        Some(IMPORTED[index].load(Relaxed)).filter(|&address| address != 0)
    }
}

/// For a heap that may spill from now on. The preloaded library defines the functions itself.
pub(super) fn listen_for_spilling() {
    macro_rules! hooks {
        ($($index:literal)*) => { [$(hook::<Imported, $index> as Function),*] };
    }
    static IS_LISTENING: Status = Status::new();
    if !IS_LISTENING.replace(0, 1) {
        return;
    }
    process::at_exit(check_at_exit);
    if !process::is_the_malloc() {
        let hooks: [Function; HOOKED.len()] = hooks!(0 1 2 3 4 5 6 7 8 9 10 11 12 13);
        IMPORTED.iter().zip(HOOKED).for_each(|(next, (name, _))| next.store(imports::next_definition(name), Relaxed));
        let index_of = |name: &CStr| HOOKED.iter().position(|&(hooked, _)| hooked == name);
        let replacement = |name: &CStr| index_of(name).filter(|&index| Imported::address(index).is_some());
        // SAFETY: each hook is for the function of its name, and only this thread gets here.
        unsafe { imports::redirect(|name| Some(hooks[replacement(name)?] as usize)) };
    }
}

/// Promises that every call of those functions through libc goes through a [`hook`].
pub fn promise_to_report_changes() {
    HEAP.large.note_that_changes_are_reported();
}

fn is_ours(address: usize) -> bool {
    ZoneId::at(address).is_some() || MAP.is_spilled(address)
}

fn in_heap(start: usize, len: usize) -> Option<Span> {
    start.checked_add(len).filter(|_| is_ours(start)).map(|end| Span { start, end: end.min(ADDRESS_LIMIT) })
}

fn report_protection(start: usize, len: usize, protection: c_int) {
    in_heap(start, len).filter(|_| protection != libc::PROT_READ | libc::PROT_WRITE).inspect(|&span| mark(span));
}

/// The heap's own calls come here too.
fn report_advice(start: usize, len: usize, advice: c_int) {
    let is_lasting = |span: &Span| match advice {
        libc::MADV_DONTFORK | libc::MADV_WIPEONFORK | libc::MADV_DONTDUMP => true,
        libc::MADV_HUGEPAGE | libc::MADV_NOHUGEPAGE => {
            ours(*span).any(|chunk| backing::is_huge(chunk.start) != (advice == libc::MADV_HUGEPAGE))
        }
        _ => false,
    };
    in_heap(start, len).filter(is_lasting).inspect(|&span| mark(span));
}

fn ours(span: Span) -> impl Iterator<Item = Span> {
    span.pieces(CHUNK).take_while(|piece| is_ours(piece.start))
}

fn mark(span: Span) {
    ours(span).for_each(|piece| MAP.mark_changed(piece));
}
