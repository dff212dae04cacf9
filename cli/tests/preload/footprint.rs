//! Reuse before growth, and give back when quiet.

use crate::support::*;
use std::sync::mpsc;
use std::time::Duration;

fn wait_until_lean() {
    eventually("memory went back", || resident_mib() < 12);
}

fn touch_sparsely(start: *mut std::ffi::c_void, len: usize) {
    // SAFETY: the block is ours, and this long.
    (0..len).step_by(MIB).for_each(|offset| unsafe { start.cast::<u8>().add(offset).write_volatile(1) });
}

fn need_huge_pages() {
    let mode = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    if mode.is_empty() || mode.contains("[never]") || procfs::page_size() != 4096 {
        skip("no huge pages of 2 MiB");
    }
}

/// The MiB of mappings that have asked for huge pages, whether or not the kernel had any.
fn advised_huge_mib() -> u64 {
    let maps = procfs::process::Process::myself().unwrap().smaps().unwrap();
    let huge = maps.iter().filter(|map| map.extension.vm_flags.contains(procfs::process::VmFlags::HG));
    huge.map(|map| map.extension.map["Rss"]).sum::<u64>() >> 20
}

cases! {
    fn memory_goes_back_without_another_call() {
        for _ in 0..2 {
            burst();
            wait_until_lean();
            // Long enough for the helper to have gone to sleep.
            std::thread::sleep(Duration::from_secs(1));
        }
    }

    fn parked_threads_give_up_their_caches() {
        let (parked, all_parked) = mpsc::channel();
        for _ in 0..24 {
            let parked = parked.clone();
            std::thread::spawn(move || {
                (1..32).for_each(|kib| drop(fill(MIB, kib * KIB)));
                burst();
                parked.send(()).unwrap();
                std::thread::sleep(Duration::MAX);
            });
            all_parked.recv().unwrap();
        }
        eventually("the caches were emptied", || c!(mallinfo2()).fsmblks < 256 * KIB);
        wait_until_lean();
    }

    fn survivors_keep_only_their_own_pages() {
        let mut blocks = fill(128 * MIB, 1000);
        blocks.retain(|_| fastrand::u32(..procfs::page_size() as u32 / 64) == 0);
        blocks.shrink_to_fit();
        eventually("the holes went back", || resident_mib() < 24);
    }

    #[set(MILLPOND_HELPER_THREAD = "off")]
    fn slow_paths_stand_in_for_the_helper() {
        burst();
        use_lightly_until_lean();
        assert_eq!(status().threads, 1);
    }

    #[set(MILLPOND_IDLE_MS = "600000")]
    fn pages_are_kept_as_long_as_asked_or_until_trimmed() {
        burst();
        std::thread::sleep(Duration::from_secs(2));
        assert!(resident_mib() > 80);
        assert_eq!(c!(malloc_trim(0)), 1);
        assert!(resident_mib() < 12);
    }

    #[set(MILLPOND_IDLE_MS = "0")]
    fn with_no_idle_time_free_releases() {
        drop(fill(100 * MIB, 5 * MIB));
        assert!(resident_mib() < 8);
    }

    fn every_size_reuses_what_another_thread_and_size_freed() {
        let mut survivors = Vec::new();
        for size in [KIB, 7 * MIB, 50 * KIB, 20 * MIB, 10 * KIB, MIB] {
            let blocks = std::thread::spawn(move || fill(160 * MIB, size)).join().unwrap();
            survivors.extend(blocks.into_iter().filter(|block| block.len < MIB / 2 && fastrand::u32(..500) == 0));
        }
        assert!(peak_mib() < 160 * 5 / 4 + 16, "{} MiB", peak_mib());
    }

    fn realloc_moves_pages() {
        let mut block = Block::new(100 * MIB);
        for mib in [150, 300, 600] {
            c!(malloc(64 * MIB));
            assert!(block.reserve(mib * MIB));
        }
        // A copy would take 200. Each of the six requests may have up to 12 MiB brought in ahead.
        assert!(peak_mib() < 180, "{} MiB", peak_mib());
    }

    fn unwritten_growth_stays_small_without_huge_pages() {
        // SAFETY: the call takes no pointers.
        if unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize) } != 0 {
            skip("huge pages cannot be turned off");
        }
        let mut block = Block::new(64 * MIB);
        let before = resident_mib();
        assert!((80..=144).step_by(16).all(|mib| block.reserve(mib * MIB)));
        assert!(resident_mib() < before + 10, "{before} MiB, then {}", resident_mib());
    }

    fn realloc_that_has_to_copy_keeps_one_copy() {
        refuse(libc::SYS_mremap, libc::ENOSYS);
        let mut blocks = [Block::new(MIB), Block::new(MIB)];
        // Both while the heap still tries to move, and after it has given up.
        for mib in [12, 18, 27, 40, 60, 90, 135] {
            blocks.iter_mut().for_each(|block| block.resize(mib * MIB));
            assert!(peak_mib() < (2 * mib + mib / 4 + 16) as u64, "{} MiB for twice {mib}", peak_mib());
        }
    }

    fn sizes_are_rounded_up_by_an_eighth_at_most() {
        for size in (0..26).map(|shift| (1 << shift) + 1) {
            assert!(c!(malloc_usable_size(c!(malloc(size)))) < size + size / 8 + 16, "{size}");
        }
    }

    fn a_block_at_the_edge_of_a_size_class_is_not_copied_to_and_fro() {
        // Past the area of first blocks.
        burst();
        for len in [256, 16 * KIB, 32 * KIB] {
            let block = c!(realloc(c!(malloc(len)), len + 16));
            assert!([len, len + 16].into_iter().all(|len| c!(realloc(block, len)) == block));
        }
    }

    fn trimming_after_each_request_costs_few_faults() {
        let faults = || procfs::process::Process::myself().unwrap().stat().unwrap().minflt;
        let (_kept, before, began) = (fill(20 * MIB, 200), faults(), std::time::Instant::now());
        for _ in 0..2000 {
            churn(40, 11);
            c!(malloc_trim(0));
        }
        // One trim in each tick of 200 ms is real.
        assert!(faults() - before < 500 * (2 + began.elapsed().as_millis() as u64 / 200));
    }

    fn a_small_process_and_a_forked_one_get_no_huge_page_to_share_among_blocks() {
        need_huge_pages();
        let _small = fill(24 * MIB, 200);
        assert_eq!(advised_huge_mib(), 0);
        let _large = fill(100 * MIB, 200);
        in_child(|| {
            let before = advised_huge_mib();
            let _own = fill(8 * MIB, 300);
            assert!(advised_huge_mib() <= before);
        });
    }

    fn calloc_touches_nothing_new_or_recycled() {
        (0..4).for_each(|_| c!(free(c!(calloc(300, MIB)))));
        assert!(peak_mib() < 16, "{} MiB", peak_mib());
    }

    /// `calloc`, because for other blocks the heap takes small pages while huge ones are slow to fault.
    fn filled_blocks_earn_huge_pages() {
        need_huge_pages();
        let _small_program = fill(2 * MIB, 500);
        assert_eq!(advised_huge_mib(), 0);
        let _blocks: Vec<_> = (0..66).map(|_| Block::zeroed(3 * MIB)).collect();
        assert!(advised_huge_mib() >= 170, "{} of 198 MiB", advised_huge_mib());
    }

    #[set(MILLPOND_HUGE_PAGES = "off")]
    fn huge_pages_can_be_turned_off() {
        let _blocks = SIZES.map(|size| fill(40 * MIB, size));
        assert_eq!((advised_huge_mib(), rollup_mib("AnonHugePages")), (0, 0));
    }

    fn sparse_tables_stay_small_beside_filled_blocks() {
        let _dense = fill(64 * MIB, MIB);
        let before = resident_mib();
        (0..8).for_each(|_| touch_sparsely(c!(calloc(16, MIB)), 16 * MIB));
        touch_sparsely(c!(malloc(200 * MIB)), 200 * MIB);
        assert!(resident_mib() < before + 8 + 328 * procfs::page_size() / MIB as u64, "{before} MiB, then {}", resident_mib());
    }

    /// Or `khugepaged` would fill the holes again.
    fn pages_with_holes_are_not_eligible_for_huge_pages() {
        need_huge_pages();
        let mut blocks = fill(100 * MIB, 200 * KIB);
        let mut count = 0..;
        blocks.retain(|_| count.next().unwrap() % 3 == 0);
        c!(malloc_trim(0));
        assert!(advised_huge_mib() <= 4 && resident_mib() < 44);
    }
}
