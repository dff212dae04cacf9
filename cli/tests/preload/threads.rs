//! The program's threads, and the helper.

use crate::support::*;
use procfs::process::{Process, Task};
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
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

static KEY: AtomicU32 = AtomicU32::new(0);

/// Sets its key again, so that it runs in every round of destructors. `round` counts down to the one that allocates.
extern "C" fn late_destructor(round: *mut c_void) {
    if round.addr() == 1 {
        churn(300, 14);
    }
    c!(pthread_setspecific(KEY.load(Relaxed), round.map_addr(|round| (round - 1).max(1))));
}

extern "C" fn set_key_and_end(round: *mut c_void) -> *mut c_void {
    c!(pthread_setspecific(KEY.load(Relaxed), round));
    round
}

cases! {
    #[set(MILLPOND_IDLE_MS = "0")]
    fn blocks_change_threads_while_reclaim_runs() {
        burst();
        let slots: Vec<_> = (0..4096).map(|_| Mutex::new(Block::new(8))).collect();
        let work = |bits: u32, steps| {
            for step in 0..steps {
                let len = fastrand::usize(1..=1 << fastrand::u32(4..=bits));
                let mut block = slots[fastrand::usize(..if bits > 20 { 16 } else { slots.len() })].lock().unwrap();
                if step % 3 == 0 { block.resize(len) } else { *block = Block::zeroed(len) }
                if step % 5000 == 0 {
                    c!(malloc_trim(0));
                }
            }
        };
        thread::scope(|scope| {
            for (bits, steps) in [(7, 400_000), (7, 400_000), (15, 100_000), (18, 30_000), (24, 1000), (24, 1000)] {
                scope.spawn(move || work(bits, steps));
            }
        });
    }

    fn threads_that_allocate_as_they_end_leave_nothing() {
        let mut key = 0;
        assert_eq!(c!(pthread_key_create(&raw mut key, Some(late_destructor))), 0);
        KEY.store(key, Relaxed);
        for round in (1..=4).cycle().take(1200) {
            let mut id = 0;
            assert_eq!(c!(pthread_create(&raw mut id, std::ptr::null(), set_key_and_end, std::ptr::without_provenance_mut(round))), 0);
            c!(pthread_join(id, std::ptr::null_mut()));
        }
        assert!(c!(mallinfo2()).arena < 8 * MIB, "{} bytes", c!(mallinfo2()).arena);
    }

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
}
