//! The budget, and the ways of waiting for it.

use crate::support::{Kind, MIB, Source, Task, any_len, cases, eventually, refusal};
use millpond::{ErrorKind, Host, Pool};
use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::mpsc;
use std::task::Context;
use std::time::{Duration, Instant};

cases! {
    a_request_above_the_budget_fails_at_once_with_both_numbers<_>,
    a_full_pool_refuses_times_out_or_waits<_>,
    a_pool_tells_its_budget_its_room_and_who_waits<_>,
    small_requests_do_not_overtake_a_large_one<_>,
    a_cancelled_waiter_loses_nothing<_>,
    a_waiter_that_is_not_polled_holds_up_nobody<_>,
    a_waker_that_panics_harms_nobody: crate::support::ON_HOST,
    tasks_wait_on_a_single_threaded_runtime<_>,
    fragmentation_is_never_the_reason<_>,
    a_parked_thread_keeps_nothing_from_the_budget<_>,
    many_threads_share_a_tight_budget<_>,
    a_request_beyond_all_memory_names_the_terms<_>,
    a_budget_of_zero_is_refused: &[Source::Host],
    a_pinned_pool_waits_for_a_buffer_rather_than_pass_its_budget: &[Source::Pinned, Source::SharedPinned],
}

fn a_request_above_the_budget_fails_at_once_with_both_numbers<M: Kind>(source: Source) {
    for budget in [1000, 5 * MIB + 17] {
        let pool = M::with_budget(source, budget);
        (0..3).for_each(|_| drop(pool.take(budget).unwrap()));
        for len in [budget + 1, usize::MAX] {
            let message = refusal(pool.take(len), ErrorKind::OverBudget);
            assert!(message.contains(&len.to_string()) && message.contains(&budget.to_string()), "{message}");
        }
    }
}

fn a_budget_of_zero_is_refused(_: Source) {
    refusal(Pool::builder().budget(0).host(), ErrorKind::InvalidInput);
}

fn a_full_pool_refuses_times_out_or_waits<M: Kind>(source: Source) {
    let pool = M::with_budget(source, 8 * MIB);
    let held = pool.take(6 * MIB).unwrap();
    refusal(pool.try_take(4 * MIB), ErrorKind::Full);
    refusal(pool.take_timeout(4 * MIB, Duration::ZERO), ErrorKind::TimedOut);
    let started = Instant::now();
    refusal(pool.take_timeout(4 * MIB, Duration::from_millis(50)), ErrorKind::TimedOut);
    assert!(started.elapsed() >= Duration::from_millis(50));
    std::thread::scope(|scope| {
        scope.spawn(|| pool.take(4 * MIB).unwrap());
        scope.spawn(|| pool.take_timeout(4 * MIB, Duration::MAX).unwrap());
        eventually("both wait", || pool.stats().waits == 3);
        drop(held);
    });
    assert!(pool.stats().waited >= Duration::from_millis(49));
}

fn a_pool_tells_its_budget_its_room_and_who_waits<M: Kind>(source: Source) {
    assert_eq!(M::open(source, Pool::builder()).budget(), None);
    let pool = M::with_budget(source, 8 * MIB);
    let terms = |budget: Option<millpond::Budget>| budget.map(|b| (b.limit, b.room, b.waiting, b.wanted)).unwrap();
    (0..100).for_each(|_| drop(pool.take(100).unwrap()));
    assert_eq!(terms(pool.budget()), (8 * MIB, 8 * MIB, 0, 0));

    let _held = pool.take(6 * MIB).unwrap();
    let _waiters = [4, 2].map(|len| Task::pending(pool.take_async(len * MIB)));
    let errors = [pool.try_take(100), pool.take_timeout(100, Duration::from_millis(1))].map(Result::unwrap_err);
    for budget in [pool.budget(), pool.stats().budget, errors[0].budget(), errors[1].budget()] {
        assert_eq!(terms(budget), (8 * MIB, 2 * MIB, 2, 6 * MIB));
    }
    let page = millpond::Prometheus::new().pool("p", &pool.stats()).to_string();
    assert!(page.contains("\nmillpond_pool_waiting_requests{pool=\"p\"} 2\n"), "{page}");
    for message in errors.map(|error| error.to_string()) {
        assert!(
            ["100 more", "2097152 of", "8388608 bytes", "2 requests"].iter().all(|part| message.contains(part)),
            "{message}"
        );
    }
    assert!(format!("{:?}", pool.stats()).len() < 500, "{:?}", pool.stats());
}

