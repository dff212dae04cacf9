//! Calls on a private heap, with the scanner run after each.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| millpond::__private::fuzz_heap(bytes));
