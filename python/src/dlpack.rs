//! DLPack's unversioned capsule, which every consumer takes. Its deleter needs no interpreter.

use crate::foreign::Loan;
use core::ffi::{CStr, c_void};
use core::ptr::{NonNull, null};
use pyo3::prelude::*;
use pyo3::{ffi, types::PyCapsule};
use std::sync::Arc;

/// A consumer renames the capsule when it takes the tensor over.
const NAME: &CStr = c"dltensor";

/// `DLManagedTensor`, and then what it points to.
#[repr(C)]
struct Tensor {
    data: usize,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *const c_void,
    deleter: unsafe extern "C" fn(*mut Tensor),
    owned: (Vec<i64>, Arc<Loan>),
}

/// # Safety
/// DLPack's rule: it is called once, with the tensor that names it.
unsafe extern "C" fn delete(tensor: *mut Tensor) {
    // SAFETY: the tensor came from a box.
    drop(unsafe { Box::from_raw(tensor) });
}

/// # Safety
/// Python calls it, as the capsule's destructor.
unsafe extern "C" fn delete_unless_taken(capsule: *mut ffi::PyObject) {
    // SAFETY: the capsule is alive, and under its first name it still owns the tensor.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, NAME.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, NAME.as_ptr()).cast());
        }
    }
}

/// All of `loan`, as a dense array in row-major order. `device`, `code` and `bits` are DLPack's.
pub fn capsule(
    py: Python<'_>,
    loan: Arc<Loan>,
    shape: Vec<i64>,
    (code, bits): (u8, u8),
    device: [i32; 2],
) -> PyResult<Bound<'_, PyCapsule>> {
    let tensor = Box::leak(Box::new(Tensor {
        data: loan.address(),
        device,
        dimensions: shape.len() as i32,
        code,
        bits,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: null(),
        byte_offset: 0,
        context: null(),
        deleter: delete,
        owned: (shape, loan),
    }));
    // SAFETY: the tensor lives until the destructor or the consumer deletes it, which any thread may do.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(py, NonNull::from(tensor).cast(), NAME, Some(delete_unless_taken))
    }
}
