//! The program's own calls on spilled pages, beside the same calls on anonymous ones.

use crate::spill::{count_up, disk_mib, lies_on_a_file, spilled};
use crate::support::*;
use procfs::process::{Process, VmFlags};
use std::ffi::{c_int, c_void};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::thread;

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
/// The units that calls are made on, which are whole pages on any system.
const UNIT: usize = 64 * KIB;
const UNITS: usize = 12;
const ADVICE: [c_int; 12] = [
    libc::MADV_DONTNEED,
    libc::MADV_DONTNEED,
    libc::MADV_DONTFORK,
    libc::MADV_DOFORK,
    libc::MADV_WIPEONFORK,
    libc::MADV_KEEPONFORK,
    libc::MADV_DONTDUMP,
    libc::MADV_DODUMP,
    libc::MADV_REMOVE,
    libc::MADV_RANDOM,
    libc::MADV_WILLNEED,
    9999,
];

/// The first word of each unit, as the kernel reads it, and whether it may write there. `None` where it cannot read.
fn look(start: *mut c_void) -> Vec<Option<(u64, bool)>> {
    let (reader, writer) = std::io::pipe().unwrap();
    let unit = |index: usize| {
        let (place, mut word) = (start.wrapping_byte_add(index * UNIT), 0u64);
        (c!(write(writer.as_raw_fd(), place.cast_const(), 8)) == 8).then_some(())?;
        assert_eq!(c!(read(reader.as_raw_fd(), (&raw mut word).cast(), 8)), 8);
        Some((word, store(place, word)))
    };
    (0..UNITS).map(unit).collect()
}

fn store(place: *mut c_void, word: u64) -> bool {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(&word.to_ne_bytes()).unwrap();
    c!(read(reader.as_raw_fd(), place, 8)) == 8
}

/// For each unit, whether it is locked and whether it is left out of core dumps.
fn flags(start: *mut c_void) -> Vec<VmFlags> {
    let maps = Process::myself().unwrap().smaps().unwrap();
    let at = |address| maps.iter().find(|map| (map.address.0..map.address.1).contains(&address)).unwrap();
    (0..UNITS)
        .map(|index| at((start.addr() + index * UNIT) as u64).extension.vm_flags & (VmFlags::LO | VmFlags::DD))
        .collect()
}

/// One seeded call on some units. Returns its error, or 0.
fn change(start: *mut c_void, seed: u64) -> c_int {
    let mut random = fastrand::Rng::with_seed(seed);
    let (first, kind) = (random.usize(..UNITS), random.u8(..12));
    let place = start.wrapping_byte_add(first * UNIT);
    let advice = ADVICE[random.usize(..ADVICE.len())];
    // A call that fails part of the way leaves the pages before that in no defined state.
    let may_fail = kind == 6 || (kind < 4 && [libc::MADV_DONTNEED, libc::MADV_REMOVE].contains(&advice));
    let len = UNIT * if may_fail { 1 } else { random.usize(1..=(UNITS - first).min(4)) };
    let result = match kind {
        0..=2 => c!(madvise(place, len, advice)),
        // SAFETY: the pages are the case's own.
        3 => (unsafe { libc::syscall(libc::SYS_madvise, place, len, advice) }) as c_int,
        4 | 5 => {
            c!(mprotect(place, len, [libc::PROT_NONE, libc::PROT_READ, READ_WRITE, READ_WRITE][random.usize(..4)]))
        }
        6 => c!(mlock(place.cast_const(), len)),
        7 => c!(munlock(place.cast_const(), len)),
        8 if random.u8(..4) == 0 => {
            -c_int::from(c!(mmap(place, len, READ_WRITE, ANONYMOUS | libc::MAP_FIXED, -1, 0)) != place)
        }
        _ => return c_int::from(!store(place, seed)),
    };
    if result == 0 { 0 } else { errno() }
}

/// Forks children that end at once, until it is told to stop.
fn keep_forking(is_done: &AtomicBool) {
    while !is_done.load(Relaxed) {
        in_child(|| ());
        c!(usleep(fastrand::u32(..4000)));
    }
}

pub fn compare_with_anonymous_memory(rounds: std::ops::Range<u64>) {
    for round in rounds {
        let len = UNITS * UNIT;
        let both = [c!(memalign(UNIT, len)), c!(mmap(null_mut(), len, READ_WRITE, ANONYMOUS, -1, 0))];
        let is_on_a_file = lies_on_a_file(both[0]);
        let assert_alike = |what| assert_eq!(look(both[0]), look(both[1]), "{what} in round {round}");
        (0..UNITS).for_each(|index| {
            assert!(both.iter().all(|start| store(start.wrapping_byte_add(index * UNIT), round + 1)))
        });
        for seed in (0..40).map(|step| 1000 * round + step) {
            let [ours, anonymous] = both.map(|start| change(start, seed));
            assert_eq!(ours, anonymous, "the result of seed {seed}");
            assert_alike("after a call");
            if seed % 16 == 15 && round % 2 == 1 {
                // The child's own mappings could land where pages were left out.
                let is_whole = !Process::myself().unwrap().smaps().unwrap().iter().any(|map| {
                    map.extension.vm_flags.contains(VmFlags::DC) && map.address.1 - map.address.0 >= UNIT as u64
                });
                in_child(|| assert!(!is_whole || look(both[0]) == look(both[1]), "round {round}"));
                assert_alike("after a fork");
            }
        }
        assert_eq!(flags(both[0]), flags(both[1]), "in round {round}");
        if !is_on_a_file {
            // As on glibc, these stay on pages in RAM that are reused.
            c!(munlock(both[0].cast_const(), len));
        }
        c!(free(both[0]));
        c!(munmap(both[1], len));
        drop([Block::zeroed(len), Block::new(len)]);
    }
}

