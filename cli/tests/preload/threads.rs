//! The program's threads.

use crate::support::*;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::Relaxed};
use std::thread;

static KEY: AtomicU32 = AtomicU32::new(0);

/// Sets its key again, so that it runs in every round of destructors. `round` counts down to the one that allocates.
extern "C" fn late_destructor(round: *mut c_void) {
    if round.addr() == 1 {
        churn(300, 14);
    }
    c!(pthread_setspecific(KEY.load(Relaxed), round.map_addr(|round| (round - 1).max(1))));
}

extern "C" fn set_key_and_end(round: *mut c_void) -> *mut c_void {
    c!(pthread_setspecific(KEY.load(Relaxed), round));
    round
}

cases! {
    #[set(MILLPOND_IDLE_MS = "0")]
    fn blocks_change_threads_while_reclaim_runs() {
        burst();
        let slots: Vec<_> = (0..4096).map(|_| Mutex::new(Block::new(8))).collect();
        let work = |bits: u32, steps| {
            for step in 0..steps {
                let len = fastrand::usize(1..=1 << fastrand::u32(4..=bits));
                let mut block = slots[fastrand::usize(..if bits > 20 { 16 } else { slots.len() })].lock().unwrap();
                if step % 3 == 0 { block.resize(len) } else { *block = Block::zeroed(len) }
                if step % 5000 == 0 {
                    c!(malloc_trim(0));
                }
            }
        };
        thread::scope(|scope| {
            for (bits, steps) in [(7, 400_000), (7, 400_000), (15, 100_000), (18, 30_000), (24, 1000), (24, 1000)] {
                scope.spawn(move || work(bits, steps));
            }
        });
    }

    fn threads_that_allocate_as_they_end_leave_nothing() {
        let mut key = 0;
        assert_eq!(c!(pthread_key_create(&raw mut key, Some(late_destructor))), 0);
        KEY.store(key, Relaxed);
        for round in (1..=4).cycle().take(1200) {
            let mut id = 0;
            assert_eq!(c!(pthread_create(&raw mut id, std::ptr::null(), set_key_and_end, std::ptr::without_provenance_mut(round))), 0);
            c!(pthread_join(id, std::ptr::null_mut()));
        }
        assert!(c!(mallinfo2()).arena < 8 * MIB, "{} bytes", c!(mallinfo2()).arena);
    }

    fn threads_that_contend_get_arenas_and_share_the_ceiling() {
        if thread::available_parallelism().unwrap().get() == 1 {
            skip("there is one processor");
        }
        // An alignment that no cache serves. Each zone of each arena has its addresses far from all others.
        let (alloc, has_spread) = (|| c!(memalign(64 * KIB, 40 * KIB)), AtomicU32::new(0));
        let (first, deadline) = (alloc().addr(), std::time::Instant::now() + std::time::Duration::from_secs(60));
        let work = || {
            let mut held = [std::ptr::null_mut(); 8];
            for turn in (0..).take_while(|turn| turn % 1000 != 0 || has_spread.load(Relaxed) == 0) {
                c!(free(std::mem::replace(&mut held[turn % 8], alloc())));
                has_spread.fetch_or((held[turn % 8].addr().abs_diff(first) > 1 << 30).into(), Relaxed);
                assert!(turn % 1000 != 0 || std::time::Instant::now() < deadline, "no thread got another arena");
            }
            held.into_iter().for_each(|block| c!(free(block)));
            static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
            let _turn = ONE_AT_A_TIME.lock().unwrap();
            drop(fill(100 * MIB, MIB));
        };
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
        assert!(peak_mib() < 150, "{} MiB", peak_mib());
    }

    fn fresh_pages_come_from_the_threads_own_node() {
        let cpu_of = |node: usize| (0..1024).find(|cpu| std::fs::exists(format!("/sys/devices/system/node/node{node}/cpu{cpu}")).unwrap());
        let [Some(first), Some(second)] = [0, 1].map(cpu_of) else { skip("there is one NUMA node") };
        // Each thread finds idle pages of the other node, which it has to leave alone.
        for (node, cpu) in [(0, first), (1, second), (0, first)] {
            let work = move || {
                let mut set = [0u64; 16];
                set[cpu / 64] = 1 << (cpu % 64);
                assert_eq!(c!(sched_setaffinity(0, size_of_val(&set), set.as_ptr().cast())), 0);
                let blocks = [fill(40 * MIB, 3 * MIB), fill(40 * MIB, 100 * KIB)];
 let is_remote = |block: &&Block| {
                    let (page, mut found) = (block.start.wrapping_byte_add(block.len / 2), -1i32);
                    // SAFETY: without target nodes, the call only writes where the one page is.
                    unsafe { libc::syscall(libc::SYS_move_pages, 0, 1usize, &page, 0usize, &raw mut found, 0) };
                    found != node };
// The kernel may prefer another node to a stall.
assert!(blocks.iter().flatten().filter(is_remote).count() <= 4);
            };
            thread::spawn(work).join().unwrap();
        }
    }

    fn many_short_threads_take_little() {
        let all_started = std::sync::Barrier::new(500);
        let work = || {
            (0..2000).for_each(|_| _ = Block::new(fastrand::usize(16..100)));
            all_started.wait();
        };
        thread::scope(|scope| (0..500).for_each(|_| _ = scope.spawn(work)));
        assert!(peak_mib() < 16 + 10 * procfs::page_size() / 4096, "{} MiB", peak_mib());
    }

    /// Coroutines run on stacks of 16 KiB. This one starts the process's first thread, the helper, and the setting makes
    /// the loader's lazy binding take as much stack as it does with AVX-512.
    #[set(GLIBC_TUNABLES = "glibc.cpu.hwcaps=-XSAVEC")]
    fn malloc_and_free_need_little_stack() {
        const PAINT: u8 = 0x5a;
        static BLOCKS: [AtomicPtr<c_void>; 2000] = [const { AtomicPtr::new(std::ptr::null_mut()) }; _];
        extern "C" fn work() {
            for round in 0..2 {
                for (index, slot) in BLOCKS.iter().enumerate() {
                    let len = 17 + index * 7919 % (1 << (6 + index % 16));
                    let block = c!(memset(if index % 3 == round { c!(calloc(1, len)) } else { c!(malloc(len)) }, 1, len));
                    slot.store(if index % 7 == 0 { c!(realloc(block, 6 * len)) } else { block }, Relaxed);
                }
                BLOCKS.iter().for_each(|slot| c!(free(slot.load(Relaxed))));
                c!(usleep(300_000));
            }
        }
        let mut stack = vec![PAINT; MIB];
        // SAFETY: a context is valid when zeroed. Both, and the stack, outlive the coroutine, which returns here.
        unsafe {
            let [mut caller, mut coroutine]: [libc::ucontext_t; 2] = std::mem::zeroed();
            libc::getcontext(&raw mut coroutine);
            coroutine.uc_stack = libc::stack_t { ss_sp: stack.as_mut_ptr().cast(), ss_flags: 0, ss_size: MIB };
            coroutine.uc_link = &raw mut caller;
            libc::makecontext(&raw mut coroutine, work, 0);
            libc::swapcontext(&raw mut caller, &raw const coroutine);
        }
        let used = MIB - stack.iter().take_while(|&&byte| byte == PAINT).count();
        assert!(used <= 4 * KIB, "{used} bytes");
    }
}
