//! Blocks on spill files. Every block spills, unless a case states a limit of its own.

use crate::support::*;
use procfs::process::{FDTarget, MMapPath, Process};
use rustix::process::Resource;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

pub fn is_spilled(block: &Block) -> bool {
    lies_on_a_file(block.start)
}

pub fn lies_on_a_file(start: *mut std::ffi::c_void) -> bool {
    let (maps, address) = (Process::myself().unwrap().maps().unwrap(), start as u64);
    let holder = maps.into_iter().find(|map| (map.address.0..map.address.1).contains(&address));
    matches!(holder.unwrap().pathname, MMapPath::Path(_))
}

pub fn spilled(len: usize) -> Block {
    let block = Block::new(len);
    assert!(is_spilled(&block), "a block of {len} bytes is in RAM");
    block
}

pub fn spill_files() -> Vec<fs::Metadata> {
    let open = Process::myself().unwrap().fd().unwrap().flatten();
    let ours = open.filter(|file| matches!(&file.target, FDTarget::Path(path) if path.starts_with(SCRATCH)));
    ours.filter_map(|file| fs::metadata(format!("/proc/self/fd/{}", file.fd)).ok()).collect()
}

pub fn disk_mib() -> u64 {
    spill_files().iter().map(|file| file.blocks() * 512).sum::<u64>() >> 20
}

fn mappings() -> usize {
    Process::myself().unwrap().maps().unwrap().len()
}

/// What `body` prints on stderr.
pub fn errors_of(body: impl FnOnce()) -> String {
    let ((mut reader, writer), usual) = (std::io::pipe().unwrap(), c!(dup(2)));
    c!(dup2(writer.as_raw_fd(), 2));
    drop(writer);
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
    c!(dup2(usual, 2));
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert!(outcome.is_ok(), "{text}");
    text
}

/// Adds 1 to each counter until it is told to stop, and returns how often it did.
pub fn count_up(counters: &[AtomicU64], is_done: &AtomicBool) -> u64 {
    let pages = || counters.iter().step_by(512);
    (0..)
        .take_while(|_| !is_done.load(Relaxed))
        .map(|_| pages().for_each(|at| at.store(at.load(Relaxed) + 1, Relaxed)))
        .count() as u64
}