/// Makes a child by a call that runs no `fork` handlers, and waits for it. `way` gets what the child has to run.
fn in_bare_child(way: fn(&mut dyn FnMut() -> c_int) -> c_int, mut body: impl FnMut()) {
    let child = way(&mut || std::panic::catch_unwind(std::panic::AssertUnwindSafe(&mut body)).is_err().into());
    let mut status = 1;
    assert_eq!((c!(waitpid(child, &raw mut status, 0)), status), (child, 0));
}

fn exit_if_child(id: c_int, body: &mut dyn FnMut() -> c_int) -> c_int {
    if id == 0 {
        c!(_exit(body()));
    }
    id
}

fn by_system_call(body: &mut dyn FnMut() -> c_int) -> c_int {
    // SAFETY: with no stack and these flags, it is a fork.
    exit_if_child(
        unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD as usize, 0usize, 0usize, 0usize, 0usize) } as _,
        body,
    )
}

fn by_clone(mut body: &mut dyn FnMut() -> c_int) -> c_int {
    extern "C" fn run(body: *mut c_void) -> c_int {
        // SAFETY: it points to the child's copy of `body`.
        unsafe { (*body.cast::<&mut dyn FnMut() -> c_int>())() }
    }
    // A stack from the heap, as in the manual's example.
    let mut stack = vec![0u128; MIB / 16];
    // SAFETY: the child has its own copy of the stack and of the argument.
    unsafe { libc::clone(run, stack.as_mut_ptr_range().end.cast(), libc::SIGCHLD, (&raw mut body).cast()) }
}

fn by_bare_fork(body: &mut dyn FnMut() -> c_int) -> c_int {
    // SAFETY: that is its type.
    let id = unsafe { symbol::<unsafe extern "C" fn() -> c_int>(c"_Fork")() };
    if id == -1 && errno() == libc::ENOSYS {
        skip("glibc has _Fork from 2.34");
    }
    exit_if_child(id, body)
}

/// After which a process may not read what calls its own threads are in.
fn hide_threads() {
    assert!(c!(geteuid()) != 0 || c!(setuid(65534)) == 0);
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).unwrap();
}

