//! Which forks still have a descendant with a copy of this process's memory.
//!
//! The kernel counts who has a System V segment attached, through `fork`, `exec` and exit. That needs no descriptor. Only
//! one of a few such segments is inherited at a time, so each stands for a range of forks, which are numbered.

use crate::os::raw::{address_of, call};
use crate::os::{Span, memory};
use crate::sync::Relaxed;
use crate::sync::plain::{AtomicU32, AtomicUsize};
use core::mem::MaybeUninit;

const GROUPS: usize = 16;
/// The kernel has refused a segment, so these children never count as gone.
const UNKNOWN: u32 = u32::MAX;

/// The children of some forks in a row.
struct Group {
    /// Its segment's id plus 1, or 0 before there is one.
    segment: AtomicU32,
    address: AtomicUsize,
    forks: [AtomicU32; 2],
}

/// Valid when zeroed. One thread at a time uses it.
pub(crate) struct Children {
    /// The group that a new child joins, even one that is made without `fork`'s handlers.
    current: AtomicUsize,
    groups: [Group; GROUPS],
}

impl Group {
    fn is_empty(&self) -> bool {
        let segment = self.segment.load(Relaxed);
        if segment == 0 || segment == UNKNOWN {
            return segment == 0;
        }
        let mut found = MaybeUninit::<libc::shmid_ds>::zeroed();
        // SAFETY: `found` is valid for writing, is all integers, and was zeroed.
        let found = unsafe {
            let _ = call(
                libc::SYS_shmctl,
                [segment as usize - 1, libc::IPC_STAT as _, address_of(found.as_mut_ptr()), 0, 0],
            );
            found.assume_init()
        };
        // In another namespace the id may be another segment's.
        found.shm_nattch == 1 && found.shm_cpid as u32 == std::process::id()
    }

    fn set_inherited(&self, is_inherited: bool) -> bool {
        let (page, advice) = (memory::page_size(), if is_inherited { libc::MADV_DOFORK } else { libc::MADV_DONTFORK });
        // SAFETY: this advice leaves contents alone.
        unsafe { call(libc::SYS_madvise, [self.address.load(Relaxed), page, advice as _, 0, 0]) }.is_ok()
    }

    /// Gives it an empty segment, which goes when the last process has left it.
    fn attach(&self) -> Option<u32> {
        // SAFETY: without an address nothing is replaced, and the last command reads no pointer.
        let (id, attached) = unsafe {
            let id = call(libc::SYS_shmget, [libc::IPC_PRIVATE as _, 1, 0o444, 0, 0]).ok()?;
            let attached = call(libc::SYS_shmat, [id, 0, libc::SHM_RDONLY as _, 0, 0]);
            crate::sync::keeping_errno(|| libc::shmctl(id as _, libc::IPC_RMID, core::ptr::null_mut()));
            (id, attached)
        };
        self.address.store(attached.ok()?, Relaxed);
        Some(id as u32 + 1)
    }
}

impl Children {
    pub(crate) const fn new() -> Self {
        // SAFETY: it is all integers.
        unsafe { core::mem::zeroed() }
    }

    /// Before the fork with this number. With every group in use, it joins the last fork's.
    pub(crate) fn expect(&self, fork: u32) {
        let old = self.current.load(Relaxed);
        let Some(new) = (old..GROUPS).chain(0..old).find(|&index| self.groups[index].is_empty()) else { return };
        let group = &self.groups[new];
        if group.segment.load(Relaxed) == 0 {
            group.segment.store(group.attach().unwrap_or(UNKNOWN), Relaxed);
        } else if new != old && !group.set_inherited(true) {
            return;
        }
        self.groups[old].forks[1].store(fork - 1, Relaxed);
        if new != old && self.groups[old].segment.load(Relaxed) != UNKNOWN {
            self.groups[old].set_inherited(false);
        }
        group.forks.iter().zip([fork, u32::MAX]).for_each(|(end, fork)| end.store(fork, Relaxed));
        self.current.store(new, Relaxed);
    }

    /// The first and the last fork of each group that may still have a child.
    pub(crate) fn living(&self) -> [Option<[u32; 2]>; GROUPS] {
        self.groups
            .each_ref()
            .map(|group| (!group.is_empty()).then(|| group.forks.each_ref().map(|end| end.load(Relaxed))))
    }

    /// For a child, which stays attached to its parent's segment. The tests only pretend to be one.
    pub(crate) fn forget(&self) {
        for group in &self.groups {
            let (_, address) = (group.segment.swap(0, Relaxed), group.address.swap(0, Relaxed));
            if cfg!(any(test, fuzzing)) && address != 0 {
                // SAFETY: nothing reads the segment.
                unsafe { libc::shmdt(Span::at(address, 0).as_ptr()) };
            }
        }
    }
}

#[cfg(any(test, fuzzing))]
impl Drop for Children {
    fn drop(&mut self) {
        self.forget();
    }
}
