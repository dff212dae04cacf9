//! Learning that a spill file has lost data, for a process and all that it forks.

use crate::os::raw::call;
use crate::os::{Errno, Span, memory};
use crate::sync::plain::{AtomicU32, Published, Status};
use crate::sync::{Relaxed, keeping_errno};
use core::cell::UnsafeCell;
use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;

/// `EX_IOERR`.
pub const LOST_DATA_STATUS: c_int = 74;

/// The kernel reports a failed write once, to whoever asks first. Relatives read it here.
static SHARED_ERROR: Published<AtomicU32> = Published::new();

fn shared_error() -> Option<&'static AtomicU32> {
    // SAFETY: it is null, or a page that is never unmapped.
    unsafe { SHARED_ERROR.get().as_ref() }
}

pub(super) fn share_with_children() -> Result<(), Errno> {
    if shared_error().is_none() {
        let (len, flags) = (memory::page_size(), libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: without `MAP_FIXED` nothing is replaced.
        let start = unsafe { call(libc::SYS_mmap, [0, len, super::pages::READ_WRITE as _, flags as _, usize::MAX]) }?;
        SHARED_ERROR.replace(core::ptr::null_mut(), Span::at(start, len).as_ptr());
    }
    Ok(())
}

pub(crate) fn note(error: Errno) {
    shared_error().inspect(|word| word.store(error as u32, Relaxed));
}

pub(crate) fn noted() -> Option<Errno> {
    Some(shared_error()?.load(Relaxed) as Errno).filter(|&error| error != 0)
}

/// Runs no handler, and leaves no core.
pub(crate) fn exit() -> ! {
    // SAFETY: the call takes no pointers.
    let _ = unsafe { call(libc::SYS_exit_group, [LOST_DATA_STATUS as _, 0, 0, 0, 0]) };
    std::process::abort()
}

/// What `SIGBUS` did before, and what is told of its address first.
struct Earlier(UnsafeCell<MaybeUninit<(libc::sigaction, Visit)>>);
type Visit = fn(usize);

// SAFETY: one thread writes it, before the handler that reads it is set.
unsafe impl Sync for Earlier {}

static EARLIER: Earlier = Earlier(UnsafeCell::new(MaybeUninit::uninit()));

/// From the first call on, `visit` gets the address of each bus error. If it returns, the signal does what it did before.
#[inline(never)]
pub(crate) fn catch_bus_errors(visit: Visit) {
    static IS_CAUGHT: Status = Status::new();
    // SAFETY: only this thread gets here, zero is valid for each field, and the handler has the type that the flag says.
    let catch = || unsafe {
        let (earlier, _) = (*EARLIER.0.get()).write((core::mem::zeroed(), visit));
        libc::sigaction(libc::SIGBUS, core::ptr::null(), earlier);
        let sa_flags = (earlier.sa_flags | libc::SA_SIGINFO) & !libc::SA_RESETHAND;
        let own = libc::sigaction { sa_sigaction: (on_bus_error as *const ()).addr(), sa_flags, ..*earlier };
        libc::sigaction(libc::SIGBUS, &own, core::ptr::null_mut());
    };
    IS_CAUGHT.replace(0, 1).then(|| keeping_errno(catch));
}

unsafe extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: `EARLIER` was written before this handler was set, the kernel passes a record, and a handler that takes only the
    // number ignores the other arguments.
    unsafe {
        let ((earlier, visit), is_fault) = ((*EARLIER.0.get()).assume_init_ref(), (*info).si_code > 0);
        if (*info).si_code == libc::BUS_ADRERR {
            visit((*info).si_addr().addr());
        }
        if earlier.sa_sigaction > libc::SIG_IGN && earlier.sa_flags & libc::SA_RESETHAND == 0 {
            core::mem::transmute::<usize, Handler>(earlier.sa_sigaction)(signal, info, context);
        } else {
            // A fault happens again once this returns.
            keeping_errno(|| {
                (libc::sigaction(signal, earlier, core::ptr::null_mut()), is_fault || libc::raise(signal) == 0)
            });
        }
    }
}
