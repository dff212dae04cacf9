//! `sys.getallocatedblocks()`, on which programs' own leak tests rest.
//!
//! The interpreter counts only its own allocator's blocks, so it would answer 0. We count ours, and put a function that adds
//! them in the place of its one. That is done when it imports `marshal`, which it always does before any of the program's code.

use super::symbols::symbol;
use crate::tls::Tls;
use core::ffi::{CStr, c_char};
use core::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use heap::__private::heap::Slot;
use std::sync::OnceLock;

const SHARDS: usize = 64;

type Object = *mut [usize; 3];
type Init = unsafe extern "C" fn() -> Object;
type Method = unsafe extern "C" fn(Object, Object) -> Object;

/// `struct _inittab`.
#[repr(C)]
struct BuiltinModule {
    name: *const c_char,
    init: Option<Init>,
}

/// The start of `PyMethodDef`.
#[repr(C)]
struct MethodDefinition {
    name: *const c_char,
    method: Method,
}

struct Api {
    init_marshal: Init,
    sys_attribute: unsafe extern "C" fn(*const c_char) -> Object,
    to_integer: unsafe extern "C" fn(Object) -> isize,
    from_integer: unsafe extern "C" fn(isize) -> Object,
    release: unsafe extern "C" fn(Object),
    /// The address of `PyCFunction_Type`.
    function_type: usize,
}

#[repr(align(128))]
struct Shard(AtomicIsize);

static API: OnceLock<Api> = OnceLock::new();
static INTERPRETERS_OWN: OnceLock<Method> = OnceLock::new();
/// The GIL orders the updates. Interpreters with a GIL each run on different threads, which seldom share a shard.
static COUNTS: [Shard; SHARDS] = [const { Shard(AtomicIsize::new(0)) }; _];

#[inline(always)]
pub(super) fn add(blocks: isize) {
    let Shard(count) = &COUNTS[(Tls::address().addr() >> 12) % SHARDS];
    count.store(count.load(Relaxed).wrapping_add(blocks), Relaxed);
}

/// For the constructor, before the interpreter starts. `None` if the count could not be made right.
pub(super) fn install() -> Option<()> {
    // SAFETY: that is its type. It points to a writable array, which ends with a null name.
    let modules = unsafe { *symbol::<*const *mut BuiltinModule>(c"PyImport_Inittab")? };
    // SAFETY: as above.
    let modules = (0..).map(|index| unsafe { &mut *modules.add(index) });
    // SAFETY: a name is a C string.
    let is_marshal = |module: &&mut BuiltinModule| unsafe { CStr::from_ptr(module.name) } == c"marshal";
    let marshal = modules.take_while(|module| !module.name.is_null()).find(is_marshal)?;
    // SAFETY: the fields have the types of these symbols.
    let api = unsafe {
        Api {
            init_marshal: marshal.init?,
            sys_attribute: symbol(c"PySys_GetObject")?,
            to_integer: symbol(c"PyLong_AsSsize_t")?,
            from_integer: symbol(c"PyLong_FromSsize_t")?,
            release: symbol(c"Py_DecRef")?,
            function_type: symbol(c"PyCFunction_Type")?,
        }
    };
    API.set(api).ok()?;
    marshal.init = Some(init_marshal);
    Some(())
}

/// # Safety
/// The interpreter calls it, with the GIL held.
unsafe extern "C" fn init_marshal() -> Object {
    let api = API.get().expect("it is set before this function is");
    // SAFETY: the name is a C string. An object has a count and a type, and a built-in function then its definition.
    let function = unsafe { (api.sys_attribute)(c"getallocatedblocks".as_ptr()).as_ref() };
    if let Some(&[_, _, definition]) = function.filter(|function| function[1] == api.function_type) {
        // SAFETY: the definitions of `sys` are a writable static, which all interpreters of the process share.
        let method =
            unsafe { &raw mut (*core::ptr::with_exposed_provenance_mut::<MethodDefinition>(definition)).method };
        // SAFETY: as above. Only the first interpreter writes, before there is another.
        unsafe {
            if INTERPRETERS_OWN.set(method.read()).is_ok() {
                method.write(allocated_blocks);
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe { (api.init_marshal)() }
}

/// # Safety
/// As for [`init_marshal`].
unsafe extern "C" fn allocated_blocks(module: Object, arguments: Object) -> Object {
    let (api, own) = API.get().zip(INTERPRETERS_OWN.get()).expect("they are set before this function is");
    let ours = COUNTS.iter().fold(0isize, |sum, Shard(count)| sum.wrapping_add(count.load(Relaxed)));
    // SAFETY: the caller's promise. Under `-X dev` the interpreter has gone back to its allocator, and has the count.
    let theirs = unsafe { own(module, arguments) };
    if theirs.is_null() {
        return theirs;
    }
    // SAFETY: as above, and the integer is ours to release.
    unsafe {
        let count = (api.to_integer)(theirs);
        (api.release)(theirs);
        (api.from_integer)(count + ours)
    }
}
