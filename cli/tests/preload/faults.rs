//! Each system call that the heap makes, refused by the kernel for good.

use crate::support::*;
use libc::{ENOMEM, ENOSYS, EPERM};
use rustix::process::{Resource, getrlimit};

/// Reaches growth, moves, trades, holes and trimming.
fn work() {
    let mut blocks = SIZES.map(|size| fill(24 * MIB, size));
    blocks.iter_mut().for_each(|blocks| blocks.retain(|_| fastrand::u8(..3) == 0));
    churn(150, 24);
    c!(malloc_trim(0));
    churn(2000, 15);
}

/// Once from the start, and once in mid-run.
fn work_without(call: libc::c_long, error: i32) {
    // Finds out here whether the case has to be skipped, which a child could not report.
    refuse(libc::SYS_getpgid, EPERM);
    in_child(|| {
        refuse(call, error);
        work();
    });
    work();
    let kept = SIZES.map(Block::new);
    refuse(call, error);
    work();
    drop(kept);
}

cases! {
    fn without_madvise() { work_without(libc::SYS_madvise, EPERM) }
    fn without_mremap() { work_without(libc::SYS_mremap, ENOSYS) }
    fn when_mremap_is_out_of_memory() { work_without(libc::SYS_mremap, ENOMEM) }
    fn without_munmap() { work_without(libc::SYS_munmap, ENOMEM) }
    fn without_mprotect() { work_without(libc::SYS_mprotect, ENOMEM) }
    fn without_mincore() { work_without(libc::SYS_mincore, ENOSYS) }
    fn without_membarrier() { work_without(libc::SYS_membarrier, ENOSYS) }
    fn without_process_vm_readv() { work_without(libc::SYS_process_vm_readv, EPERM) }
    fn without_futex() { work_without(libc::SYS_futex, ENOSYS) }
    fn without_openat() { work_without(libc::SYS_openat, EPERM) }
    fn without_prctl() { work_without(libc::SYS_prctl, EPERM) }

    /// A new thread asks whether the owners of other caches have ended. A refusal must not be taken for a yes.
    fn without_tgkill() {
        refuse(libc::SYS_tgkill, EPERM);
        let all_started = std::sync::Barrier::new(8);
        std::thread::scope(|scope| {
            for seed in 0..8 {
                let (has_cache, all_started) = (std::sync::mpsc::channel(), &all_started);
                scope.spawn(move || {
                    fastrand::seed(seed);
                    churn(2000, 10);
                    // It waits in this thread's bin, where no other thread may find it.
                    let own = c!(malloc(48));
                    c!(free(own));
                    has_cache.0.send(()).unwrap();
                    all_started.wait();
                    assert_eq!(c!(malloc(48)), own);
                    churn(20_000, 10);
                });
                has_cache.1.recv().unwrap();
            }
        });
    }

    /// An error number of 0 is success.
    fn when_madvise_only_pretends() {
        refuse(libc::SYS_madvise, 0);
        work();
    }

    fn nothing_spills_when_madvise_only_pretends() {
        refuse(libc::SYS_madvise, 0);
        let output = std::process::Command::new("true").env("MILLPOND_SPILL", SCRATCH).output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && errors.contains("nothing will spill: this system ignores"), "{errors}");
    }

    fn without_mmap() {
        let mut kept = SIZES.map(Block::new);
        burst();
        refuse(libc::SYS_mmap, ENOMEM);
        Block::zeroed(MIB);
        assert!(!kept[2].reserve(1000 * MIB) && errno() == ENOMEM);
        assert!(c!(malloc(1000 * MIB)).is_null() && errno() == ENOMEM);
    }

    fn without_descriptors() {
        let allowed = getrlimit(Resource::Nofile).current;
        limit(Resource::Nofile, Some(0));
        work();
        in_child(work);
        limit(Resource::Nofile, allowed);
        use_lightly_until_lean();
    }

    fn without_threads() {
        refuse(libc::SYS_clone3, ENOSYS);
        refuse(libc::SYS_clone, libc::EAGAIN);
        burst();
        use_lightly_until_lean();
    }
}
