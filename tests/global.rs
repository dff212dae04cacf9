//! Ordinary Rust on `Millpond` as the global allocator.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::sync::mpsc;

#[global_allocator]
static ALLOCATOR: millpond::Millpond = millpond::Millpond;

#[test]
fn collections_travel_between_threads() {
    let (sender, receiver) = mpsc::sync_channel(4);
    let text = |key: usize| key.to_string().repeat(key % 97);
    for seed in 0..4 {
        let sender = sender.clone();
        std::thread::spawn(move || {
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..200 {
                let map: BTreeMap<_, _> =
                    (0..300).map(|_| random.usize(..100_000)).map(|key| (key, text(key))).collect();
                sender.send(map).unwrap();
            }
        });
    }
    drop(sender);
    let checked = receiver.iter().inspect(|map| assert!(map.iter().all(|(&key, value)| *value == text(key))));
    assert_eq!(checked.count(), 800);
}

#[test]
fn vectors_grow_and_shrink_side_by_side() {
    let mut columns = [Vec::new(), Vec::new(), Vec::new()];
    for row in 0..6_000_000u64 {
        (1..).zip(&mut columns).for_each(|(factor, column)| column.push(row * factor));
    }
    while !columns[0].is_empty() {
        for (factor, column) in (1..).zip(&mut columns) {
            column.truncate(column.len() / 3);
            column.shrink_to_fit();
            assert!((0..).zip(&*column).all(|(row, &value)| value == row * factor));
        }
    }
}

#[test]
fn realloc_keeps_any_alignment_and_the_contents() {
    let mut random = fastrand::Rng::with_seed(1);
    for align in (0..=23).map(|shift| 1usize << shift) {
        let mut layout = Layout::from_size_align(1, align).unwrap();
        // SAFETY: the layout is not empty.
        let mut block = unsafe { alloc::alloc_zeroed(layout) };
        for fill in 0..40u8 {
            let bits = random.u32(1..25);
            let size = random.usize(1..1 << bits);
            // SAFETY: the block has this layout, and the new size is not 0.
            block = unsafe { alloc::realloc(block, layout, size) };
            assert!(!block.is_null() && block.addr().is_multiple_of(align));
            // SAFETY: these bytes were written before the call.
            let kept = unsafe { std::slice::from_raw_parts(block, size.min(layout.size())) };
            assert!(kept.iter().all(|&byte| byte == fill));
            // SAFETY: the block is ours, and this long.
            unsafe { block.write_bytes(fill + 1, size) };
            layout = Layout::from_size_align(size, align).unwrap();
        }
        // SAFETY: the block has this layout.
        unsafe { alloc::dealloc(block, layout) };
    }
}

#[test]
fn an_impossible_request_is_an_error() {
    assert!(std::hint::black_box(&mut Vec::<u8>::new()).try_reserve(1 << 60).is_err());
}

#[test]
#[cfg_attr(target_feature = "crt-static", ignore = "a static program has no loader to ask")]
fn malloc_is_still_the_c_librarys() {
    let mut info = std::mem::MaybeUninit::uninit();
    // SAFETY: `info` is valid for writing.
    assert_ne!(unsafe { libc::dladdr(libc::malloc as *const _, info.as_mut_ptr()) }, 0);
    // SAFETY: `dladdr` succeeded, so the name is a C string.
    let home = unsafe { std::ffi::CStr::from_ptr(info.assume_init().dli_fname) };
    assert!(home.to_string_lossy().contains("libc.so"), "malloc comes from {home:?}");
}
