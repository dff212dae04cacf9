//! Starting a thread, and learning that one has ended.

use super::raw::{address_of, call};
use super::stack::run_on_stack;
use super::{Errno, Mapping, checked};
use crate::sync::{Futex, keeping_errno};
use core::ffi::{CStr, c_void};
use core::mem::MaybeUninit;
use core::ptr::{null_mut, without_provenance_mut};
use core::time::Duration;

/// A thread that ends last runs the program's exit handlers, and static TLS is cut from its stack too.
const STACK_BYTES: usize = 4 << 20;

/// The first `pthread_create` binds symbols lazily, which saves the vector registers on the stack. So it gets its own.
const STARTER_STACK_BYTES: usize = 256 << 10;

type Body = extern "C" fn(*mut c_void) -> *mut c_void;

/// Starts a detached thread that receives no signals. It calls `calloc`, and takes glibc's thread-stack lock.
pub fn spawn(body: Body) -> bool {
    let Some(stack) = Mapping::new(STARTER_STACK_BYTES) else { return false };
    let (top, mut is_started) = (stack.span().as_ptr::<u8>().wrapping_add(stack.span().len()), false);
    // SAFETY: the mapping is this call's alone.
    unsafe { run_on_stack(top, || is_started = create(body, null_mut(), libc::PTHREAD_CREATE_DETACHED).is_ok()) };
    is_started
}

fn create(body: Body, argument: *mut c_void, detach_state: libc::c_int) -> Result<libc::pthread_t, Errno> {
    let mut attributes = MaybeUninit::uninit();
    let (mut all, mut old, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit(), MaybeUninit::uninit());
    let attributes = attributes.as_mut_ptr();
    // SAFETY: each object is initialised by the first call that receives it. The mask is set through glibc, which
    // leaves open the signal that carries `setgid` to every thread.
    let start = || unsafe {
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setstacksize(attributes, STACK_BYTES);
        libc::pthread_attr_setdetachstate(attributes, detach_state);
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), old.as_mut_ptr());
        let error = libc::pthread_create(thread.as_mut_ptr(), attributes, body, argument);
        libc::pthread_sigmask(libc::SIG_SETMASK, old.as_ptr(), null_mut());
        libc::pthread_attr_destroy(attributes);
        if error == 0 { Ok(thread.assume_init()) } else { Err(error) }
    };
    keeping_errno(start).0
}

/// A thread that receives no signals, and that is waited for on drop. Unlike the standard library's, it can be
/// started in the child of a threaded process: that takes locks which a `fork` may have left held.
pub(crate) struct Thread(libc::pthread_t);

// SAFETY: any thread may join it. The handle is a pointer on musl.
unsafe impl Send for Thread {}

impl Thread {
    pub(crate) fn start<F: FnOnce() + Send + 'static>(name: &'static CStr, work: F) -> Result<Self, Errno> {
        extern "C" fn run<F: FnOnce()>(task: *mut c_void) -> *mut c_void {
            // SAFETY: `start` boxed the task for this thread alone.
            let (name, work) = *unsafe { Box::from_raw(task.cast::<(&CStr, F)>()) };
            set_name(name);
            work();
            null_mut()
        }
        let task = Box::into_raw(Box::new((name, work)));
        // SAFETY: after a failure no thread has the task.
        let take_back = |_: &Errno| drop(unsafe { Box::from_raw(task) });
        create(run::<F>, task.cast(), libc::PTHREAD_CREATE_JOINABLE).map(Self).inspect_err(take_back)
    }
}

impl Drop for Thread {
    /// Its owner has told the thread to end, and is in the process that started it.
    fn drop(&mut self) {
        // SAFETY: the thread is joinable, and this is its only handle. Joining fails only on the thread itself.
        unsafe {
            if libc::pthread_join(self.0, null_mut()) != 0 {
                libc::pthread_detach(self.0);
            }
        }
    }
}

/// Names the calling thread.
pub fn set_name(name: &CStr) {
    // SAFETY: `name` is a C string.
    let _ = checked(|| unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr()) } as isize);
}

/// Sleeps, and is no cancellation point. It may return early.
pub(crate) fn nap(time: Duration) {
    Futex::new().wait(0, Some(time));
}

/// Whether the process is known to have exactly `count` threads.
pub(crate) fn thread_count_is(count: usize) -> bool {
    let mut status = MaybeUninit::<libc::stat>::zeroed();
    let path = c"/proc/self/task".as_ptr();
    // SAFETY: `path` is a C string, and `status` is valid for writing.
    let found =
        checked(|| unsafe { libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, path, status.as_mut_ptr(), 0) } as _);
    // SAFETY: it is all integers, and was zeroed. A folder has two links, and one more for each folder in it.
    found.is_ok() && unsafe { status.assume_init() }.st_nlink as usize == count + 2
}

/// The kernel's name for a thread: its process's id and its own, in one word that is never 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ThreadId(pub(crate) u64);

impl ThreadId {
    pub(crate) fn current() -> Self {
        // SAFETY: the call has no preconditions.
        let thread = keeping_errno(|| unsafe { libc::syscall(libc::SYS_gettid) }).0 as u32;
        Self(u64::from(std::process::id()) << 32 | u64::from(thread))
    }

    fn process(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub(crate) fn is_main(self) -> bool {
        self.process() == self.0 as u32
    }

    /// Whether the thread is alive, or `None` if that is unknown. After `vfork`, or a `clone` that ran no `fork`
    /// handlers, the ids are another process's.
    pub(crate) fn is_alive(self) -> Option<bool> {
        (self.process() == std::process::id()).then_some(())?;
        // SAFETY: signal 0 is not sent.
        match checked(|| unsafe { libc::syscall(libc::SYS_tgkill, self.process(), self.0 as u32, 0) } as isize) {
            Ok(_) => Some(true),
            Err(error) => (error == libc::ESRCH).then_some(false),
        }
    }
}

/// Calls a function when a thread that has set a value ends.
#[derive(Clone, Copy)]
pub(crate) struct ExitKey(pub(crate) libc::pthread_key_t);

impl ExitKey {
    pub(crate) fn new(at_exit: unsafe extern "C" fn(*mut c_void)) -> Option<Self> {
        let mut key = 0;
        // SAFETY: `key` is valid for writing.
        (unsafe { libc::pthread_key_create(&mut key, Some(at_exit)) } == 0).then_some(Self(key))
    }

    /// May call `calloc`.
    pub(crate) fn set(self, value: usize) -> bool {
        // SAFETY: the key is never deleted.
        keeping_errno(|| unsafe { libc::pthread_setspecific(self.0, without_provenance_mut(value)) }).0 == 0
    }

    pub(crate) fn get(self) -> usize {
        // SAFETY: the key is never deleted.
        unsafe { libc::pthread_getspecific(self.0) }.addr()
    }
}

/// Runs `work` with every signal blocked, for a lock that a signal's handler may want too.
pub(crate) fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let set_mask = |mask: u64| {
        let mut old = 0u64;
        let arguments = [libc::SIG_SETMASK as _, address_of(&raw const mask), address_of(&raw mut old), 8, 0];
        // SAFETY: both masks have the kernel's size.
        unsafe { call(libc::SYS_rt_sigprocmask, arguments) }.map(|_| old)
    };
    let old = set_mask(u64::MAX);
    let result = work();
    // Only the faults that tests make up can refuse it.
    while old.is_ok_and(|old| set_mask(old).is_err()) {}
    result
}
