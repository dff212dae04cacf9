//! What a process does before its first pool. No constructor does it, so a program that makes none pays nothing.

#[cfg(native)]
pub(super) fn set_up_process() {
    use crate::os::{descriptor, process};
    extern "C" fn set_up() {
        crate::sampling::connect();
        crate::settings::load_settings();
        process::stay_loaded();
        descriptor::watch_forks();
    }
    static ONCE: process::Once = process::Once::new();
    ONCE.call(set_up);
}

#[cfg(not(native))]
pub(super) use crate::os::watch_forks as set_up_process;
