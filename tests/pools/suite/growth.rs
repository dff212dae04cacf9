//! Buffers that grow, and that are appended to.

use crate::support::{Kind, MIB, ON_HOST, Source, Task, any_len, cases, pattern, refusal};
use bytes::BufMut;
use millpond::{Buffer, ErrorKind, Host, Pool};
use std::io::Write;
use std::sync::Barrier;
use std::time::Duration;
use tokio::io::AsyncReadExt;

cases! {
    a_buffer_grows_and_shrinks: ON_HOST,
    growth_that_can_never_fit_fails_and_loses_nothing: ON_HOST,
    growth_is_in_place_where_the_addresses_are_free: &[Source::Host, Source::Shared, Source::Worker],
    buffers_that_grow_side_by_side_seldom_move: ON_HOST,
    only_what_was_appended_shows: ON_HOST,
    a_buffer_that_has_to_move_is_charged_only_what_it_adds: ON_HOST,
    an_empty_buffer_grows_to_the_whole_budget: ON_HOST,
    writers_whose_final_sizes_fit_together_finish: ON_HOST,
    writers_that_cannot_all_fit_are_told_so: ON_HOST,
    growth_refuses_times_out_or_waits_ahead_of_new_requests: ON_HOST,
    spare_room_is_never_kept_from_others: ON_HOST,
    a_worker_and_its_owner_never_both_get_a_spare: &[Source::Shared],
    tasks_read_into_buffers_on_a_single_threaded_runtime: ON_HOST,
    reading_past_the_budget_is_not_taken_for_the_end: &[Source::Host],
    a_forgotten_growth_leaves_a_sound_buffer: &[Source::Host, Source::Worker],
}

fn assert_budget_was_kept(pool: &Pool, source: Source) {
    let stats = pool.stats();
    assert!(source.is_pinned() || stats.memory.peak.committed <= stats.budget.unwrap().limit, "{stats}");
}

fn a_buffer_grows_and_shrinks(source: Source) {
    let (pool, mut random) = (Host::open(source, Pool::builder()), fastrand::Rng::with_seed(3));
    let mut pairs: Vec<_> = (0..4).map(|_| (pool.take(0).unwrap(), Vec::new())).collect();
    for seed in 0..600 {
        let (buffer, model) = &mut pairs[random.usize(..4)];
        let (len, kept) = (any_len(&mut random, 6 * MIB), model.len());
        buffer.resize(len).unwrap();
        model.extend(pattern(len.saturating_sub(kept), seed));
        model.truncate(len);
        buffer[kept.min(len)..].copy_from_slice(&model[kept.min(len)..]);
        assert!(**buffer == **model);
    }
    pairs.iter_mut().for_each(|(buffer, _)| buffer.truncate(10));
    assert!(pool.stats().memory.current.live <= 4 * 4096);
}

fn growth_that_can_never_fit_fails_and_loses_nothing(source: Source) {
    let pool = Host::with_budget(source, 8 * MIB);
    drop(pool.take(8 * MIB).unwrap());
    let (mut buffer, _neighbour) = (Host::filled(&pool, 4 * MIB, 1), pool.take(MIB).unwrap());
    for len in [8 * MIB + 1, usize::MAX] {
        refusal(buffer.resize(len), ErrorKind::OverBudget);
        refusal(buffer.reserve(len), ErrorKind::OverBudget);
    }
    assert_eq!(buffer.len(), 4 * MIB);
    Host::check(&buffer, 1);
}

fn growth_is_in_place_where_the_addresses_are_free(source: Source) {
    let pool = Host::with_budget(source, 16 * MIB);
    let mut buffer = pool.take(4096).unwrap();
    let start = buffer.as_ptr();
    for len in (1..=160).map(|step| step * 16 * MIB / 160) {
        buffer.resize(len).unwrap();
        buffer[len - 1] = 1;
    }
    assert_eq!((buffer.as_ptr(), pool.stats().memory.peak.committed), (start, 16 * MIB));
}

fn buffers_that_grow_side_by_side_seldom_move(source: Source) {
    for budget in [usize::MAX, 64 * MIB, 12 * MIB] {
        let pool = Host::with_budget(source, budget);
        let (mut columns, mut copied) = ([(); 3].map(|()| pool.take(0).unwrap()), 0);
        for len in (0..4 * MIB).step_by(1000) {
            for column in &mut columns {
                let start = column.as_ptr();
                column.resize(len).unwrap();
                copied += if column.as_ptr() == start { 0 } else { len };
            }
        }
        // A pinned buffer cannot leave its segment, and the last ones have little room to spare.
        let allowed = if source.is_pinned() && budget == 12 * MIB { 16 } else { 4 };
        assert!(copied < allowed * 12 * MIB, "{copied} bytes were copied under a budget of {budget}");
    }
}

