//! `libmillpond.so`: the C and C++ allocation interface on millpond's heap, with glibc's answers at its edges.
//!
//! Rule 1 (the C contract): a pointer given to `free`, `realloc` or their like is null, or a block that the caller
//! owns, from this library or from glibc's `malloc`.

#[cfg(not(panic = "unwind"))]
compile_error!("`operator new` has to let `std::bad_alloc` through, which `panic = \"abort\"` does not");

// The layers, bottom up. Each imports only from those before it.
mod errno;
#[cfg(feature = "stacks")]
mod mappings;
mod objects;
mod tls;

mod early;
mod symbol;

mod foreign;
#[cfg_attr(feature = "stacks", path = "sampled.rs")]
#[cfg_attr(not(feature = "stacks"), path = "unsampled.rs")]
mod sampling;

mod blocks;

mod control;
mod cxx;
mod fork;
mod intercept;
mod malloc;
mod python;
#[cfg(feature = "stacks")]
mod threads;

mod redirect;

use heap::__private::settings;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = at_load;

extern "C" fn at_load() {
    heap::__private::heap::promise_to_report_changes();
    let may_spill = settings::may_spill();
    if may_spill {
        // Those blocks could not.
        early::close();
    }
    if may_spill || settings::is_watched() {
        python::take_over();
    }
    #[cfg(feature = "stacks")]
    threads::make_exit_key();
}

// The standard library refers to an unwinder. Linking it in saves every process the loading of libgcc_s.
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}
