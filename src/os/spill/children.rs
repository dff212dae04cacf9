//! Whether any forked descendant still has a copy of this process's memory.
//!
//! The kernel counts who has a System V segment attached, through `fork`, `exec` and exit. That needs no descriptor.

use crate::os::checked;
use crate::sync::plain::Status;
use core::mem::MaybeUninit;

/// The kernel has refused a segment.
const UNKNOWN: u32 = (1 << 31) + 1;

/// The segment's id plus 1, or 0 before there is one.
static SEGMENT: Status = Status::new();

/// Counts the children that are forked from now on.
pub(crate) fn start_counting() {
    if SEGMENT.get() == 0 {
        SEGMENT.replace(0, attach().map_or(UNKNOWN, |id| id as u32 + 1));
    }
}

/// For a child, which stays attached to its parent's segment.
#[cfg_attr(all(test, loom), expect(dead_code))]
pub(crate) fn forget() {
    SEGMENT.set(0);
}

/// False also if it cannot be told.
pub(crate) fn are_all_gone() -> bool {
    let id @ 1..UNKNOWN = SEGMENT.get() else { return false };
    let mut found = MaybeUninit::<libc::shmid_ds>::zeroed();
    // SAFETY: `found` is valid for writing.
    let _ = checked(|| unsafe { libc::shmctl((id - 1) as _, libc::IPC_STAT, found.as_mut_ptr()) } as isize);
    // SAFETY: it is all integers, and was zeroed.
    let found = unsafe { found.assume_init() };
    // In another namespace the id may be another segment's.
    found.shm_nattch == 1 && found.shm_cpid as u32 == std::process::id()
}

/// Returns the id of a new, empty segment that goes when the last process has left it.
fn attach() -> Option<usize> {
    // SAFETY: the call takes no pointers.
    let id = checked(|| unsafe { libc::shmget(libc::IPC_PRIVATE, 1, 0o444) } as isize).ok()?;
    // SAFETY: without an address nothing is replaced.
    let attached = checked(|| unsafe { libc::shmat(id as _, core::ptr::null(), libc::SHM_RDONLY) } as isize);
    // SAFETY: this command reads no pointer.
    crate::sync::keeping_errno(|| unsafe { libc::shmctl(id as _, libc::IPC_RMID, core::ptr::null_mut()) });
    attached.ok().map(|_| id)
}
