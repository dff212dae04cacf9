//! Throwing PyTorch's C++ exceptions, with its own constructors and its C++ runtime. The package looks those up.

use core::ffi::{c_char, c_void};
use core::mem::transmute;
use std::sync::OnceLock;

type Object = *mut c_void;
type Destructor = unsafe extern "C" fn(Object);

/// Far more than a `c10::Error` has in any release, which is about 130 bytes.
const ERROR_BYTES: usize = 1024;

/// `c10::SourceLocation`.
#[repr(C)]
struct SourceLocation {
    function: *const c_char,
    file: *const c_char,
    line: u32,
}

/// What it takes to throw a `c10::OutOfMemoryError`, in the order in which the package passes it.
#[repr(C)]
struct OutOfMemory {
    /// `std::string(const char *, const std::allocator<char> &)`, and its destructor.
    new_string: unsafe extern "C" fn(Object, *const c_char, *const u8),
    drop_string: Destructor,
    /// The constructor from a location and a `std::string`, which is passed by its address.
    new_error: unsafe extern "C-unwind" fn(Object, SourceLocation, Object),
    type_info: usize,
    allocate_exception: unsafe extern "C" fn(usize) -> Object,
    throw: unsafe extern "C-unwind" fn(Object, usize, Destructor) -> !,
}

/// `c10::detail::torchCheckFail`, which throws its last argument as a `c10::Error`.
type CheckFail = unsafe extern "C-unwind" fn(*const c_char, *const c_char, u32, *const c_char) -> !;

static THROWERS: OnceLock<(CheckFail, Option<OutOfMemory>)> = OnceLock::new();

/// # Safety
/// The addresses are those of a [`CheckFail`] and of the fields of an [`OutOfMemory`], in libraries that stay loaded.
pub unsafe fn install(check_fail: usize, out_of_memory: Option<[usize; 6]>) {
    // SAFETY: the caller's promise.
    let out_of_memory = out_of_memory.map(|fields| unsafe { transmute::<[usize; 6], OutOfMemory>(fields) });
    // SAFETY: the caller's promise.
    THROWERS.get_or_init(|| (unsafe { transmute::<usize, CheckFail>(check_fail) }, out_of_memory));
}

/// # Safety
/// `message` is a C string, and the caller expects an exception. No Rust frame on the way has anything to drop, since
/// the exception belongs to another unwinder than the one that may be linked in here.
pub unsafe fn throw(message: *const c_char, is_out_of_memory: bool) -> ! {
    let Some((check_fail, out_of_memory)) = THROWERS.get() else { std::process::abort() };
    let (function, file) = (c"allocate".as_ptr(), c"millpond".as_ptr());
    let Some(cxx) = out_of_memory.as_ref().filter(|_| is_out_of_memory) else {
        // SAFETY: the caller's promise.
        unsafe { check_fail(function, file, 0, message) }
    };
    // A `std::string` is one word or four, by the ABI that PyTorch was built for.
    let mut room = [0usize; 4];
    let text = room.as_mut_ptr().cast();
    // SAFETY: each object has room, and is constructed before it is used. The allocator argument is an empty class.
    let error = unsafe {
        let error = (cxx.allocate_exception)(ERROR_BYTES);
        (cxx.new_string)(text, message, &0);
        (cxx.new_error)(error, SourceLocation { function, file, line: 0 }, text);
        (cxx.drop_string)(text);
        error
    };
    // SAFETY: the first virtual function of a `std::exception` is its destructor. The rest is the caller's promise.
    unsafe { (cxx.throw)(error, cxx.type_info, **error.cast::<*const Destructor>()) }
}
