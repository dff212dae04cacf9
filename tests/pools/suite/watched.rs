//! What a pool shows to `millpond run`.

use crate::support::{Kind, MIB, Source, Task, cases, eventually};
use millpond::__private::{layout, settings, watch};
use millpond::{Host, Pool};
use procfs::process::{MMapPath, Process};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

cases! {
    a_pool_that_never_ticks_posts_who_waits: &[Source::Host, Source::Worker],
}

/// Makes this process its own watcher, which takes connections and reads none. It comes before the first pool.
fn pretend_to_watch() {
    let key = fastrand::u64(1..);
    let mut address = libc::sockaddr_un { sun_family: libc::AF_UNIX as _, sun_path: [0; _] };
    let name = watch::address(key);
    address.sun_path[1..].iter_mut().zip(name).for_each(|(slot, byte)| *slot = byte as _);
    let len = size_of::<libc::sa_family_t>() + 1 + name.len();
    // SAFETY: `address` is valid for reading `len` bytes, and the process has one thread.
    unsafe {
        let socket = libc::socket(libc::AF_UNIX, libc::SOCK_SEQPACKET, 0);
        assert_eq!((libc::bind(socket, (&raw const address).cast(), len as _), libc::listen(socket, 8)), (0, 0));
        std::env::set_var(settings::WATCHER, key.to_string());
    }
}

/// The waiting requests and their bytes, on the board of this process's one pool.
fn posted_demand() -> Option<(usize, usize)> {
    let is_board = |path: &MMapPath| format!("{path:?}").contains(watch::BOARD_NAME.to_str().unwrap());
    let start = Process::myself().unwrap().maps().unwrap().into_iter().find(|map| is_board(&map.pathname))?.address.0;
    // SAFETY: the board stays mapped as long as its pool lives, and is made of atomics.
    let board = unsafe { &*(start as *const [AtomicU64; watch::COUNTER_WORDS]) };
    let words = board.each_ref().map(|word| word.load(Relaxed));
    let budget = layout::stats_from_words(words.last_chunk::<{ layout::STATS_WORDS }>()?)?.budget?;
    Some((budget.waiting, budget.wanted))
}

fn a_pool_that_never_ticks_posts_who_waits(source: Source) {
    pretend_to_watch();
    let pool = Host::open(source, Pool::builder().budget(4 * MIB).idle_time(Duration::MAX));
    for _ in 0..2 {
        let (held, waiter) = (pool.take(2 * MIB).unwrap(), Task::pending(pool.take_async(3 * MIB)));
        eventually("the wait is posted", || posted_demand() == Some((1, 3 * MIB)));
        drop(held);
        eventually("its end is posted", || posted_demand() == Some((0, 0)));
        waiter.finish().unwrap();
    }
}
