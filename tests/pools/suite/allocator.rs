//! Collections that live in a host pool.

use crate::processes::fork;
use crate::support::{Kind, MIB, Source, any_len, cases, pattern};
use allocator_api2::alloc::{Allocator, Layout};
use allocator_api2::vec::Vec as PoolVec;
use millpond::{Host, Pool};

cases! {
    collections_stay_under_the_budget: &[Source::Host],
    every_layout_keeps_its_bytes_and_its_alignment: &[Source::Host],
    a_forked_child_changes_and_drops_inherited_collections: &[Source::Host],
    only_private_memory_is_an_allocator: &[Source::Shared, Source::Worker, Source::Pinned],
}

fn collections_stay_under_the_budget(source: Source) {
    let pool = Host::with_budget(source, 16 * MIB);
    let mut squares = hashbrown::HashMap::new_in(pool.clone());
    squares.extend((0..100_000u64).map(|number| (number, number * number)));
    let mut numbers = PoolVec::new_in(pool.clone());
    while numbers.try_reserve_exact(1000).is_ok() {
        numbers.extend(numbers.len()..numbers.len() + 1000);
    }
    assert!(squares.try_reserve(100_000).is_err() && pool.budget().unwrap().room < 8000 + source.page());
    assert!(numbers.len() * 8 > 13 * MIB && numbers.iter().copied().eq(0..numbers.len()));
    assert!(squares.iter().all(|(number, square)| number * number == *square));

    numbers.truncate(1000);
    numbers.shrink_to_fit();
    drop(squares);
    assert_eq!(pool.stats().memory.current.live, 8192);
    drop(pool);
    assert!(numbers.into_iter().eq(0..1000));
}

fn every_layout_keeps_its_bytes_and_its_alignment(source: Source) {
    let mut random = fastrand::Rng::with_seed(7);
    for pool in [Host::open(source, Pool::builder()), Host::with_budget(source, 12 * MIB)] {
        let mut any_layout = || Layout::from_size_align(any_len(&mut random, MIB), 1 << random.u32(..=12)).unwrap();
        let empty = Layout::new::<()>();
        let mut live = [(); 8].map(|()| (pool.allocate(empty).unwrap(), empty, 0));
        for seed in 0..3000 {
            let ((allocation, old, old_seed), new) = (live[seed as usize % 8], any_layout());
            let change = if new.size() < old.size() { Pool::shrink } else { Pool::grow };
            // SAFETY: the allocation is this pool's, with this layout.
            let mut changed = unsafe { change(&pool, allocation.cast(), old, new) }.unwrap();
            // SAFETY: it is ours, and a pool's bytes are initialised.
            let bytes = unsafe { changed.as_mut() };
            assert!(bytes.len() == new.size() && bytes.as_ptr().addr().is_multiple_of(new.align()), "{new:?}");
            let kept = old.size().min(new.size());
            assert!(bytes[..kept] == pattern(old.size(), old_seed)[..kept], "{old:?} to {new:?}");
            bytes.copy_from_slice(&pattern(new.size(), seed));
            live[seed as usize % 8] = (changed, new, seed);
        }
        // SAFETY: each allocation is this pool's, with its layout.
        live.into_iter().for_each(|(allocation, layout, _)| unsafe { pool.deallocate(allocation.cast(), layout) });
        assert_eq!(pool.stats().memory.current.live, 0);
        assert!(pool.allocate(Layout::from_size_align(1, 8192).unwrap()).is_err());
        assert!(pool.allocate(Layout::from_size_align(isize::MAX as usize, 1).unwrap()).is_err());
    }
}

fn a_forked_child_changes_and_drops_inherited_collections(source: Source) {
    let pool = Host::with_budget(source, 16 * MIB);
    let collect = |count| {
        let mut numbers = PoolVec::new_in(pool.clone());
        numbers.extend(0..count);
        numbers
    };
    let mut inherited = Some([10, 10, 100_000u32].map(collect));
    fork(|| {
        let [early, late, mut grown] = inherited.take().unwrap();
        drop(early);
        grown.extend(100_000..300_000);
        drop(late);
        assert!(grown.into_iter().eq(0..300_000));
        assert_eq!(pool.stats().memory.current.live, 0);
    })
    .join();
    assert!(inherited.unwrap().iter().all(|numbers| numbers.iter().copied().eq(0..numbers.len() as u32)));
}

fn only_private_memory_is_an_allocator(source: Source) {
    assert!(Host::open(source, Pool::builder()).allocate(Layout::new::<u64>()).is_err());
}