fn small_requests_do_not_overtake_a_large_one<M: Kind>(source: Source) {
    let pool = M::with_budget(source, 8 * MIB);
    let held = pool.take(2 * MIB).unwrap();
    // This thread's cache has a block for the small request.
    (0..100).for_each(|_| drop(pool.take(100).unwrap()));
    let (large, small) = (Task::pending(pool.take_async(8 * MIB)), Task::pending(pool.take_async(100)));
    refusal(pool.try_take(100), ErrorKind::Full);
    drop(held);
    let large = large.finish().unwrap();
    assert_eq!(pool.budget().unwrap().waiting, 1);
    drop(large);
    small.finish().unwrap();
}

fn a_cancelled_waiter_loses_nothing<M: Kind>(source: Source) {
    let pool = M::with_budget(source, 8 * MIB);
    for is_served_first in [false, true] {
        let mut held = Some(pool.take(4 * MIB).unwrap());
        let (first, second) = (Task::pending(pool.take_async(8 * MIB)), Task::pending(pool.take_async(4 * MIB)));
        held.take_if(|_| is_served_first);
        drop(first);
        second.finish().unwrap();
    }
    pool.try_take(8 * MIB).unwrap();
}

fn a_waiter_that_is_not_polled_holds_up_nobody<M: Kind>(source: Source) {
    let pool = M::with_budget(source, 8 * MIB);
    let held = pool.take(8 * MIB).unwrap();
    let asleep = Task::pending(pool.take_async(4 * MIB));
    drop(held);
    let _other = pool.take(4 * MIB).unwrap();
    asleep.finish().unwrap();
}

fn a_waker_that_panics_harms_nobody(source: Source) {
    struct Faulty;
    impl std::task::Wake for Faulty {
        fn wake(self: std::sync::Arc<Self>) {
            panic!("on purpose");
        }
    }
    let pool = Host::with_budget(source, 8 * MIB);
    let (mut held, mut first) = (Host::filled(&pool, 8 * MIB, 1), pin!(pool.take_async(2 * MIB)));
    assert!(first.as_mut().poll(&mut Context::from_waker(&std::sync::Arc::new(Faulty).into())).is_pending());
    std::thread::scope(|scope| {
        scope.spawn(|| pool.take(2 * MIB).unwrap());
        eventually("both wait", || pool.stats().waits == 2);
        held.truncate(MIB);
        drop(held);
    });
    drop(Task::run(first).unwrap());
    assert_eq!(pool.stats().memory.current.live, 0);
}

fn tasks_wait_on_a_single_threaded_runtime<M: Kind>(source: Source) {
    let pool = M::with_budget(source, 4 * MIB);
    let task = |seed| {
        let pool = pool.clone();
        async move {
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..20 {
                let impatient = tokio::time::timeout(Duration::from_millis(1), pool.take_async(4 * MIB));
                drop(impatient.await.map(Result::unwrap));
                let _buffer = pool.take_async(2 * MIB * random.usize(1..=2)).await.unwrap();
                tokio::time::sleep(Duration::from_micros(100)).await;
            }
        }
    };
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
        (0..6).map(task).collect::<tokio::task::JoinSet<_>>().join_all().await;
    });
    let stats = pool.stats();
    assert!(stats.waits > 0 && stats.memory.current.live == 0, "{stats}");
}

fn fragmentation_is_never_the_reason<M: Kind>(source: Source) {
    let (budget, page) = (24 * MIB, source.page());
    let (pool, mut random) = (M::with_budget(source, budget), fastrand::Rng::with_seed(1));
    let mut live: Vec<(M::Buffer, u64)> = Vec::new();
    for round in 0..12 {
        while let Ok(buffer) = pool.try_take(1 + any_len(&mut random, 1 << (11 + round))) {
            live.push((buffer, 0));
            if live.len() == 3000 {
                break;
            }
        }
        live.retain(|_| random.usize(..4) == 0);
        for (buffer, seed) in live.iter_mut().filter(|(_, seed)| *seed == 0) {
            *seed = random.u64(1..);
            M::write(buffer, &crate::support::pattern(M::span(buffer).len(), *seed));
        }
        let pages =
            live.iter().map(|(buffer, _)| M::span(buffer)).flat_map(|at| at.start / page..at.end.div_ceil(page));
        let room = budget - pages.collect::<BTreeSet<_>>().len() * page;
        // On a device, a little more may fit in the rest of a granule.
        assert!(source == Source::Device || pool.try_take(room + page).is_err());
        if room > 0 {
            let mut all = pool.try_take(room).unwrap();
            M::write(&mut all, &vec![1; room]);
        }
        live.iter().for_each(|(buffer, seed)| M::check(buffer, *seed));
    }
    assert!(source.is_pinned() || pool.stats().memory.peak.committed <= budget);
}

