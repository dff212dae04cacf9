//! `millpond._native`: what the Python package needs of Rust. `_native.pyi` describes it, and none of it is public.

// The layers, bottom up. Each imports only from those before it.
mod convert;
mod exceptions;
mod foreign;

mod dlpack;

mod allocator;
mod heap;
mod memory;
mod sealed;

mod pool;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::allocator::{DeviceBlock, device_stats, device_totals, plug_into_torch, torch_copy, torch_extras};
    #[pymodule_export]
    use super::convert::parse_size;
    #[pymodule_export]
    use super::heap::{check_spill_folder, heap_stats, heap_trim, mark};
    #[pymodule_export]
    use super::memory::Memory;
    #[pymodule_export]
    use super::pool::{Pool, begin_capture, end_capture};
    #[pymodule_export]
    use super::sealed::{open_memory_file, seal_memory_file};
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
