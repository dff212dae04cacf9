//! Pools whose system calls are refused, as in a sandbox. Each case filters its own process.

use crate::support::{Kind, MIB, Source, Task, cases, eventually, resident, skip};
use millpond::{Host, Pool};
use std::sync::mpsc;
use std::time::Duration;

cases! {
    a_refused_notice_still_wakes_the_worker: &[Source::Shared],
    a_listener_that_cannot_read_still_wakes_the_worker: &[Source::Shared],
    pages_that_cannot_be_punched_out_stay_counted_and_are_reused: &[Source::Shared, Source::Worker],
    a_fence_that_is_refused_later_loses_no_block_and_holds_up_nobody: &[Source::Host],
}

#[derive(PartialEq)]
enum Threads {
    /// And those that it starts.
    This,
    All,
}

/// Makes a call fail with `errno` from now on. With `when`, only if the argument of that index has that value.
fn refuse(call: libc::c_long, when: Option<(u32, u32)>, errno: i32, threads: Threads) {
    let step = |code: u32, k, skip_if_not| libc::sock_filter { code: code as u16, jt: 0, jf: skip_if_not, k };
    let load = |offset| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0);
    let equals = |value, skip_if_not| step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value, skip_if_not);
    let (offset, value) = when.map_or((0, call as u32), |(index, value)| (16 + 8 * index, value));
    let mut steps = [
        load(0),
        equals(call as u32, 3),
        load(offset),
        equals(value, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let flags = if threads == Threads::All { libc::SECCOMP_FILTER_FLAG_TSYNC } else { 0 };
    // SAFETY: the call takes no pointers.
    unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize) };
    // SAFETY: the kernel only reads the program, which outlives the call.
    if unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) } != 0 {
        skip("this system has no seccomp filters");
    }
}

fn a_refused_notice_still_wakes_the_worker(source: Source) {
    let owner = Host::with_budget(source, MIB);
    let worker = Pool::connect(owner.address().unwrap()).unwrap();
    // The second round finds the notifier's socket shut.
    for _ in 0..2 {
        let (held, waiter) = (owner.take(MIB).unwrap(), Task::pending(worker.take_async(MIB)));
        eventually("the worker waits", || owner.budget().unwrap().waiting == 1);
        let drop_without_a_notice = move || {
            refuse(libc::SYS_sendmsg, None, libc::ENOBUFS, Threads::This);
            drop(held);
        };
        std::thread::spawn(drop_without_a_notice).join().unwrap();
        waiter.finish().unwrap();
    }
}

fn a_listener_that_cannot_read_still_wakes_the_worker(source: Source) {
    let owner = Host::with_budget(source, MIB);
    let worker = Pool::connect(owner.address().unwrap()).unwrap();
    // Only a notice is read into one byte.
    refuse(libc::SYS_recvfrom, Some((2, 1)), libc::ENOMEM, Threads::All);
    for _ in 0..3 {
        let (held, waiter) = (owner.take(MIB).unwrap(), Task::pending(worker.take_async(MIB)));
        eventually("the worker waits", || owner.budget().unwrap().waiting == 1);
        drop(held);
        waiter.finish().unwrap();
        std::thread::sleep(Duration::from_millis(30));
    }
}

fn pages_that_cannot_be_punched_out_stay_counted_and_are_reused(source: Source) {
    let punch = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    refuse(libc::SYS_fallocate, Some((1, punch as u32)), libc::EOPNOTSUPP, Threads::All);
    let pool = Host::with_budget(source, 16 * MIB);
    drop(Host::filled(&pool, 16 * MIB, 1));
    assert_eq!(pool.trim(), 0);
    assert_eq!((pool.stats().memory.current.idle, resident(source)), (16 * MIB, 16 * MIB));

    let (mut buffer, _neighbour) = (Host::filled(&pool, 10 * MIB, 2), pool.take(MIB).unwrap());
    assert_eq!(pool.stats().misses, 1);
    buffer.reserve(4 * MIB).unwrap();
    Host::check(&buffer, 2);
    assert_eq!(pool.stats().memory.current.committed, resident(source));
}

fn a_fence_that_is_refused_later_loses_no_block_and_holds_up_nobody(source: Source) {
    let pool = Host::open(source, Pool::builder().budget(2 * MIB).idle_time(Duration::MAX));
    let ((has_cached, cached), (wake, woken)) = (mpsc::channel(), mpsc::channel());
    let fill_cache = || drop((0..100).map(|_| pool.take(8000).unwrap()).collect::<Vec<_>>());
    // The caches open once the pool's thread has started.
    eventually("a block is cached", || {
        fill_cache();
        pool.stats().memory.current.cached > 0
    });
    std::thread::scope(|scope| {
        let (pool, fill_cache) = (&pool, &fill_cache);
        let parked = scope.spawn(move || {
            fill_cache();
            has_cached.send(()).unwrap();
            woken.recv().unwrap();
            drop(pool.take(100).unwrap());
            assert_eq!(pool.stats().memory.current.live, 0);
        });
        cached.recv().unwrap();
        fill_cache();
        refuse(libc::SYS_membarrier, None, libc::EPERM, Threads::All);
        drop(pool.try_take(2 * MIB).unwrap());
        assert!(pool.stats().memory.current.live > 0, "a cache was emptied without a fence");
        wake.send(()).unwrap();
        parked.join().unwrap();
    });
    let _whole = pool.try_take(2 * MIB).unwrap();
    pool.try_take(1).unwrap_err();
}
