//! Everything at once, with every byte checked. `SOAK_SECONDS` sets how long.

use crate::spill_calls::compare_with_anonymous_memory;
use crate::support::*;
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

/// A heap stops moving pages after a few failures, so each lives only this long.
const GENERATION: Duration = Duration::from_secs(20);
const REFUSALS: [(libc::c_long, c_int); 6] = [
    (libc::SYS_madvise, libc::EAGAIN),
    (libc::SYS_mremap, libc::ENOMEM),
    (libc::SYS_mprotect, libc::ENOMEM),
    (libc::SYS_mincore, libc::ENOSYS),
    (libc::SYS_membarrier, libc::EPERM),
    (libc::SYS_munmap, libc::ENOMEM),
];

static SIGNALS: AtomicU64 = AtomicU64::new(0);

extern "C" fn count_signal(_: c_int) {
    SIGNALS.fetch_add(1, Relaxed);
}

extern "C" fn churn_a_little(nothing: *mut c_void) -> *mut c_void {
    churn(60, 14);
    nothing
}

/// A signal each millisecond, which interrupts system calls.
fn start_signals() {
    let period = libc::timeval { tv_sec: 0, tv_usec: 1000 };
    let timer = libc::itimerval { it_interval: period, it_value: period };
    // SAFETY: zero is valid for each field, and the handler touches one atomic.
    unsafe {
        let action = libc::sigaction { sa_sigaction: count_signal as *const () as usize, ..std::mem::zeroed() };
        assert_eq!(libc::sigaction(libc::SIGPROF, &action, std::ptr::null_mut()), 0);
        assert_eq!(libc::syscall(libc::SYS_setitimer, libc::ITIMER_PROF, &timer, 0usize), 0);
    }
}

/// Blocks that pass between threads. The first slots get the largest.
struct Shelf(Vec<Mutex<Block>>);

impl Shelf {
    fn change_one(&self) {
        let index = fastrand::usize(..self.0.len().min(1 << fastrand::u32(3..=16)));
        let len = fastrand::usize(1..=1 << fastrand::u32(3..=25 - (index / 4 + 1).ilog2() * 3 / 2));
        let mut block = self.0[index].lock().unwrap();
        match fastrand::u8(..4) {
            0 => *block = Block::new(len),
            1 => *block = Block::zeroed(len),
            2 => *block = Block::adopt(c!(memalign(16 << fastrand::u32(..12), len)), len),
            _ => block.resize(len),
        }
    }

    /// The blocks that no other thread was changing at the fork.
    fn check_and_reuse_in_child(&self) {
        for mut block in self.0.iter().filter_map(|slot| slot.try_lock().ok()) {
            block.check();
            if fastrand::u8(..8) == 0 {
                block.resize(fastrand::usize(1..50_000));
            }
        }
        // Not std's threads: each takes a lock of std's as it starts, which another may have held at the fork.
        let mut other = 0;
        assert_eq!(c!(pthread_create(&raw mut other, null(), churn_a_little, null_mut())), 0);
        churn(60, 22);
        assert_eq!(c!(pthread_join(other, null_mut())), 0);
    }

    /// The life of one thread.
    fn visit(&self, has_faults: bool) {
        match fastrand::u8(..16) {
            0 => return in_child(|| self.check_and_reuse_in_child()),
            1 => _ = c!(malloc_trim(0)),
            2 => thread::sleep(Duration::from_millis(fastrand::u64(..1500))),
            3..=6 if has_faults => {
                let (call, error) = REFUSALS[fastrand::usize(..REFUSALS.len())];
                refuse_here(call, error);
            }
            7 if has_faults => return self.visit_without_mmap(),
            8 | 9 => {
                let round = fastrand::u64(..1 << 40);
                compare_with_anonymous_memory(round..round + 1);
            }
            _ => {}
        }
        (0..1 << fastrand::u32(..11)).for_each(|_| self.change_one());
    }

    /// A refused `realloc` leaves its block as it was.
    fn visit_without_mmap(&self) {
        refuse_here(libc::SYS_mmap, libc::ENOMEM);
        for slot in &self.0[..8] {
            assert!(slot.lock().unwrap().reserve(fastrand::usize(1..200 * MIB)) || errno() == libc::ENOMEM);
        }
    }
}

fn generation(length: Duration, has_faults: bool) {
    let (end, shelf) = (Instant::now() + length, Shelf((0..20_000).map(|_| Mutex::new(Block::new(8))).collect()));
    start_signals();
    let keep_a_thread_going = || {
        while Instant::now() < end {
            thread::scope(|scope| _ = scope.spawn(|| shelf.visit(has_faults)));
        }
    };
    thread::scope(|scope| _ = [(); 5].map(|()| scope.spawn(keep_a_thread_going)));
    drop(shelf);
    assert!(SIGNALS.load(Relaxed) > 0 && c!(mallinfo2()).uordblks < MIB, "{} bytes live", c!(mallinfo2()).uordblks);
}

cases! {
    fn threads_forks_signals_and_faults() {
        // Finds out here whether the case has to be skipped, which a child could not report.
        refuse(libc::SYS_getpgid, libc::EPERM);
        let total = Duration::from_secs(std::env::var("SOAK_SECONDS").map_or(4, |seconds| seconds.parse().unwrap()));
        let count = total.div_duration_f64(GENERATION).ceil().max(2.0) as u32;
        for number in 0..count {
            c!(alarm(120));
            in_child(|| {
                fastrand::seed(number.into());
                generation(total / count, number % 2 == 1);
            });
        }
    }
}
