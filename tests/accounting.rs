//! The terms of `stats()` against the kernel's view. One test, so that it has the process to itself.

use millpond::{stats, trim};

#[global_allocator]
static ALLOCATOR: millpond::Millpond = millpond::Millpond;

const MIB: usize = 1 << 20;

fn anonymous_bytes() -> usize {
    procfs::process::Process::myself().unwrap().status().unwrap().rssanon.unwrap() as usize * 1024
}

/// `outside` is the process's anonymous memory that is not the heap's.
#[track_caller]
fn assert_adds_up(outside: usize) {
    // The helper may release pages between two readings.
    let (before, kernel, stats) = (stats().current.committed, anonymous_bytes() - outside, stats());
    let usage = stats.current;
    assert_eq!(usage.committed, usage.live + usage.cached + usage.stranded + usage.idle + usage.metadata);
    let error = kernel.abs_diff(kernel.clamp(usage.committed.min(before), usage.committed.max(before)));
    assert!(error <= kernel / 50 + 4 * MIB, "the kernel counts {} MiB\n{stats}", kernel / MIB);
    assert!(stats.peak.committed >= usage.committed && stats.peak.live >= usage.live);
    assert!((0.0..1.0).contains(&stats.fragmentation()));
    assert_eq!(stats.classes().iter().map(|class| class.cached).sum::<usize>(), usage.cached);
    assert_eq!(stats.classes().iter().map(|class| class.stranded).sum::<usize>(), usage.stranded);
}

#[test]
fn the_terms_add_up_to_what_the_kernel_reports() {
    let outside = anonymous_bytes().saturating_sub(stats().current.committed);
    let mut random = fastrand::Rng::with_seed(1);
    let mut survivors = Vec::new();
    for size in [300, 5 * MIB, 3_000, 60_000, 150, 700_000, 20_000] {
        let mut blocks: Vec<_> =
            (0..96 * MIB / size).map(|_| vec![1u8; random.usize(size / 2..size * 3 / 2)]).collect();
        assert_adds_up(outside);
        assert!(stats().current.live >= blocks.iter().map(Vec::len).sum());
        blocks.retain(|_| random.u8(..50) == 0);
        blocks.shrink_to_fit();
        survivors.push(blocks);
        assert_adds_up(outside);
    }
    let before = stats();
    assert!(before.peak.live > 96 * MIB && before.fragmentation() > 0.5, "{before}");
    assert!(trim() > 32 * MIB);
    assert_eq!((stats().current.cached, stats().current.idle / MIB), (0, 0));
    assert_adds_up(outside);

    let row = |stats: millpond::Stats| *stats.classes().iter().find(|class| class.size == 48).unwrap();
    let (live, in_class) = (stats().current.live, row(stats()).live);
    let blocks = std::hint::black_box((Box::new([1u8; 40]), vec![1u8; 100 * 4096]));
    assert_eq!((stats().current.live - live, row(stats()).live - in_class), (48 + 100 * 4096, 48));
    drop(blocks);
    assert_eq!(stats().current.live, live);
}
