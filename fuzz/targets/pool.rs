//! Calls on a pool of each style, with the scanner.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| millpond::__private::fuzz_pool(bytes));
