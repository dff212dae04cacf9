//! No buffer shows an earlier one's bytes, unless its pool was built without zeroing.

use crate::support::{Kind, MIB, ON_HOST, Source, Task, any_len, cases, resident};
use bytes::BufMut;
use millpond::{Buffer, Host, Pool};
use std::time::Duration;

cases! {
    every_way_of_taking_gives_zeros<_>,
    without_zeroing_only_take_zeroed_clears<_>,
    every_way_of_growing_adds_zeros: ON_HOST,
    a_received_buffer_grows_by_zeros: &[Source::Shared, Source::Worker],
    what_a_collection_left_is_cleared: &[Source::Host],
    fresh_pages_are_not_touched: &[Source::Host],
}

#[track_caller]
fn assert_zeros(bytes: &[u8]) {
    const ZEROS: [u8; 4096] = [0; _];
    assert!(bytes.chunks(4096).all(|page| *page == ZEROS[..page.len()]), "{} bytes are not all zero", bytes.len());
}

/// The budget makes the pool move and replace pages.
fn every_way_of_taking_gives_zeros<M: Kind>(source: Source) {
    let (pool, mut random, mut live) = (M::with_budget(source, 48 * MIB), fastrand::Rng::with_seed(1), Vec::new());
    let ones = vec![0xff; 6 * MIB];
    for step in 0..300 {
        let len = if step % 3 == 0 { random.usize(..6 * MIB) } else { any_len(&mut random, MIB) };
        let taken = match random.u8(..4) {
            0 => pool.take(len),
            1 => pool.try_take(len),
            2 => pool.take_timeout(len, Duration::from_secs(60)),
            _ => Task::run(pool.take_async(len)),
        };
        let mut buffer = taken.unwrap();
        assert_zeros(&M::read(&buffer));
        M::write(&mut buffer, &ones[..len]);
        live.push(buffer);
        while live.len() > random.usize(3..6) {
            live.swap_remove(random.usize(..live.len()));
        }
        if step % 100 == 99 {
            pool.trim();
        }
    }
}

fn without_zeroing_only_take_zeroed_clears<M: Kind>(source: Source) {
    let pool = M::open(source, Pool::builder().zeroing(false).idle_time(Duration::MAX));
    drop(M::filled(&pool, 5 * MIB, 1));
    M::check(&pool.take(5 * MIB).unwrap(), 1);
    for len in [0, 1, 3000, 70_000, 5 * MIB] {
        drop(M::filled(&pool, len, 1));
        assert_zeros(&M::read(&pool.take_zeroed(len).unwrap()));
    }
}

fn every_way_of_growing_adds_zeros(source: Source) {
    // The last is so tight that buffers move a step at a time.
    for budget in [usize::MAX, 64 * MIB, 7 * MIB] {
        let (pool, mut random) = (Host::with_budget(source, budget), fastrand::Rng::with_seed(2));
        let mut buffers = [(); 3].map(|()| pool.take(0).unwrap());
        for _ in 0..1000 {
            let buffer: &mut Buffer = &mut buffers[random.usize(..3)];
            let (old, room) = (buffer.len(), (2 * MIB).saturating_sub(buffer.len()));
            let more = any_len(&mut random, room);
            match random.u8(..12) {
                0 => *buffer = pool.take(0).unwrap(),
                1 => buffer.clear(),
                2 => buffer.truncate(random.usize(..=old)),
                3 => buffer.reserve(more).unwrap(),
                4 => Task::run(buffer.reserve_async(more)).unwrap(),
                5 => buffer.put_bytes(0xff, more),
                6 if room > 0 => buffer.chunk_mut().write_byte(0, 0xff),
                _ => {
                    buffer.resize(old + more).unwrap();
                    assert_zeros(&buffer[old..]);
                    buffer[old..].fill(0xff);
                }
            }
        }
    }
}

fn a_received_buffer_grows_by_zeros(source: Source) {
    let pool = Host::open(source, Pool::builder());
    let mut sent = Host::filled(&pool, 4096, 1);
    sent.truncate(10);
    let mut received = sent.send(|token| pool.receive(token)).unwrap();
    received.resize(4096).unwrap();
    assert_zeros(&received[10..]);
}

fn what_a_collection_left_is_cleared(source: Source) {
    let pool = Host::open(source, Pool::builder());
    let mut bytes = allocator_api2::vec::Vec::new_in((*pool).clone());
    (0..3000).for_each(|_| bytes.extend_from_slice(&[0xff_u8; 1000]));
    drop(bytes);
    [100, 4000, MIB, 4 * MIB].map(|len| pool.take(len).unwrap()).iter().for_each(|buffer| assert_zeros(buffer));
}

fn fresh_pages_are_not_touched(source: Source) {
    let pool = Host::open(source, Pool::builder());
    drop(Host::filled(&pool, MIB, 1));
    let before = resident(source);
    let (_partly_reused, mut grown, mut reserved) =
        (pool.take(64 * MIB).unwrap(), pool.take(0).unwrap(), pool.take(0).unwrap());
    let _short: Vec<_> = (0..200).map(|_| pool.take(300_000).unwrap()).collect();
    grown.resize(64 * MIB).unwrap();
    reserved.reserve(64 * MIB).unwrap();
    reserved.resize(64 * MIB).unwrap();
    assert!(resident(source) < before + 8 * MIB, "{} bytes more", resident(source) - before);
}