fn only_what_was_appended_shows(source: Source) {
    let (pool, mut random) = (Host::with_budget(source, 32 * MIB), fastrand::Rng::with_seed(6));
    let (mut buffer, mut model) = (Host::filled(&pool, MIB, 1), Vec::new());
    buffer.clear();
    assert_eq!((buffer.len(), buffer.capacity()), (0, MIB));
    for seed in 0..400 {
        let bytes = pattern(any_len(&mut random, MIB), seed);
        match seed % 5 {
            0 => buffer.extend_from_slice(&bytes).unwrap(),
            1 => buffer.write_all(&bytes).unwrap(),
            2 => buffer.put(bytes::Buf::chain(&bytes[..bytes.len() / 2], &bytes[bytes.len() / 2..])),
            3 => _ = std::io::copy(&mut &bytes[..], &mut buffer).unwrap(),
            _ => buffer.put_slice(&bytes),
        }
        buffer.put_bytes(7, 3);
        model.extend(bytes.into_iter().chain([7; 3]));
        if seed % 50 == 49 {
            let mut next = pool.take(any_len(&mut random, MIB)).unwrap();
            next.clear();
            assert!(std::mem::replace(&mut buffer, next).freeze() == std::mem::take(&mut model));
        }
    }
    drop(buffer);
    assert_eq!(pool.budget().unwrap().room, 32 * MIB);
}

fn a_buffer_that_has_to_move_is_charged_only_what_it_adds(source: Source) {
    // The second has no page to spare.
    for (len, more) in [(33 * MIB, 4096), (63 * MIB - source.page(), source.page())] {
        let pool = Host::with_budget(source, 64 * MIB);
        drop(pool.take(64 * MIB).unwrap());
        let (mut buffer, neighbour) = (Host::filled(&pool, len, 1), Host::filled(&pool, MIB, 2));
        assert_eq!(neighbour.as_ptr(), buffer.as_ptr_range().end);
        buffer.try_reserve(more).unwrap();
        Host::check(&buffer, 1);
        Host::check(&neighbour, 2);
        assert_budget_was_kept(&pool, source);
    }
}

fn an_empty_buffer_grows_to_the_whole_budget(source: Source) {
    let pool = Host::with_budget(source, 4 * MIB);
    let mut buffer = pool.take(0).unwrap();
    buffer.extend_from_slice(b"head").unwrap();
    buffer.try_reserve(4 * MIB - 4).unwrap();
    assert_eq!((&*buffer, buffer.capacity()), (&b"head"[..], 4 * MIB));
}

fn writers_whose_final_sizes_fit_together_finish(source: Source) {
    let contents = pattern(19 * MIB, 1);
    for (round, (writers, len)) in (0..).zip([(3, 18 * MIB), (4, 16 * MIB), (16, 4 * MIB)].repeat(2)) {
        let (pool, all_written) = (Host::with_budget(source, 64 * MIB), Barrier::new(writers));
        let write = |writer: usize| {
            let (mut buffer, mut random) =
                (pool.take(0).unwrap(), fastrand::Rng::with_seed(round * 100 + writer as u64));
            let own = &contents[writer * 1001..][..len];
            while buffer.len() < len {
                let rest = &own[buffer.len()..];
                buffer.write_all(&rest[..any_len(&mut random, MIB).min(rest.len())]).unwrap();
            }
            all_written.wait();
            assert!(*buffer == *own);
        };
        std::thread::scope(|scope| (0..writers).for_each(|writer| _ = scope.spawn(move || write(writer))));
        assert_eq!(pool.budget().unwrap().room, 64 * MIB);
    }
}

fn writers_that_cannot_all_fit_are_told_so(source: Source) {
    let pool = Host::with_budget(source, 8 * MIB);
    let [mut first, mut second] = [1, 2].map(|seed| Host::filled(&pool, 3 * MIB, seed));
    let growing = Task::pending(first.reserve_async(3 * MIB));
    assert!(refusal(second.reserve(3 * MIB), ErrorKind::OverBudget).contains("all waiting to grow"));
    Host::check(&second, 2);
    drop(second);
    growing.finish().unwrap();
    Host::check(&first, 1);
}