cases! {
    fn blocks_of_every_kind_spill_to_a_private_file_with_no_name() {
        let _blocks = [spilled(8), spilled(200), spilled(90 * KIB), spilled(9 * MIB)];
        let _many = SIZES.map(|size| fill(40 * MIB, size));
        assert!(resident_mib() < 12 && disk_mib() >= 120, "{} MiB, and {} on disk", resident_mib(), disk_mib());
        assert!(spill_files().iter().all(|file| file.nlink() == 0 && file.mode() & 0o777 == 0o600));
        churn(1000, 23);
    }

    fn neither_side_of_a_fork_sees_the_others_writes() {
        let mut blocks = SIZES.map(spilled);
        for _ in 0..5 {
            let (mut reader, mut writer) = std::io::pipe().unwrap();
            let child = c!(fork());
            if child == 0 {
                reader.read_exact(&mut [0]).unwrap();
                blocks.iter_mut().for_each(|block| block.resize(block.len));
                churn(100, 22);
                std::process::exit(0);
            }
            // The child still needs what the parent now overwrites, frees and trims.
            blocks[0].resize(blocks[0].len);
            blocks[1..].iter_mut().for_each(|block| *block = Block::zeroed(block.len));
            churn(100, 22);
            c!(malloc_trim(0));
            writer.write_all(&[0]).unwrap();
            let mut status = 1;
            assert_eq!((c!(waitpid(child, &raw mut status, 0)), status), (child, 0));
            blocks.iter().for_each(Block::check);
        }
    }

    fn a_fork_loses_no_write_of_another_thread() {
        for _ in 0..50 {
            let (counters, is_done): (Vec<_>, _) = ((0..MIB / 8).map(|_| AtomicU64::new(0)).collect(), AtomicBool::new(false));
            let sum = || counters.iter().map(|counter| counter.load(Relaxed)).sum::<u64>();
            let rounds = thread::scope(|scope| {
                let writer = scope.spawn(|| count_up(&counters, &is_done));
                while sum() == 0 {}
                in_child(|| {
                    let before = sum();
                    c!(usleep(2000));
                    assert_eq!(sum(), before, "the parent's writes reach the child");
                    counters.iter().for_each(|counter| counter.store(0, Relaxed));
                });
                is_done.store(true, Relaxed);
                writer.join().unwrap()
            });
            assert!(counters.iter().step_by(512).all(|counter| counter.load(Relaxed) == rounds));
        }
    }

    fn a_grandchild_keeps_its_bytes_after_its_parent_has_gone() {
        let (blocks, (mut reader, mut writer), (mut answers, mut answer)) = (SIZES.map(spilled), std::io::pipe().unwrap(), std::io::pipe().unwrap());
        in_child(|| {
            if c!(fork()) == 0 {
                reader.read_exact(&mut [0]).unwrap();
                blocks.iter().for_each(Block::check);
                answer.write_all(&[1]).unwrap();
            }
        });
        drop((blocks, answer));
        c!(malloc_trim(0));
        writer.write_all(&[0]).unwrap();
        answers.read_exact(&mut [0]).expect("the grandchild's blocks changed");
    }

    #[set(MILLPOND_MEMORY_LIMIT = "128MiB")]
    fn realloc_moves_a_block_to_the_disk_and_back() {
        let mut block = Block::new(20 * MIB);
        assert!(!is_spilled(&block) && spill_files().is_empty());
        block.resize(200 * MIB);
        assert!(is_spilled(&block));
        block.resize(260 * MIB);
        block.resize(MIB);
        c!(malloc_trim(0));
        block.resize(10 * MIB);
        assert!(!is_spilled(&block));
    }

    #[set(MILLPOND_MEMORY_LIMIT = "128MiB")]
    fn freed_blocks_give_the_disk_back_and_the_job_returns_to_ram() {
        for forks in [false, true] {
            let blocks = SIZES.map(|size| fill(100 * MIB, size));
            assert!(resident_mib() < 128 && disk_mib() > 170, "{} MiB, and {} on disk", resident_mib(), disk_mib());
            if forks {
                in_child(|| ());
            }
            drop(blocks);
            c!(malloc_trim(0));
            eventually("the disk space went back", || disk_mib() < 16);
            assert!(!is_spilled(&Block::new(9 * MIB)));
        }
    }

    #[set(MILLPOND_MEMORY_LIMIT = "128MiB")]
    fn temporaries_stay_in_ram_beside_a_leak_whose_pages_are_paged_out() {
        let mut leaked = Vec::new();
        for step in 0..400 {
            leaked.push(Block::new(MIB));
            assert!(!is_spilled(&Block::new(3 * MIB)), "at step {step}");
        }
        eventually("the files' pages left the process", || status().vmrss.unwrap() / 1024 < 128);
    }

    fn the_kernel_reads_into_spilled_blocks() {
        let (source, file) = (spilled(4 * MIB), tempfile::NamedTempFile::new_in(SCRATCH).unwrap());
        assert_eq!(c!(write(file.as_file().as_raw_fd(), source.start.cast_const(), source.len)), source.len as isize);
        for (flags, is_sealed) in [(0, false), (0, true), (libc::O_DIRECT, false), (libc::O_DIRECT, true)] {
            let Ok(input) = File::options().read(true).custom_flags(flags).open(&file) else { skip("no O_DIRECT") };
            let target = c!(memalign(4096, source.len));
            if is_sealed {
                in_child(|| ());
            }
            // SAFETY: the block is ours and this long.
            input.read_exact_at(unsafe { std::slice::from_raw_parts_mut(target.cast(), source.len) }, 0).unwrap();
            assert_eq!(c!(memcmp(target.cast_const(), source.start.cast_const(), source.len)), 0);
            c!(free(target));
        }
    }

    fn a_program_may_close_all_descriptors_and_reuse_their_numbers() {
        let (kept, file) = (SIZES.map(spilled), tempfile::NamedTempFile::new_in(SCRATCH).unwrap().into_temp_path());
        fs::write(&file, "the program's own").unwrap();
        (3..1024).for_each(|number| _ = c!(close(number)));
        let own = File::options().read(true).write(true).open(&file).unwrap();
        let numbers = || (400..800).filter(|&number| number != own.as_raw_fd());
        numbers().for_each(|number| _ = c!(dup2(own.as_raw_fd(), number)));
        churn(500, 23);
        drop(spilled(40 * MIB));
        in_child(|| kept.iter().for_each(Block::check));
        drop(kept);
        c!(malloc_trim(0));
        assert!(fs::read(&file).unwrap() == b"the program's own" && own.metadata().unwrap().blocks() < 1024);
        assert!(numbers().all(|number| c!(lseek(number, 0, libc::SEEK_CUR)) == 0), "a descriptor was closed");
    }

    fn mappings_level_off_over_thousands_of_forks() {
        let (mut kept, mut counts) = (Vec::new(), Vec::new());
        for step in 0..2000 {
            kept.push([Block::new(100), Block::new(20 * KIB)]);
            Block::new(200 * KIB);
            in_child(|| ());
            counts.extend((step % 1000 == 999 || step == 100).then(mappings));
        }
        assert!(counts[2] <= counts[0] + 30, "{counts:?}");
        assert!(disk_mib() < 400, "{} MiB on disk", disk_mib());
    }

    fn limits_on_addresses_hold_and_leave_most_of_their_room() {
        for resource in [Resource::As, Resource::Data] {
            // A child makes files of its own, and so makes them under the limit.
            in_child(|| {
                limit(resource, Some(600 << 20));
                let mut first = spilled(3 * MIB);
                in_child(|| first.resize(3 * MIB));
                let given = (0..100).take_while(|_| !c!(malloc(7 * MIB)).is_null()).count();
                assert!((300..600).contains(&(7 * given)), "{resource:?}: {} MiB", 7 * given);
            });
        }
    }

    fn locking_all_memory_does_not_turn_a_block_back_at_a_fork() {
        if c!(mlockall(libc::MCL_CURRENT | libc::MCL_ONFAULT)) != 0 {
            skip("this user may not lock so much");
        }
        c!(munlockall());
        in_child(|| {
            limit(Resource::Data, Some(400 << 20));
            let mut block = spilled(3 * MIB);
            assert_eq!(c!(mlockall(libc::MCL_CURRENT)), 0);
            block.resize(3 * MIB);
            in_child(|| block.check());
            block.check();
        });
    }

    fn a_process_that_spills_little_has_one_thread() {
        let _block = spilled(MIB);
        churn(500, 14);
        assert_eq!(status().threads, 1);
    }
}
