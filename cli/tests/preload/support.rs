//! What the cases share.

use procfs::process::{Process, Status};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::ffi::{CStr, c_int, c_void};
use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

pub const LIBRARY: &str = env!("EMBEDDED_LIBRARY");
pub const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");
pub const CASE_VARIABLE: &str = "PRELOAD_TEST_CASE";
pub const SKIPPED: i32 = 77;
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// A small, a medium and a large size.
pub const SIZES: [usize; 3] = [200, 90 * KIB, 9 * MIB];

pub struct Case {
    pub name: &'static str,
    pub body: fn(),
    pub settings: &'static [(&'static str, &'static str)],
    /// A part of the line with which the case has to abort.
    pub aborts_with: Option<&'static str>,
}

/// Defines functions, and `CASES`, the list of them.
macro_rules! cases {
    ($($(#[doc = $doc:literal])* $(#[set($variable:ident = $value:literal)])* $(#[aborts_with($line:literal)])? fn $name:ident() $body:block)*) => {
        $($(#[doc = $doc])* fn $name() $body)*

        pub const CASES: &[$crate::support::Case] = &[$($crate::support::Case {
            name: concat!(module_path!(), "::", stringify!($name)),
            body: $name,
            settings: &[$((stringify!($variable), $value)),*],
            aborts_with: [$(Some($line),)? None][0],
        }),*];
    };
}
pub(crate) use cases;

pub fn skip(reason: &str) -> ! {
    eprintln!("{reason}");
    std::process::exit(SKIPPED)
}

/// A function of the C interface, found at run time so that the compiler cannot reason about it.
///
/// # Safety
/// `F` is its type.
pub unsafe fn symbol<F>(name: &CStr) -> F {
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!address.is_null(), "{name:?} is missing");
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&address) }
}

pub fn is_ours(name: &CStr) -> bool {
    let mut info = std::mem::MaybeUninit::uninit();
    // SAFETY: `dladdr` fills `info`, with a C string in it, when it succeeds.
    unsafe {
        libc::dladdr(symbol(name), info.as_mut_ptr()) != 0
            && CStr::from_ptr(info.assume_init().dli_fname).to_bytes().ends_with(b"/libmillpond.so")
    }
}

/// Calls a C function through an opaque pointer, so that the compiler neither drops the call nor assumes its result.
macro_rules! c {
    ($function:ident($($argument:expr),*)) => {{
        let function: unsafe extern "C" fn($($crate::support::c!(@ $argument)),*) -> _ = libc::$function;
        #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe)]
        // SAFETY: the cases pass only pointers that they own, except to show that misuse is caught.
        unsafe { std::hint::black_box(function)($($argument),*) }
    }};
    (@ $argument:expr) => { _ };
}
pub(crate) use c;

pub fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

pub fn set_errno(value: c_int) {
    // SAFETY: `errno` is this thread's own.
    unsafe { *libc::__errno_location() = value };
}

/// A block filled with a pattern of its own, which is checked when it is resized or dropped.
pub struct Block {
    pub start: *mut c_void,
    pub len: usize,
    tag: u64,
}

// SAFETY: it owns its block, and any thread may free one.
unsafe impl Send for Block {}

impl Block {
    pub fn adopt(start: *mut c_void, len: usize) -> Self {
        assert!(!start.is_null(), "no memory for {len} bytes");
        let block = Self { start, len, tag: fastrand::u64(..) };
        // SAFETY: the block is ours, and this long.
        (0..len / 8).for_each(|index| unsafe { start.cast::<u64>().add(index).write(block.tag ^ index as u64) });
        block
    }

    pub fn new(len: usize) -> Self {
        Self::adopt(c!(malloc(len)), len)
    }

    pub fn zeroed(len: usize) -> Self {
        let block = Self { start: c!(calloc(1, len)), len, tag: 0 };
        assert!(block.words().iter().all(|&word| word == 0), "calloc of {len} bytes is not zero");
        Self::adopt(block.into_raw(), len)
    }

    fn words(&self) -> &[u64] {
        assert!(!self.start.is_null());
        // SAFETY: the block is ours, and these words were written.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.len / 8) }
    }

    pub fn check(&self) {
        let wrong = (0..).zip(self.words()).fold(0, |wrong, (index, word)| wrong | (word ^ self.tag ^ index));
        assert_eq!(wrong, 0, "a block of {} bytes changed", self.len);
    }

    /// Reallocates without filling the new part. False if that was refused.
    pub fn reserve(&mut self, len: usize) -> bool {
        let start = c!(realloc(self.start, len));
        if !start.is_null() {
            (self.start, self.len) = (start, len.min(self.len));
        }
        self.check();
        !start.is_null()
    }

    pub fn resize(&mut self, len: usize) {
        assert!(self.reserve(len));
        std::mem::replace(self, Self::adopt(self.start, len)).into_raw();
    }

    pub fn into_raw(self) -> *mut c_void {
        std::mem::ManuallyDrop::new(self).start
    }

    /// Its whole pages.
    pub fn pages(&self) -> (*mut c_void, usize) {
        let page = procfs::page_size() as usize;
        let skipped = self.start.align_offset(page);
        (self.start.wrapping_byte_add(skipped), (self.len - skipped) / page * page)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.check();
        c!(free(self.start));
    }
}

/// `total` bytes in blocks of about `size`.
pub fn fill(total: usize, size: usize) -> Vec<Block> {
    (0..total / size).map(|_| Block::new(fastrand::usize(size * 3 / 4..size * 5 / 4))).collect()
}

/// Holds 96 MiB in blocks of all kinds, and frees them.
pub fn burst() {
    drop(SIZES.map(|size| fill(32 * MIB, size)));
}

/// Random calls on a few blocks of up to 2^`bits` bytes.
pub fn churn(steps: usize, bits: u32) {
    let mut blocks: Vec<_> = (0..16).map(|_| Block::new(1)).collect();
    for _ in 0..steps {
        let len = fastrand::usize(1..=1 << fastrand::u32(bits / 2..=bits));
        let block = &mut blocks[fastrand::usize(..16)];
        match fastrand::u8(..4) {
            0 => *block = Block::new(len),
            1 => *block = Block::zeroed(len),
            2 => *block = Block::adopt(c!(memalign(8 << fastrand::u32(..16), len)), len),
            _ => block.resize(len),
        }
    }
}

pub fn status() -> Status {
    Process::myself().unwrap().status().unwrap()
}

pub fn resident_mib() -> u64 {
    status().rssanon.unwrap() / 1024
}

pub fn peak_mib() -> u64 {
    status().vmhwm.unwrap() / 1024
}

/// A field of `smaps_rollup`.
pub fn rollup_mib(field: &str) -> u64 {
    Process::myself().unwrap().smaps_rollup().unwrap().memory_map_rollup.0[0].extension.map[field] >> 20
}

/// The deadline is only there to end a failing case.
#[track_caller]
pub fn eventually(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_done() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Keeps the heap in light use until its memory has gone back.
pub fn use_lightly_until_lean() {
    eventually("memory went back", || {
        Block::new(100 * KIB);
        resident_mib() < 12
    });
}

pub fn limit(resource: Resource, bytes: Option<u64>) {
    setrlimit(resource, Rlimit { current: bytes, ..getrlimit(resource) }).unwrap();
}

/// Runs `body` in a forked child, and expects it to succeed.
#[track_caller]
pub fn in_child(body: impl FnOnce()) {
    let child = c!(fork());
    if child == 0 {
        c!(alarm(60));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        // SAFETY: the call takes no pointers.
        unsafe { libc::_exit(outcome.is_err().into()) };
    }
    let mut status = 0;
    while c!(waitpid(child, &raw mut status, 0)) != child {
        assert_eq!(errno(), libc::EINTR);
    }
    assert!(ExitStatus::from_raw(black_box(status)).success(), "the child: {}", ExitStatus::from_raw(status));
}

/// Makes a system call fail from now on, in every thread.
pub fn refuse(call: libc::c_long, error: c_int) {
    add_filter(call, libc::SECCOMP_RET_ERRNO | error as u32, libc::SECCOMP_FILTER_FLAG_TSYNC);
}

/// The same, in this thread and those that it starts.
pub fn refuse_here(call: libc::c_long, error: c_int) {
    add_filter(call, libc::SECCOMP_RET_ERRNO | error as u32, 0);
}

/// Ends the process if this thread makes the call from now on.
pub fn forbid_here(call: libc::c_long) {
    add_filter(call, libc::SECCOMP_RET_KILL_PROCESS, 0);
}

fn add_filter(call: libc::c_long, answer: u32, flags: libc::c_ulong) {
    let step = |code: u32, skip_if_unequal, k| libc::sock_filter { code: code as u16, jt: 0, jf: skip_if_unequal, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32),
        step(libc::BPF_RET, 0, answer),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the program outlives the calls.
    let failed = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize) != 0
            || libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) != 0
    };
    if failed {
        skip("no seccomp filters");
    }
}