fn growth_refuses_times_out_or_waits_ahead_of_new_requests(source: Source) {
    let pool = Host::with_budget(source, 8 * MIB);
    let (mut buffer, other) = (Host::filled(&pool, 3 * MIB, 1), pool.take(4 * MIB).unwrap());
    refusal(buffer.try_reserve(2 * MIB), ErrorKind::Full);
    refusal(buffer.reserve_timeout(2 * MIB, Duration::from_millis(10)), ErrorKind::TimedOut);
    drop(Task::pending(buffer.reserve_async(2 * MIB)));
    assert_eq!((buffer.len(), pool.budget().unwrap().waiting), (3 * MIB, 0));

    // This one can be served only after the buffer has grown and gone.
    let whole = Task::pending(pool.take_async(8 * MIB));
    buffer.try_reserve(MIB).unwrap();
    let growing = Task::pending(buffer.reserve_async(3 * MIB));
    assert_eq!(pool.budget().unwrap().wanted, 10 * MIB);
    drop(other);
    growing.finish().unwrap();
    Host::check(&buffer, 1);
    drop(buffer);
    whole.finish().unwrap();
}

fn spare_room_is_never_kept_from_others(source: Source) {
    let written = |pool: &Pool| -> Buffer {
        let mut buffer = pool.take(0).unwrap();
        (0..40).for_each(|_| buffer.put_bytes(1, MIB));
        buffer
    };
    let pool = Host::with_budget(source, 64 * MIB);
    let buffer = written(&pool);
    assert_eq!(pool.budget().unwrap().room, 24 * MIB);
    drop((pool.try_take(24 * MIB).unwrap(), buffer));

    for pool in [pool, Host::open(source, Pool::builder())] {
        let mut buffer = written(&pool);
        buffer.reserve(5 * MIB).unwrap();
        let _frozen = buffer.freeze();
        let usage = pool.stats().memory.current;
        assert_eq!(usage.committed - usage.idle - usage.cached - usage.stranded, 40 * MIB);
        assert!(usage.cached < MIB, "{usage:?}");
    }
}

fn a_worker_and_its_owner_never_both_get_a_spare(source: Source) {
    let owner = Host::with_budget(source, 4 * MIB);
    let (worker, contents) = (Pool::connect(owner.address().unwrap()).unwrap(), pattern(2 * MIB, 1));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for _ in 0..60 {
                let mut buffer = worker.take(0).unwrap();
                contents.chunks(1000).for_each(|piece| buffer.extend_from_slice(piece).unwrap());
                let received = buffer.send(|token| owner.receive(token)).unwrap();
                assert!(*received == *contents);
            }
        });
        while !writer.is_finished() {
            // It fits beside all that the worker has written, but not beside its spare too.
            owner.take(2 * MIB).unwrap().fill(0xff);
            owner.trim();
        }
    });
    assert_eq!(worker.budget().unwrap().room, 4 * MIB);
}

fn tasks_read_into_buffers_on_a_single_threaded_runtime(source: Source) {
    let pool = Host::with_budget(source, 8 * MIB);
    let read = |seed| {
        let pool = pool.clone();
        async move {
            let (mut reader, mut writer) = tokio::io::duplex(50_000);
            tokio::spawn(async move {
                tokio::io::copy(&mut &pattern(MIB, seed)[..], &mut writer).await.unwrap();
                tokio::io::AsyncWriteExt::shutdown(&mut writer).await.unwrap();
            });
            let mut buffer = pool.take_async(0).await.unwrap();
            while buffer.reserve_async(64 << 10).await.is_ok() && reader.read_buf(&mut buffer).await.unwrap() > 0 {}
            assert!(buffer.freeze() == pattern(MIB, seed));
        }
    };
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
        let held = pool.take(6 * MIB).unwrap();
        let tasks: tokio::task::JoinSet<_> = (0..6).map(read).collect();
        while pool.budget().unwrap().waiting == 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        drop(held);
        tasks.join_all().await;
    });
    assert_eq!(pool.stats().memory.current.live, 0);
}

fn reading_past_the_budget_is_not_taken_for_the_end(source: Source) {
    let pool = Host::with_budget(source, MIB);
    let read_all = |len| {
        let (contents, mut buffer) = (pattern(len, 1), pool.take(0).unwrap());
        let mut reader = &contents[..];
        while Task::run(reader.read_buf(&mut buffer)).unwrap() > 0 {}
        assert!(*buffer == *contents);
    };
    read_all(MIB - 1);
    let panic = std::panic::catch_unwind(|| read_all(MIB + 1)).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().contains("above the pool's budget"));
}

fn a_forgotten_growth_leaves_a_sound_buffer(source: Source) {
    let pool = Host::with_budget(source, 16 * MIB);
    let (mut buffer, other) = (Host::filled(&pool, MIB, 1), pool.take(15 * MIB).unwrap());
    std::mem::forget(Task::pending(buffer.reserve_async(MIB)));
    drop(other);
    assert!(buffer.is_empty());
    let others: Vec<_> = (0..8).map(|seed| Host::filled(&pool, MIB, seed)).collect();
    buffer.put_bytes(9, 3 * MIB);
    (0..).zip(&others).for_each(|(seed, other)| Host::check(other, seed));
}