fn a_parked_thread_keeps_nothing_from_the_budget<M: Kind>(source: Source) {
    let pool = M::open(source, Pool::builder().budget(2 * MIB).idle_time(Duration::MAX));
    let ((has_cached, cached), (wake, woken)) = (mpsc::channel(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        let pool = &pool;
        scope.spawn(move || {
            // The caches open once the pool's thread has started.
            std::thread::sleep(Duration::from_millis(100));
            drop((0..200).map(|index| pool.take(index * 40).unwrap()).collect::<Vec<_>>());
            has_cached.send(()).unwrap();
            woken.recv().unwrap_err();
        });
        cached.recv().unwrap();
        pool.try_take(2 * MIB).unwrap();
        drop(wake);
    });
}

fn many_threads_share_a_tight_budget<M: Kind>(source: Source) {
    let budget = 8 * MIB;
    let pool = M::open(source, Pool::builder().budget(budget).idle_time(Duration::ZERO));
    let (sender, receiver) = mpsc::sync_channel(4);
    std::thread::scope(|scope| {
        for thread in 0..6 {
            let (pool, sender, mut random) = (&pool, sender.clone(), fastrand::Rng::with_seed(thread));
            scope.spawn(move || {
                for _ in 0..300 {
                    let seed = random.u64(..);
                    let buffer = M::filled(pool, any_len(&mut random, 5 * MIB), seed);
                    if random.bool() { M::check(&buffer, seed) } else { sender.send((buffer, seed)).unwrap() }
                }
            });
        }
        drop(sender);
        receiver.iter().for_each(|(buffer, seed)| M::check(&buffer, seed));
    });
    let stats = pool.stats();
    assert_eq!((stats.memory.current.live, stats.hits + stats.misses), (0, 1800));
    assert!(source.is_pinned() || stats.memory.peak.committed <= budget, "{stats}");
}

fn a_request_beyond_all_memory_names_the_terms<M: Kind>(source: Source) {
    if source != Source::Device && std::fs::read_to_string("/proc/sys/vm/overcommit_memory").unwrap().trim() == "1" {
        crate::support::skip("this kernel is set to refuse no mapping");
    }
    let pool = M::open(source, Pool::builder());
    let held = M::filled(&pool, 2 * MIB, 1);
    drop(pool.take(8 * MIB).unwrap());
    let message = refusal(pool.take(1 << 45), ErrorKind::OutOfMemory);
    assert!(message.contains("live 2097152") && pool.stats().memory.current.idle < MIB, "{message}");
    refusal(pool.take(usize::MAX), ErrorKind::OutOfMemory);
    M::check(&held, 1);
    M::check(&M::filled(&pool, 8 * MIB, 2), 2);
}

fn a_pinned_pool_waits_for_a_buffer_rather_than_pass_its_budget(source: Source) {
    let pool = Host::with_budget(source, 32 * MIB);
    drop(pool.take(32 * MIB).unwrap());
    let [first, second, third] = [12, 8, 12].map(|len| pool.take(len * MIB).unwrap());
    drop((first, third));
    let across = Task::pending(pool.take_async(20 * MIB));
    drop(second);
    let across = across.finish().unwrap();
    assert_eq!(pool.stats().memory.peak.committed, 32 * MIB);

    // Where none comes back, it does pass it, and sheds the excess in a later call.
    let last = pool.take(4 * MIB).unwrap();
    drop(across);
    let large = pool.take(28 * MIB).unwrap();
    assert!(pool.stats().memory.current.committed > 32 * MIB);
    drop(last);
    drop(large);
    let _next = pool.take(28 * MIB).unwrap();
    assert!(pool.stats().memory.current.committed <= 32 * MIB);
}
