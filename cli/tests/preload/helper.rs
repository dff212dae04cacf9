//! The helper thread, which no program should notice.

use crate::support::*;
use procfs::process::{Process, Task};
use std::os::fd::AsRawFd;
use std::thread;
use std::time::Duration;

fn helper() -> Option<Task> {
    Process::myself()
        .unwrap()
        .tasks()
        .unwrap()
        .flatten()
        .find(|task| task.stat().is_ok_and(|stat| stat.comm == "millpond"))
}

fn start_helper() -> Task {
    burst();
    eventually("the helper started", || helper().is_some());
    helper().unwrap()
}

/// Has a thread of its own start the helper, after `change` has been made to that thread.
fn helper_started_after(change: fn() -> i32) -> procfs::process::Stat {
    let start = move || if change() == 0 { start_helper() } else { skip("the change is not allowed") };
    thread::spawn(start).join().unwrap().stat().unwrap()
}

fn set_policy(policy: i32, priority: i32) -> i32 {
    c!(sched_setscheduler(0, policy, std::ptr::from_ref(&priority).cast()))
}

fn need_root() {
    if c!(geteuid()) != 0 {
        skip("needs root");
    }
}

cases! {
    fn a_small_program_has_no_helper() {
        churn(5000, 17);
        assert_eq!(status().threads, 1);
    }

    fn the_helper_takes_no_signal_but_setgids() {
        let own_mask = status().sigblk;
        burst();
        eventually("the helper started", || helper().is_some());
        let blocked = helper().unwrap().status().unwrap().sigblk;
        let mut signals = (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
        assert!(signals.all(|signal| blocked >> (signal - 1) & 1 == 1 || [libc::SIGKILL, libc::SIGSTOP].contains(&signal)));
        assert_eq!((status().sigblk, c!(setgid(c!(getgid())))), (own_mask, 0));
    }

    #[set(MILLPOND_IDLE_MS = "100")]
    fn the_helper_sleeps_when_there_is_nothing_to_return() {
        burst();
        eventually("the helper started", || helper().is_some());

        // Counted without allocating, which would wake it. The helper is the only other thread.
        let switches = |who| {
            let mut usage = std::mem::MaybeUninit::<libc::rusage>::zeroed();
            c!(getrusage(who, usage.as_mut_ptr()));
            // SAFETY: it is all integers, and was zeroed.
            unsafe { usage.assume_init() }.ru_nvcsw
        };
        let wake_ups = || switches(libc::RUSAGE_SELF) - switches(libc::RUSAGE_THREAD);
        eventually("two seconds without a wake-up", || {
            let before = wake_ups();
            thread::sleep(Duration::from_secs(2));
            wake_ups() == before
        });
    }

    fn a_namespace_can_be_joined_and_the_helper_comes_back() {
        let own = std::fs::File::open("/proc/self/ns/mnt").unwrap();
        if c!(setns(own.as_raw_fd(), libc::CLONE_NEWNS)) != 0 {
            skip("setns is refused");
        }
        for _ in 0..3 {
            start_helper();
            assert_eq!(c!(setns(own.as_raw_fd(), libc::CLONE_NEWNS)), 0);
        }
    }

    /// The kernel refuses these flags to a process with a second thread, as it does a user namespace.
    fn unshare_finds_one_thread() {
        if c!(unshare(libc::CLONE_THREAD)) != 0 {
            skip("unshare is refused");
        }
        start_helper();
        assert_eq!(c!(unshare(libc::CLONE_THREAD | libc::CLONE_SIGHAND)), 0);
        assert!(resident_mib() < 20, "{} MiB stay while nobody would give them back", resident_mib());
    }

    /// Only this thread keeps the capability, so glibc would abort over a second one.
    fn privileges_can_be_dropped_in_steps() {
        need_root();
        start_helper();
        const NOBODY: u32 = 65534;
        let (header, set_gid) = ([0x2008_0522u32, 0], [1u32 << 6, 1 << 6, 0, 0, 0, 0]);
        // SAFETY: the first takes no pointers, and the second gets the kernel's header and its two sets.
        unsafe {
            libc::prctl(libc::PR_SET_KEEPCAPS, 1usize);
            if libc::setresuid(NOBODY, NOBODY, NOBODY) != 0 {
                skip("there is no second user");
            }
            burst();
            assert_eq!(libc::syscall(libc::SYS_capset, &header, &set_gid), 0);
        }
        assert_eq!(c!(setresgid(NOBODY, NOBODY, NOBODY)), 0);
    }

    /// Python counts the threads after each `fork`, and warns if there are two.
    fn a_fork_finds_one_thread() {
        for _ in 0..3 {
            eventually("the helper started", || {
                burst();
                helper().is_some()
            });
            in_child(|| ());
            assert_eq!(status().threads, 1);
        }
    }

    fn the_helper_inherits_no_real_time_policy() {
        assert_eq!(helper_started_after(|| set_policy(libc::SCHED_FIFO, 1)).policy, Some(libc::SCHED_OTHER as u32));
    }

    fn the_helper_inherits_no_low_priority() {
        need_root();
        let own = Process::myself().unwrap().stat().unwrap().nice;
        let helper = helper_started_after(|| set_policy(libc::SCHED_IDLE, 0) | c!(setpriority(libc::PRIO_PROCESS, 0, 19)));
        assert_eq!((helper.policy, helper.nice), (Some(libc::SCHED_OTHER as u32), own));
    }

    fn a_thread_that_cannot_regain_priority_leaves_the_start_to_another() {
        if Process::myself().unwrap().stat().unwrap().nice == 19 || (c!(geteuid()) == 0 && c!(seteuid(65534)) != 0) {
            skip("needs an ordinary user with priority to give up");
        }
        let lowly = || {
            assert_eq!(c!(setpriority(libc::PRIO_PROCESS, 0, 19)), 0);
            burst();
            assert!(helper().is_none());
        };
        thread::spawn(lowly).join().unwrap();
        eventually("the helper started", || {
            Block::new(MIB);
            helper().is_some()
        });
        assert_ne!(helper().unwrap().stat().unwrap().nice, 19);
    }

    fn the_helper_inherits_no_pinning() {
        let pin = || {
            let mut set = [0u64; 16];
            let cpu = c!(sched_getcpu()) as usize;
            set[cpu / 64] = 1 << (cpu % 64);
            c!(sched_setaffinity(0, size_of_val(&set), set.as_ptr().cast()))
        };
        helper_started_after(pin);
        assert_eq!(helper().unwrap().status().unwrap().cpus_allowed, status().cpus_allowed);
    }
}
