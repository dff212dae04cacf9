//! The portable heap and pools from outside. These tests run on every system.

use millpond_portable::{Buffer, ErrorKind, Millpond, Pool, Token};
use std::io::Write;
use std::sync::{Barrier, mpsc};
use std::time::{Duration, Instant};

#[global_allocator]
static ALLOCATOR: Millpond = Millpond;

const MIB: usize = 1 << 20;

fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn filled(pool: &Pool, len: usize) -> Buffer {
    let mut buffer = pool.take(len).unwrap();
    buffer.copy_from_slice(&pattern(len, len as u64));
    buffer
}

fn check(buffer: Buffer) {
    assert!(*buffer == pattern(buffer.len(), buffer.len() as u64));
}

fn with_budget(budget: usize) -> Pool {
    Pool::builder().budget(budget).host().unwrap()
}

fn eventually(what: &str, mut is_true: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_true() {
        assert!(started.elapsed() < Duration::from_secs(20), "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn the_heap_is_the_systems() {
    let mut bytes = pattern(MIB, 1);
    bytes.resize(8 * MIB, 0);
    millpond_portable::mark("grown");
    assert!(bytes[..MIB] == pattern(MIB, 1));
    assert_eq!((millpond_portable::stats().current.committed, millpond_portable::trim()), (0, 0));
}

#[test]
fn a_pool_reuses_its_pages() {
    let pool = Pool::builder().idle_time(Duration::MAX).host().unwrap();
    (0..20).for_each(|_| [100, 5 * MIB].into_iter().for_each(|len| check(filled(&pool, len))));
    assert!(pool.stats().misses <= 2, "{}", pool.stats());
    assert!(pool.trim() >= 5 * MIB && pool.stats().memory.current.committed == 0);
    check(filled(&pool, 5 * MIB));
}

#[test]
fn a_full_pool_refuses_times_out_or_waits() {
    let pool = with_budget(8 * MIB);
    let held = pool.take(6 * MIB).unwrap();
    assert_eq!(pool.take(9 * MIB).unwrap_err().kind(), ErrorKind::OverBudget);
    assert_eq!(pool.try_take(4 * MIB).unwrap_err().kind(), ErrorKind::Full);
    assert_eq!(pool.take_timeout(4 * MIB, Duration::from_millis(10)).unwrap_err().kind(), ErrorKind::TimedOut);
    std::thread::scope(|scope| {
        scope.spawn(|| check(filled(&pool, 4 * MIB)));
        eventually("it waits", || pool.budget().unwrap().waiting == 1);
        drop(held);
    });
}

#[test]
fn many_threads_share_a_tight_budget() {
    let (pool, (sender, receiver)) = (with_budget(8 * MIB), mpsc::sync_channel(4));
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (pool, sender, mut random) = (&pool, sender.clone(), fastrand::Rng::with_seed(thread));
            let mut any_len = move || random.usize(..4 * MIB) >> random.u32(..20);
            scope.spawn(move || (0..500).for_each(|_| sender.send(filled(pool, any_len())).unwrap()));
        }
        drop(sender);
        receiver.into_iter().for_each(check);
    });
    let memory = pool.stats().memory;
    assert!(memory.current.live == 0 && memory.peak.committed <= 8 * MIB, "{memory}");
}

#[test]
fn writers_that_fill_the_budget_together_finish() {
    let (pool, all_written) = (with_budget(24 * MIB), Barrier::new(3));
    let write = |seed| {
        let (contents, mut buffer) = (pattern(8 * MIB, seed), pool.take(0).unwrap());
        contents.chunks(50_000).for_each(|piece| buffer.write_all(piece).unwrap());
        all_written.wait();
        assert!(buffer.freeze() == contents);
    };
    std::thread::scope(|scope| (0..3).for_each(|seed| _ = scope.spawn(move || write(seed))));
}

#[test]
fn shared_pools_say_that_they_need_linux() {
    let error = Pool::builder().shared().unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("Linux"), "{error}");
    assert_eq!(Pool::connect("millpond-1-0").unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(with_budget(MIB).receive(Token::from_bytes([1; _])).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "it reads /proc")]
fn a_quiet_pool_gives_its_pages_to_the_system() {
    let pool = Pool::builder().idle_time(Duration::from_millis(50)).host().unwrap();
    let buffer = filled(&pool, 16 * MIB);
    let addresses = buffer.as_ptr().addr()..buffer.as_ptr_range().end.addr();
    assert_eq!(resident(addresses.clone()), 16 * MIB);
    drop(buffer);
    eventually("the pages are gone", || resident(addresses.clone()) == 0);
}

/// By the first bit of each page's entry in `pagemap`.
fn resident(addresses: std::ops::Range<usize>) -> usize {
    #[cfg(target_os = "linux")]
    {
        use procfs::process::{PageInfo, Process};
        let page = procfs::page_size() as usize;
        let pages =
            Process::myself().unwrap().pagemap().unwrap().get_range_info(addresses.start / page..addresses.end / page);
        let is_present = |info: &&PageInfo| matches!(info, PageInfo::MemoryPage(flags) if flags.bits() >> 63 == 1);
        pages.unwrap().iter().filter(is_present).count() * page
    }
    #[cfg(not(target_os = "linux"))]
    unreachable!("{addresses:?}")
}

#[test]
#[cfg(unix)]
fn a_forked_child_has_a_new_pool() {
    let pool = with_budget(MIB);
    let held = filled(&pool, MIB);
    // SAFETY: the child uses only the allocator and the pool, which work there, and ends with `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let has_room = pool.try_take(MIB).is_ok();
        drop(held);
        // SAFETY: the call takes no pointers.
        unsafe { libc::_exit((!has_room).into()) };
    }
    let mut status = -1;
    // SAFETY: `status` is valid for writing.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    check(held);
}
