//! Blocks that stay mostly unwritten take no more than their written pages, whatever else the program does.

use crate::support::*;
use std::ffi::c_void;

fn with_head(len: usize) -> *mut c_void {
    c!(memset(c!(malloc(len)), 1, 64))
}

/// Runs `work`, which writes `pages` pages, and checks what that has added to the peak.
#[track_caller]
fn assert_takes(pages: usize, work: impl FnOnce()) {
    let (before, written) = (peak_mib(), pages as u64 * procfs::page_size() / MIB as u64);
    work();
    assert!(peak_mib() <= before + written + written / 8 + 20, "{before} MiB and {written} more became {}", peak_mib());
}

cases! {
    fn buffers_of_any_size_take_their_heads() {
        for len in [9 * KIB, 32 * KIB, 200 * KIB, 3 * MIB, 70 * MIB] {
            assert_takes(3000, || (0..3000).for_each(|_| _ = with_head(len)));
        }
    }

    fn buffers_keep_off_the_huge_pages_of_small_objects() {
        let _objects = fill(20 * MIB, 256);
        assert_takes(3000 + 3000 * 16 * KIB / procfs::page_size() as usize, || {
            for _ in 0..3000 {
                with_head(128 * KIB);
                (0..64).for_each(|_| _ = c!(memset(c!(malloc(256)), 1, 256)));
            }
        });
    }

    fn buffers_after_filled_blocks_of_their_size() {
        let _filled: Vec<_> = (0..100).map(|_| Block::new(MIB)).collect();
        assert_takes(1000, || (0..1000).for_each(|_| _ = with_head(MIB)));
    }

    /// The kept blocks may be given what the temporaries have left, and then have to give it back.
    fn kept_buffers_among_filled_temporaries_of_their_size() {
        let release = procfs::KernelVersion::current().unwrap();
        if release < procfs::KernelVersion::new(5, 18, 0) {
            skip("unwritten pages cannot be taken back before Linux 5.18");
        }
        let temporary = || c!(free(c!(memset(c!(malloc(48 * MIB)), 1, 48 * MIB))));
        assert_takes(48 * MIB / procfs::page_size() as usize, || {
            (0..6).for_each(|_| temporary());
            for _ in 0..10 {
                with_head(48 * MIB);
                (0..2).for_each(|_| temporary());
            }
        });
    }

    fn what_is_written_after_a_block_was_lent_lazily_stays() {
        for round in 0..4 {
            let block = c!(memset(c!(malloc(48 * MIB)), 7, if round < 3 { 48 * MIB } else { 20 * MIB }));
            let other = with_head(48 * MIB);
            c!(madvise(block, 48 * MIB, libc::MADV_PAGEOUT));
            // SAFETY: the block is ours, and this much was written.
            assert!(unsafe { std::slice::from_raw_parts(block.cast::<u8>(), 20 * MIB) }.iter().all(|&byte| byte == 7));
            [block, other].into_iter().for_each(|block| c!(free(block)));
        }
    }

    fn a_block_that_grows_unwritten_after_filled_ones_stays_small() {
        let _filled = fill(64 * MIB, MIB);
        assert_takes(1000, || {
            let mut block = std::ptr::null_mut();
            for len in (1..=1000).map(|mib| mib * MIB) {
                block = c!(realloc(block, len));
                c!(memset(block.wrapping_byte_add(len - 1), 1, 1));
            }
        });
    }

    fn zeroed_tables_of_a_few_pages_take_their_heads() {
        for len in [13 * KIB, 30 * KIB] {
            assert_takes(8000, || (0..8000).for_each(|_| _ = c!(memset(c!(calloc(1, len)), 1, 64))));
        }
    }

    fn growing_an_unwritten_block_writes_nothing() {
        for len in [100 * KIB, 4 * MIB] {
            assert_takes(200, || {
                let blocks: Vec<_> = (0..200).map(|_| with_head(len)).collect();
                blocks.into_iter().for_each(|block| _ = c!(realloc(block, 2 * len)));
            });
        }
    }

    fn zeros_are_not_cleared_by_writing_for_ever() {
        (0..4).for_each(|_| _ = Block::zeroed(64 * MIB));
        (0..6).for_each(|_| c!(free(c!(calloc(64, MIB)))));
        let table = c!(calloc(64, MIB));
        let mut pages = vec![0u8; 64 * MIB / procfs::page_size() as usize];
        assert_eq!(c!(mincore(table, 64 * MIB, pages.as_mut_ptr())), 0);
        assert!(pages.iter().filter(|&&page| page & 1 == 1).count() < pages.len() / 16);
    }

    fn scratch_buffers_keep_using_the_same_pages() {
        for len in [100 * KIB, 2 * MIB, 80 * MIB] {
            assert_takes(0, || {
                let mut held = [std::ptr::null_mut(); 16];
                for turn in 0..50_000 {
                    c!(free(std::mem::replace(&mut held[turn % 16], with_head(fastrand::usize(len / 4..len)))));
                }
                held.into_iter().for_each(|block| c!(free(block)));
            });
        }
    }

    fn a_scratch_buffer_needs_no_system_call() {
        let churn = |turns| (0..turns).for_each(|_| c!(free(with_head(4 * MIB))));
        churn(20_000);
        [libc::SYS_mprotect, libc::SYS_madvise].into_iter().for_each(forbid_here);
        churn(100_000);
    }

    fn worst_case_buffers_that_are_cut_to_size_leave_no_gaps() {
        assert_takes(2000 * 48 * KIB / procfs::page_size() as usize, || {
            let mut kept = vec![std::ptr::null_mut(); 2000];
            for _ in 0..20_000 {
                let len = fastrand::usize(20 * KIB..60 * KIB);
                let block = c!(realloc(c!(memset(c!(malloc(4 * MIB)), 1, len)), len));
                c!(free(std::mem::replace(&mut kept[fastrand::usize(..2000)], block)));
            }
        });
    }

    fn blocks_that_stay_do_not_inherit_the_heads_of_those_that_went() {
        assert_takes(6000, || {
            for _ in 0..1500 {
                let blocks: [_; 64] = std::array::from_fn(|_| with_head(fastrand::usize(33 * KIB..100 * KIB)));
                blocks[1..].iter().for_each(|&block| c!(free(block)));
            }
        });
    }

    fn batches_of_mixed_sizes_do_not_add_up_their_heads() {
        let mut blocks = Vec::with_capacity(MIB);
        assert_takes(4000, || {
            for len in [20 * KIB, 100 * KIB, 300 * KIB].into_iter().flat_map(|len| [len; 20]) {
                blocks.extend((0..4000).map(|_| with_head(fastrand::usize(len / 2..len * 3 / 2))));
                blocks.drain(..).for_each(|block| c!(free(block)));
            }
        });
    }

    fn buffers_of_one_size_are_told_from_filled_arrays_of_about_that_size() {
        assert_takes(600 + 110 * MIB / procfs::page_size() as usize, || {
            let mut buffers = [std::ptr::null_mut(); 600];
            for round in 0..60 {
                let _arrays: Vec<_> = (0..20).map(|_| Block::new(fastrand::usize(2 * MIB..3 * MIB))).collect();
                for buffer in &mut buffers[round % 30 * 20..][..20] {
                    c!(free(std::mem::replace(buffer, with_head(2 * MIB + 500 * KIB))));
                }
            }
        });
    }

    /// Some inherit such pages before their size is told apart, as many do on glibc.
    fn most_buffers_keep_off_the_pages_of_half_filled_temporaries() {
        assert_takes(500 * MIB / 3 / procfs::page_size() as usize, || {
            let mut buffers = [std::ptr::null_mut(); 500];
            for turn in 0..3000 {
                let len = fastrand::usize(MIB..2 * MIB);
                c!(free(c!(memset(c!(malloc(len)), 1, len / 2))));
                c!(free(std::mem::replace(&mut buffers[turn % 500], c!(realloc(with_head(2 * MIB), MIB)))));
            }
        });
    }

    fn zeroed_tables_that_are_replaced_take_only_their_written_pages() {
        assert_takes(1000 * 16, || {
            let (mut tables, page) = ([std::ptr::null_mut(); 1000], procfs::page_size() as usize);
            for _ in 0..10_000 {
                let table = &mut tables[fastrand::usize(..1000)];
                c!(free(*table));
                *table = c!(memset(c!(calloc(40, page)), 1, 16 * page));
            }
        });
    }

    fn shrinking_an_unwritten_block_writes_nothing() {
        assert_takes(500, || (0..500).for_each(|_| _ = c!(realloc(with_head(16 * MIB), MIB))));
    }

    fn the_space_between_aligned_blocks_stays_empty() {
        let _filled = fill(40 * MIB, 100 * KIB);
        assert_takes(300 * 100 * KIB / procfs::page_size() as usize + 300, || {
            (0..300).for_each(|_| _ = c!(memset(c!(memalign(2 * MIB, 100 * KIB)), 1, 100 * KIB)));
        });
    }

    /// The heap looks at some blocks to learn whether they are filled, and must not fault on these.
    fn blocks_may_be_made_unreadable() {
        let blocks: Vec<_> = (0..100).map(|_| Block::new(MIB).into_raw()).inspect(|&block| assert_eq!(c!(mprotect(block, MIB, libc::PROT_NONE)), 0)).collect();
        blocks.into_iter().for_each(|block| c!(free(block)));
        drop(fill(100 * MIB, MIB));
    }
}
