//! `libmillpond.so`: the C and C++ allocation interface on millpond's heap, with glibc's answers at its edges.
//!
//! Rule 1 (the C contract): a pointer given to `free`, `realloc` or their like is null, or a block that the caller
//! owns, from this library or from glibc's `malloc`.

#[cfg(not(panic = "unwind"))]
compile_error!("`operator new` has to let `std::bad_alloc` through, which `panic = \"abort\"` does not");

mod control;
mod cxx;
mod foreign;
mod fork;
mod intercept;
mod malloc;
mod python;
#[cfg(feature = "stacks")]
mod stacks;
mod symbol;
mod tls;

#[cfg(not(feature = "stacks"))]
use heap::__private as raw;
#[cfg(feature = "stacks")]
use stacks as raw;

// The standard library refers to an unwinder. Linking it in saves every process the loading of libgcc_s.
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}
