//! What a buffer holds, and what can be done with it.

use crate::support::{Kind, MIB, ON_HOST, Source, any_len, cases, pattern, refusal};
use millpond::{Buffer, ErrorKind, Frozen, Host, Pool, Row};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

cases! {
    buffers_of_every_size_keep_their_bytes<_>,
    zeroing_covers_what_was_there<_>,
    a_buffer_outlives_the_pool<_>,
    a_buffer_grows_and_shrinks: ON_HOST,
    growth_that_can_never_fit_fails_and_loses_nothing: ON_HOST,
    growth_is_in_place_where_the_addresses_are_free: &[Source::Host, Source::Shared],
    buffers_that_grow_side_by_side_seldom_move: ON_HOST,
    rows_are_filled_on_other_threads: ON_HOST,
    a_frozen_buffer_goes_back_with_its_last_part: ON_HOST,
    other_crates_see_the_same_bytes: ON_HOST,
    direct_reads_are_accepted: ON_HOST,
}

fn buffers_of_every_size_keep_their_bytes<M: Kind>(source: Source) {
    let (pool, mut random, mut live) = (M::open(source, Pool::builder()), fastrand::Rng::with_seed(2), Vec::new());
    for seed in 0..1500 {
        let len = any_len(&mut random, 12 * MIB);
        let buffer = M::filled(&pool, len, seed);
        let least = if source == Source::Device { 256 } else { 64 };
        let align = if len >= 4096 {
            4096
        } else if len > 0 && len.is_multiple_of(512) {
            512
        } else {
            least
        };
        assert!(M::span(&buffer).len() == len && M::span(&buffer).start.is_multiple_of(align), "{len}");
        live.push((buffer, seed));
        while live.len() > random.usize(..200) {
            let (buffer, seed) = live.swap_remove(random.usize(..live.len()));
            M::check(&buffer, seed);
        }
        if seed % 400 == 399 {
            pool.trim();
        }
    }
    live.iter().for_each(|(buffer, seed)| M::check(buffer, *seed));
}

fn zeroing_covers_what_was_there<M: Kind>(source: Source) {
    let pool = M::open(source, Pool::builder());
    for len in [0, 1, 3000, 70_000, 5 * MIB] {
        drop(M::filled(&pool, len, 1));
        assert!(M::read(&pool.take_zeroed(len).unwrap()) == vec![0; len]);
    }
}

fn a_buffer_outlives_the_pool<M: Kind>(source: Source) {
    let pool = M::open(source, Pool::builder());
    let buffers = [100, 3 * MIB].map(|len| M::filled(&pool, len, 1));
    drop(pool);
    std::thread::spawn(move || buffers.iter().for_each(|buffer| M::check(buffer, 1))).join().unwrap();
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
    assert!(source == Source::Worker || pool.stats().memory.current.live <= 4 * 4096);
}

fn growth_that_can_never_fit_fails_and_loses_nothing(source: Source) {
    let pool = Host::with_budget(source, 8 * MIB);
    drop(pool.take(8 * MIB).unwrap());
    let (mut buffer, _neighbour) = (Host::filled(&pool, 4 * MIB, 1), pool.take(MIB).unwrap());
    for len in [5 * MIB, 9 * MIB, usize::MAX] {
        refusal(buffer.resize(len), ErrorKind::OverBudget);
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
    let pool = Host::open(source, Pool::builder());
    let (mut columns, mut moves) = ([(); 3].map(|()| pool.take(0).unwrap()), 0);
    for len in (0..4 * MIB).step_by(1000) {
        for column in &mut columns {
            let start = column.as_ptr();
            column.resize(len).unwrap();
            moves += usize::from(column.as_ptr() != start);
        }
    }
    assert!(moves < 3 * 25, "{moves}");
}

fn rows_are_filled_on_other_threads(source: Source) {
    let pool = Host::open(source, Pool::builder());
    let fill = |(number, mut row): (u8, Row)| {
        std::thread::spawn(move || {
            row.fill(number);
            row.finish()
        })
    };
    let threads: Vec<_> = (0..).zip(pool.take(9500).unwrap().into_rows(1000)).map(fill).collect();
    let whole: Vec<Buffer> = threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect();
    assert!(whole.len() == 1 && whole[0].iter().copied().eq((0..9500).map(|at| (at / 1000) as u8)));
    drop(whole);

    let mut rows = pool.take(9500).unwrap().into_rows(1000);
    drop(rows.remove(3));
    assert!(rows.into_iter().all(|row| row.finish().is_none()));
    assert_eq!(pool.stats().memory.current.live, 0);
}

fn a_frozen_buffer_goes_back_with_its_last_part(source: Source) {
    let pool = Host::open(source, Pool::builder());
    let frozen: Frozen = Host::filled(&pool, MIB, 1).freeze();
    let part = frozen.slice(100..).slice(..=9);
    assert!(std::panic::catch_unwind(|| part.slice(..11)).is_err());
    drop(frozen);
    assert_eq!((&*part, pool.stats().memory.current.live), (&pattern(MIB, 1)[100..110], MIB));
    std::thread::spawn(move || drop(part)).join().unwrap();
    assert_eq!(pool.stats().memory.current.live, 0);
}

fn other_crates_see_the_same_bytes(source: Source) {
    let pool = Host::open(source, Pool::builder());
    let mut buffer = pool.take_zeroed(4 * 6).unwrap();
    buffer.array_mut::<f32, _>([2, 3]).unwrap()[[1, 0]] = 2.5;
    buffer.typed_mut::<f32>().unwrap()[1] = -1.0;
    assert_eq!(buffer.array::<f32, _>((3, 2)).unwrap().column(1).to_vec(), [-1.0, 2.5, 0.0]);
    assert!(refusal(buffer.array::<f32, _>([2, 2]), ErrorKind::InvalidInput).contains("[2, 2]"));
    refusal(buffer.array::<f32, _>([usize::MAX, 2]), ErrorKind::InvalidInput);
    assert!(refusal(buffer.typed::<[u8; 5]>(), ErrorKind::InvalidInput).contains("24 bytes"));

    let (start, frozen) = (buffer.as_ptr(), buffer.freeze());
    refusal(frozen.slice(1..5).typed::<f32>(), ErrorKind::InvalidInput);
    let (bytes, arrow) = (bytes::Bytes::from(frozen.clone()), arrow_buffer::Buffer::from(frozen.slice(4..16)));
    drop(frozen);
    assert_eq!((bytes.as_ptr(), arrow.as_ptr()), (start, start.wrapping_add(4)));
    assert_eq!(arrow.typed_data::<f32>(), [-1.0, 0.0, 2.5]);
    drop(bytes);
    assert_eq!(pool.stats().memory.current.live, 64);
    drop(arrow);
    assert_eq!(pool.stats().memory.current.live, 0);
}

fn direct_reads_are_accepted(source: Source) {
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::write(&file, pattern(3 * 4096, 1)).unwrap();
    let Ok(mut direct) = std::fs::File::options().read(true).custom_flags(libc::O_DIRECT).open(&file) else {
        drop(file);
        crate::support::skip("this file system has no O_DIRECT");
    };
    let pool = Host::open(source, Pool::builder());
    let (_small, mut buffer) = (pool.take(100).unwrap(), pool.take(3 * 4096).unwrap());
    direct.read_exact(&mut buffer).unwrap();
    Host::check(&buffer, 1);
}
