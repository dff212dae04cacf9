//! The process: its environment, its size, its `fork` hooks and this copy of the code.

use crate::sync::keeping_errno;
use core::cell::UnsafeCell;
use core::ffi::{CStr, c_char, c_void};
use core::mem::MaybeUninit;

/// Calls `visit` with each `NAME=value` entry. False if there is no environment, as when the loader calls `malloc`.
///
/// A privileged process, such as a setuid one, has no entries: its environment is from whoever started it.
///
/// # Safety
/// No other thread changes the environment meanwhile.
pub(crate) unsafe fn for_each_variable(mut visit: impl FnMut(&[u8])) -> bool {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    // SAFETY: the caller's promise.
    let mut entry = unsafe { environ };
    // SAFETY: the call has no preconditions.
    if !entry.is_null() && keeping_errno(|| unsafe { libc::getauxval(libc::AT_SECURE) }).0 != 0 {
        return true;
    }
    // SAFETY: `environ` is null, or an array that ends with a null.
    while let Some(&text) = unsafe { entry.as_ref() }.filter(|text| !text.is_null()) {
        // SAFETY: each entry is a C string.
        visit(unsafe { CStr::from_ptr(text) }.to_bytes());
        entry = entry.wrapping_add(1);
    }
    !entry.is_null()
}

/// The address of a symbol in the process's global scope, or null. It takes the loader's lock.
pub(crate) fn global_symbol(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string. `dlerror` clears the error that a failed search leaves.
    unsafe { (libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()), libc::dlerror()).0 }
}

/// This process's resident bytes.
#[derive(Clone, Copy)]
pub(crate) struct Resident {
    pub(crate) anonymous: usize,
    pub(crate) shared: usize,
    pub(crate) files: usize,
}

impl Resident {
    pub(crate) fn read() -> Option<Self> {
        let [all, anonymous, shared, files] =
            super::raw::read_numbers(c"/proc/self/status", ["VmRSS:", "RssAnon:", "RssShmem:", "RssFile:"]);
        let [shared, files] = [shared, files].map(|kib| kib.unwrap_or(0) << 10);
        Some(Self { anonymous: anonymous.or(all)? << 10, shared, files })
    }
}

/// False if there is no memory for the handlers.
#[cfg(feature = "cuda")]
pub fn on_fork(prepare: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) -> bool {
    // SAFETY: the handlers are safe functions.
    unsafe { on_fork_unchecked(prepare, parent, child) }
}

/// # Safety
/// `parent` and `child` may be called once after each `prepare`, on its thread and on that thread's copy in the child.
pub(crate) unsafe fn on_fork_unchecked(
    prepare: extern "C" fn(),
    parent: unsafe extern "C" fn(),
    child: unsafe extern "C" fn(),
) -> bool {
    // SAFETY: the caller's promise, and `stay_loaded` keeps the handlers mapped.
    unsafe { libc::pthread_atfork(Some(prepare), Some(parent), Some(child)) == 0 }
}

/// Runs a function once. Unlike the standard library's, glibc's starts again in a child that was forked meanwhile.
pub(crate) struct Once(UnsafeCell<libc::pthread_once_t>);

// SAFETY: only `pthread_once` reaches the word.
unsafe impl Sync for Once {}

impl Once {
    pub(crate) const fn new() -> Self {
        Self(UnsafeCell::new(libc::PTHREAD_ONCE_INIT))
    }

    pub(crate) fn call(&'static self, function: extern "C" fn()) {
        // SAFETY: the word is static, and started as `PTHREAD_ONCE_INIT`.
        unsafe { libc::pthread_once(self.0.get(), function) };
    }
}

/// Makes `dlclose` leave this code mapped: threads' exit hooks and the helper thread go on running it.
pub(crate) fn stay_loaded() {
    let Some(own) = object_at(stay_loaded as *const c_void) else { return };
    // SAFETY: the call has no preconditions.
    let program = unsafe { libc::getauxval(libc::AT_PHDR) } as *const c_void;
    // Neither the process's `malloc` nor the program is ever unloaded.
    if !is_the_malloc() && !is_own(program) {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: the name is the loader's own C string, and `RTLD_NOLOAD` runs no new code.
        keeping_errno(|| unsafe { libc::dlopen(own.dli_fname, flags) });
    }
}

/// Whether this code is in the library that defines the process's `malloc`.
pub(crate) fn is_the_malloc() -> bool {
    is_own(libc::malloc as *const c_void)
}

fn is_own(address: *const c_void) -> bool {
    let [own, other] = [is_own as *const c_void, address].map(|address| Some(object_at(address)?.dli_fbase));
    own.is_some() && own == other
}

fn object_at(address: *const c_void) -> Option<libc::Dl_info> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: `dladdr` fills `info` when it succeeds.
    unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
}

/// A shared library that stays loaded.
#[cfg(feature = "cuda")]
pub(crate) struct Library(core::ptr::NonNull<c_void>);

#[cfg(feature = "cuda")]
pub(crate) fn open_library(name: &CStr) -> Option<Library> {
    // SAFETY: `name` is a C string, and names a system library.
    core::ptr::NonNull::new(keeping_errno(|| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) }).0).map(Library)
}

#[cfg(feature = "cuda")]
impl Library {
    pub(crate) fn symbol(&self, name: &CStr) -> Option<core::ptr::NonNull<c_void>> {
        // SAFETY: the handle is open, and `name` is a C string.
        core::ptr::NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }
}

pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function, and `stay_loaded` keeps it mapped.
    unsafe { libc::atexit(handler) };
}

/// How many page faults this process's threads have had, or 0 if that cannot be told.
pub(crate) fn page_faults() -> usize {
    let mut usage = core::mem::MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: `usage` is valid for writing.
    let _ = super::checked(|| unsafe { libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) } as isize);
    // SAFETY: it is all integers, and was zeroed.
    let usage = unsafe { usage.assume_init() };
    (usage.ru_minflt + usage.ru_majflt) as usize
}
