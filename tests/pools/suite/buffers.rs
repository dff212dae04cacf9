//! What a buffer holds, and what can be done with it.

use crate::support::{Kind, MIB, ON_HOST, Source, any_len, cases, pattern, refusal};
use millpond::{Buffer, ErrorKind, Frozen, Host, Pool, Row};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

cases! {
    buffers_of_every_size_keep_their_bytes<_>,
    a_buffer_outlives_the_pool<_>,
    rows_are_filled_on_other_threads: ON_HOST,
    a_frozen_buffer_goes_back_with_its_last_part: ON_HOST,
    a_frozen_buffer_compares_and_reads_like_bytes: &[Source::Host],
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

fn a_buffer_outlives_the_pool<M: Kind>(source: Source) {
    let pool = M::open(source, Pool::builder());
    let buffers = [100, 3 * MIB].map(|len| M::filled(&pool, len, 1));
    drop(pool);
    std::thread::spawn(move || buffers.iter().for_each(|buffer| M::check(buffer, 1))).join().unwrap();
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

fn a_frozen_buffer_compares_and_reads_like_bytes(source: Source) {
    use bytes::{Buf, Bytes};
    let pool = Host::open(source, Pool::builder());
    let frozen = |text: &str| {
        let mut buffer = pool.take(0).unwrap();
        buffer.extend_from_slice(text.as_bytes()).unwrap();
        buffer.freeze()
    };
    let (mut word, same) = (frozen("millpond"), Bytes::from("millpond"));
    assert!(word == same && word == "millpond" && b"millpond"[..] == word);
    assert!(word < frozen("pond") && word > word.slice(..4) && "mill" < word && word != Frozen::default());
    assert_eq!(format!("{word:x} {word:X} {word:?}"), format!("{same:x} {same:X} Frozen {{ len: 8, .. }}"));
    #[allow(clippy::mutable_key_type)]
    let words = std::collections::HashSet::from([word.slice(4..), frozen("pond")]);
    assert!(words.len() == 1 && words.contains(&b"pond"[..]));
    assert!(word.slice(1..).into_iter().eq(*b"illpond") && (&word).into_iter().eq(b"millpond"));

    let start = word.as_ptr();
    assert_eq!(word.get_u16(), u16::from_be_bytes(*b"mi"));
    let front = word.copy_to_bytes(2);
    assert_eq!((front.as_ptr(), &*front, word.slice(1..).chunk()), (start.wrapping_add(2), &b"ll"[..], &b"ond"[..]));
    assert!(std::panic::catch_unwind(|| word.clone().advance(5)).is_err());
    assert_eq!(Vec::from(std::mem::take(&mut word)), b"pond");
    assert!(word.slice(..).is_empty() && Bytes::from(word).is_empty());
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
