//! `fork` from a threaded parent.

use crate::support::*;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

cases! {
    fn no_child_deadlocks_or_sees_a_changed_block() {
        let (is_done, kept) = (AtomicBool::new(false), SIZES.map(Block::new));
        std::thread::scope(|scope| {
            for bits in [8, 16, 23] {
                let is_done = &is_done;
                scope.spawn(move || {
                    while !is_done.load(Relaxed) {
                        churn(50, bits);
                        c!(malloc_trim(0));
                    }
                });
            }
            for _ in 0..100 {
                in_child(|| {
                    churn(20, 22);
                    std::thread::spawn(|| churn(200, 12)).join().unwrap();
                    c!(malloc_trim(0));
                    kept.iter().for_each(Block::check);
                });
            }
            is_done.store(true, Relaxed);
        });
    }

    fn a_child_gets_a_helper_only_when_it_grows() {
        burst();
        in_child(|| {
            churn(100, 12);
            assert_eq!(status().threads, 1);
            assert!(resident_mib() < 24, "it kept its parent's idle pages");
            burst();
            eventually("memory went back", || resident_mib() < 24);
        });
    }

    fn a_child_writes_to_none_of_its_parents_pages() {
        let mut blocks = fill(100 * MIB, 400);
        blocks.retain(|_| fastrand::u8(..10) != 0);
        in_child(|| {
            let _own = fill(8 * MIB, 400);
            blocks.drain(..).step_by(2).for_each(drop);
            assert!(rollup_mib("Private_Dirty") < 20, "{} MiB", rollup_mib("Private_Dirty"));
        });
    }

    fn a_child_gives_back_what_it_frees_with_no_further_call() {
        for size in SIZES {
            let blocks = fill(100 * MIB, size);
            in_child(|| {
                drop(blocks);
                assert!(resident_mib() < 24, "{} MiB of {size}", resident_mib());
            });
        }
    }

    fn a_child_reuses_what_it_frees_itself() {
        let mut blocks: Vec<_> = (0..500_000).map(|_| Block::new(200)).collect();
        let before = resident_mib();
        in_child(|| {
            for batch in 0..10 {
                let replace_all = |blocks: &mut [Block], len| blocks.iter_mut().skip(batch).step_by(10).for_each(|block| *block = Block::new(len));
                [8, 200].into_iter().for_each(|len| replace_all(&mut blocks, len));
            }
            assert!(resident_mib() < before * 5 / 4, "{before} MiB, then {}", resident_mib());
        });
    }

    fn a_large_block_from_before_a_fork_is_released_when_freed() {
        let block = Block::new(64 * MIB);
        in_child(|| ());
        drop(block);
        assert!(resident_mib() < 8);
    }
}