cases! {
    #[set(MILLPOND_HELPER_THREAD = "off")]
    fn a_fork_without_handlers_copies_the_blocks_too() {
        for way in [by_system_call, by_clone, by_bare_fork] {
            let mut blocks = SIZES.map(spilled);
            in_bare_child(way, || {
                // SAFETY: zero is a valid set, and the call only fills it.
                let mut blocked = unsafe { std::mem::zeroed() };
                c!(pthread_sigmask(libc::SIG_BLOCK, null(), &raw mut blocked));
                assert_eq!(c!(sigismember(&raw const blocked, libc::SIGTERM)), 0);
                blocks.iter_mut().for_each(|block| block.resize(block.len));
                std::mem::forget(SIZES.map(spilled));
            });
            blocks.iter().for_each(Block::check);
            drop(SIZES.map(Block::zeroed));
        }
    }

    #[aborts_with("could leave another thread waiting for ever")]
    fn a_fork_beside_threads_that_cannot_be_seen_ends_the_process() {
        let _block = spilled(MIB);
        thread::spawn(|| while c!(pause()) != 0 {});
        hide_threads();
        in_child(|| ());
    }

    fn a_process_that_cannot_see_its_helper_may_lock_and_fork() {
        let block = spilled(MIB);
        hide_threads();
        eventually("the helper has started", || {
            std::mem::forget(Block::new(MIB));
            status().threads == 2
        });
        eventually("it has its name", || Process::myself().unwrap().tasks().unwrap().any(|task| task.unwrap().stat().unwrap().comm == "millpond"));
        assert_eq!(c!(mlock(block.pages().0.cast_const(), 1)), 0);
        in_child(|| block.check());
    }

    fn any_calls_do_what_they_do_on_anonymous_memory() {
        compare_with_anonymous_memory(0..150);
    }

    fn so_they_do_while_another_thread_forks() {
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| keep_forking(&is_done));
            let outcome = std::panic::catch_unwind(|| compare_with_anonymous_memory(150..250));
            is_done.store(true, Relaxed);
            outcome.unwrap();
        });
    }

    fn locking_loses_no_write_and_takes_the_pages_off_the_disk() {
        let (counters, is_done): (Vec<_>, _) = ((0..MIB / 2).map(|_| AtomicU64::new(0)).collect(), AtomicBool::new(false));
        let before = disk_mib();
        let (result, rounds) = thread::scope(|scope| {
            let writer = scope.spawn(|| count_up(&counters, &is_done));
            while counters[0].load(Relaxed) == 0 {}
            let result = c!(mlock(counters.as_ptr().cast(), 4 * MIB));
            is_done.store(true, Relaxed);
            (result, writer.join().unwrap())
        });
        assert!(counters.iter().step_by(512).all(|counter| counter.load(Relaxed) == rounds));
        if result != 0 {
            skip("this user may not lock so much");
        }
        assert!(disk_mib() + 3 <= before, "{before} MiB on disk before, and {} after", disk_mib());
        in_child(|| ());
        assert_eq!(status().vmlck.unwrap() / 1024, 4);
    }

    fn locking_all_memory_takes_no_more_than_the_blocks() {
        let _blocks = fill(60 * MIB, MIB);
        if c!(mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE)) != 0 {
            skip("this user may not lock so much");
        }
        let _later = fill(20 * MIB, MIB);
        assert!(status().vmrss.unwrap() / 1024 < 140 && disk_mib() < 8, "{:?} KiB, {} MiB", status().vmrss, disk_mib());
        c!(munlockall());
        spilled(90 * MIB);
    }

    fn a_waiter_on_a_shared_futex_is_woken_after_its_page_has_changed() {
        let changes: [fn(&AtomicU32); 2] = [|_| in_child(|| ()), |word| _ = c!(mlock(word.as_ptr().cast_const().cast(), 4))];
        for change in changes {
            let words: Vec<_> = (0..MIB).map(|_| AtomicU32::new(0)).collect();
            // SAFETY: the word outlives the calls.
            let futex = |operation: c_int, value: u32| unsafe {
                libc::syscall(libc::SYS_futex, words[0].as_ptr(), operation, value, null::<libc::timespec>())
            };
            thread::scope(|scope| {
                scope.spawn(|| while words[0].load(Relaxed) == 0 { futex(libc::FUTEX_WAIT, 0); });
                c!(usleep(100_000));
                change(&words[0]);
                words[0].store(1, Relaxed);
                futex(libc::FUTEX_WAKE, 1);
            });
        }
    }

    fn dropping_unwritten_pages_after_a_fork_takes_no_memory() {
        let start = c!(memalign(UNIT, 200 * MIB));
        in_child(|| ());
        assert_eq!((c!(madvise(start, 200 * MIB, libc::MADV_DONTNEED)), resident_mib() < 12), (0, true));
    }

    fn a_core_dump_would_be_about_as_large_as_the_blocks() {
        let _blocks = fill(40 * MIB, MIB);
        let maps = Process::myself().unwrap().smaps().unwrap();
        let dumped = maps.iter().filter(|map| map.inode != 0 && !map.extension.vm_flags.contains(VmFlags::DD));
        assert!((40..90).contains(&(dumped.map(|map| map.address.1 - map.address.0).sum::<u64>() >> 20)));
    }

    fn dropped_pages_read_as_zero_before_and_after_a_fork() {
        for is_sealed in [false, true] {
            let block = spilled(5 * MIB);
            let (start, len) = block.pages();
            if is_sealed {
                in_child(|| ());
            }
            assert_eq!(c!(madvise(start, len, libc::MADV_DONTNEED)), 0);
            // SAFETY: the pages are the block's.
            assert!(unsafe { std::slice::from_raw_parts(start.cast::<u8>(), len) }.iter().all(|&byte| byte == 0));
            c!(free(block.into_raw()));
        }
    }

    #[set(MILLPOND_MEMORY_LIMIT = "32MiB")]
    fn pages_that_the_program_maps_over_a_block_keep_their_bytes() {
        let (len, flags) = (40 * MIB, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
        let start = c!(memalign(64 * KIB, len));
        assert_eq!(c!(mmap(start, MIB, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)), start);
        let block = Block::adopt(start, len);
        let _others = fill(100 * MIB, MIB);
        in_child(|| block.check());
    }

    fn a_protection_lasts_over_a_fork_and_ends_with_its_block() {
        let (block, (reader, mut writer)) = (spilled(5 * MIB), std::io::pipe().unwrap());
        let (start, len) = block.pages();
        assert_eq!(c!(mprotect(start, len, libc::PROT_READ)), 0);
        writer.write_all(&[0; 2]).unwrap();
        let is_read_only = || assert_eq!((c!(read(reader.as_raw_fd(), start, 1)), errno()), (-1, libc::EFAULT));
        in_child(is_read_only);
        is_read_only();
        drop(block);
        let unsealed = spilled(5 * MIB);
        assert_eq!(c!(mprotect(unsealed.pages().0, len, libc::PROT_READ)), 0);
        drop(unsealed);
        churn(100, 23);
        Block::new(5 * MIB);
    }
}
