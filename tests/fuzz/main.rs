//! Gives libFuzzer's input to every parser.

#![no_main]

mod targets;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| targets::all(bytes));
