//! The terms of `stats()` against the kernel's view. One test, so that it has the process to itself.

use millpond::{stats, trim};

#[global_allocator]
static ALLOCATOR: millpond::Millpond = millpond::Millpond;

const MIB: usize = 1 << 20;

fn anonymous_bytes() -> usize {
    procfs::process::Process::myself().unwrap().status().unwrap().rssanon.unwrap() as usize * 1024
}

/// `outside` is the process's anonymous memory that is not the heap's, and `held` the lengths of the test's own blocks.
#[track_caller]
fn assert_adds_up(outside: usize, held: impl Iterator<Item = usize>) {
    // The helper may release pages between two readings.
    let (before, kernel, stats) = (stats().current.committed, anonymous_bytes() - outside, stats());
    let usage = stats.current;
    let error = kernel.abs_diff(kernel.clamp(usage.committed.min(before), usage.committed.max(before)));
    assert!(error <= kernel / 50 + 4 * MIB, "the kernel counts {} MiB\n{stats}", kernel / MIB);
    assert!(stats.peak.committed >= usage.committed && stats.peak.live >= usage.live);

    // Each term against a count of the test's own, with a little room for the test harness's blocks.
    let rows = stats.classes();
    let class_of = |len: usize| rows.iter().position(|row| row.size >= len);
    let (mut in_classes, mut large) = (vec![0; rows.len()], 0);
    for len in held.filter(|&len| len > 0) {
        match class_of(len) {
            Some(index) => in_classes[index] += rows[index].size,
            None => large += len.next_multiple_of(4096),
        }
    }
    assert!(rows.iter().zip(&in_classes).all(|(row, &own)| (own..own + MIB / 16).contains(&row.live)), "{stats:?}");
    let own = large + in_classes.iter().sum::<usize>();
    assert!((own..own + MIB / 4).contains(&usage.live), "the test holds {own} bytes\n{stats}");
    assert!(usage.metadata <= MIB + stats.peak.committed / 50 && usage.cached <= 16 * MIB, "{stats}");
}

/// The lengths of the blocks behind each list.
fn lengths<'a>(lists: impl Iterator<Item = &'a Vec<Vec<u8>>>) -> impl Iterator<Item = usize> {
    lists.flat_map(|list| list.iter().map(Vec::capacity).chain([list.capacity() * size_of::<Vec<u8>>()]))
}

#[test]
fn the_terms_add_up_to_what_the_kernel_reports() {
    let outside = anonymous_bytes().saturating_sub(stats().current.committed);
    let mut random = fastrand::Rng::with_seed(1);
    let mut survivors = Vec::new();
    for size in [300, 5 * MIB, 3_000, 60_000, 150, 700_000, 20_000] {
        let mut blocks: Vec<_> =
            (0..96 * MIB / size).map(|_| vec![1u8; random.usize(size / 2..size * 3 / 2)]).collect();
        assert_adds_up(outside, lengths(survivors.iter().chain([&blocks])));
        blocks.retain(|_| random.u8(..50) == 0);
        blocks.shrink_to_fit();
        survivors.push(blocks);
        assert_adds_up(outside, lengths(survivors.iter()));
    }
    let before = stats();
    assert!(before.peak.live > 96 * MIB && before.fragmentation() > 0.5, "{before}");
    assert!(trim() > 32 * MIB);
    assert_eq!((stats().current.cached, stats().current.idle / MIB), (0, 0));
    assert_adds_up(outside, lengths(survivors.iter()));

    let row = |stats: millpond::Stats| *stats.classes().iter().find(|class| class.size == 48).unwrap();
    let (live, in_class) = (stats().current.live, row(stats()).live);
    let blocks = std::hint::black_box((Box::new([1u8; 40]), vec![1u8; 100 * 4096]));
    assert_eq!((stats().current.live - live, row(stats()).live - in_class), (48 + 100 * 4096, 48));
    drop(blocks);
    assert_eq!(stats().current.live, live);
}
